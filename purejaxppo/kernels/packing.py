"""Packing many small arrays into one, so that one gather or one store moves them all.

A *gather* is a read by index, as in `x[rows]`. A *row* is one index along an array's first axis.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import PyTree

# An array with more numbers than this in each row costs more to pack than to move on its own.
_MAX_ROW_SIZE = 64
_HALF_BITS = 16

# The array that holds the small leaves, and the large leaves, which are left as they are.
Packed = tuple[jax.Array, list[jax.Array]]


def pack(tree: PyTree, kept_axes: int = 0) -> tuple[Packed, Callable[[Packed], PyTree]]:
    """Put a tree's small leaves end to end in one float32 array, without losing anything.

    Args:
        tree: Arrays of any dtypes.
        kept_axes: How many leading axes all leaves share. The packed array keeps those, and has one
            more axis for all the rest.

    Returns:
        The packed tree, and a function that unpacks it. That function accepts other leading axes
        too, so the packed tree may be indexed or stacked in between.
    """
    leaves, structure = jax.tree.flatten(tree)
    leading_shape = leaves[0].shape[:kept_axes] if leaves else ()
    pieces = []
    large_leaves = []
    leaf_types: list[jax.ShapeDtypeStruct | None] = []  # None stands for a large leaf.
    for leaf in leaves:
        if _is_small(leaf):
            leaf_types.append(jax.ShapeDtypeStruct(leaf.shape[kept_axes:], leaf.dtype))
            for floats in _as_floats(leaf):
                pieces.append(floats.reshape(*leading_shape, -1))
        else:
            leaf_types.append(None)
            large_leaves.append(leaf)
    boundaries = np.cumsum([piece.shape[-1] for piece in pieces])[:-1]

    def unpack(packed: Packed) -> PyTree:
        joined, large = packed
        remaining_large = iter(large)
        remaining_pieces = iter(jnp.split(joined, boundaries, axis=-1))
        unpacked = []
        for leaf_type in leaf_types:
            if leaf_type is None:
                unpacked.append(next(remaining_large))
                continue
            leaf = next(remaining_pieces).astype(leaf_type.dtype)
            if _needs_two_floats(leaf_type.dtype):
                leaf = leaf * 2**_HALF_BITS + next(remaining_pieces).astype(leaf_type.dtype)
            unpacked.append(leaf.reshape((*joined.shape[:-1], *leaf_type.shape)))
        return jax.tree.unflatten(structure, unpacked)

    if pieces:
        joined = jnp.concatenate(pieces, axis=-1)
    else:
        joined = jnp.zeros((*leading_shape, 0), jnp.float32)
    return (joined, large_leaves), unpack


def take_rows(tree: PyTree, rows: jax.Array) -> PyTree:
    """`leaf[rows]` for each leaf. The indices aren't checked, so they must be in bounds."""
    return jax.tree.map(lambda leaf: leaf.at[rows].get(mode="promise_in_bounds"), tree)


def row_reader(tree: PyTree) -> Callable[[jax.Array], PyTree]:
    """The function `lambda rows: take_rows(tree, rows)`, made faster for many calls.

    The tree is packed once, so that each call reads all the small leaves with one gather.
    """
    packed, unpack = pack(tree, kept_axes=1)
    return lambda rows: unpack(take_rows(packed, rows))


def _is_small(array: jax.Array) -> bool:
    """Whether to pack the array. Random keys and numbers of 64 bits don't fit in float32."""
    if jnp.issubdtype(array.dtype, jax.dtypes.extended) or array.dtype.itemsize > 4:
        return False
    return array.size > 0 and math.prod(array.shape[1:]) <= _MAX_ROW_SIZE


def _needs_two_floats(dtype: Any) -> bool:
    """Whether the dtype is an integer of 32 bits.

    float32 is only exact for integers up to 2²⁴, so one of 32 bits is packed as two halves.

    Reading its bits as a float wouldn't be safe, since some patterns are NaNs, which may change.
    """
    return jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize == 4


def _as_floats(array: jax.Array) -> list[jax.Array]:
    """The array as float32, exactly: one array, or for 32-bit integers, the high and low halves."""
    if not _needs_two_floats(array.dtype):
        return [array.astype(jnp.float32)]
    high = array >> _HALF_BITS
    low = array & (2**_HALF_BITS - 1)
    return [high.astype(jnp.float32), low.astype(jnp.float32)]
