"""For each primitive, which axes of its inputs and outputs correspond, as an einsum would say it.

A rule gives a label to each axis of each input, and then of each output. A matrix product is
"ik,kj->ij" as an einsum, so its labels could be [["i", "k"], ["k", "j"], ["i", "j"]].

- Axes with the same label share their index. If one of them holds the rows, they all do.
- A label that no output has is reduced over.
- None marks an axis along which elements are moved or mixed. It can't hold independent rows.

A primitive that isn't in the table at the end of this file is elementwise.

A *primitive* is one of JAX's basic operations. Each function below is the rule for the primitive of
its name. The *rows* are the environments or samples, which the compiler must keep apart.
"""

from collections.abc import Callable, Hashable, Sequence

from purejaxppo.kernels.compiler.program import Operation

Labels = Sequence[Hashable | None]


def labels_of(operation: Operation) -> list[Labels]:
    """The labels of each of the operation's inputs, and then of each of its outputs."""
    rule = _LABEL_RULES.get(operation.name, _elementwise)
    return rule(operation)


def _elementwise(operation: Operation) -> list[Labels]:
    """Axis i of every array has the label i."""
    return [range(len(variable.shape)) for variable in operation.inputs + operation.outputs]


def _elementwise_except(operation: Operation, changed_axes: Sequence[int]) -> list[Labels]:
    """For a primitive that moves elements along `changed_axes`, and leaves other axes alone."""
    all_labels: list[Labels] = []
    for variable in operation.inputs + operation.outputs:
        axes = range(len(variable.shape))
        all_labels.append([None if axis in changed_axes else axis for axis in axes])
    return all_labels


def _concatenate(operation: Operation) -> list[Labels]:
    """The labels for `concatenate`: the axis along which the arrays are joined has none."""
    return _elementwise_except(operation, [operation.params["dimension"]])


def _rev(operation: Operation) -> list[Labels]:
    """The labels for reversing an array: the reversed axes have none."""
    return _elementwise_except(operation, operation.params["dimensions"])


def _pad(operation: Operation) -> list[Labels]:
    """The labels for `pad`: the padded axes have none."""
    padding = operation.params["padding_config"]
    padded_axes = [axis for axis, amounts in enumerate(padding) if any(amounts)]
    return _elementwise_except(operation, padded_axes)


def _slice(operation: Operation) -> list[Labels]:
    """The labels for `slice`: the axes that get shorter have none."""
    before = operation.inputs[0].shape
    after = operation.outputs[0].shape
    cut_axes = [axis for axis in range(len(before)) if before[axis] != after[axis]]
    return _elementwise_except(operation, cut_axes)


def _wrap_or_unwrap_keys(operation: Operation) -> list[Labels]:
    """The labels for turning keys into pairs of integers, or back. A pair's axis has none."""
    rank_of_keys = min(len(operation.inputs[0].shape), len(operation.outputs[0].shape))
    return _elementwise_except(operation, [rank_of_keys])


def _broadcast(operation: Operation) -> list[Labels]:
    """Each axis of the input is labelled with the axis of the output that it becomes."""
    return [operation.params["broadcast_dimensions"], range(len(operation.outputs[0].shape))]


def _transpose(operation: Operation) -> list[Labels]:
    """Each axis of the output is labelled with the axis of the input that it was."""
    return [range(len(operation.inputs[0].shape)), operation.params["permutation"]]


def _reduce(operation: Operation) -> list[Labels]:
    """The output lacks the labels of the reduced axes."""
    axes = range(len(operation.inputs[0].shape))
    return [axes, [axis for axis in axes if axis not in operation.params["axes"]]]


def _dot_general(operation: Operation) -> list[Labels]:
    """The labels for a matrix product.

    Contracted axes are summed over, batch axes are shared by both operands, and the rest are free.
    The output has the batch axes, then the left operand's free axes, and then the right's.
    """
    contracted, batch = operation.params["dimension_numbers"]
    output_labels: list[Hashable] = [("batch", i) for i in range(len(batch[0]))]
    operand_labels = []
    for side, operand in enumerate(operation.inputs):
        labels: list[Hashable] = []
        for axis in range(len(operand.shape)):
            if axis in batch[side]:
                labels.append(("batch", list(batch[side]).index(axis)))
            elif axis in contracted[side]:
                labels.append(("contracted", list(contracted[side]).index(axis)))
            else:
                labels.append(("free", side, axis))
                output_labels.append(("free", side, axis))
        operand_labels.append(labels)
    return [*operand_labels, output_labels]


def _convolution(operation: Operation) -> list[Labels]:
    """The labels for a convolution. It mixes neighbouring pixels, so height and width have none."""

    def labels_for(axis_order: Sequence[int], first: str, second: str) -> Labels:
        labels: list[str | None] = [None] * len(axis_order)
        labels[axis_order[0]] = first
        labels[axis_order[1]] = second
        return labels

    image_axes, filter_axes, out_axes = operation.params["dimension_numbers"]
    return [
        labels_for(image_axes, "images", "input channels"),
        labels_for(filter_axes, "output channels", "input channels"),
        labels_for(out_axes, "images", "output channels"),
    ]


def _gather(operation: Operation) -> list[Labels]:
    """The labels for `array[indices]`: of the array, the indices, and the slices that are read."""
    numbers = operation.params["dimension_numbers"]
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    return _indexing(
        array_shape=operation.inputs[0].shape,
        windows_shape=operation.outputs[0].shape,
        window_axes=numbers.offset_dims,
        dropped_axes=numbers.collapsed_slice_dims,
        indexed_axes=numbers.start_index_map,
        batching_axes=dict(batching),
    )


def _scatter(operation: Operation) -> list[Labels]:
    """The labels for `array.at[indices]`: of the array, the indices, the updates and the result."""
    numbers = operation.params["dimension_numbers"]
    batching = zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    )
    array_labels, index_labels, window_labels = _indexing(
        array_shape=operation.inputs[0].shape,
        windows_shape=operation.inputs[2].shape,
        window_axes=numbers.update_window_dims,
        dropped_axes=numbers.inserted_window_dims,
        indexed_axes=numbers.scatter_dims_to_operand_dims,
        batching_axes=dict(batching),
    )
    return [array_labels, index_labels, window_labels, array_labels]


def _indexing(
    array_shape: Sequence[int],
    windows_shape: Sequence[int],
    window_axes: Sequence[int],
    dropped_axes: Sequence[int],
    indexed_axes: Sequence[int],
    batching_axes: dict[int, int],
) -> list[Labels]:
    """The labels of an array, of indices [*batch, components] into it, and of the windows.

    A window is a slice of the array that is read or written. Each position in the batch has one
    window, and its components say where that starts. Each label is an axis of the windows.

    Args:
        array_shape: The shape of the array that is indexed.
        windows_shape: The shape of all windows together.
        window_axes: Which of those axes run within one window. The others are the batch.
        dropped_axes: The array's axes from which a window takes one element, and that it lacks.
        indexed_axes: The array's axes that the indices move along.
        batching_axes: For an axis of the array that runs along the batch, that axis of the indices.
    """
    batch_labels = [axis for axis in range(len(windows_shape)) if axis not in window_axes]
    array_labels: list[int | None] = [None] * len(array_shape)
    window_labels: list[int | None] = list(range(len(windows_shape)))
    for axis, index_axis in batching_axes.items():
        array_labels[axis] = batch_labels[index_axis]

    absent_axes = (*dropped_axes, *batching_axes)
    kept_axes = [axis for axis in range(len(array_shape)) if axis not in absent_axes]
    for axis, window_axis in zip(kept_axes, window_axes, strict=True):
        is_taken_whole = (
            axis not in indexed_axes and array_shape[axis] == windows_shape[window_axis]
        )
        if is_taken_whole:
            array_labels[axis] = window_axis
        else:
            window_labels[window_axis] = None
    return [array_labels, [*batch_labels, None], window_labels]


_LABEL_RULES: dict[str, Callable[[Operation], list[Labels]]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "gather": _gather,
    "pad": _pad,
    "random_unwrap": _wrap_or_unwrap_keys,
    "random_wrap": _wrap_or_unwrap_keys,
    "reduce_and": _reduce,
    "reduce_max": _reduce,
    "reduce_min": _reduce,
    "reduce_or": _reduce,
    "reduce_prod": _reduce,
    "reduce_sum": _reduce,
    "rev": _rev,
    "scatter": _scatter,
    "scatter-add": _scatter,
    "scatter-max": _scatter,
    "scatter-min": _scatter,
    "scatter-mul": _scatter,
    "slice": _slice,
    "transpose": _transpose,
}
