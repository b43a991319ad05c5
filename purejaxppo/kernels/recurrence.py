"""The linear recurrence behind GAE, discounted returns and minGRU."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from purejaxppo.kernels import target


def discounted_sums(
    x: jax.Array, decay: ArrayLike, cut: jax.Array, start: ArrayLike = 0.0, reverse: bool = False
) -> jax.Array:
    """y[t] = x[t] + decay[t] · y[t−1], except that y[t] = x[t] where `cut[t]` is true.

    A CPU takes one step after another. An accelerator would launch a few kernels for each step, so
    it uses an associative scan, which needs only a few in all.

    Args:
        x: The terms [steps, ...].
        decay: A scalar, or an array [steps, ...] that broadcasts to `x`.
        cut: Booleans that broadcast to `x`. They mark where the sum starts again.
        start: y[−1], which broadcasts to one step of `x`.
        reverse: Run from the last step to the first, so that y[t] is computed from y[t+1].

    Returns:
        y, with the shape of `x`.
    """
    start = jnp.broadcast_to(jnp.asarray(start, x.dtype), x.shape[1:])
    cut = jnp.broadcast_to(cut, x.shape)
    if target.on_accelerator():
        decay = jnp.broadcast_to(jnp.asarray(decay, x.dtype), x.shape)
        spans_from_start = jax.lax.associative_scan(_join, _Span(x, decay, cut), reverse=reverse)
        return spans_from_start.apply(start[None])

    # A scan can't step through a scalar, so a scalar decay is read from the closure.
    decay_varies = jnp.ndim(decay) > 0

    def step(previous: jax.Array, span: _Span) -> tuple[jax.Array, jax.Array]:
        if not decay_varies:
            span = span._replace(decay=decay)
        y = span.apply(previous)
        return y, y

    steps = _Span(x, decay if decay_varies else None, cut)
    _, sums = jax.lax.scan(step, start, steps, reverse=reverse)
    return sums


class _Span(NamedTuple):
    """One or more consecutive steps, as a function from the y before them to their last y."""

    total: jax.Array
    decay: Any
    cut: jax.Array

    def apply(self, previous: jax.Array) -> jax.Array:
        """The span's last y, given the y before its first step."""
        # Multiplying by 0 in place of `where` would let a NaN cross from one episode to another.
        return self.total + self.decay * jnp.where(self.cut, 0.0, previous)


def _join(first: _Span, second: _Span) -> _Span:
    """The span that applies `first` and then `second`."""
    return _Span(second.apply(first.total), first.decay * second.decay, first.cut | second.cut)
