"""From observations to one row of features each, with an encoder for each part of the space."""

import math
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from jax.typing import DTypeLike

from purejaxppo.config import NetworkConfig, PyTree, UsageError, unknown_name
from purejaxppo.environments import spaces
from purejaxppo.networks.convolution import ConvNet
from purejaxppo.networks.custom import apply_custom, as_features, as_linen
from purejaxppo.networks.nature_cnn import SMALLEST_SIDE, NatureCNN
from purejaxppo.networks.scaling import (
    Scaling,
    as_read,
    has_channels_first,
    is_image,
    part_weights,
    shorter_side,
)


class Encoder(nn.Module):
    """Encodes each part and concatenates. `plan` has a built-in name or a module for each."""

    parts: tuple[Any, ...]
    plan: tuple[Any, ...]
    scalings: tuple[Scaling, ...]
    dtype: DTypeLike = jnp.float32
    is_balanced: bool = False  # each part has its say, whatever its width

    @nn.compact
    def __call__(self, obs: PyTree) -> jax.Array:
        parts = zip(self.parts, jax.tree.leaves(obs), self.plan, self.scalings, strict=True)
        features = []
        for i, (part, value, choice, scaling) in enumerate(parts):
            if isinstance(choice, nn.Module):
                encoded = apply_custom(choice, value, name=f"part_{i}")
                features.append(as_features(encoded, len(value), "encoder"))
            elif choice == "one_hot":
                features.append(_one_hot(part, value))
            elif choice == "flatten":
                features.append(_divided(value, scaling).reshape(len(value), -1))
            elif choice == "nature_cnn":
                nature = NatureCNN(has_channels_first(part.shape), self.dtype, name=f"part_{i}")
                features.append(nature(_divided(value, scaling).reshape(len(value), *part.shape)))
            else:
                cnn = ConvNet(choice == "cnn_channels_first", self.dtype, name=f"part_{i}")
                features.append(cnn(_divided(value, scaling).reshape(len(value), *part.shape)))
        if self.is_balanced and len(features) > 1:
            in_use = [
                math.prod(part.shape) if choice == "one_hot" else x.shape[1]
                for part, choice, x in zip(self.parts, self.plan, features, strict=True)
            ]
            features = [
                x * weight for x, weight in zip(features, part_weights(in_use), strict=True)
            ]
        return jnp.concatenate(features, axis=-1)


def plan_encoders(tree: PyTree, wishes: Any, config: NetworkConfig) -> dict[str, Any]:
    """An encoder for each part, by path. `wishes` is None, one name for all, or some by path."""
    parts = {path: as_read(part, config) for path, part in spaces.named_parts(tree).items()}
    options = config.encoder_options
    if not isinstance(wishes, Mapping):
        wishes = dict.fromkeys(parts, wishes)
    for path in wishes.keys() - parts.keys():
        raise unknown_name("observation part in encoder:", path, filter(None, parts))
    return {path: _choose(path, part, wishes.get(path), options) for path, part in parts.items()}


def _choose(path: str, part: Any, wish: Any, options: Mapping[str, Any]) -> Any:
    if wish is None:
        is_categorical = isinstance(part, Discrete | MultiDiscrete)
        wish = "one_hot" if is_categorical else "cnn" if is_image(part) else "flatten"
    if not isinstance(wish, str) or ":" in wish:
        return as_linen(wish, options, "encoder")
    countable = not spaces.is_real(part) and np.array_equal(
        spaces.finite_range(part), spaces.bounds(part)
    )
    if (wish == "one_hot" and isinstance(part, Box) and not countable) or (
        wish.startswith("cnn") and len(part.shape) < 2
    ):
        raise UsageError(
            f"encoder {wish!r} can't read {path or 'the observation'}, which is {part}. "
            "one_hot needs bounded whole numbers, and a CNN at least two axes."
        )
    if wish == "nature_cnn" and (len(part.shape) < 2 or shorter_side(part.shape) < SMALLEST_SIDE):
        raise UsageError(
            f"encoder 'nature_cnn' needs pictures with sides of at least {SMALLEST_SIDE}, but "
            f"{path or 'the observation'} is {part}."
        )
    if wish == "cnn":
        is_first = not isinstance(part, spaces.Grid) and has_channels_first(part.shape)
        return "cnn_channels_first" if is_first else "cnn_channels_last"
    return wish


def _one_hot(part: Any, value: jax.Array) -> jax.Array:
    counts = spaces.choice_counts(part)
    lowest = spaces.bounds(part)[0].ravel()
    element = np.repeat(np.arange(len(counts)), counts)
    category = np.concatenate([low + np.arange(n) for low, n in zip(lowest, counts, strict=True)])
    return (value.reshape(len(value), -1)[:, element] == category[None]).astype(jnp.float32)


def _divided(value: jax.Array, scaling: Scaling) -> jax.Array:
    value, divisor = value.astype(jnp.float32), np.float32(scaling.divisor)
    if np.all(divisor == 1):
        return value
    return value / jnp.broadcast_to(
        divisor.reshape(value.shape[1:] if divisor.ndim else ()), value.shape
    )
