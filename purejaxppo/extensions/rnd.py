"""Random network distillation (Burda et al. 2019, arXiv:1810.12894)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import purejaxppo as pj

if TYPE_CHECKING:
    from purejaxppo.extensions import Context, Minibatch, Outputs, Spaces


class RND:
    """A bonus for reaching observations on which a predictor hasn't learned a random network.

    `extra.rnd_bonus` (1) is its weight, in raw reward for each standard deviation of the error.
    The bonus joins the reward, so one critic values both. The paper has a second one.

    Args:
        hidden: The width of both networks.
        outputs: How many random features there are to predict.
    """

    def __init__(self, hidden: int = 64, outputs: int = 32) -> None:
        self.target = nn.Sequential([nn.Dense(hidden), nn.relu, nn.Dense(outputs)])
        self.predictor = nn.Sequential(
            [nn.Dense(hidden), nn.relu, nn.Dense(hidden), nn.relu, nn.Dense(outputs)]
        )

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        (target_key, predictor_key), obs = jax.random.split(key), jnp.zeros((1, spaces.obs_size))
        return {
            "params": self.predictor.init(predictor_key, obs),
            "target": self.target.init(target_key, obs),
            "rollouts": 0.0,
            "variance": 0.0,  # of the error, averaged over those rollouts
        }

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        error = self._error(state, context.flatten_obs(rollout.next_obs))
        variance = context.mean((error - context.mean(error, rollout.valid)) ** 2, rollout.valid)
        rollouts = state["rollouts"] + 1
        variance = state["variance"] + (variance - state["variance"]) / rollouts
        bonus = context.hyper.extra.get("rnd_bonus", 1.0) * error / jnp.sqrt(variance + 1e-8)
        state = state | {"rollouts": rollouts, "variance": variance}
        return state, rollout.replace(reward=rollout.reward + bonus), {"rnd/bonus": bonus}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        error = self._error(state, context.flatten_obs(minibatch.next_obs))
        return error, {"rnd/loss": error}

    def _error(self, state: Any, obs: jax.Array) -> jax.Array:
        predicted: Any = self.predictor.apply(state["params"], obs)
        return jnp.mean((predicted - self.target.apply(state["target"], obs)) ** 2, axis=-1)
