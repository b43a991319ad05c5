"""Rules for reductions within a row, such as `x.sum(axis)`. `row_sums.py` sums across the rows.

A *rule* writes the machine code for one kind of JAX operation. The code takes a *tile* of a few
*rows* (environments or samples) at once, with each in one *lane* of a vector, for which a `Value`
stands. `out` has the result's shape and dtype. *Unrolled* code is written out with no loop.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, Strided
from purejaxppo.kernels.compiler.cpu.code import Index, MutableValue
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value, join_vectors, reduce_lanes
from purejaxppo.kernels.compiler.program import Variable
from purejaxppo.kernels.compiler.rules.elementwise import maximum, minimum

_COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "and": operator.and_,
    "max": maximum,
    "min": minimum,
    "or": operator.or_,
    "prod": operator.mul,
    "sum": operator.add,
}


def reduction(kind: str, tile: Tile, out: Variable, x: Array, *, axes: Sequence[int]) -> Array:
    """The rule for `reduce_sum`, `reduce_max` and so on. `kind` is "sum", "max" and so on."""
    return _reduce(kind, tile, x, axes)


def any_row(tile: Tile, out: Variable, flags: Array) -> Array:
    """One flag that says whether any of `flags` is set. `batching.any_row` lets it see one tile."""
    return tile.full((), any_element(tile, flags).splat(tile.lanes))


def any_element(tile: Tile, flags: Array) -> Value:
    """A scalar that says whether any element of `flags` is true, in any row of the tile."""
    all_axes = range(len(flags.shape))
    flag_of_each_row = _reduce("or", tile, flags, all_axes).read(())
    return flag_of_each_row.any()


def _reduce(kind: str, tile: Tile, x: Array, axes: Sequence[int]) -> Array:
    """Write the code that reduces `x` over `axes`, by a `kind` such as "sum". Return the result."""
    axes = sorted(int(axis) for axis in axes)
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    if all(x.shape[axis] == 1 for axis in axes):
        return tile.reshape(x, shape)

    unrolled = tile.should_unroll(math.prod(x.shape), [x])
    if not unrolled:
        x = tile.indexable(x)
    result = tile.empty(shape, x.dtype, in_registers=unrolled or math.prod(shape) == 1)
    reducer = _Reducer(kind, tile, x, axes)
    if unrolled:
        reducer.write_unrolled(result)
    elif len(x.shape) - 1 in axes:
        reducer.write_reducing_last_axis(result)
    else:
        reducer.write_keeping_last_axis(result)
    return result


class _Reducer:
    """Three ways to write one reduction of `x` over `axes`.

    In each, `index` runs over the axes that are kept, and `term` over those that are reduced.
    """

    def __init__(self, kind: str, tile: Tile, x: Array, axes: list[int]) -> None:
        self._kind = kind
        self._tile = tile
        self._x = x
        self._reduced_axes = axes
        self._kept_axes = [axis for axis in range(len(x.shape)) if axis not in axes]
        self._term_shape = tuple(x.shape[axis] for axis in axes)
        self._combine = _COMBINERS[kind]
        self._identity = tile.constant(_identity(kind, x.dtype), x.dtype)

    def write_unrolled(self, result: Strided) -> None:
        """Fill `result`, with every step of the reduction written out."""
        for index in np.ndindex(result.shape):
            values = [self._read(index, term) for term in np.ndindex(self._term_shape)]
            # A sum starts from +0, so that it is +0 even if all terms are −0, as in XLA.
            if self._kind == "sum" or not values:
                values.insert(0, self._identity)
            result.write(index, functools.reduce(self._combine, values))

    def write_reducing_last_axis(self, result: Strided) -> None:
        """Fill `result` with loops, for a reduction whose axes include the last.

        Each result has several partial results, so that no step waits for the one before.
        """
        code = self._tile.code
        combine = self._combine
        length = self._x.shape[-1]
        width = self._tile.chunk_width(length)
        end_of_chunks = length - length % width
        for index in code.indices(result.shape):
            partials = MutableValue(join_vectors([self._identity] * width))
            remainder = MutableValue(self._identity)
            for outer in code.indices(self._term_shape[:-1]):
                for i in code.loop(end_of_chunks, step=width):
                    partials.set(combine(partials.get(), self._read(index, [*outer, i], width)))
                for i in code.loop(length, start=end_of_chunks):
                    remainder.set(combine(remainder.get(), self._read(index, [*outer, i])))
            total = reduce_lanes(partials.get(), self._tile.lanes, combine)
            result.write(index, combine(total, remainder.get()))

    def write_keeping_last_axis(self, result: Strided) -> None:
        """Fill `result` with loops, for a reduction whose axes don't include the last.

        Several neighbouring results are computed at once, in one long vector.
        """
        code = self._tile.code
        length = self._x.shape[-1]
        width = self._tile.chunk_width(length)
        for outer in code.indices(result.shape[:-1]):
            for start in code.chunks(length, width):
                index = [*outer, start]
                totals = MutableValue(join_vectors([self._identity] * width))
                for term in code.indices(self._term_shape):
                    totals.set(self._combine(totals.get(), self._read(index, term, width)))
                result.write(index, totals.get())

    def _read(self, index: Sequence[Index], term: Sequence[Index], count: int = 1) -> Value:
        """The element of `x` at `index` and `term`, or `count` neighbours along its last axis."""
        full_index: list[Index] = [0] * len(self._x.shape)
        for axis, position in zip(self._kept_axes, index, strict=True):
            full_index[axis] = position
        for axis, position in zip(self._reduced_axes, term, strict=True):
            full_index[axis] = position
        return self._x.read(full_index, count)


def _identity(kind: str, dtype: np.dtype) -> Any:
    """The number that a reduction starts from, since combining with it changes nothing."""
    if kind in ("sum", "or"):
        return 0
    if kind == "prod":
        return 1
    if kind == "and":
        return ~dtype.type(0)
    if dtype.kind == "b":
        return kind == "min"
    if dtype.kind == "f":
        return np.inf if kind == "min" else -np.inf
    return np.iinfo(dtype).max if kind == "min" else np.iinfo(dtype).min
