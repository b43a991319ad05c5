"""Our action distributions as distrax's. This module is imported on first use, as it is slow."""

from typing import Any

import distrax
import jax
import jax.numpy as jnp

from purejaxppo.networks.distributions import Beta, Categorical, Normal, TanhNormal
from purejaxppo.networks.own_distribution import OwnDistribution


class Bounded(distrax.Transformed):
    """Unlike distrax's own, it has a mode, an entropy and a finite `log_prob` at its bounds."""

    def __init__(self, own: TanhNormal | Beta) -> None:
        if isinstance(own, Beta):
            stretch = distrax.ScalarAffine(own.centre - own.half_width, 2 * own.half_width)
            super().__init__(distrax.Beta(own.alpha, own.beta), stretch)
        else:
            squash = [distrax.ScalarAffine(own.centre, own.half_width), distrax.Tanh()]
            super().__init__(distrax.Normal(*own.base), distrax.Chain(squash))
        self._own = own

    def log_prob(self, value: Any) -> jax.Array:
        return self._own.log_prob(jnp.asarray(value))

    def entropy(self, input_hint: Any = None) -> jax.Array:
        return self._own.entropy()

    def mode(self) -> jax.Array:
        return self._own.mode()


def as_distrax(distribution: Any) -> Any:
    """For one observation. Several parts make a `Joint`, and choices count from 0."""
    space = distribution.space
    if isinstance(distribution, OwnDistribution):
        return space.function(distribution.outputs)
    pairs = zip(distribution.parts, space.parts, strict=True)
    tree = jax.tree.unflatten(space.structure, [_part(own, part.shape) for own, part in pairs])
    return distrax.Joint(tree) if isinstance(tree, dict | tuple) else tree


def _part(own: Any, shape: tuple[int, ...]) -> Any:
    own = jax.tree.map(lambda x: x.reshape((*shape, *x.shape[1:])), own)
    elements: Any
    if isinstance(own, Categorical):
        elements = distrax.Categorical(logits=own.logits)
    else:
        elements = distrax.Normal(*own) if isinstance(own, Normal) else Bounded(own)
    return distrax.Independent(elements, len(shape)) if shape else elements
