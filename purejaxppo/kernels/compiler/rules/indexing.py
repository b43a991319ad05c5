"""Rules for `gather` and `scatter`, the primitives behind `x[indices]` and `x.at[indices]`.

Both take indices of shape [*batch, components]. Each position in the batch has one vector of
components, which says where a window into the array starts. In `table[rows]`, for example, the
batch is the shape of `rows`, there is one component, and a window is one row of the table.

Each lane may have other indices. No access can leave the array, since every index is clipped first.

A *rule* writes the machine code for one of JAX's basic operations. The code takes a *tile* of a few
environments or samples at once, with each in one *lane* of a vector, for which a `Value` stands.
`out` has the result's shape and dtype. *Unrolled* code is written out element by element, with no
loop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, Shape, Strided
from purejaxppo.kernels.compiler.cpu.code import Index
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.transposition import load_rows
from purejaxppo.kernels.compiler.cpu.values import BOOL, INT64, Value, clip, where
from purejaxppo.kernels.compiler.program import DeclinedError, Variable


class _Window(NamedTuple):
    """The window that one vector of indices picks out, in each lane.

    Attributes:
        view: The window itself if `distance` is a constant. Otherwise, the window at index 0.
        distance: How far each lane's own window is from the one at index 0, in the buffer.
        is_in_bounds: The lanes whose indices needed no clipping.
    """

    tile: Tile
    view: Strided
    distance: Value
    is_in_bounds: Value

    @property
    def is_static(self) -> bool:
        """Whether its position is known now, and so is the same in every lane."""
        return self.distance.constant is not None

    def read(self, index: Sequence[Index]) -> Value:
        """The element at `index` within each lane's own window."""
        if self.is_static:
            return self.view.read(index)
        return self.view.storage.gather(self.lane_offsets(self.view.offset_of(index)))

    def write(self, index: Sequence[Index], value: Value) -> None:
        """Set the element at `index` within each lane's own window."""
        if self.is_static:
            self.view.write(index, value)
        else:
            self.view.storage.scatter(self.lane_offsets(self.view.offset_of(index)), value)

    def lane_offsets(self, offset: Index) -> Value:
        """For an offset into `view`, the matching offset in each lane's own window."""
        return self.distance + self.tile.code.index(offset).splat(self.tile.lanes)


class _WindowLayout(NamedTuple):
    """How indices pick windows out of an array. It is what JAX's `dimension_numbers` say.

    Attributes:
        indexed_axes: For each component of the indices, the array's axis that it moves along.
        batching_axes: Pairs of an axis of the array and the axis of the batch that it runs along.
            `vmap` makes these.
        window_axes: The array's axes that a window has too.
        window_shape: The window's size along those axes.
    """

    indexed_axes: Sequence[int]
    batching_axes: list[tuple[int, int]]
    window_axes: list[int]
    window_shape: Shape

    def locate(self, tile: Tile, array: Strided, indices: Array, batch: Sequence[Index]) -> _Window:
        """The window of `array` that `indices[batch]` picks out."""
        distance = tile.constant(0, INT64)
        is_in_bounds = tile.constant(True, BOOL)
        for component, axis in enumerate(self.indexed_axes):
            size = 1
            if axis in self.window_axes:
                size = self.window_shape[self.window_axes.index(axis)]
            start = indices.read([*batch, component])
            last_start = min(array.shape[axis] - size, np.iinfo(start.dtype).max)
            clipped = clip(start, 0, last_start)
            is_in_bounds &= clipped.equals(start)
            distance += clipped.astype(INT64) * array.strides[axis]

        shift: Any = 0
        for axis, batch_axis in self.batching_axes:
            shift = shift + batch[batch_axis] * array.strides[axis]
        if distance.constant is not None:
            shift = shift + int(distance.constant)
        elif array.lanes > 0:
            # An element holds one number for each lane, and each lane must find its own.
            distance += tile.code.lane_numbers(INT64, tile.lanes)
        strides = [array.strides[axis] for axis in self.window_axes]
        return _Window(tile, array.view(self.window_shape, strides, shift), distance, is_in_bounds)


def gather(
    tile: Tile,
    out: Variable,
    x: Array,
    indices: Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any = None,
) -> Array:
    """Copy the window of `x` at each vector of `indices` into the result."""
    numbers = dimension_numbers
    shape = out.row_shape(tile.rows)
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    dropped_axes = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    layout = _WindowLayout(
        indexed_axes=numbers.start_index_map,
        batching_axes=list(batching),
        window_axes=[axis for axis in range(len(x.shape)) if axis not in dropped_axes],
        window_shape=tuple(shape[axis] for axis in numbers.offset_dims),
    )
    _check_mode(mode)
    # XLA clips an index that was promised to be in bounds and isn't, so this rule does too.
    fills_out_of_bounds = mode.name == "FILL_OR_DROP"
    if fills_out_of_bounds and out.is_key:
        raise DeclinedError("a gather that fills in keys has no rule")

    # Registers can only be indexed by constants.
    unrolled = _is_constant(indices) and tile.should_unroll(math.prod(shape), [x, indices])
    if unrolled:
        x = tile.materialise(x)
    else:
        x = tile.in_memory(x)
        indices = tile.indexable(indices)
    result = tile.empty(shape, out.dtype, in_registers=unrolled)
    result_by_batch = _window_axes_last(result, numbers.offset_dims)

    for batch in tile.code.indices(indices.shape[:-1], unrolled):
        window = layout.locate(tile, x, indices, batch)
        target = result_by_batch.at(*batch)
        flat_target = target.try_reshape((target.size,))
        if _is_row_of_table(window) and flat_target is not None and not fills_out_of_bounds:
            # This is how a minibatch is read. Each lane loads neighbouring numbers together.
            load_rows(tile, x.storage, window.lane_offsets(window.view.offset), flat_target)
            continue
        for index in tile.code.indices(layout.window_shape, unrolled):
            value = window.read(index)
            if fills_out_of_bounds:
                value = where(window.is_in_bounds, value, fill_value)
            target.write(index, value)
    return result


def scatter(
    combine: Callable[[Value, Value], Value] | None,
    tile: Tile,
    out: Variable,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any = None,
    update_consts: Any = (),
) -> Array:
    """`x`, with an update applied to the window at each vector of `indices`, in order.

    An element becomes `combine(element, update)`. If `combine` is None, the update replaces it.
    """
    if combine is None and update_jaxpr is not None:
        raise DeclinedError("scatter with a function of its own has no rule")
    numbers = dimension_numbers
    batching = zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    )
    dropped_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    layout = _WindowLayout(
        indexed_axes=numbers.scatter_dims_to_operand_dims,
        batching_axes=list(batching),
        window_axes=[axis for axis in range(len(x.shape)) if axis not in dropped_axes],
        window_shape=tuple(updates.shape[axis] for axis in numbers.update_window_dims),
    )
    _check_mode(mode)
    # XLA drops an update that was promised to be in bounds and isn't, so this rule does too.
    drops_out_of_bounds = mode.name != "CLIP"

    size = max(math.prod(x.shape), math.prod(updates.shape))
    unrolled = _is_constant(indices) and tile.should_unroll(size, [x, indices, updates])
    if isinstance(x, Strided) and x.may_overwrite:
        result = x
    else:
        result = tile.clone(x, in_registers=unrolled)
    if not unrolled:
        indices = tile.indexable(indices)
        updates = tile.indexable(updates)
    updates_by_batch = _window_axes_last(tile.materialise(updates), numbers.update_window_dims)

    for batch in tile.code.indices(indices.shape[:-1], unrolled):
        window = layout.locate(tile, result, indices, batch)
        for index in tile.code.indices(layout.window_shape, unrolled):
            old = window.read(index)
            new = updates_by_batch.read([*batch, *index])
            if combine is not None:
                new = combine(old, new)
            if drops_out_of_bounds:
                new = where(window.is_in_bounds, new, old)
            window.write(index, new)
    # So a chain of scatters copies the array only once.
    result.may_overwrite = not result.in_registers
    return result


def _is_row_of_table(window: _Window) -> bool:
    """Whether each lane's window is consecutive numbers of an array that all rows share."""
    if window.is_static or not window.view.is_uniform:
        return False
    flat = window.view.try_reshape((window.view.size,))
    return flat is not None and flat.strides == (1,)


def _window_axes_last(array: Strided, window_axes: Sequence[int]) -> Strided:
    """The array transposed to [*batch, *window]."""
    batch_axes = [axis for axis in range(len(array.shape)) if axis not in window_axes]
    return array.transpose([*batch_axes, *window_axes])


def _is_constant(array: Array) -> bool:
    """Whether every element of the array is known while compiling."""
    if not (isinstance(array, Strided) and array.in_registers):
        return False
    return all(array.read(index).constant is not None for index in np.ndindex(array.shape))


def _check_mode(mode: Any) -> None:
    """Raise `DeclinedError` unless we support this way of treating an index out of bounds."""
    if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise DeclinedError(f"indexing in the mode {mode.name} has no rule")
