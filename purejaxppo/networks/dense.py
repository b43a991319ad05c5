"""A dense layer that suits the thin matrices at either end of a small network."""

from typing import Any

import flax.linen as nn
import jax

_MOST_UNROLLED_TERMS = 8


def dense(width: int, gain: float, name: str) -> nn.Dense:
    def dot_general(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
        return _linear(x, kernel)

    init = nn.initializers.orthogonal(gain)
    return nn.Dense(width, kernel_init=init, dot_general=dot_general, name=name)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. Written out, a short sum fuses with its neighbours, which a library call can't."""
    if len(b) > _MOST_UNROLLED_TERMS:
        return a @ b
    first, *rest = (a[:, k, None] * b[k] for k in range(len(b)))
    return sum(rest, first)


@jax.custom_vjp
def _linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _product(x, kernel)


def _forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return _product(x, kernel), (x, kernel)


def _backward(saved: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    return _product(grad, kernel.T), jax.numpy.einsum("bi,bo->io", x, grad)


_linear.defvjp(_forward, _backward)
