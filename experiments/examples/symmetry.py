"""A mirror symmetry loss (Yu, Turk and Liu 2018, arXiv:1801.08093), through `context.apply`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.extensions import Context, Minibatch, Outputs


class Symmetry:
    """In the mirror image of a state, the policy should take the mirror image of its action.

    `extra.symmetry_coef` (1) weighs the squared difference. A mirror lists, for each element, the
    one that takes its place, counted from 1, and negative where its sign turns.
    """

    def __init__(self, obs: Sequence[int], action: Sequence[int]) -> None:
        self.obs_mirror, self.action_mirror = obs, action

    def loss(self, state: None, outputs: Outputs, minibatch: Minibatch, context: Context) -> Any:
        in_mirror = context.apply(mirrored(minibatch.obs, self.obs_mirror)).distribution.mode()
        gap = mirrored(in_mirror, self.action_mirror) - outputs.distribution.mode()
        error = (gap**2).mean(-1)
        return context.hyper.extra.get("symmetry_coef", 1.0) * error, {"symmetry/error": error}


def mirrored(x: jax.Array, mirror: Sequence[int]) -> jax.Array:
    places = jnp.array(mirror)
    return x[:, jnp.abs(places) - 1] * jnp.sign(places)[None]
