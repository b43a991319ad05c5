"""Sums over a few features or choices.

Written out term by term, they fuse with their neighbours. XLA's own are kernels of their own.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import jax
import jax.numpy as jnp

from purejaxppo.kernels import target

MOST_TERMS = 8


def sum_last(x: jax.Array) -> jax.Array:
    """`x.sum(-1)`."""
    return _fold(jnp.add, jnp.sum, x)


def log_softmax(x: jax.Array, is_trained: bool = True) -> jax.Array:
    """`jax.nn.log_softmax(x)`.

    Say if `x` is data: a `custom_vjp` that no gradient uses up would rule out `jacfwd` of training.
    """
    has_own_backward_pass = is_trained and target.on_accelerator() and target.current().in_gradient
    return _with_backward_pass(x) if has_own_backward_pass else _log_softmax(x)


def weighted_sums(arrays: Sequence[jax.Array], weight: jax.Array) -> jax.Array:
    """`(x * weight).sum()` for each array, as one vector and with one kernel."""
    rows = jnp.stack([x.ravel().astype(jnp.float32) for x in arrays])
    return (rows * weight.reshape(1, -1)).sum(1)


def norm(vector: jax.Array) -> jax.Array:
    """`jnp.linalg.norm(vector)`."""
    return jnp.sqrt(weighted_sums([vector], vector)[0])


def _log_softmax(x: jax.Array) -> jax.Array:
    shifted = x - jax.lax.stop_gradient(_fold(jnp.maximum, jnp.max, x))[..., None]
    return shifted - jnp.log(sum_last(jnp.exp(shifted)))[..., None]


_with_backward_pass = jax.custom_vjp(_log_softmax)
_with_backward_pass.defvjp(
    lambda x: (_log_softmax(x),) * 2,
    lambda y, grad: (grad - jnp.exp(y) * sum_last(grad)[..., None],),
)


def _fold(
    pair: Callable[..., jax.Array], whole: Callable[..., jax.Array], x: jax.Array
) -> jax.Array:
    is_written_out = target.on_accelerator() and x.shape[-1] <= MOST_TERMS
    return reduce(pair, jnp.unstack(x, axis=-1)) if is_written_out else whole(x, -1)
