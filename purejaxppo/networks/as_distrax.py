"""Our action distributions as distrax's. distrax is slow to import, so this loads on first use."""

from typing import Any

import distrax
import jax
import jax.numpy as jnp

from purejaxppo.networks.distributions import Beta, Categorical, Normal, TanhNormal
from purejaxppo.networks.own_distribution import OwnDistribution


class Bounded(distrax.Transformed):
    """A distribution within a Box, with a mode, an entropy and a finite `log_prob` at its bounds.

    distrax's own `Transformed` lacks those three, so they come from our distribution.
    """

    def __init__(self, ours: TanhNormal | Beta) -> None:
        if isinstance(ours, Beta):
            stretch = distrax.ScalarAffine(ours.centre - ours.half_width, 2 * ours.half_width)
            super().__init__(distrax.Beta(ours.alpha, ours.beta), stretch)
        else:
            squash = [distrax.ScalarAffine(ours.centre, ours.half_width), distrax.Tanh()]
            super().__init__(distrax.Normal(ours.base.mean, ours.base.std), distrax.Chain(squash))
        self._ours = ours

    def log_prob(self, value: Any) -> jax.Array:
        return self._ours.log_prob(jnp.asarray(value))

    def entropy(self, input_hint: Any = None) -> jax.Array:
        return self._ours.entropy()

    def mode(self) -> jax.Array:
        return self._ours.mode()


def as_distrax(distribution: Any) -> Any:
    """Our action distribution for a single state, as a distrax distribution.

    An action of several parts gives a `distrax.Joint`. Discrete choices count from 0.
    """
    space = distribution.space
    if isinstance(distribution, OwnDistribution):
        return space.function(distribution.outputs)
    parts = []
    for ours, part in zip(distribution.parts, space.parts, strict=True):
        parts.append(_convert_part(ours, part.shape))
    tree = jax.tree.unflatten(space.structure, parts)
    return distrax.Joint(tree) if isinstance(tree, dict | tuple) else tree


def _convert_part(ours: Any, shape: tuple[int, ...]) -> Any:
    """Our distribution of one part of an action as distrax's, over values of this `shape`."""
    # Our parameters have one axis of elements, which becomes the part's own shape.
    ours = jax.tree.map(lambda x: x.reshape((*shape, *x.shape[1:])), ours)
    elements: Any
    if isinstance(ours, Categorical):
        elements = distrax.Categorical(logits=ours.logits)
    elif isinstance(ours, Normal):
        elements = distrax.Normal(ours.mean, ours.std)
    else:
        elements = Bounded(ours)
    return distrax.Independent(elements, len(shape)) if shape else elements
