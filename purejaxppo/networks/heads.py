"""The last layers of a network, which an algorithm asks for."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
from flax import struct


class Head(NamedTuple):
    """A layer at the end of the network. In `params`, the head NAME is called `NAME_head`.

    The head named `actor` gives the action's distribution, and comes with its `log_std`.

    Attributes:
        size: How many numbers it gives for each sample.
        trunk: The layers that it reads: `"actor"`, or `"critic"`, which is a network of its own.
        gain: The scale of a linear head's initial weights, which are orthogonal.
        is_value: Whether its outputs are values, in units of scaled reward.
        module: A Flax module in place of the linear layer, which the algorithm calls as often as it
            likes. `heads[NAME]` is then a function: `heads[NAME](x)` gives `module(features, x)`.
        inputs: The width of that `x`.
    """

    size: int
    trunk: str = "actor"
    gain: float = 1.0
    is_value: bool = False
    module: nn.Module | None = None
    inputs: int = 0


class BoundHead(struct.PyTreeNode):
    """A head's module with its parameters, and the features [..., n] of some samples.

    Only the features are leaves, so that indexing the samples leaves the parameters whole.
    """

    features: jax.Array
    apply: Callable[[jax.Array, jax.Array], jax.Array] = struct.field(pytree_node=False)

    def __call__(self, x: jax.Array) -> jax.Array:
        """From `x` [..., inputs], with the samples' leading axes, to [..., size]."""
        leading = self.features.shape[:-1]
        features = self.features.reshape(-1, self.features.shape[-1])
        outputs = self.apply(features, x.reshape(len(features), -1))
        return outputs.reshape(*leading, -1)
