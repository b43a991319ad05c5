"""Reading and writing a large array on the devices a piece at a time, in little memory."""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.runs.large_arrays import LargeArray, Piece, Row

_PIECE_BYTES = 2**22


def reader(array: jax.Array, members: int) -> LargeArray:
    """The first `members` rows, for as long as `array` lives. Each is whole on a local device."""
    rows: dict[int, Row] = {}
    for shard in array.addressable_shards:
        for row, slot in enumerate(_slots(shard, array)):
            rows[slot] = partial(_read_row, shard.data, row)
    return LargeArray([rows[member] for member in range(members)], array.shape[1:], array.dtype)


def overwritten(array: jax.Array, rows: Mapping[int, Row]) -> jax.Array:
    """`array` with other rows in these slots. It is changed in place, and can't be used again."""
    shards = []
    for shard in array.addressable_shards:
        data = shard.data
        for row, slot in enumerate(_slots(shard, array)):
            if slot in rows:
                data = _write_row(data, row, rows[slot])
        shards.append(data)
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def zeros(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Made on the devices themselves."""
    return _zeros_program(like.sharding)(like.shape, like.dtype)


@cache
def _zeros_program(sharding: jax.sharding.Sharding) -> Any:
    return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=sharding)


def _slots(shard: jax.Shard, array: jax.Array) -> range:
    return range(array.shape[0])[shard.index[0]]


def _read_row(data: jax.Array, row: int) -> Iterator[Piece]:
    """Cut along the longest axis, into pieces of one shape, which share one compilation."""
    shape = list(data.shape[1:])
    axis, length = int(np.argmax(shape)), max(shape)
    count = math.ceil(math.prod(shape) * data.dtype.itemsize / _PIECE_BYTES)
    shape[axis] = math.ceil(length / count)
    for offset in range(0, length, shape[axis]):
        start = [0] * len(shape)
        start[axis] = min(offset, length - shape[axis])  # the last may overlap the one before
        values, first, only_repeats = _take(data, row, start, tuple(shape), axis)
        yield Piece(start, shape, np.asarray(first if only_repeats else values))


@partial(jax.jit, static_argnames=("shape", "axis"))
def _take(
    data: jax.Array, row: int, start: list[int], shape: tuple[int, ...], axis: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A piece, its first slice along `axis`, and whether all of its slices equal that one."""
    values = jax.lax.dynamic_slice(data, [row, *start], (1, *shape))[0]
    first = jax.lax.slice_in_dim(values, 0, 1, axis=axis)
    bits = f"uint{8 * values.dtype.itemsize}"
    return values, first, jnp.all(values.view(bits) == jnp.broadcast_to(first, shape).view(bits))


def _write_row(data: jax.Array, row: int, read_pieces: Row) -> jax.Array:
    for piece in read_pieces():
        values = piece.values if piece.values.size == 1 else piece.whole()
        values = values.astype(data.dtype, copy=False)
        data = _put(data, row, list(piece.start), tuple(piece.shape), values)
        data.block_until_ready()  # or the pieces would pile up in the device's queue
    return data


@partial(jax.jit, static_argnames="shape", donate_argnames="data")
def _put(
    data: jax.Array, row: int, start: list[int], shape: tuple[int, ...], values: jax.Array
) -> jax.Array:
    return jax.lax.dynamic_update_slice(data, jnp.broadcast_to(values, shape)[None], [row, *start])
