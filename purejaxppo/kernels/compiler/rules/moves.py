"""Rules for the primitives that only move or create elements. Most give a view, and write no code.

A primitive's parameters give shapes with all the rows. So a rule asks `out.row_shape` instead.

A *rule* writes the machine code for the JAX operation (*primitive*) of its name. The code takes a
*tile* of a few *rows* (environments or samples) at once, with each in one *lane* of a vector. `out`
has the result's shape and dtype. `tile.materialise` computes an array whose computation was put
off.

As in NumPy, a *view* reads the same storage with other *strides*: the distances from one element to
the next along each axis.
"""

import math
from collections.abc import Sequence
from typing import Any

from purejaxppo.kernels.compiler.cpu.arrays import Array, Shape, Strided
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import INT64, Value
from purejaxppo.kernels.compiler.program import KEY, DeclinedError, Variable
from purejaxppo.kernels.compiler.rules.sparsity import is_sparse

_MAX_IOTA_IN_REGISTERS = 32


def broadcast_in_dim(
    tile: Tile, out: Variable, x: Array, *, shape: Shape, broadcast_dimensions: Sequence[int]
) -> Array:
    """Broadcast `x`, as a view in which each new axis has a stride of 0."""
    return tile.materialise(x).broadcast(out.row_shape(tile.rows), broadcast_dimensions)


def reshape(tile: Tile, out: Variable, x: Array, *, new_sizes: Shape) -> Array:
    """Reshape `x`, as a view if the strides allow it, and otherwise as a copy."""
    return tile.reshape(x, out.row_shape(tile.rows))


def squeeze(tile: Tile, out: Variable, x: Array, *, dimensions: Sequence[int]) -> Array:
    """Drop axes of size 1, by a reshape."""
    return tile.reshape(x, out.row_shape(tile.rows))


def transpose(tile: Tile, out: Variable, x: Array, *, permutation: Sequence[int]) -> Array:
    """Transpose `x`, as a view with the strides in another order."""
    return tile.materialise(x).transpose(permutation)


def slice_(
    tile: Tile,
    out: Variable,
    x: Array,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Array:
    """Slice `x`, as a view that starts at a later element."""
    return tile.materialise(x).window(start_indices, out.row_shape(tile.rows), steps=strides)


def rev(tile: Tile, out: Variable, x: Array, *, dimensions: Sequence[int]) -> Array:
    """Reverse `x`, as a view that starts at the end of each reversed axis, and steps backwards."""
    starts = [0] * len(x.shape)
    steps = [1] * len(x.shape)
    for axis in dimensions:
        starts[axis] = x.shape[axis] - 1
        steps[axis] = -1
    return tile.materialise(x).window(starts, x.shape, steps)


def concatenate(tile: Tile, out: Variable, *pieces: Array, dimension: int) -> Array:
    """Copy each piece into its slice of a new array."""
    if len(pieces) == 1:
        return pieces[0]
    shape = out.row_shape(tile.rows)
    result = tile.empty(shape, out.dtype, in_registers=tile.should_unroll(math.prod(shape), pieces))
    starts = [0] * len(shape)
    for piece in pieces:
        tile.copy(piece, result.window(starts, piece.shape))
        starts[dimension] += piece.shape[dimension]
    return result


def pad(tile: Tile, out: Variable, x: Array, filler: Array, *, padding_config: Any) -> Array:
    """The rule for `lax.pad`. A convolution pads too, so the work is in `pad_array`."""
    return pad_array(tile, x, tile.materialise(filler), padding_config)


def pad_array(tile: Tile, x: Array, filler: Strided, padding: Sequence[Sequence[int]]) -> Strided:
    """Fill a larger array with the scalar `filler`, and copy `x` into it.

    Args:
        padding: For each axis, how many elements go before the first, after the last, and between
            each two. A negative amount before or after cuts elements off.
    """
    if not any(any(amounts) for amounts in padding):
        return tile.materialise(x)

    # The positive amounts make a larger array. The negative ones then take a slice of that.
    padded_shape = []
    x_starts = []
    x_steps = []
    result_shape = []
    result_starts = []
    for size, amounts in zip(x.shape, padding, strict=True):
        before, after, between = (int(amount) for amount in amounts)
        spread_size = size + max(size - 1, 0) * between
        padded_shape.append(max(before, 0) + spread_size + max(after, 0))
        x_starts.append(max(before, 0))
        x_steps.append(between + 1)
        result_shape.append(before + spread_size + after)
        result_starts.append(max(-before, 0))

    in_registers = tile.should_unroll(math.prod(padded_shape), [x])
    padded = tile.empty(tuple(padded_shape), x.dtype, in_registers)
    tile.copy(filler.broadcast(padded.shape), padded)
    tile.copy(x, padded.window(x_starts, x.shape, x_steps))
    if isinstance(x, Strided) and is_sparse(tile, x) and not in_registers:
        tile.sparse_buffers.add(padded.storage)
    return padded.window(result_starts, tuple(result_shape))


def iota(tile: Tile, out: Variable, *, dtype: Any, shape: Shape, dimension: int) -> Array:
    """Count 0, 1, 2, ... along one axis. If the rows lie along it, each lane starts at its row."""
    shape = out.row_shape(tile.rows)
    length = shape[dimension]
    counts_rows = False
    if out.row_axis is not None and out.row_axis.axis == dimension:
        counts_rows = True
        if out.row_axis.inner != length:
            raise DeclinedError("iota runs through the rows more than once")

    counts = tile.empty((length,), out.dtype, in_registers=length <= _MAX_IOTA_IN_REGISTERS)
    for [i] in tile.code.indices((length,), unrolled=counts.in_registers):
        count = tile.constant(i, INT64) if isinstance(i, int) else i.splat(tile.lanes)
        if counts_rows:
            count = tile.row * length + count
        counts.write([i], count.astype(out.dtype))
    return counts.broadcast(shape, [dimension])


def random_wrap(tile: Tile, out: Variable, words: Array, *, impl: Any) -> Array:
    """Make keys from `words` [..., 2]. In a kernel, a key is one integer of 64 bits."""

    def join_words(low: Value, high: Value) -> Value:
        return low.astype(KEY) | (high.astype(KEY) << 32)

    last_axis = len(words.shape) - 1
    by_word = tile.materialise(words).transpose([last_axis, *range(last_axis)])
    return tile.map(join_words, [by_word.at(0), by_word.at(1)], words.shape[:-1], KEY)


def random_unwrap(tile: Tile, out: Variable, keys: Array) -> Array:
    """Split each key into its two words of 32 bits, along a new last axis."""
    column = tile.reshape(keys, (*keys.shape, 1))
    low = tile.map(lambda key: key.astype(out.dtype), [column], column.shape, out.dtype)
    high = tile.map(lambda key: (key >> 32).astype(out.dtype), [column], column.shape, out.dtype)
    return concatenate(tile, out, low, high, dimension=len(keys.shape))
