"""A random permutation that avoids the slow sorts of `jax.random.permutation`."""

import jax
import jax.numpy as jnp

from purejaxppo.kernels import target
from purejaxppo.kernels.rows import over_rows

_ROUNDS = 24


def permutation(key: jax.Array, n: int) -> jax.Array:
    """The numbers 0 to n − 1 in random order, as uint32. A key gives the same on every platform.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012, arXiv:1208.1176). Each round
    draws a pivot, and pairs each x with (pivot − x) mod n. A hash of the pair decides whether the
    two trade places. A round makes any two positions independent with probability 1/2.

    Each element is computed without reading any other, so our compiler can do many at once.
    """
    size = jnp.uint32(n)
    in_order = jnp.arange(n, dtype=jnp.uint32)

    def swap_or_not(x: jax.Array, draws: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        pivot, salt = draws
        partner = jnp.where(x <= pivot, pivot - x, pivot + size - x)
        # Both of a pair hash its larger number, so that they make the same decision.
        hashed = (jnp.maximum(x, partner) ^ salt) * jnp.uint32(0x9E3779B1)
        hashed = (hashed ^ (hashed >> 15)) * jnp.uint32(0x85EBCA6B)
        top_bit = hashed >> 31
        return jnp.where(top_bit, partner, x), None

    def all_rounds() -> jax.Array:
        bits = jax.random.bits(key, (_ROUNDS, 2), jnp.uint32)
        pivots = bits[:, 0] % size
        salts = bits[:, 1]
        # If the rounds are unrolled, an accelerator fuses them into one kernel.
        unroll = target.on_accelerator()
        shuffled, _ = jax.lax.scan(swap_or_not, in_order, (pivots, salts), unroll=unroll)
        return shuffled

    return over_rows("the shuffle", all_rounds, rows=in_order)
