"""Gathers and scatters. No index can reach outside its array, since each is clipped first."""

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


class _Windows(NamedTuple):
    """How indices [*batch, components] pick windows out of an array."""

    indexed: Sequence[int]  # the array's axis for each component
    batching: dict[int, int]  # the array's axes that run along an axis of the batch
    kept: list[int]  # the array's axes that a window has
    shape: Shape  # of a window

    def locate(
        self, tile: Tile, array: Strided, indices: Array, batch: Sequence[Index]
    ) -> tuple[Strided, Value, Value]:
        """The window at index 0, each lane's distance from it, and whether that is in bounds."""
        distance, is_inside = tile.constant(0, INT64), tile.constant(True, BOOL)
        for component, axis in enumerate(self.indexed):
            size = self.shape[self.kept.index(axis)] if axis in self.kept else 1
            start = indices.read([*batch, component])
            clipped = clip(start, 0, min(array.shape[axis] - size, np.iinfo(start.dtype).max))
            is_inside &= clipped.equals(start)
            distance += clipped.to(INT64) * array.strides[axis]
        shift: Any = 0
        for axis, batch_axis in self.batching.items():
            shift = shift + batch[batch_axis] * array.strides[axis]
        if distance.constant is not None:
            shift = shift + int(distance.constant)
        elif array.lanes:
            distance += tile.code.lane_numbers(INT64, tile.lanes)
        window = array.view(self.shape, [array.strides[axis] for axis in self.kept], shift)
        return window, distance, is_inside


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
    numbers, shape = dimension_numbers, out.shape_of_a_row(tile.rows)
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = _Windows(
        numbers.start_index_map,
        dict(batching),
        [axis for axis in range(len(x.shape)) if axis not in dropped],
        tuple(shape[axis] for axis in numbers.offset_dims),
    )
    fills = _drops_out_of_bounds(mode, also_if_promised=False)
    if fills and out.is_key:
        raise DeclinedError("a gather that fills in keys has no rule")
    is_static = _is_constant(indices)
    unrolled = is_static and tile.unrolls(math.prod(shape), [x, indices])
    x = tile.computed(x) if unrolled else tile.in_memory(x)
    indices = indices if unrolled else tile.for_loops(indices)
    result = tile.empty(shape, out.dtype, in_registers=unrolled)
    by_batch = _batch_first(result, numbers.offset_dims)

    for batch in tile.code.indices(indices.shape[:-1], unrolled):
        window, distance, is_inside = windows.locate(tile, x, indices, batch)
        target = by_batch.at(*batch)
        flat, flat_target = window.reshaped((window.size,)), target.reshaped((window.size,))
        is_row = x.is_shared and flat and flat.strides == (1,) and distance.constant is None
        if is_row and flat_target and not fills:
            load_rows(tile, x.storage, _offsets(tile, window, distance, None), flat_target)
            continue
        for index in tile.code.indices(window.shape, unrolled):
            value = _read(tile, window, distance, index)
            target.write(index, where(is_inside, value, fill_value) if fills else value)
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
    """Without `combine`, an update replaces the element. Updates are made in order."""
    if combine is None and update_jaxpr is not None:
        raise DeclinedError("scatter with a function of its own has no rule")
    numbers = dimension_numbers
    batching = zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    )
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = _Windows(
        numbers.scatter_dims_to_operand_dims,
        dict(batching),
        [axis for axis in range(len(x.shape)) if axis not in dropped],
        tuple(updates.shape[axis] for axis in numbers.update_window_dims),
    )
    drops = _drops_out_of_bounds(mode, also_if_promised=True)
    work = max(math.prod(x.shape), math.prod(updates.shape))
    unrolled = _is_constant(indices) and tile.unrolls(work, [x, indices, updates])
    result = x if isinstance(x, Strided) and x.is_private else tile.duplicate(x, unrolled)
    if not unrolled:
        indices, updates = tile.for_loops(indices), tile.for_loops(updates)
    by_batch = _batch_first(tile.computed(updates), numbers.update_window_dims)

    for batch in tile.code.indices(indices.shape[:-1], unrolled):
        window, distance, is_inside = windows.locate(tile, result, indices, batch)
        for index in tile.code.indices(window.shape, unrolled):
            old, new = _read(tile, window, distance, index), by_batch.read([*batch, *index])
            new = combine(old, new) if combine else new
            new = where(is_inside, new, old) if drops else new
            if distance.constant is None:
                result.storage.scatter(_offsets(tile, window, distance, index), new)
            else:
                window.write(index, new)
    result.is_private = not result.in_registers
    return result


def _read(tile: Tile, window: Strided, distance: Value, index: Sequence[Index]) -> Value:
    if distance.constant is not None:
        return window.read(index)
    return window.storage.gather(_offsets(tile, window, distance, index))


def _offsets(tile: Tile, window: Strided, distance: Value, index: Sequence[Index] | None) -> Value:
    place = window.offset if index is None else window.place(index)
    return distance + tile.code.index(place).splat(tile.lanes)


def _batch_first(x: Strided, window_axes: Sequence[int]) -> Strided:
    batch_axes = [axis for axis in range(len(x.shape)) if axis not in window_axes]
    return x.transposed([*batch_axes, *window_axes])


def _is_constant(x: Array) -> bool:
    if not (isinstance(x, Strided) and x.in_registers):
        return False
    return all(x.read(index).constant is not None for index in np.ndindex(x.shape))


def _drops_out_of_bounds(mode: Any, also_if_promised: bool) -> bool:
    """XLA clips a gather's broken promise, and drops a scatter's."""
    if mode.name not in ("CLIP", "FILL_OR_DROP", "PROMISE_IN_BOUNDS"):
        raise DeclinedError(f"indexing in the mode {mode.name} has no rule")
    return mode.name == "FILL_OR_DROP" or (also_if_promised and mode.name == "PROMISE_IN_BOUNDS")
