"""Dense layers."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.config import NetworkConfig, resolve
from purejaxppo.kernels.accelerators.products import dense_product
from purejaxppo.networks.custom import apply_custom, as_features, as_linen

Activation = Callable[[jax.Array], jax.Array]


def dense(width: int, name: str, dtype: DTypeLike = jnp.float32, **initializers: Any) -> nn.Dense:
    """A layer on [rows, features] that multiplies in `dtype`, and gives float32."""
    product = partial(dense_product, dtype)
    return nn.Dense(width, dtype=jnp.float32, dot_general=product, name=name, **initializers)


def orthogonal_dense(
    width: int, gain: float, name: str, dtype: DTypeLike = jnp.float32
) -> nn.Dense:
    """Orthogonal weights and zero biases (Engstrom et al. 2020, arXiv:2005.12729)."""
    return dense(width, name, dtype, kernel_init=nn.initializers.orthogonal(gain))


class MLP(nn.Module):
    """The critic's hidden layers as `config` describes them, and a linear one, on arrays [..., n].

    It is for an algorithm's further networks, such as a critic of actions.
    """

    config: NetworkConfig
    outputs: int
    gain: float = 1.0  # of the last layer's first weights

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config, leading = self.config, x.shape[:-1]
        x = x.reshape(-1, x.shape[-1])
        if config.critic_network is None:
            widths = config.hidden if config.critic_hidden is None else config.critic_hidden
            x = hidden_layers(x, config, widths, activation_of(config), "hidden")
        else:
            x = critic_network_features(x, config)
        return orthogonal_dense(self.outputs, self.gain, "head")(x).reshape(*leading, self.outputs)


def critic_network_features(x: jax.Array, config: NetworkConfig) -> jax.Array:
    """Within a module: the user's `critic_network` on vectors [rows, n]."""
    module = as_linen(config.critic_network, {}, "critic_network")
    return as_features(apply_custom(module, x, name="critic_network"), len(x), "critic_network")


def hidden_layers(
    x: jax.Array, config: NetworkConfig, widths: Sequence[int], activation: Activation, prefix: str
) -> jax.Array:
    """Within a module. The result is in `config.compute_dtype`."""
    dtype = config.compute_dtype
    for i, width in enumerate(widths):
        x = orthogonal_dense(width, math.sqrt(2), f"{prefix}_{i}", dtype)(x).astype(dtype)
        if config.layer_norm:
            x = nn.LayerNorm(dtype=dtype, name=f"{prefix}_norm_{i}")(x)
        x = activation(x)
    return x


def activation_of(config: NetworkConfig) -> Activation:
    activation = resolve(config.activation)
    return getattr(nn, activation) if isinstance(activation, str) else activation
