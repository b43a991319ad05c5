"""Splitting a function into what JAX computes before the kernel, the kernel, and what comes after.

Before it comes all that is the same for every row and every step of a loop, such as a transposed
weight. After it comes all that reads a sum over the rows, such as a gradient's norm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from purejaxppo.kernels.compiler import rules
from purejaxppo.kernels.compiler.analysis.rows import find_rows
from purejaxppo.kernels.compiler.program import (
    Block,
    DeclinedError,
    Operation,
    Variable,
    loop_parts,
)

LONG_FUNCTION = 3000  # operations
_VIEWS = ("broadcast_in_dim", "slice", "squeeze", "transpose", "rev")
_LINEAR = (*_VIEWS, "reshape", "concatenate", "reduce_sum", "neg", "add", "add_any", "alias")
# An array without rows is computed again for each tile, which only pays for a small one.
_LARGEST_REPEATED = 4096


@dataclass
class Plan:
    """The kernel's inputs are its arguments. Its outputs are arrays of rows, or `sums`."""

    rows: int
    largest_unrolled: int  # elements of an array that may be written out one by one
    inputs: list[Variable]
    before: Block
    prologue: int  # how many of the kernel's operations run once, ahead of its first tile
    kernel: Block
    after: Block
    sums: set[Variable]


def make_plan(function: Block, with_rows: Sequence[Variable]) -> Plan:
    summing = find_rows(function, with_rows)
    # Unrolling takes long to compile. It pays in a simulator, whose thousands of operations mostly
    # move a few numbers about.
    largest_unrolled = 512 if len(list(function.walk())) > LONG_FUNCTION else 24
    splitter = _Splitter(summing, largest_unrolled)
    splitter.mark_readers_of_sums(function)
    operations = splitter.split(function, is_in_loop=False)

    after = Block([], splitter.after, function.outputs)
    read_after = after.prune()
    results = [x for x in splitter.in_kernel if x in read_after]
    kernel = Block([], splitter.prologue + operations, results)
    arguments = kernel.prune()
    # The order is that of the function, so that one function always gives the same code.
    candidates = dict.fromkeys(function.inputs)
    for operation in function.walk():
        candidates.update(dict.fromkeys(operation.inputs + operation.outputs))
        for body in operation.bodies:
            candidates.update(dict.fromkeys(body.outputs))
    kernel.inputs = [x for x in candidates if x in arguments and not splitter.is_small_constant(x)]

    outside = [*kernel.inputs, *read_after.difference(results)]
    before = Block(function.inputs, splitter.before, outside)
    before.prune()
    sums = {operation.outputs[0] for operation in summing}
    prologue = len(set(splitter.prologue).intersection(kernel.operations))
    return Plan(
        with_rows[0].shape[0],
        largest_unrolled,
        function.inputs,
        before,
        prologue,
        kernel,
        after,
        sums,
    )


class _Splitter:
    def __init__(self, summing: set[Operation], largest_unrolled: int) -> None:
        self.before: list[Operation] = []
        self.prologue: list[Operation] = []
        self.after: list[Operation] = []
        self.in_kernel: dict[Variable, None] = {}  # an ordered set of what JAX doesn't have
        self._summing, self._largest_unrolled = summing, largest_unrolled
        self._summed = {operation.outputs[0] for operation in summing}  # and all that reads those
        self._foldable: set[Variable] = set()  # computed from small constants alone
        self._views: set[Variable] = set()

    def is_small_constant(self, x: Variable) -> bool:
        """These are written into the code, where they fold."""
        return x.constant is not None and not x.row_axis and x.size <= self._largest_unrolled

    def mark_readers_of_sums(self, block: Block) -> None:
        for operation in block.operations:
            if operation.name == "scan" and _has_rows(operation):
                (start, _), [body] = loop_parts(operation), operation.bodies
                self.mark_readers_of_sums(body)
                for i in range(len(start)):
                    if body.outputs[i] in self._summed:
                        self._summed.update([body.inputs[i], operation.outputs[i]])
                self.mark_readers_of_sums(body)
            elif not self._summed.isdisjoint(operation.inputs):
                self._summed.update(operation.outputs)

    def split(self, block: Block, is_in_loop: bool) -> list[Operation]:
        """The block's operations that run in the kernel. The others go `before` or `after`."""
        kept = []
        for operation in block.operations:
            reads_kernel = any(x in self.in_kernel for x in operation.inputs)
            if operation.bodies and _has_rows(operation):
                kept.append(self._control_flow(operation))
            elif not self._summed.isdisjoint(operation.inputs):
                varies = any(
                    x in self.in_kernel and x not in self._summed for x in operation.inputs
                )
                if _has_rows(operation) or varies:
                    raise DeclinedError(f"{operation.name} reads a sum over all rows")
                self.after.append(operation)
            elif operation.bodies and reads_kernel:
                kept.append(self._control_flow(operation))
            elif reads_kernel or _has_rows(operation):
                _check(operation, is_sum=operation in self._summing)
                self.in_kernel.update(dict.fromkeys(operation.outputs))
                kept.append(operation)
            elif operation.name == "while" and is_in_loop:
                raise DeclinedError("a while loop might not end if it ran ahead of the kernel")
            else:
                self.before.append(operation)
                if self._is_free(operation):
                    self.prologue.append(operation)
        return kept

    def _is_free(self, operation: Operation) -> bool:
        """Whether the kernel repeats it in less time than JAX would take to pass its result."""
        if operation.bodies or rules.objection(operation):
            return False
        is_small = operation.outputs[0].size <= self._largest_unrolled
        if is_small and all(
            x in self._foldable or self.is_small_constant(x) for x in operation.inputs
        ):
            self._foldable.update(operation.outputs)
            return True
        if operation.name == "reshape":
            [x], [y] = operation.inputs, operation.outputs
            needs_no_copy = x not in self._views or len(x.shape) <= 1
            is_view = needs_no_copy or _long_axes(x) == _long_axes(y)
        else:
            is_view = operation.name in _VIEWS
        if is_view:
            self._views.update(operation.outputs)
        return is_view or all(x.size == 1 for x in operation.inputs + operation.outputs)

    def _control_flow(self, operation: Operation) -> Operation:
        inputs = operation.inputs[:1]
        if operation.name != "cond":
            start, xs = loop_parts(operation)
            inputs = start + xs
        inner = Operation(
            operation.name,
            inputs,
            list(operation.outputs),
            dict(operation.params),
            operation.in_jax,
        )
        for body in operation.bodies:
            inner.bodies.append(Block(list(body.inputs), body.operations, list(body.outputs)))
            self.in_kernel.update(dict.fromkeys(x for x in body.inputs if x not in self._summed))
        if operation.name == "scan":
            self._split_scan(inner)
        else:
            for body in inner.bodies:
                if self._summing & {*body.walk()} or self._summed & {*operation.inputs}:
                    raise DeclinedError(f"{operation.name} holds a sum over all rows")
                body.operations = self.split(body, is_in_loop=True)
        if not self._summed.isdisjoint(inner.inputs):
            raise DeclinedError(f"{operation.name} reads a sum over all rows")
        _check(inner, is_sum=False)
        self.in_kernel.update(dict.fromkeys(inner.outputs))
        return inner

    def _split_scan(self, scan: Operation) -> None:
        """A carry that only adds up sums leaves the loop, as a recurrent layer's gradient does.

        The kernel sums over the steps as well as the rows, so the addition happens once, after it.
        """
        [body], carried = scan.bodies, scan.params["carried"]
        totals = [i for i in range(carried) if body.outputs[i] in self._summed]
        self.after += [_alias(scan.inputs[i], body.inputs[i]) for i in totals]
        first = len(self.after)
        body.operations = self.split(body, is_in_loop=True)
        sums = [x.outputs[0] for x in body.walk() if x in self._summing]
        _check_totals(self.after[first:], sums, {body.inputs[i]: body.outputs[i] for i in totals})
        for i in reversed(totals):
            self.after.append(_alias(body.outputs.pop(i), scan.outputs.pop(i)))
            del scan.inputs[i], body.inputs[i]
        carried = scan.params["carried"] = carried - len(totals)

        for i in reversed(range(carried, len(scan.outputs))):
            if body.outputs[i] not in self.in_kernel and body.outputs[i] not in self._summed:
                self.before.append(_alias(body.outputs.pop(i), scan.outputs.pop(i)))
        if not self._summed.isdisjoint(body.outputs):
            raise DeclinedError("scan gives a sum over all rows for each step")
        # The sums count as outputs, so that they are kept, and the rule leaves them alone.
        scan.outputs += sums
        body.outputs += sums
        scan.params["sums"] = len(sums)


def _check_totals(
    operations: list[Operation], sums: list[Variable], totals: dict[Variable, Variable]
) -> None:
    """Each step must take `total` to `total + a linear function of this step's sums`."""
    holds: dict[Variable, list[Variable]] = {x: [] for x in sums} | {x: [x] for x in totals}
    for operation in operations:
        terms = operation.inputs
        if operation.name == "pad" and terms[1].constant == 0:
            terms = terms[:1]
        elif operation.name not in _LINEAR:
            terms = []
        if not terms or not all(x in holds for x in terms):
            raise DeclinedError(f"{operation.name} reads a sum over all rows inside a scan")
        held = []
        for x in terms:
            held += holds[x]
        if held and operation.name not in ("add", "add_any", "alias"):
            raise DeclinedError(f"{operation.name} changes a running sum inside a scan")
        holds[operation.outputs[0]] = held
    for before, after in totals.items():
        if holds.get(after) != [before]:
            raise DeclinedError("scan carries a sum over all rows from one step to the next")


def _check(operation: Operation, is_sum: bool) -> None:
    if objection := rules.objection(operation):
        raise DeclinedError(objection)
    if is_sum and operation.outputs[0].dtype != "float32":
        raise DeclinedError(f"{operation.name} sums {operation.outputs[0].dtype} over all rows")
    is_computed = not (is_sum or operation.bodies or operation.name in (*_VIEWS, "reshape"))
    is_large = any(x.size > _LARGEST_REPEATED and not x.row_axis for x in operation.outputs)
    if is_computed and is_large:
        raise DeclinedError(f"{operation.name} makes a large array that has no rows")


def _has_rows(operation: Operation) -> bool:
    if any(x.row_axis for x in operation.inputs + operation.outputs):
        return True
    return any(any(map(_has_rows, body.operations)) for body in operation.bodies)


def _long_axes(x: Variable) -> list[int]:
    return [size for size in x.shape if size != 1]


def _alias(source: Variable, target: Variable) -> Operation:
    def broadcast(x: Any) -> list[Any]:
        return [jnp.broadcast_to(x, target.shape)]

    return Operation("alias", [source], [target], {}, broadcast)
