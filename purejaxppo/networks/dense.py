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
    """A dense layer on [rows, features] that multiplies in `dtype`, and gives float32."""
    product = partial(dense_product, dtype)
    return nn.Dense(width, dtype=jnp.float32, dot_general=product, name=name, **initializers)


def orthogonal_dense(
    width: int, gain: float, name: str, dtype: DTypeLike = jnp.float32
) -> nn.Dense:
    """A dense layer that starts with orthogonal weights times `gain`, and with zero biases.

    See Engstrom et al. 2020, arXiv:2005.12729.
    """
    return dense(width, name, dtype, kernel_init=nn.initializers.orthogonal(gain))


class MLP(nn.Module):
    """A multilayer perceptron for an algorithm's further networks, such as a critic Q(s, a).

    It is a Flax module from arrays [..., n] to [..., outputs]. Its last layer is linear.

    Attributes:
        config: The settings. The hidden layers are those of `critic_network`, or else of
            `critic_hidden`, or else of `hidden`.
        outputs: The width of the last layer.
        gain: The scale of the last layer's initial weights.
    """

    config: NetworkConfig
    outputs: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        leading = x.shape[:-1]
        x = x.reshape(-1, x.shape[-1])
        if config.critic_network is None:
            widths = config.hidden if config.critic_hidden is None else config.critic_hidden
            x = hidden_layers(x, config, widths, activation_of(config), "hidden")
        else:
            x = critic_network_features(x, config)
        x = orthogonal_dense(self.outputs, self.gain, "head")(x)
        return x.reshape(*leading, self.outputs)


def critic_network_features(x: jax.Array, config: NetworkConfig) -> jax.Array:
    """Run the user's `critic_network` on vectors [rows, n]. Call it inside a Flax module."""
    module = as_linen(config.critic_network, {}, "critic_network")
    result = apply_custom(module, x, name="critic_network")
    return as_features(result, len(x), "critic_network")


def hidden_layers(
    x: jax.Array, config: NetworkConfig, widths: Sequence[int], activation: Activation, prefix: str
) -> jax.Array:
    """Run dense layers of these `widths` on vectors [rows, n]. Call it inside a Flax module.

    Their parameters are named `PREFIX_0`, `PREFIX_1` and so on. They compute in
    `config.compute_dtype`.
    """
    dtype = config.compute_dtype
    for i, width in enumerate(widths):
        x = orthogonal_dense(width, math.sqrt(2), f"{prefix}_{i}", dtype)(x).astype(dtype)
        if config.layer_norm:
            x = nn.LayerNorm(dtype=dtype, name=f"{prefix}_norm_{i}")(x)
        x = activation(x)
    return x


def activation_of(config: NetworkConfig) -> Activation:
    """The function that the setting `activation` names: one of Flax's, or the user's own."""
    activation = resolve(config.activation)
    return getattr(nn, activation) if isinstance(activation, str) else activation
