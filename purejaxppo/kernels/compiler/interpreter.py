"""The interpreter: it goes through a block's operations, and applies each one's rule.

It has the shape of `eval_jaxpr` in JAX's autodidax tutorial:

    for operation in block.operations:
        operands = [env[variable] for variable in operation.inputs]
        env[operation.outputs[0]] = RULES[operation.name](*operands, **operation.params)

But the elements of its arrays are `Value`s. So a rule computes nothing now, and instead writes the
code that will. Loops and branches hold blocks of their own, so their rules are methods here.

That code is the *kernel*. It takes a *tile* of a few *rows* (environments or samples) at a time,
and a `Value` stands for a vector with one number for each. A *rule* writes the code for one kind of
operation. A `Lazy` array is computed only when it is read, and a `Strided` one is stored.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.analysis.plan import Plan
from purejaxppo.kernels.compiler.cpu.arrays import Array, Lazy, Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import MutableValue
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import BOOL, Value, where
from purejaxppo.kernels.compiler.program import Block, DeclinedError, Operation, Variable
from purejaxppo.kernels.compiler.rules import RULES, products, reductions, row_sums, sparsity
from purejaxppo.kernels.compiler.rules.elementwise import ELEMENTWISE


class Interpreter:
    """Writes the code of a plan's kernel.

    Attributes:
        env: The array of each variable that has been computed so far.
        sums: Where each sum over the rows is collected. No operation in the kernel reads a sum, so
            these aren't in `env`.
    """

    def __init__(self, tile: Tile, plan: Plan) -> None:
        self.env: dict[Variable, Array] = {}
        self.sums: dict[Variable, row_sums.RowSum] = {}
        self._tile = tile
        self._sum_variables = plan.sums
        self._use_counts = _count_uses(plan.kernel)
        for operation in plan.prologue:
            self._use_counts.update(operation.outputs)  # Every tile reads these again.

    def interpret(self, operations: Sequence[Operation]) -> None:
        """Write the code of each operation, and put its results in `env`."""
        for operation in operations:
            operands = [self._read(variable) for variable in operation.inputs]
            if operation.name == "scan":
                results = self._scan(operation, operands)
            elif operation.name == "while":
                results = self._while(operation, operands)
            elif operation.name == "cond":
                results = self._cond(operation, operands)
            elif operation.outputs[0] in self._sum_variables:
                self.sums[operation.outputs[0]] = self._sum_over_rows(operation, operands)
                results = []
            else:
                results = self._apply_rule(operation, operands)
            for variable, array in zip(self._without_sums(operation.outputs), results, strict=True):
                self._define(variable, array, operation)

    def outputs(self, block: Block) -> list[Array]:
        """The outputs of a block that has been interpreted, except for its sums over the rows."""
        return [self._read(variable) for variable in self._without_sums(block.outputs)]

    def _interpret_block(self, block: Block, inputs: Sequence[Array] = ()) -> list[Array]:
        """Write the code of a loop's body or a branch on these inputs, and return its outputs."""
        self.env.update(zip(block.inputs, inputs, strict=True))
        self.interpret(block.operations)
        return self.outputs(block)

    def _without_sums(self, variables: Sequence[Variable]) -> list[Variable]:
        return [variable for variable in variables if variable not in self._sum_variables]

    def _read(self, variable: Variable) -> Array:
        """The variable's array: the one computed so far, or else that of a constant."""
        if variable in self.env:
            return self.env[variable]
        # It is a small constant, whose numbers are written into the code.
        assert variable.constant is not None
        values = [self._tile.constant(number, variable.dtype) for number in variable.constant.flat]
        return Strided(variable.shape, variable.dtype, values, row_major(variable.shape))

    def _define(self, variable: Variable, array: Array, operation: Operation) -> None:
        """Record `array` as the variable's value, after storing it if it will be read again."""
        tile = self._tile
        assert array.shape == variable.row_shape(tile.rows)
        assert array.dtype == variable.dtype
        may_be_sparse = sparsity.may_be_sparse(operation, array)
        # Each reader of a `Lazy` array computes it anew, so one with several readers is stored.
        if self._use_counts[variable] > 1 or may_be_sparse:
            array = tile.materialise(array)
            array.may_overwrite = False
            if may_be_sparse and not array.in_registers:
                tile.sparse_buffers.add(array.storage)
        self.env[variable] = array

    def _apply_rule(self, operation: Operation, operands: list[Array]) -> list[Array]:
        """Write the code of an operation that is no loop, branch or sum over the rows."""
        tile = self._tile
        out = operation.outputs[0]
        shape = out.row_shape(tile.rows)
        if 0 in shape:  # An empty array needs no code.
            return [
                tile.full(shape, tile.constant(0, output.dtype)) for output in operation.outputs
            ]
        if operation.name in ELEMENTWISE:
            return self._apply_elementwise_rule(operation, operands, shape)
        result = RULES[operation.name](tile, out, *operands, **operation.params)
        if isinstance(result, products.Product):
            result = products.evaluate(tile, result)
        return [result]

    def _apply_elementwise_rule(
        self, operation: Operation, operands: list[Array], shape: tuple[int, ...]
    ) -> list[Array]:
        """Apply the operation's rule to each element, and return an array for each output."""
        if operation.name == "bitcast_convert_type" and operands[0].shape != shape:
            raise DeclinedError("a bitcast between widths has no rule")
        rule = partial(RULES[operation.name], **operation.params)
        if len(operation.outputs) == 1:
            return [self._tile.map(rule, operands, shape, operation.outputs[0].dtype)]
        results = []
        for i, output in enumerate(operation.outputs):
            results.append(self._tile.map(_one_result_of(rule, i), operands, shape, output.dtype))
        return results

    def _sum_over_rows(self, operation: Operation, operands: list[Array]) -> row_sums.RowSum:
        """Write the code that computes each row's share of a sum, and adds the shares up."""
        rule = RULES[operation.name]
        share = rule(self._tile, operation.outputs[0], *operands, **operation.params)
        if isinstance(share, products.Product):
            return row_sums.sum_product_over_rows(self._tile, share)
        return row_sums.sum_over_rows(self._tile, share)

    def _scan(self, operation: Operation, operands: list[Array]) -> list[Array]:
        """Write a `lax.scan` as a loop of fixed length. The carry, `xs` and `ys` are in memory."""
        tile = self._tile
        [body] = operation.bodies
        num_carry = operation.params["num_carry"]
        length = operation.params["length"]
        if length == 0:
            raise DeclinedError("scan has no steps")
        carry = [tile.clone(array) for array in operands[:num_carry]]
        xs = [tile.in_memory(array) for array in operands[num_carry:]]
        ys = self._empty_arrays(self._without_sums(operation.outputs[num_carry:]))

        for iteration in tile.code.loop(length):
            step = length - 1 - iteration if operation.params["reverse"] else iteration
            step_inputs = [x.at(step) for x in xs]
            results = self._interpret_block(body, [*carry, *step_inputs])
            for result, y in zip(results[num_carry:], ys, strict=True):
                tile.copy(result, y.at(step))
            self._assign_carry(carry, results[:num_carry])
        return [*carry, *ys]

    def _while(self, operation: Operation, operands: list[Array]) -> list[Array]:
        """Write a `lax.while_loop`, and return its final carry.

        The loop goes on while the test holds for any row. The other rows keep their carry.
        """
        tile = self._tile
        body, test = operation.bodies
        carry = [tile.clone(array) for array in operands]
        is_any_active = MutableValue(tile.code.constant(True, BOOL, 0))
        with tile.code.do_while(is_any_active.get):
            [is_active] = self._interpret_block(test, carry)
            is_active = tile.materialise(is_active)
            is_any_active.set(reductions.any_element(tile, is_active))
            with tile.code.when(is_any_active.get()):
                new_carry = self._interpret_block(body, carry)
                is_test_batched = len(is_active.shape) > 0
                for i, old in enumerate(carry):
                    if is_test_batched and new_carry[i] is not old:
                        choices = [is_active, new_carry[i], old]
                        new_carry[i] = tile.map(where, choices, old.shape, old.dtype)
                self._assign_carry(carry, new_carry)
        return list(carry)

    def _cond(self, operation: Operation, operands: list[Array]) -> list[Array]:
        """Write a `lax.cond` as one `if` for each branch, and return its results.

        All rows take the same branch. If they might not, `vmap` has made the cond a select.
        """
        tile = self._tile
        chosen = operands[0].read(()).lane(0)
        results = self._empty_arrays(operation.outputs)
        last = len(operation.bodies) - 1
        for i, branch in enumerate(operation.bodies):
            # As in XLA, an index that is out of range takes the last branch.
            is_chosen = chosen.equals(i) if i < last else chosen.astype(np.uint32) >= last
            with tile.code.when(is_chosen):
                for array, result in zip(self._interpret_block(branch), results, strict=True):
                    tile.copy(array, result)
        return list(results)

    def _empty_arrays(self, variables: Sequence[Variable]) -> list[Strided]:
        tile = self._tile
        return [tile.empty(variable.row_shape(tile.rows), variable.dtype) for variable in variables]

    def _assign_carry(self, carry: list[Strided], new_carry: list[Array]) -> None:
        """Overwrite all arrays of the carry as if at once, as `a, b = b, a` does in Python."""
        carry_buffers = {array.storage for array in carry}
        assignments = []
        for target, source in zip(carry, new_carry, strict=True):
            if source is target:
                continue
            if _reads_any(source, carry_buffers):
                source = self._tile.clone(source)
            assignments.append((source, target))
        for source, target in assignments:
            self._tile.copy(source, target)


def _count_uses(block: Block) -> Counter[Variable]:
    """How often each variable is read. Only the difference between once and more often matters."""
    counts: Counter[Variable] = Counter()
    defined_here = set(block.inputs)
    reads = list(block.outputs)
    for operation in block.operations:
        defined_here.update(operation.outputs)
        reads += operation.inputs
        for body in operation.bodies:
            counts.update(_count_uses(body))
    for variable in reads:
        # A loop's body reads a variable from outside it in every step, so that counts as two.
        counts[variable] += 1 if variable in defined_here else 2
    return counts


def _one_result_of(rule: Callable[..., Sequence[Value]], i: int) -> Callable[..., Value]:
    """For a rule with several results, a function that gives only result number `i`."""
    return lambda *elements: rule(*elements)[i]


def _reads_any(array: Array, buffers: set[Any]) -> bool:
    """Whether reading the array would load from one of the buffers."""
    if isinstance(array, Lazy):
        return any(_reads_any(operand, buffers) for operand in array.operands)
    return not array.in_registers and array.storage in buffers
