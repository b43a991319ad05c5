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

    The policy minimises PPO's loss plus λ times the expected cost. After each rollout, a
    proportional-integral controller sets λ (Stooke et al. 2020, arXiv:2007.03964):

        excess   = clip((the episodes' mean cost − limit) / max(|limit|, 1), ±1)
        integral ← max(0, integral + cost_integral · excess)
        λ        = max(0, integral + cost_proportional · excess)

    For the name `cost`, the limit is `extra.cost_limit`, and the gains are `extra.cost_integral`
    and `extra.cost_proportional`. A critic of its own predicts the cost to come, from the present
    observation alone.

    Args:
        cost: The name of a scalar in the environment's `info`.
        hidden: The width of the cost critic.
    """

    def __init__(self, cost: str = "cost", hidden: int = 64) -> None:
        self.cost = cost
        hidden = core.whole(1, 2**14)("hidden", hidden)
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
        """A new cost critic, and λ = 0."""
        if spaces.info.get(self.cost) != ():
            raise pj.UsageError(
                f"it needs a scalar info[{self.cost!r}], but info has {spaces.info}."
            )
        params = self.critic.init(key, jnp.zeros((1, spaces.obs_size)))
        return {"params": params, "integral": 0.0, "multiplier": 0.0}

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        """Update λ, and keep the cost's advantages and targets for `loss`."""
        if rollout.added_advantage is None:
            raise pj.UsageError(
                "it extends PPO's loss, which this algorithm lacks. Use PPO, or subtract the cost "
                "from the reward with postprocess."
            )
        hyper = context.hyper
        limit = hyper.extra[f"{self.cost}_limit"]
        unit = jnp.maximum(jnp.abs(limit), 1.0)

        # If no episode ended in this rollout, the cost isn't known, and λ stays as it is.
        episode_cost = context.metrics[f"info/{self.cost}/sum"]
        excess = jnp.clip((episode_cost - limit) / unit, -1, 1)
        is_known = (context.metrics["episodes"] > 0) & jnp.isfinite(excess)
        excess = jnp.where(is_known, excess, 0.0)
        integral = nn.relu(state["integral"] + hyper.extra[f"{self.cost}_integral"] * excess)
        multiplier = nn.relu(integral + hyper.extra[f"{self.cost}_proportional"] * excess)
        multiplier = jnp.where(is_known, multiplier, state["multiplier"])

        advantage, target = self._cost_advantages(state, rollout, unit, context)
        rollout = rollout.replace(extra={self.cost: (advantage, target)})
        state = state | {"integral": integral, "multiplier": multiplier}
        return state, rollout, {f"lagrangian/{self.cost}/multiplier": multiplier}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        """λ · PPO's clipped objective on cost + value_coef · ½(V − target)², for each sample."""
        hyper = context.hyper
        advantage, target = minibatch.extra[self.cost]
        log_ratio = outputs.distribution.log_prob(minibatch.action) - minibatch.log_prob
        ratio = jnp.exp(jnp.where(minibatch.valid, log_ratio, 0.0))
        clipped = jnp.clip(ratio, 1 - hyper.clip, 1 + hyper.clip)
        # PPO takes the pessimistic one of the two terms, and for a cost that is the larger.
        expected_cost = jnp.maximum(ratio * advantage, clipped * advantage)
        value_loss = 0.5 * (self._value(state, minibatch.obs, context) - target) ** 2
        total = state["multiplier"] * expected_cost + hyper.value_coef * value_loss
        return total, {f"lagrangian/{self.cost}/value_loss": value_loss}

    def _cost_advantages(
        self, state: Any, rollout: pj.Rollout, unit: jax.Array, context: Context
    ) -> tuple[jax.Array, jax.Array]:
        """GAE on the cost: advantages in raw cost, and targets in `unit`s, each [steps, rows]."""
        value = self._value(state, rollout.obs, context)
        next_value = self._value(state, rollout.next_obs, context)
        # Where an action is repeated, `NAME/sum` holds the cost of all its repeats.
        cost = rollout.info.get(f"{self.cost}/sum", rollout.info[self.cost])
        # The critic works in units of the limit, so that its loss is about as large as PPO's own.
        # An invalid step counts as terminated with the cost V, which makes its δ zero.
        cost = jnp.where(rollout.valid, cost / unit, value)
        advantage, target = pj.gae(
            cost,
            value,
            next_value,
            rollout.terminated | ~rollout.valid,
            rollout.truncated,
            gamma=context.hyper.gamma,
            gae_lambda=context.hyper.gae_lambda,
        )
        # The advantages are centred but not standardised. Where costs hardly differ, standardising
        # would enlarge their noise until it outweighed the rewards.
        return unit * (advantage - context.mean(advantage, rollout.valid)), target

    def _value(self, state: Any, obs: Any, context: Context) -> jax.Array:
        """The cost critic's prediction of the cost to come, for each observation."""
        values: Any = self.critic.apply(state["params"], context.flatten_obs(obs))
        return values[..., 0]
