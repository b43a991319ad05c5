"""For each primitive, which axes of its inputs and outputs run together, as in an einsum.

A rule gives a label to each axis of each input, and then of each output. Axes with one label share
their index. A label that no output has is summed over. None marks an axis along which elements
are moved or mixed, so that it can't hold independent rows.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from purejaxppo.kernels.compiler.program import Operation

Labels = Sequence[Hashable | None]


def labels_of(operation: Operation) -> list[Labels]:
    return _RULES.get(operation.name, _elementwise)(operation)


def _elementwise(operation: Operation) -> list[Labels]:
    return [range(len(x.shape)) for x in operation.inputs + operation.outputs]


def _keeping(is_kept: Callable[[dict[str, Any], int], bool]) -> Callable[..., list[Labels]]:
    """For a primitive that changes some axes, and leaves each where it is."""

    def rule(operation: Operation) -> list[Labels]:
        rank = len(operation.outputs[0].shape)
        labels = [axis if is_kept(operation.params, axis) else None for axis in range(rank)]
        return [labels[: len(x.shape)] for x in operation.inputs + operation.outputs]

    return rule


def _slice(operation: Operation) -> list[Labels]:
    sizes = zip(operation.inputs[0].shape, operation.outputs[0].shape, strict=True)
    labels = [axis if before == after else None for axis, (before, after) in enumerate(sizes)]
    return [labels, labels]


def _key_words(operation: Operation) -> list[Labels]:
    rank = min(len(x.shape) for x in operation.inputs + operation.outputs)
    return [[*range(rank), None][: len(x.shape)] for x in operation.inputs + operation.outputs]


def _broadcast(operation: Operation) -> list[Labels]:
    return [operation.params["broadcast_dimensions"], range(len(operation.outputs[0].shape))]


def _transpose(operation: Operation) -> list[Labels]:
    return [range(len(operation.inputs[0].shape)), operation.params["permutation"]]


def _reduce(operation: Operation) -> list[Labels]:
    axes = range(len(operation.inputs[0].shape))
    return [axes, [axis for axis in axes if axis not in operation.params["axes"]]]


def _dot_general(operation: Operation) -> list[Labels]:
    contracted, batch = operation.params["dimension_numbers"]
    result: list[Any] = [("batch", i) for i in range(len(batch[0]))]
    operands = []
    for side, operand in enumerate(operation.inputs):
        labels: list[Any] = []
        for axis in range(len(operand.shape)):
            if axis in batch[side]:
                labels.append(("batch", list(batch[side]).index(axis)))
            elif axis in contracted[side]:
                labels.append(("contracted", list(contracted[side]).index(axis)))
            else:
                labels.append((side, axis))
                result.append((side, axis))
        operands.append(labels)
    return [*operands, result]


def _convolution(operation: Operation) -> list[Labels]:
    names = [("batch", "input"), ("output", "input"), ("batch", "output")]
    labels: list[Any] = []
    for spec, (first, second) in zip(operation.params["dimension_numbers"], names, strict=True):
        labels.append([{spec[0]: first, spec[1]: second}.get(axis) for axis in range(len(spec))])
    return labels


def _indexing(
    operand: Sequence[int],
    windows: Sequence[int],
    window_axes: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    batching: dict[int, int],
) -> list[Labels]:
    """The labels of an array, of indices into it, and of the windows that those pick out."""
    batch_axes = [axis for axis in range(len(windows)) if axis not in window_axes]
    kept = [axis for axis in range(len(operand)) if axis not in (*dropped, *batching)]
    of_operand: list[Any] = [None] * len(operand)
    of_windows: list[Any] = list(range(len(windows)))
    for axis, index_axis in batching.items():
        of_operand[axis] = batch_axes[index_axis]
    for axis, window_axis in zip(kept, window_axes, strict=True):
        if axis not in indexed and operand[axis] == windows[window_axis]:
            of_operand[axis] = window_axis
        else:
            of_windows[window_axis] = None
    return [of_operand, [*batch_axes, None], of_windows]


def _gather(operation: Operation) -> list[Labels]:
    numbers = operation.params["dimension_numbers"]
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    return _indexing(
        operation.inputs[0].shape,
        operation.outputs[0].shape,
        numbers.offset_dims,
        numbers.collapsed_slice_dims,
        numbers.start_index_map,
        dict(batching),
    )


def _scatter(operation: Operation) -> list[Labels]:
    numbers = operation.params["dimension_numbers"]
    batching = zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    )
    labels = _indexing(
        operation.inputs[0].shape,
        operation.inputs[2].shape,
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        dict(batching),
    )
    return [*labels, labels[0]]


SCATTERS = ("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")
REDUCTIONS = tuple(f"reduce_{name}" for name in ("sum", "prod", "min", "max", "and", "or"))

_RULES: dict[str, Callable[[Operation], list[Labels]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _keeping(lambda params, axis: axis != params["dimension"]),
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "gather": _gather,
    "pad": _keeping(lambda params, axis: not any(params["padding_config"][axis])),
    "random_unwrap": _key_words,
    "random_wrap": _key_words,
    "rev": _keeping(lambda params, axis: axis not in params["dimensions"]),
    "slice": _slice,
    "transpose": _transpose,
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(SCATTERS, _scatter),
}
