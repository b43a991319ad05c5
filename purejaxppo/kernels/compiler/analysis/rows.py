"""Finding the axis that holds the rows in each array, and proving that no row reads another.

The caller names some arrays whose first axis holds the rows. From those, the axis is propagated
through every operation, forwards and backwards, until nothing changes. Going backwards matters for
an array such as a loop's initial carry of zeros, which gets its rows from what it is added to.

The *rows* are the environments or samples. An operation *mixes* rows if one row's result depends on
another row. Its axes have *labels*, as in an einsum, and axes with the same label match.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from purejaxppo.kernels.compiler import rules
from purejaxppo.kernels.compiler.analysis.axes import Labels, labels_of
from purejaxppo.kernels.compiler.program import (
    Block,
    DeclinedError,
    Operation,
    RowAxis,
    Variable,
    loop_inputs,
)

# Only these primitives may combine rows, since a sum can be collected one tile at a time.
_SUMMING_PRIMITIVES = ("reduce_sum", "dot_general", "conv_general_dilated")


class _Constraint(NamedTuple):
    """If one of the `variables` has rows along an axis, so have the others along matching axes.

    Attributes:
        operation: The operation that ties them together.
        labels: The labels of each variable's axes, as in `axes.py`. With None, that file has them.
    """

    operation: Operation
    variables: list[Variable]
    labels: list[Labels] | None = None


def find_rows(block: Block, with_rows: Sequence[Variable]) -> set[Operation]:
    """Set each variable's `row_axis`, and return the operations that sum over the rows.

    Args:
        with_rows: Inputs of the block whose first axis holds the rows.

    Raises:
        DeclinedError: If an operation mixes rows in any other way.
    """
    rows = with_rows[0].shape[0]
    if any(variable.shape[:1] != (rows,) for variable in with_rows):
        raise DeclinedError("its arrays have different numbers of rows")
    constraints_on = defaultdict(list)
    for operation in block.walk():
        for constraint in _constraints(operation):
            for variable in set(constraint.variables):
                constraints_on[variable].append(constraint)

    for variable in with_rows:
        variable.row_axis = RowAxis(0)
    summing: set[Operation] = set()
    worklist = list(with_rows)
    while worklist:
        source = worklist.pop()
        for constraint in constraints_on[source]:
            operation = constraint.operation
            row_axes = _implied_row_axes(constraint, source, rows)
            for variable, row_axis in row_axes:
                if variable.row_axis is None:
                    variable.row_axis = row_axis
                    worklist.append(variable)
                elif variable.row_axis != row_axis:
                    raise _mixes_rows_error(operation)
            reaches_output = any(variable in operation.outputs for variable, _ in row_axes)
            if reaches_output or operation.bodies or operation.name == "any_row":
                continue
            if operation.name not in _SUMMING_PRIMITIVES:
                raise _mixes_rows_error(operation)
            summing.add(operation)

    for operation in summing:
        # A sum over all rows that then meets rows again, as in `x - x.sum(0)`, needs two passes.
        if operation.outputs[0].row_axis is not None:
            raise _mixes_rows_error(operation)
    return summing


def _mixes_rows_error(operation: Operation) -> DeclinedError:
    return DeclinedError(f"{operation.name} mixes rows")


def _implied_row_axes(
    constraint: _Constraint, source: Variable, rows: int
) -> list[tuple[Variable, RowAxis]]:
    """Where the constraint's variables must have the rows, given where `source` has them."""
    operation = constraint.operation
    if not operation.bodies and operation.name not in rules.RULES:
        raise DeclinedError(f"{operation.name} has no rule")
    if operation.name not in ("reshape", "squeeze"):
        return _row_axes_by_label(constraint, source)
    row_axes = []
    for variable in constraint.variables:
        row_axis = _row_axis_after_reshape(source, variable.shape, rows)
        if row_axis is None:
            raise _mixes_rows_error(operation)
        row_axes.append((variable, row_axis))
    return row_axes


def _row_axes_by_label(constraint: _Constraint, source: Variable) -> list[tuple[Variable, RowAxis]]:
    """Each variable of the constraint that must have rows, and where it has them.

    The rows lie along every axis that has the same label as they have in `source`.
    """
    assert source.row_axis is not None
    source_axis, inner = source.row_axis
    all_labels = constraint.labels or labels_of(constraint.operation)
    labelled = list(zip(constraint.variables, all_labels, strict=True))
    # One variable may be several operands, as in `x @ x`, and have another label in each.
    row_labels = {labels[source_axis] for variable, labels in labelled if variable is source}
    if None in row_labels:
        raise _mixes_rows_error(constraint.operation)

    row_axes = []
    for label in row_labels:
        for variable, labels in labelled:
            if label not in labels:
                continue
            axis = labels.index(label)
            # An axis of another size has size 1 and is broadcast, so it holds no rows.
            if variable.shape[axis] == source.shape[source_axis]:
                row_axes.append((variable, RowAxis(axis, inner)))
    return row_axes


def _row_axis_after_reshape(source: Variable, shape: tuple[int, ...], rows: int) -> RowAxis | None:
    """Where the rows are once `source` has `shape`, or None if no single axis holds them.

    A reshape moves no element, so the distance in memory from one row to the next stays the same.
    """
    assert source.row_axis is not None
    if source.size == 0:
        keeps_first_axis = source.row_axis.axis == 0 and source.shape[:1] == shape[:1]
        return RowAxis(0) if keeps_first_axis else None
    row_stride = source.row_axis.inner * math.prod(source.shape[source.row_axis.axis + 1 :])
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        stays_within_a_row = row_stride % stride == 0
        spans_all_rows = (size * stride) % (row_stride * rows) == 0
        if stays_within_a_row and spans_all_rows:
            return RowAxis(axis, inner=row_stride // stride)
    return None


def _constraints(operation: Operation) -> list[_Constraint]:
    """The groups of an operation's arrays that must agree on where their rows are.

    A plain operation has one. A loop or a cond has one for each array that it passes on.
    """
    if not operation.bodies:
        return [_Constraint(operation, operation.inputs + operation.outputs)]

    constraints = []
    if operation.name == "cond":
        for i, output in enumerate(operation.outputs):
            branch_outputs = [branch.outputs[i] for branch in operation.bodies]
            constraints.append(_same_axes(operation, [output, *branch_outputs]))
        return constraints

    body = operation.bodies[0]
    init, xs = loop_inputs(operation)
    num_carry = len(init)
    for i in range(num_carry):
        carry = [init[i], body.inputs[i], body.outputs[i], operation.outputs[i]]
        constraints.append(_same_axes(operation, carry))
    for stacked, step in zip(xs, body.inputs[num_carry:], strict=True):
        constraints.append(_stacked_over_steps(operation, stacked, step))
    for stacked, step in zip(operation.outputs[num_carry:], body.outputs[num_carry:], strict=True):
        constraints.append(_stacked_over_steps(operation, stacked, step))
    if operation.name == "while":
        # Under `vmap`, the test's result has the carry's leading axes.
        test = operation.bodies[1]
        for i in range(num_carry):
            constraints.append(_same_axes(operation, [init[i], test.inputs[i], *test.outputs]))
    return constraints


def _same_axes(operation: Operation, variables: list[Variable]) -> _Constraint:
    """A constraint that says that axis i of each variable matches axis i of the others."""
    return _Constraint(operation, variables, [range(len(variable.shape)) for variable in variables])


def _stacked_over_steps(operation: Operation, stacked: Variable, step: Variable) -> _Constraint:
    """A constraint between one step's array in a scan, and that array stacked over all steps.

    `stacked` is [steps, *step.shape]. Steps run in order, so their axis can't hold rows.
    """
    axes = range(len(step.shape))
    return _Constraint(operation, [stacked, step], [[None, *axes], axes])
