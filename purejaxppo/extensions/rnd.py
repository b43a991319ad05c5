"""Random network distillation (Burda et al. 2019, arXiv:1810.12894)."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Minibatch, Outputs, Spaces


class RND:
    """A bonus for reaching observations on which a predictor hasn't learned a random network.

    The bonus has a critic of its own, and its return goes on through the ends of episodes, so that
    reaching a goal doesn't forfeit it. It is scaled by that return's standard deviation.

    Args:
        hidden: The width of its networks.
        outputs: How many random features there are to predict.
    """

    EXTRA: ClassVar = {
        "rnd_bonus": core.hyperparameter(
            1.0, core.non_negative, "Weight of the bonus's advantage, beside the reward's."
        ),
        "rnd_gamma": core.hyperparameter(
            0.99, core.fraction, "Discount factor of the bonus.", is_near_one=True
        ),
    }

    def __init__(self, hidden: int = 64, outputs: int = 32) -> None:
        width = core.whole(1, 2**14)
        hidden, outputs = width("hidden", hidden), width("outputs", outputs)
        self.target = nn.Sequential([nn.Dense(hidden), nn.relu, nn.Dense(outputs)])
        self.predictor = nn.Sequential(
            [nn.Dense(hidden), nn.relu, nn.Dense(hidden), nn.relu, nn.Dense(outputs)]
        )
        self.critic = nn.Sequential(
            [nn.Dense(hidden), nn.tanh, nn.Dense(hidden), nn.tanh, nn.Dense(1)]
        )

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        target_key, predictor_key, critic_key = jax.random.split(key, 3)
        obs = jnp.zeros((1, spaces.obs_size))
        return {
            "params": {
                **self.predictor.init(predictor_key, obs),
                "critic": self.critic.init(critic_key, obs),
            },
            "target": self.target.init(target_key, obs),
            "rows": 0.0,  # the discounted sum of the errors so far
            "moments": jnp.zeros(3),  # of those sums: the rollouts seen, the mean, the mean square
        }

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        if rollout.added_advantage is None:
            raise pj.UsageError(
                "it adds to PPO's advantage, which this algorithm lacks. Use PPO, or add a bonus "
                "to the reward with an extension of your own."
            )
        hyper, gamma = context.hyper, context.hyper.extra["rnd_gamma"]
        error = self._error(state, context.flatten_obs(rollout.next_obs))
        error = jnp.where(rollout.valid, error, 0.0)
        rows, sums = jax.lax.scan(lambda total, x: (gamma * total + x,) * 2, state["rows"], error)
        seen = state["moments"][0] + 1
        latest = jnp.stack([context.mean(sums), context.mean(sums**2)])
        mean, square = state["moments"][1:] + (latest - state["moments"][1:]) / seen
        bonus = error / jnp.sqrt(jnp.maximum(square - mean**2, 1e-4 * square) + 1e-20)

        # The next step's observation, which after an ending is the next episode's first.
        value = self._value(state, rollout.obs, context)
        last = self._value(state, jax.tree.map(lambda x: x[-1:], rollout.next_obs), context)
        never = jnp.zeros_like(rollout.valid)
        advantage, target = pj.gae(
            bonus, value, jnp.concatenate([value[1:], last]), never, never,
            gamma=gamma, gae_lambda=hyper.gae_lambda,
        )  # fmt: skip
        added = rollout.added_advantage + hyper.extra["rnd_bonus"] * advantage
        rollout = rollout.replace(added_advantage=added, extra={"rnd": target})
        state = state | {"rows": rows, "moments": jnp.stack([seen, mean, square])}
        return state, rollout, {"rnd/bonus": bonus}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        error = self._error(state, context.flatten_obs(minibatch.next_obs))
        value_loss = (
            0.5 * (self._value(state, minibatch.obs, context) - minibatch.extra["rnd"]) ** 2
        )
        total = error + context.hyper.value_coef * value_loss
        return total, {"rnd/loss": error, "rnd/value_loss": value_loss}

    def _error(self, state: Any, obs: jax.Array) -> jax.Array:
        predicted: Any = self.predictor.apply({"params": state["params"]["params"]}, obs)
        return jnp.mean((predicted - self.target.apply(state["target"], obs)) ** 2, axis=-1)

    def _value(self, state: Any, obs: Any, context: Context) -> jax.Array:
        values: Any = self.critic.apply(state["params"]["critic"], context.flatten_obs(obs))
        return values[..., 0]
