"""Deciding for each operation whether it runs before the kernel, in it, or after it.

| An operation that | Runs |
|---|---|
| Reads a sum over all rows | After the kernel, since only then is the sum complete |
| Has rows, or reads a result of the kernel | In the kernel |
| Does neither | Before the kernel, even if it was inside a loop |

The *kernel* is the machine code that we write, and JAX runs the rest. The *rows* are the
environments or samples, and the kernel takes a *tile* of a few at a time. Its *prologue* runs once,
ahead of the first tile. A *rule* writes the code for one kind of operation. A *view* reads an array
in another order without copying it. To *decline* is to leave the whole function to JAX.
"""

from typing import Any

import jax.numpy as jnp

from purejaxppo.kernels.compiler import rules
from purejaxppo.kernels.compiler.program import (
    Block,
    DeclinedError,
    Operation,
    Variable,
    loop_inputs,
)

# The rules for these primitives only change strides, and write no code.
_VIEWS = ("broadcast_in_dim", "slice", "squeeze", "transpose", "rev")
_ADDITIONS = ("add", "add_any", "alias")
_LINEAR = (*_VIEWS, *_ADDITIONS, "reshape", "concatenate", "reduce_sum", "neg")
# Each tile computes an array without rows anew, which is too slow for a larger one than this.
_MAX_SIZE_WITHOUT_ROWS = 4096


class Partitioner:
    """Sorts the operations of one function. `partition` fills these attributes.

    Attributes:
        before: The operations that JAX can run before the kernel.
        prologue: Those of `before` that are so cheap that the kernel repeats them itself.
        after: The operations that JAX runs after the kernel.
        in_kernel: The variables that only the kernel computes. The dict serves as an ordered set.
    """

    def __init__(self, summing: set[Operation], unroll_limit: int) -> None:
        """`summing` has the operations that sum over the rows."""
        self.before: list[Operation] = []
        self.prologue: list[Operation] = []
        self.after: list[Operation] = []
        self.in_kernel: dict[Variable, None] = {}
        self._summing = summing
        self._unroll_limit = unroll_limit
        # The sums over the rows, and every variable that is computed from one.
        self._from_sums = {operation.outputs[0] for operation in summing}
        # The prologue's variables that are computed from small constants alone, and its views.
        self._foldable: set[Variable] = set()
        self._views: set[Variable] = set()

    def partition(self, function: Block) -> list[Operation]:
        """Sort the function's operations, and return those that the kernel runs for each tile."""
        self._find_readers_of_sums(function)
        return self._partition_block(function, is_body=False)

    def is_small_constant(self, variable: Variable) -> bool:
        """Whether the variable is a constant small enough to be written into the kernel's code."""
        if variable.constant is None or variable.row_axis is not None:
            return False
        return variable.size <= self._unroll_limit

    def _any_from_sums(self, variables: list[Variable]) -> bool:
        """Whether any of the variables is a sum over the rows, or is computed from one."""
        return not self._from_sums.isdisjoint(variables)

    def _add_to_kernel(self, variables: list[Variable]) -> None:
        for variable in variables:
            self.in_kernel[variable] = None

    def _find_readers_of_sums(self, block: Block) -> None:
        """Add to `_from_sums` all variables of the block that depend on a sum over the rows."""
        for operation in block.operations:
            if operation.name == "scan" and _has_rows(operation):
                [body] = operation.bodies
                self._find_readers_of_sums(body)
                # A carry takes a sum into the next step, so the body needs a second pass.
                for i in range(operation.params["num_carry"]):
                    if body.outputs[i] in self._from_sums:
                        self._from_sums.update([body.inputs[i], operation.outputs[i]])
                self._find_readers_of_sums(body)
            elif self._any_from_sums(operation.inputs):
                self._from_sums.update(operation.outputs)

    def _partition_block(self, block: Block, is_body: bool) -> list[Operation]:
        """Return the block's operations that run in the kernel, and move the others out."""
        kept = []
        for operation in block.operations:
            has_rows = _has_rows(operation)
            reads_kernel = any(variable in self.in_kernel for variable in operation.inputs)
            if operation.bodies and has_rows:
                kept.append(self._partition_control_flow(operation))
            elif self._any_from_sums(operation.inputs):
                self._move_after(operation)
            elif operation.bodies and reads_kernel:
                kept.append(self._partition_control_flow(operation))
            elif has_rows or reads_kernel:
                _check_supported(operation, is_sum=operation in self._summing)
                self._add_to_kernel(operation.outputs)
                kept.append(operation)
            elif operation.name == "while" and is_body:
                # Before the kernel it would always run, even if its branch is never taken.
                raise DeclinedError("a while loop might not end if it ran ahead of the kernel")
            else:
                self._move_before(operation)
        return kept

    def _move_after(self, operation: Operation) -> None:
        """Schedule an operation that reads a sum over the rows to run after the kernel.

        Decline it if it also reads rows, or anything else that the kernel computes.
        """
        kernel_inputs = [variable for variable in operation.inputs if variable in self.in_kernel]
        if _has_rows(operation) or not self._from_sums.issuperset(kernel_inputs):
            raise DeclinedError(f"{operation.name} reads a sum over all rows")
        self.after.append(operation)

    def _move_before(self, operation: Operation) -> None:
        """Schedule an operation to run before the kernel.

        The prologue gets it too, if repeating it is cheaper than passing its result in.
        """
        self.before.append(operation)
        if operation.bodies or rules.why_unsupported(operation) is not None:
            return
        if self._is_foldable(operation):
            self._foldable.update(operation.outputs)
            self.prologue.append(operation)
        elif self._is_view(operation):
            self._views.update(operation.outputs)
            self.prologue.append(operation)
        elif all(variable.size == 1 for variable in operation.inputs + operation.outputs):
            self.prologue.append(operation)

    def _is_foldable(self, operation: Operation) -> bool:
        """Whether the result is small, and can be computed from constants while compiling."""
        if operation.outputs[0].size > self._unroll_limit:
            return False
        return all(
            variable in self._foldable or self.is_small_constant(variable)
            for variable in operation.inputs
        )

    def _is_view(self, operation: Operation) -> bool:
        """Whether the operation only rearranges its input, and needs no copy of it."""
        if operation.name != "reshape":
            return operation.name in _VIEWS
        [source] = operation.inputs
        [result] = operation.outputs
        # Reshaping a view may need a copy, unless that only adds or drops axes of size 1.
        is_evenly_spaced = source not in self._views or len(source.shape) <= 1
        return is_evenly_spaced or _squeezed_shape(source) == _squeezed_shape(result)

    def _partition_control_flow(self, original: Operation) -> Operation:
        """A copy of a loop or a cond, whose bodies hold only what must run in the kernel."""
        operation = _copy_without_consts(original)
        for body in operation.bodies:
            inputs = [variable for variable in body.inputs if variable not in self._from_sums]
            self._add_to_kernel(inputs)

        if operation.name == "scan":
            self._partition_scan(operation)
        else:
            for body in operation.bodies:
                holds_sum = not self._summing.isdisjoint(body.walk())
                if holds_sum or self._any_from_sums(original.inputs):
                    raise DeclinedError(f"{operation.name} holds a sum over all rows")
                body.operations = self._partition_block(body, is_body=True)

        if self._any_from_sums(operation.inputs):
            raise DeclinedError(f"{operation.name} reads a sum over all rows")
        _check_supported(operation, is_sum=False)
        self._add_to_kernel(operation.outputs)
        return operation

    def _partition_scan(self, scan: Operation) -> None:
        """Partition a scan's body, and take its accumulators out of the loop.

        An accumulator is a carry to which each step only adds sums over the rows. The gradient of a
        recurrent layer's weights is one. The kernel sums over the steps as well as the rows, so the
        addition to the accumulator happens just once, after the kernel.
        """
        [body] = scan.bodies
        carries = range(scan.params["num_carry"])
        accumulators = [i for i in carries if body.outputs[i] in self._from_sums]
        for i in accumulators:
            self.after.append(_alias(scan.inputs[i], body.inputs[i]))

        first_moved = len(self.after)
        body.operations = self._partition_block(body, is_body=True)
        sums = [operation.outputs[0] for operation in body.walk() if operation in self._summing]
        updates = {body.inputs[i]: body.outputs[i] for i in accumulators}
        _check_accumulators(self.after[first_moved:], sums, updates)

        for i in reversed(accumulators):
            self.after.append(_alias(body.outputs[i], scan.outputs[i]))
            del scan.inputs[i], scan.outputs[i], body.inputs[i], body.outputs[i]
        scan.params["num_carry"] -= len(accumulators)
        self._hoist_invariant_outputs(scan)
        if self._any_from_sums(body.outputs):
            raise DeclinedError("scan gives a sum over all rows for each step")

        # As outputs, the sums survive the elimination of dead code. The interpreter skips them.
        scan.outputs += sums
        body.outputs += sums

    def _hoist_invariant_outputs(self, scan: Operation) -> None:
        """Take out of a scan each output that is the same at all steps.

        JAX then stacks copies of that output before the kernel.
        """
        [body] = scan.bodies
        for i in reversed(range(scan.params["num_carry"], len(scan.outputs))):
            output = body.outputs[i]
            if output not in self.in_kernel and output not in self._from_sums:
                self.before.append(_alias(output, scan.outputs[i]))
                del scan.outputs[i], body.outputs[i]


def _copy_without_consts(operation: Operation) -> Operation:
    """A copy of a loop or a cond. It drops the inputs that its bodies read from outside anyway."""
    if operation.name == "cond":
        inputs = operation.inputs[:1]
    else:
        init, xs = loop_inputs(operation)
        inputs = init + xs
    bodies = []
    for body in operation.bodies:
        bodies.append(Block(list(body.inputs), body.operations, list(body.outputs)))
    outputs = list(operation.outputs)
    params = dict(operation.params)
    return Operation(operation.name, inputs, outputs, params, operation.run_in_jax, bodies)


def _check_accumulators(
    operations: list[Operation], sums: list[Variable], updates: dict[Variable, Variable]
) -> None:
    """Decline unless each step takes an accumulator a to a + f(this step's sums), with f linear.

    Only then does applying f once, to the sums of all steps, give the same result.

    Args:
        operations: The operations of a scan's body that read a sum.
        sums: The sums over the rows in that body.
        updates: Each accumulator at the start of a step, and the variable that it becomes.
    """
    # For each variable that is linear in the sums and accumulators, the accumulators that it adds.
    accumulators_in: dict[Variable, list[Variable]] = {variable: [] for variable in sums}
    for accumulator in updates:
        accumulators_in[accumulator] = [accumulator]

    for operation in operations:
        terms = _linear_inputs(operation)
        if not terms or not all(term in accumulators_in for term in terms):
            raise DeclinedError(f"{operation.name} reads a sum over all rows inside a scan")
        accumulators = []
        for term in terms:
            accumulators += accumulators_in[term]
        if accumulators and operation.name not in _ADDITIONS:
            raise DeclinedError(f"{operation.name} changes a running sum inside a scan")
        accumulators_in[operation.outputs[0]] = accumulators

    for accumulator, updated in updates.items():
        if accumulators_in.get(updated) != [accumulator]:
            raise DeclinedError("scan carries a sum over all rows from one step to the next")


def _linear_inputs(operation: Operation) -> list[Variable]:
    """The inputs of which the operation is a linear function. It is empty if there are none."""
    if operation.name == "pad" and operation.inputs[1].constant == 0:
        return operation.inputs[:1]
    if operation.name in _LINEAR:
        return operation.inputs
    return []


def _check_supported(operation: Operation, is_sum: bool) -> None:
    """Decline an operation that must run in the kernel, but can't."""
    reason = rules.why_unsupported(operation)
    if reason is not None:
        raise DeclinedError(reason)
    if is_sum and operation.outputs[0].dtype != "float32":
        raise DeclinedError(f"{operation.name} sums {operation.outputs[0].dtype} over all rows")
    if is_sum or operation.bodies or operation.name in (*_VIEWS, "reshape"):
        return
    for output in operation.outputs:
        if output.row_axis is None and output.size > _MAX_SIZE_WITHOUT_ROWS:
            raise DeclinedError(f"{operation.name} makes a large array that has no rows")


def _has_rows(operation: Operation) -> bool:
    """Whether any of its inputs or outputs has rows, or anything inside its bodies."""
    for variable in operation.inputs + operation.outputs:
        if variable.row_axis is not None:
            return True
    for body in operation.bodies:
        for inner in body.operations:
            if _has_rows(inner):
                return True
    return False


def _squeezed_shape(variable: Variable) -> list[int]:
    return [size for size in variable.shape if size != 1]


def _alias(source: Variable, target: Variable) -> Operation:
    """An operation for JAX that sets `target` to `source`, broadcast if their shapes differ."""

    def broadcast(array: Any) -> list[Any]:
        return [jnp.broadcast_to(array, target.shape)]

    return Operation("alias", [source], [target], {}, broadcast)
