"""Finding each array's axis of rows, and proving that no row reads another.

The caller names some arrays whose first axis holds the rows. From there the axis is followed
through every operation, forwards and backwards, until nothing changes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from purejaxppo.kernels.compiler import rules
from purejaxppo.kernels.compiler.analysis.axes import Labels, labels_of
from purejaxppo.kernels.compiler.program import (
    Block,
    DeclinedError,
    Operation,
    RowAxis,
    Variable,
    loop_parts,
)

_SUMS = ("reduce_sum", "dot_general", "conv_general_dilated")


class _Link(NamedTuple):
    """Arrays whose axes run together. Without `labels`, the operation's rule gives them."""

    operation: Operation
    variables: list[Variable]
    labels: list[Labels] | None = None


def find_rows(block: Block, with_rows: Sequence[Variable]) -> set[Operation]:
    """Set each variable's `row_axis`, and return the operations that sum over the rows."""
    rows = with_rows[0].shape[0]
    if any(x.shape[:1] != (rows,) for x in with_rows):
        raise DeclinedError("its arrays have different numbers of rows")
    links = defaultdict(list)
    for operation in block.walk():
        for link in _links(operation):
            for variable in dict.fromkeys(link.variables):
                links[variable].append(link)

    sums: set[Operation] = set()
    pending = list(with_rows)
    for variable in with_rows:
        variable.row_axis = RowAxis(0)
    while pending:
        known = pending.pop()
        for link in links[known]:
            pending += _follow(link, known, rows, sums)
    for operation in sums:
        if operation.outputs[0].row_axis:
            raise DeclinedError(f"{operation.name} mixes rows")
    return sums


def _follow(link: _Link, known: Variable, rows: int, sums: set[Operation]) -> list[Variable]:
    """Pass the rows of `known` on to the others in `link`, and return those that gained them."""
    operation, found = link.operation, []
    if not operation.bodies and operation.name not in rules.RULES:
        raise DeclinedError(f"{operation.name} has no rule")
    if operation.name in ("reshape", "squeeze"):
        axes = [(x, _after_reshape(known, x.shape, rows)) for x in link.variables]
    else:
        axes = list(_by_label(link, known))
    for variable, row_axis in axes:
        if row_axis is None or variable.row_axis not in (None, row_axis):
            raise DeclinedError(f"{operation.name} mixes rows")
        if variable.row_axis is None:
            variable.row_axis = row_axis
            found.append(variable)
    is_reduced = all(variable not in operation.outputs for variable, _ in axes)
    if is_reduced and not operation.bodies and operation.name != "any_row":
        if operation.name not in _SUMS:
            raise DeclinedError(f"{operation.name} mixes rows")
        sums.add(operation)
    return found


def _by_label(link: _Link, known: Variable) -> Iterator[tuple[Variable, RowAxis | None]]:
    assert known.row_axis
    axis, inner = known.row_axis
    labelled = list(zip(link.variables, link.labels or labels_of(link.operation), strict=True))
    for label in {labels[axis] for variable, labels in labelled if variable is known}:
        if label is None:
            yield known, None
        for variable, labels in labelled:
            if label in labels and variable.shape[labels.index(label)] == known.shape[axis]:
                yield variable, RowAxis(labels.index(label), inner)


def _after_reshape(known: Variable, shape: tuple[int, ...], rows: int) -> RowAxis | None:
    """A reshape keeps the distance in memory from one row to the next."""
    assert known.row_axis
    if known.size == 0:
        return RowAxis(0) if known.row_axis.axis == 0 and known.shape[:1] == shape[:1] else None
    distance = known.row_axis.inner * math.prod(known.shape[known.row_axis.axis + 1 :])
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        if distance % stride == 0 and size * stride % (distance * rows) == 0:
            return RowAxis(axis, distance // stride)
    return None


def _links(operation: Operation) -> Iterator[_Link]:
    def alike(*variables: Variable) -> _Link:
        return _Link(operation, list(variables), [range(len(x.shape)) for x in variables])

    def stacked(whole: Variable, one: Variable) -> _Link:
        axes = range(len(one.shape))
        return _Link(operation, [whole, one], [[None, *axes], axes])

    if not operation.bodies:
        yield _Link(operation, operation.inputs + operation.outputs)
    elif operation.name == "cond":
        yield from map(alike, operation.outputs, *(body.outputs for body in operation.bodies))
    else:
        (start, xs), body = loop_parts(operation), operation.bodies[0]
        yield from map(alike, start, body.inputs, body.outputs, operation.outputs)
        yield from map(stacked, xs, body.inputs[len(start) :])
        yield from map(stacked, operation.outputs[len(start) :], body.outputs[len(start) :])
        if operation.name == "while":  # under `vmap`, its test has the carry's leading axes
            test = operation.bodies[1]
            yield from (
                alike(*pair, *test.outputs) for pair in zip(start, test.inputs, strict=True)
            )
