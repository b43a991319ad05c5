"""Reductions over a short axis, such as a few features or a few actions.

On a GPU or a TPU, JAX's compiler launches a separate program (a kernel) for a sum or a maximum, and
that takes time. Written out, or *unrolled*, as x[0] + x[1] + ..., it is elementwise, and so shares
a kernel with the operations around it.
"""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp

from purejaxppo.kernels import target

MAX_SHORT_AXIS = 8


def sum_last(x: jax.Array) -> jax.Array:
    """`x.sum(-1)`."""
    if _should_unroll(x):
        return reduce(jnp.add, jnp.unstack(x, axis=-1))
    return jnp.sum(x, -1)


def log_softmax(x: jax.Array, fast_gradient: bool = True) -> jax.Array:
    """`jax.nn.log_softmax(x)`.

    In an update on an accelerator it has its own backward pass, whose sum is written out too.

    Args:
        x: Logits [..., choices].
        fast_gradient: Whether to use that backward pass. The gradient is the same either way. Pass
            False if the update's gradient doesn't flow through `x`, as for logits that the rollout
            stored. The unused `custom_vjp` would otherwise stay in the program, and make
            `jax.jacfwd` of training fail.
    """
    if fast_gradient and target.on_accelerator() and target.current().in_gradient:
        return _log_softmax_with_backward_pass(x)
    return _log_softmax(x)


def weighted_sums(arrays: Sequence[jax.Array], weight: jax.Array) -> jax.Array:
    """The vector of `(array * weight).sum()` for each array, computed by one reduction.

    Each array has the size of `weight`.
    """
    rows = jnp.stack([array.ravel().astype(jnp.float32) for array in arrays])
    return (rows * weight.reshape(1, -1)).sum(1)


def norm(vector: jax.Array) -> jax.Array:
    """`jnp.linalg.norm(vector)`."""
    return jnp.sqrt(weighted_sums([vector], vector)[0])


def _should_unroll(x: jax.Array) -> bool:
    return target.on_accelerator() and x.shape[-1] <= MAX_SHORT_AXIS


def _max_last(x: jax.Array) -> jax.Array:
    if _should_unroll(x):
        return reduce(jnp.maximum, jnp.unstack(x, axis=-1))
    return jnp.max(x, -1)


def _log_softmax(x: jax.Array) -> jax.Array:
    shifted = x - jax.lax.stop_gradient(_max_last(x))[..., None]  # This keeps `exp` finite.
    return shifted - jnp.log(sum_last(jnp.exp(shifted)))[..., None]


def _forward(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The forward pass of `log_softmax`: its result, and what to keep for the backward pass."""
    log_probs = _log_softmax(x)
    return log_probs, log_probs


def _backward(log_probs: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    """The gradient for the logits, from `grad`, the gradient for their log-probabilities."""
    return (grad - jnp.exp(log_probs) * sum_last(grad)[..., None],)


_log_softmax_with_backward_pass = jax.custom_vjp(_log_softmax)
_log_softmax_with_backward_pass.defvjp(_forward, _backward)
