"""Many small arrays as one, so that one gather or one store moves them all."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import PyTree

# Beyond this many numbers a row, copying an array into a pack costs more than a launch.
_WIDEST_ROW = 64
_HALF = 2**16

Packed = tuple[jax.Array, list[jax.Array]]  # the pack, and the leaves left out of it


def pack(tree: PyTree, kept_axes: int = 0) -> tuple[Packed, Callable[[Packed], PyTree]]:
    """The small leaves end to end in one float32 array, without loss, and the way back.

    The first `kept_axes` axes, which all leaves share, stay. The way back takes any leading axes.
    """
    leaves, structure = jax.tree.flatten(tree)
    kinds = [(x.shape[kept_axes:], x.dtype) if _is_small(x) else None for x in leaves]
    small = [x for x, kind in zip(leaves, kinds, strict=True) if kind]
    leading = leaves[0].shape[:kept_axes] if leaves else ()
    pieces = [piece.reshape(*leading, -1) for x in small for piece in _as_floats(x)]
    ends = np.cumsum([piece.shape[-1] for piece in pieces])[:-1]

    def unpack(packed: Packed) -> PyTree:
        joined, large = packed[0], iter(packed[1])
        columns = iter(jnp.split(joined, ends, axis=-1))

        def rebuild(shape: tuple[int, ...], dtype: Any) -> jax.Array:
            x = next(columns).astype(dtype)
            if _needs_two_floats(dtype):
                x = x * _HALF + next(columns).astype(dtype)
            return x.reshape((*joined.shape[:-1], *shape))

        rebuilt = (rebuild(*kind) if kind else next(large) for kind in kinds)
        return jax.tree.unflatten(structure, rebuilt)

    joined = jnp.concatenate(pieces, axis=-1) if pieces else jnp.zeros((*leading, 0), jnp.float32)
    return (joined, [x for x, kind in zip(leaves, kinds, strict=True) if not kind]), unpack


def take_rows(tree: PyTree, rows: jax.Array) -> PyTree:
    """`x[rows]` of each leaf."""
    return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), tree)


def row_reader(tree: PyTree) -> Callable[[jax.Array], PyTree]:
    """`take_rows` of one tree, many times over. The small leaves are gathered at once."""
    packed, unpack = pack(tree, kept_axes=1)
    return lambda rows: unpack(take_rows(packed, rows))


def _is_small(x: jax.Array) -> bool:
    fits = not jnp.issubdtype(x.dtype, jax.dtypes.extended) and x.dtype.itemsize <= 4
    return fits and x.size > 0 and math.prod(x.shape[1:]) <= _WIDEST_ROW


def _needs_two_floats(dtype: Any) -> bool:
    """float32 holds whole numbers up to 2^24. Their bits won't do: some would be NaN."""
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 4


def _as_floats(x: jax.Array) -> list[jax.Array]:
    parts = [x >> 16, x & (_HALF - 1)] if _needs_two_floats(x.dtype) else [x]
    return [part.astype(jnp.float32) for part in parts]
