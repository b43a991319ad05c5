"""The primitives that only move elements. Most give a view, and write no code."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, Shape, Strided
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import INT64
from purejaxppo.kernels.compiler.program import KEY, DeclinedError, Variable
from purejaxppo.kernels.compiler.rules.sparsity import is_sparse


def broadcast_in_dim(
    tile: Tile, out: Variable, x: Array, *, shape: Shape, broadcast_dimensions: Sequence[int]
) -> Array:
    return tile.computed(x).broadcast(out.shape_of_a_row(tile.rows), broadcast_dimensions)


def reshape(tile: Tile, out: Variable, x: Array, *, new_sizes: Shape) -> Array:
    return tile.reshape(x, out.shape_of_a_row(tile.rows))


def squeeze(tile: Tile, out: Variable, x: Array, *, dimensions: Sequence[int]) -> Array:
    return tile.reshape(x, out.shape_of_a_row(tile.rows))


def transpose(tile: Tile, out: Variable, x: Array, *, permutation: Sequence[int]) -> Array:
    return tile.computed(x).transposed(permutation)


def slice_(
    tile: Tile,
    out: Variable,
    x: Array,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Array:
    return tile.computed(x).window(start_indices, out.shape_of_a_row(tile.rows), strides)


def rev(tile: Tile, out: Variable, x: Array, *, dimensions: Sequence[int]) -> Array:
    starts = [size - 1 if axis in dimensions else 0 for axis, size in enumerate(x.shape)]
    steps = [-1 if axis in dimensions else 1 for axis in range(len(x.shape))]
    return tile.computed(x).window(starts, x.shape, steps)


def concatenate(tile: Tile, out: Variable, *xs: Array, dimension: int) -> Array:
    if len(xs) == 1:
        return xs[0]
    shape = out.shape_of_a_row(tile.rows)
    result = tile.empty(shape, out.dtype, tile.unrolls(int(np.prod(shape)), xs))
    starts = [0] * len(shape)
    for x in xs:
        tile.copy(x, result.window(starts, x.shape))
        starts[dimension] += x.shape[dimension]
    return result


def pad(tile: Tile, out: Variable, x: Array, filler: Array, *, padding_config: Any) -> Array:
    return padded(tile, x, tile.computed(filler), padding_config)


def padded(tile: Tile, x: Array, filler: Strided, config: Sequence[Sequence[int]]) -> Strided:
    """`config` has (before, after, between) for each axis. A negative amount cuts elements off."""
    if not any(map(any, config)):
        return tile.computed(x)
    whole, starts, steps, cuts, shape = [], [], [], [], []
    for size, (before, after, between) in zip(x.shape, config, strict=True):
        spread = size + max(size - 1, 0) * int(between)
        whole.append(spread + max(int(before), 0) + max(int(after), 0))
        starts.append(max(before, 0))
        steps.append(between + 1)
        cuts.append(max(-before, 0))
        shape.append(spread + int(before) + int(after))
    result = tile.empty(tuple(whole), x.dtype, tile.unrolls(int(np.prod(whole)), [x]))
    tile.copy(filler.broadcast(result.shape), result)
    tile.copy(x, result.window(starts, x.shape, steps))
    if isinstance(x, Strided) and is_sparse(tile, x) and not result.in_registers:
        tile.maybe_sparse.add(result.storage)
    return result.window(cuts, tuple(shape))


def iota(tile: Tile, out: Variable, *, dtype: Any, shape: Shape, dimension: int) -> Array:
    shape = out.shape_of_a_row(tile.rows)
    length, counts_rows = shape[dimension], out.row_axis and out.row_axis.axis == dimension
    if out.row_axis and counts_rows and out.row_axis.inner != length:
        raise DeclinedError("iota runs through the rows more than once")
    counts = tile.empty((length,), out.dtype, in_registers=length <= 32)
    for [i] in tile.code.indices((length,), unrolled=counts.in_registers):
        count = tile.constant(i, INT64) if isinstance(i, int) else i.splat(tile.lanes)
        counts.write([i], (tile.row * length + count if counts_rows else count).to(out.dtype))
    return counts.broadcast(shape, [dimension])


def random_wrap(tile: Tile, out: Variable, words: Array, *, impl: Any) -> Array:
    rank, shape = len(words.shape), words.shape[:-1]
    by_word = tile.computed(words).transposed([rank - 1, *range(rank - 1)])
    pair = [by_word.at(0), by_word.at(1)]
    return tile.map(lambda low, high: low.to(KEY) | (high.to(KEY) << 32), pair, shape, KEY)


def random_unwrap(tile: Tile, out: Variable, keys: Array) -> Array:
    column = tile.reshape(keys, (*keys.shape, 1))
    low = tile.map(lambda key: key.to(out.dtype), [column], column.shape, out.dtype)
    high = tile.map(lambda key: (key >> 32).to(out.dtype), [column], column.shape, out.dtype)
    return concatenate(tile, out, low, high, dimension=len(keys.shape))
