"""Reading and writing a large array on the devices a piece at a time, in little memory.

An array's first axis has a slot for each member, and perhaps spare ones. A row is one slot's part
of the array, and a shard is the part on one device. To donate an array lets JAX reuse its memory,
so the array can't be read afterwards.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.runs.large_arrays import LargeArray, Piece, RowReader

_PIECE_BYTES = 2**22


def reader(array: jax.Array, members: int) -> LargeArray:
    """A `LargeArray` that reads the first `members` rows of `array` [slots, ...] when it is used.

    Each row must lie whole on one of this process's devices, and `array` must not have been
    donated by then.
    """
    readers: dict[int, RowReader] = {}
    for shard in array.addressable_shards:
        for row_in_shard, slot in enumerate(_slots_of(shard, array)):
            readers[slot] = partial(_read_row, shard.data, row_in_shard)
    return LargeArray([readers[member] for member in range(members)], array.shape[1:], array.dtype)


def overwritten(array: jax.Array, rows: Mapping[int, RowReader]) -> jax.Array:
    """`array` [slots, ...] with new `rows`, by slot. It is donated, so it can't be used again."""
    shards = []
    for shard in array.addressable_shards:
        data = shard.data
        for row_in_shard, slot in enumerate(_slots_of(shard, array)):
            if slot in rows:
                data = _write_row(data, row_in_shard, rows[slot])
        shards.append(data)
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Zeros with this shape, dtype and sharding, made on the devices without a copy on the host."""
    make_zeros = _zeros_program(like.sharding)
    return make_zeros(like.shape, like.dtype)


@cache
def _zeros_program(sharding: jax.sharding.Sharding) -> Any:
    return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=sharding)


def _slots_of(shard: jax.Shard, array: jax.Array) -> range:
    """The indices along the array's first axis that this shard holds."""
    return range(array.shape[0])[shard.index[0]]


def _read_row(data: jax.Array, row: int) -> Iterator[Piece]:
    """Yield a row in pieces, cut along its longest axis. Equal shapes need one compilation."""
    row_shape = data.shape[1:]
    axis = int(np.argmax(row_shape))
    row_length = row_shape[axis]
    row_bytes = math.prod(row_shape) * data.dtype.itemsize
    piece_count = math.ceil(row_bytes / _PIECE_BYTES)
    piece_length = math.ceil(row_length / piece_count)
    piece_shape = list(row_shape)
    piece_shape[axis] = piece_length

    for offset in range(0, row_length, piece_length):
        start = [0] * len(row_shape)
        # The last piece is moved back to stay within the row, so it may overlap the one before.
        start[axis] = min(offset, row_length - piece_length)
        values, first_slice, is_constant = _take_piece(data, row, start, tuple(piece_shape), axis)
        # A piece that only repeats its first slice needn't be copied to the host in full.
        yield Piece(start, piece_shape, np.asarray(first_slice if is_constant else values))


@partial(jax.jit, static_argnames=("shape", "axis"))
def _take_piece(
    data: jax.Array, row: int, start: list[int], shape: tuple[int, ...], axis: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A piece, its first slice along `axis`, and whether all of its slices equal that one."""
    values = jax.lax.dynamic_slice(data, [row, *start], (1, *shape))[0]
    first_slice = jax.lax.slice_in_dim(values, 0, 1, axis=axis)
    # Bits are compared, since as floats −0.0 equals 0.0 and NaN equals nothing.
    bits = f"uint{8 * values.dtype.itemsize}"
    is_constant = jnp.all(values.view(bits) == jnp.broadcast_to(first_slice, shape).view(bits))
    return values, first_slice, is_constant


def _write_row(data: jax.Array, row: int, read_pieces: RowReader) -> jax.Array:
    """Return `data` with one row replaced by the pieces that `read_pieces` yields."""
    for piece in read_pieces():
        # A single value is broadcast on the device, which saves copying a whole piece there.
        values = piece.values if piece.values.size == 1 else piece.padded_values()
        values = values.astype(data.dtype, copy=False)
        data = _put_piece(data, row, list(piece.start), tuple(piece.shape), values)
        data.block_until_ready()  # Without this wait, pieces would pile up in the device's queue.
    return data


@partial(jax.jit, static_argnames="shape", donate_argnames="data")
def _put_piece(
    data: jax.Array, row: int, start: list[int], shape: tuple[int, ...], values: jax.Array
) -> jax.Array:
    """Return `data` with `values` written to the block of one row that begins at `start`."""
    piece = jnp.broadcast_to(values, shape)
    return jax.lax.dynamic_update_slice(data, piece[None], [row, *start])
