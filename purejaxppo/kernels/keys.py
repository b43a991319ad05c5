"""Random keys: a cheap way to derive many, and conversions to plain numbers and back.

A key is made of a few 32-bit integers, which are called its *words*.
"""

from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree


def consecutive_keys(key: jax.Array, count: int) -> jax.Array:
    """`count` keys, made by adding 0, 1, 2, ... to the words of `key`, like consecutive seeds.

    This replaces `jax.random.split`, which on a CPU is a loop that is slow to compile and to run.
    Don't use `key` for anything else, since it is the first of the results. Don't pass a result to
    this function again, since the keys made from two neighbours would be mostly the same.
    """
    offsets = jnp.arange(count, dtype=jnp.uint32)[:, None]
    words = jax.random.key_data(key)[None] + offsets
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def is_key(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Whether the array holds random keys, as `jax.random.key` makes them."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def without_key_type(array: jax.Array) -> jax.Array:
    """Random keys as plain numbers, which NumPy can hold. Any other array is returned as it is."""
    return jax.random.key_data(array) if is_key(array) else array


def with_types(plain: PyTree, like: PyTree) -> PyTree:
    """Give each leaf of `plain` the dtype of that leaf in `like`. It undoes `without_key_type`."""

    def convert(array: Any, template: Any) -> jax.Array:
        if is_key(template):
            return jax.random.wrap_key_data(array, dtype=template.dtype)
        return jnp.asarray(array, template.dtype)

    return jax.tree.map(convert, plain, like)
