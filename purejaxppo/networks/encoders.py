"""From observations to one row of features each, with an encoder for each part of the space.

A *part* is one array of an observation. A *plan* says which encoder reads each part.
"""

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
    """Encodes each part of a batch of observations, and joins the features into [batch, n].

    Attributes:
        parts: The space of each part.
        plan: For each part, the name of a built-in encoder, or a module of the user's.
        scalings: How each part is scaled.
        dtype: What convolutions compute in.
        is_balanced: Whether to weight each part by 1/√width, so that a wide one doesn't dominate
            the next layer.
    """

    parts: tuple[Any, ...]
    plan: tuple[Any, ...]
    scalings: tuple[Scaling, ...]
    dtype: DTypeLike = jnp.float32
    is_balanced: bool = False

    @nn.compact
    def __call__(self, obs: PyTree) -> jax.Array:
        features = []
        by_part = zip(self.parts, self.plan, self.scalings, jax.tree.leaves(obs), strict=True)
        for i, (part, choice, scaling, value) in enumerate(by_part):
            features.append(self._encode(part, choice, scaling, value, name=f"part_{i}"))
        if self.is_balanced and len(features) > 1:
            features = self._balanced(features)
        return jnp.concatenate(features, axis=-1)

    @nn.nowrap
    def _encode(
        self, part: Any, choice: Any, scaling: Scaling, value: jax.Array, name: str
    ) -> jax.Array:
        """The features [batch, n] of one part's `value`, by the encoder `choice`."""
        batch = len(value)
        if isinstance(choice, nn.Module):
            return as_features(apply_custom(choice, value, name=name), batch, "encoder")
        if choice == "one_hot":
            return _one_hot(part, value)

        value = _divided(value, scaling)
        if choice == "flatten":
            return value.reshape(batch, -1)
        images = value.reshape(batch, *part.shape)
        if choice == "nature_cnn":
            return NatureCNN(has_channels_first(part.shape), self.dtype, name=name)(images)
        return ConvNet(choice == "cnn_channels_first", self.dtype, name=name)(images)

    @nn.nowrap
    def _balanced(self, features: list[jax.Array]) -> list[jax.Array]:
        """Each part's features times a weight, which is smaller for a wider part."""
        widths = []
        for part, choice, part_features in zip(self.parts, self.plan, features, strict=True):
            if choice == "one_hot":
                widths.append(math.prod(part.shape))  # each element sets just one feature
            else:
                widths.append(part_features.shape[1])
        weights = part_weights(widths)
        return [x * weight for x, weight in zip(features, weights, strict=True)]


def plan_encoders(tree: PyTree, requested: Any, config: NetworkConfig) -> dict[str, Any]:
    """Choose an encoder for each part of an observation space.

    Args:
        tree: The space, as a pytree of parts.
        requested: None for the defaults, one encoder for all parts, or a dict of some by path.
        config: The network's settings.

    Returns:
        By each part's dotted path, the name of a built-in encoder or a module of the user's.
    """
    parts = {path: as_read(part, config) for path, part in spaces.named_parts(tree).items()}
    if not isinstance(requested, Mapping):
        requested = dict.fromkeys(parts, requested)
    for path in requested:
        if path not in parts:
            # An observation that is a single array has the path "", which is no name to suggest.
            names = [name for name in parts if name]
            raise unknown_name("observation part in encoder:", path, names)

    plan = {}
    for path, part in parts.items():
        plan[path] = _choose_encoder(path, part, requested.get(path), config.encoder_options)
    return plan


def _choose_encoder(path: str, part: Any, choice: Any, options: Mapping[str, Any]) -> Any:
    """The encoder of one part: the user's module, or the checked name of a built-in one."""
    if choice is None:
        choice = _default_encoder(part)
    if not isinstance(choice, str) or ":" in choice:  # a module, or text such as file.py:Module
        return as_linen(choice, options, "encoder")
    _check_can_read(choice, part, path or "the observation")
    if choice == "cnn":
        channels_first = not isinstance(part, spaces.Grid) and has_channels_first(part.shape)
        return "cnn_channels_first" if channels_first else "cnn_channels_last"
    return choice


def _default_encoder(part: Any) -> str:
    if isinstance(part, Discrete | MultiDiscrete):
        return "one_hot"
    if is_image(part):
        return "cnn"
    return "flatten"


def _check_can_read(encoder: str, part: Any, label: str) -> None:
    can_read = True
    if encoder == "one_hot" and isinstance(part, Box):
        is_bounded = np.array_equal(spaces.finite_range(part), spaces.bounds(part))
        can_read = is_bounded and not spaces.is_real(part)
    elif encoder.startswith("cnn"):
        can_read = len(part.shape) >= 2
    if not can_read:
        raise UsageError(
            f"encoder {encoder!r} can't read {label}, which is {part}. "
            "one_hot needs bounded whole numbers, and a CNN at least two axes."
        )
    if encoder == "nature_cnn" and (
        len(part.shape) < 2 or shorter_side(part.shape) < SMALLEST_SIDE
    ):
        raise UsageError(
            f"encoder 'nature_cnn' needs pictures with sides of at least {SMALLEST_SIDE}, but "
            f"{label} is {part}."
        )


def _one_hot(part: Any, value: jax.Array) -> jax.Array:
    """The one-hot vectors of all the part's elements, side by side: [batch, all choices]."""
    counts = spaces.choice_counts(part)
    lowest, _ = spaces.bounds(part)
    # Feature i is 1 where element number `element[i]` has the value `category[i]`.
    element = np.repeat(np.arange(len(counts)), counts)
    ranges = [low + np.arange(count) for low, count in zip(lowest.ravel(), counts, strict=True)]
    category = np.concatenate(ranges)
    elements = value.reshape(len(value), -1)
    return (elements[:, element] == category[None]).astype(jnp.float32)


def _divided(value: jax.Array, scaling: Scaling) -> jax.Array:
    """`value` as float32, divided by the scaling's divisor."""
    value = value.astype(jnp.float32)
    divisor: Any = np.float32(scaling.divisor)
    if np.all(divisor == 1):
        return value
    if divisor.ndim > 0:
        divisor = divisor.reshape(value.shape[1:])
    return value / jnp.broadcast_to(divisor, value.shape)
