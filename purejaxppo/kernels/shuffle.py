"""A random permutation without the sorts of `jax.random.permutation`."""

from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.kernels import target
from purejaxppo.kernels.rows import over_rows

_ROUNDS = 24


def permutation(key: jax.Array, n: int) -> jax.Array:
    """range(n) in random order, the same on every platform.

    Swap-or-not (Hoang, Morris and Rogaway 2012, arXiv:1208.1176): each round pairs x with
    pivot − x, and a hash of the pair decides whether they trade places. A round makes any two
    positions independent with probability 1/2.
    """
    size = jnp.uint32(n)

    def swap_or_not(x: jax.Array, randomness: Any) -> tuple[jax.Array, None]:
        pivot, salt = randomness
        partner = jnp.where(x <= pivot, pivot - x, pivot + size - x)
        hashed = (jnp.maximum(x, partner) ^ salt) * jnp.uint32(0x9E3779B1)
        hashed = (hashed ^ (hashed >> 15)) * jnp.uint32(0x85EBCA6B)
        return jnp.where(hashed >> 31, partner, x), None

    def all_rounds() -> jax.Array:
        bits = jax.random.bits(key, (_ROUNDS, 2), jnp.uint32)
        rounds = bits[:, 0] % size, bits[:, 1]
        # Unrolled, the rounds fuse into one of an accelerator's kernels.
        return jax.lax.scan(swap_or_not, start, rounds, unroll=target.on_accelerator())[0]

    start = jnp.arange(n, dtype=jnp.uint32)
    return over_rows("the shuffle", all_rounds, rows=start)
