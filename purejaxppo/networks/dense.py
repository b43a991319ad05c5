"""Dense layers."""

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.config import NetworkConfig, resolve
from purejaxppo.kernels.dense import dense_layer
from purejaxppo.kernels.target import choosing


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


class MLP(nn.Module):
    """Hidden layers as `config` describes them, and a linear one, on arrays [rows, n].

    It is for an algorithm's further networks, such as a critic of actions.
    """

    config: NetworkConfig
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        activation = resolve(self.config.activation)
        with native_if_chosen(self.config):
            x = hidden_layers(x, self.config, self.config.hidden, activation, "hidden")
            return dense(self.outputs, 1.0, "head")(x.astype(jnp.float32))


def hidden_layers(
    x: jax.Array, config: NetworkConfig, widths: Sequence[int], activation: Any, prefix: str
) -> jax.Array:
    """Within a module. `activation` is a function, or a built-in one's name."""
    built_in = activation if isinstance(activation, str) else None
    for i, width in enumerate(widths):
        norm = NormWeights(name=f"{prefix}_norm_{i}")(width) if config.layer_norm else ()
        x = dense(width, math.sqrt(2), f"{prefix}_{i}", config.compute_dtype)(x, norm, built_in)
        x = x if built_in else activation(x)
    return x


def native_if_chosen(config: NetworkConfig) -> Any:
    return choosing(native=config.kernels != "plain" and config.compute_dtype == "float32")
