"""PPO-Lagrangian (Ray, Achiam and Amodei 2019), with the PI rule of Stooke et al. 2020."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Minibatch, Outputs, Spaces

_finite = core.number("a finite number", lambda x: abs(x) < jnp.inf)


class Lagrangian:
    """Keeps an episode's mean total of `info[cost]` within a limit, by a multiplier λ on cost.

    For the name `cost`, the limit is `extra.cost_limit`. Each iteration adds
    `extra.cost_integral` times the excess to λ, which also holds `extra.cost_proportional`
    times the present excess. The excess is a share of the limit, if that is above 1.
    The cost critic reads the present observation alone. See arXiv:2007.03964.

    Args:
        cost: The name of a scalar in the environment's `info`.
        hidden: The width of the cost critic.
    """

    def __init__(self, cost: str = "cost", hidden: int = 64) -> None:
        self.cost, hidden = cost, core.whole(1, 2**14)("hidden", hidden)
        self.EXTRA = {
            f"{cost}_limit": core.hyperparameter(None, _finite, "Limit of an episode's mean cost."),
            f"{cost}_integral": core.hyperparameter(0.5, core.non_negative, "Integral gain."),
            f"{cost}_proportional": core.hyperparameter(
                8.0, core.non_negative, "Proportional gain."
            ),
        }
        self.critic = nn.Sequential(
            [nn.Dense(hidden), nn.tanh, nn.Dense(hidden), nn.tanh, nn.Dense(1)]
        )

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        if spaces.info.get(self.cost) != ():
            raise pj.UsageError(
                f"it needs a scalar info[{self.cost!r}], but info has {spaces.info}."
            )
        params = self.critic.init(key, jnp.zeros((1, spaces.obs_size)))
        return {"params": params, "integral": 0.0, "multiplier": 0.0}

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        if rollout.added_advantage is None:
            raise pj.UsageError(
                "it extends PPO's loss, which this algorithm lacks. Use PPO, or subtract the cost "
                "from the reward with postprocess."
            )
        hyper, (limit, unit) = context.hyper, self._limit(context)
        excess = jnp.clip((context.metrics[f"info/{self.cost}/sum"] - limit) / unit, -1, 1)
        is_known = (context.metrics["episodes"] > 0) & jnp.isfinite(excess)
        excess = jnp.where(is_known, excess, 0.0)
        integral = nn.relu(state["integral"] + hyper.extra[f"{self.cost}_integral"] * excess)
        multiplier = nn.relu(integral + hyper.extra[f"{self.cost}_proportional"] * excess)
        multiplier = jnp.where(is_known, multiplier, state["multiplier"])

        value, next_value = (
            self._value(state, x, context) for x in (rollout.obs, rollout.next_obs)
        )
        # In units of the limit, so that the critic's loss is about as large as PPO's own.
        cost = rollout.info.get(f"{self.cost}/sum", rollout.info[self.cost])
        cost = jnp.where(rollout.valid, cost / unit, value)
        advantage, target = pj.gae(
            cost, value, next_value, rollout.terminated | ~rollout.valid, rollout.truncated,
            gamma=hyper.gamma, gae_lambda=hyper.gae_lambda,
        )  # fmt: skip
        # Centred, but not standardised: where costs hardly differ, they mustn't outweigh rewards.
        advantage = unit * (advantage - context.mean(advantage, rollout.valid))
        rollout = rollout.replace(extra={self.cost: (advantage, target)})
        state = state | {"integral": integral, "multiplier": multiplier}
        return state, rollout, {f"lagrangian/{self.cost}/multiplier": multiplier}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        (advantage, target), hyper = minibatch.extra[self.cost], context.hyper
        log_ratio = outputs.distribution.log_prob(minibatch.action) - minibatch.log_prob
        ratio = jnp.exp(jnp.where(minibatch.valid, log_ratio, 0.0))
        clipped = jnp.clip(ratio, 1 - hyper.clip, 1 + hyper.clip)
        expected_cost = jnp.maximum(ratio * advantage, clipped * advantage)  # the pessimistic one
        value_loss = 0.5 * (self._value(state, minibatch.obs, context) - target) ** 2
        total = state["multiplier"] * expected_cost + hyper.value_coef * value_loss
        return total, {f"lagrangian/{self.cost}/value_loss": value_loss}

    def _limit(self, context: Context) -> tuple[Any, jax.Array]:
        limit = context.hyper.extra[f"{self.cost}_limit"]
        return limit, jnp.maximum(jnp.abs(limit), 1.0)

    def _value(self, state: Any, obs: Any, context: Context) -> jax.Array:
        values: Any = self.critic.apply(state["params"], context.flatten_obs(obs))
        return values[..., 0]
