"""An auxiliary prediction task (Shelhamer et al. 2017, arXiv:1612.07307)."""

import math
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Minibatch, Outputs, Spaces


class Prediction:
    """Adds a head that predicts what a step will give, from the actor's features and the action.

    Its mean squared error trains the actor's layers too, so they learn even while rewards are rare.

    Args:
        target: `"next_obs"`, `"reward"`, or `"info/NAME"` for a number or array in `info`.
        hidden: The width of the head that predicts.
    """

    EXTRA: ClassVar = {
        "prediction_coef": core.hyperparameter(
            0.1, core.non_negative, "Weight of the mean squared error."
        ),
    }

    def __init__(self, target: str = "next_obs", hidden: int = 64) -> None:
        self.target = target
        self.hidden = core.whole(1, 2**14)("hidden", hidden)

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        """The parameters of a new head, which is as wide as the target."""
        sizes = {"next_obs": spaces.obs_size, "reward": 1}
        sizes |= {f"info/{name}": math.prod(shape) for name, shape in spaces.info.items()}
        if self.target not in sizes:
            raise pj.UsageError(
                f"target is {self.target!r}, but must be one of {', '.join(sizes)}."
            )
        if not spaces.feature_size:
            raise pj.UsageError("it needs features, so the network mustn't have its own heads.")
        inputs = jnp.zeros((1, spaces.feature_size + spaces.action_size))
        return {"params": self._head(sizes[self.target]).init(key, inputs)}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        """prediction_coef · the mean squared error of each sample, [samples]."""
        targets = {"next_obs": context.flatten_obs(minibatch.next_obs), "reward": minibatch.reward}
        targets |= {f"info/{name}": value for name, value in minibatch.info.items()}
        target = targets[self.target].reshape(len(minibatch.valid), -1)
        inputs = jnp.hstack([outputs.features, context.flatten_action(minibatch.action)])
        predicted: Any = self._head(target.shape[1]).apply(state["params"], inputs)
        error = jnp.mean((predicted - target) ** 2, axis=1)
        weight = context.hyper.extra["prediction_coef"]
        return weight * error, {f"prediction/{self.target}": error}

    def _head(self, outputs: int) -> nn.Module:
        return nn.Sequential([nn.Dense(self.hidden), nn.relu, nn.Dense(outputs)])
