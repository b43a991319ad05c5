"""The dense layer."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.kernels.dense import dense_layer


class Dense(nn.Module):
    """As `nn.Dense` on [rows, features], with float32 parameters whatever the `dtype`."""

    width: int
    kernel_init: nn.initializers.Initializer
    dtype: DTypeLike = jnp.float32
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(
        self, x: jax.Array, norm: Sequence[jax.Array] = (), activation: str | None = None
    ) -> jax.Array:
        """A `NormWeights`' result and an activation's name make it a whole hidden layer."""
        kernel = self.param("kernel", self.kernel_init, (x.shape[1], self.width), jnp.float32)
        bias = self.param("bias", self.bias_init, (self.width,), jnp.float32)
        return dense_layer(x, kernel, bias, norm, activation, self.dtype)


class NormWeights(nn.Module):
    """The scale and shift of an `nn.LayerNorm`, for the `Dense` that applies them."""

    @nn.compact
    def __call__(self, width: int) -> tuple[jax.Array, jax.Array]:
        scale = self.param("scale", nn.initializers.ones, (width,), jnp.float32)
        return scale, self.param("bias", nn.initializers.zeros, (width,), jnp.float32)


def dense(width: int, gain: float, name: str, dtype: DTypeLike = jnp.float32) -> Dense:
    """Orthogonal weights and zero biases (Engstrom et al. 2020, arXiv:2005.12729)."""
    return Dense(width, nn.initializers.orthogonal(gain), dtype, name=name)
