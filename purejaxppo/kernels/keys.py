"""Random keys that cost nothing to derive."""

from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree


def consecutive_keys(key: jax.Array, count: int) -> jax.Array:
    """Keys as from consecutive seeds. On a CPU a split is a loop, slow to run and to compile.

    `key` must serve nothing else. Don't nest it: the runs of two neighbours would overlap.
    """
    offsets = jnp.arange(count, dtype=jnp.uint32)[:, None]
    data = jax.random.key_data(key)[None] + offsets
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def is_key(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def without_key_type(array: jax.Array) -> jax.Array:
    """Random keys as their plain numbers, which NumPy can hold. Any other array as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def with_types(plain: PyTree, like: PyTree) -> PyTree:
    """Arrays with the dtypes that those of `like` have, so that keys are keys again."""

    def typed(array: Any, other: Any) -> jax.Array:
        if is_key(other):
            return jax.random.wrap_key_data(array, dtype=other.dtype)
        return jnp.asarray(array, other.dtype)

    return jax.tree.map(typed, plain, like)
