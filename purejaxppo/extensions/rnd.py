"""Random network distillation (Burda et al. 2019, arXiv:1810.12894).

A predictor learns to copy a fixed random network. Its error is a bonus for new observations.
"""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Minibatch, Outputs, Spaces


class RND:
    """An exploration bonus for reaching observations that have seldom been seen.

    A predictor f̂ learns to copy a fixed random network f. It does that worst on unfamiliar
    observations, so its error serves as the bonus:

        bonus = mean((f̂(s′) − f(s′))²) / the standard deviation of that error's discounted sum

    The bonus has a critic of its own, and its advantage is added to the reward's. Its return goes
    on through the ends of episodes, so that reaching a goal doesn't forfeit it.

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
        check_width = core.whole(1, 2**14)
        hidden = check_width("hidden", hidden)
        outputs = check_width("outputs", outputs)
        self.target = nn.Sequential([nn.Dense(hidden), nn.relu, nn.Dense(outputs)])
        self.predictor = nn.Sequential(
            [nn.Dense(hidden), nn.relu, nn.Dense(hidden), nn.relu, nn.Dense(outputs)]
        )
        self.critic = nn.Sequential(
            [nn.Dense(hidden), nn.tanh, nn.Dense(hidden), nn.tanh, nn.Dense(1)]
        )

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        """Three new networks. The predictor and the critic are trained, and the target is not."""
        target_key, predictor_key, critic_key = jax.random.split(key, 3)
        obs = jnp.zeros((1, spaces.obs_size))
        predictor = self.predictor.init(predictor_key, obs)
        critic = self.critic.init(critic_key, obs)
        return {
            # Stored runs have the predictor's parameters under this second "params".
            "params": {"params": predictor["params"], "critic": critic},
            "target": self.target.init(target_key, obs),
            "rows": 0.0,  # the discounted sum of the errors so far
            "moments": jnp.zeros(3),  # of those sums: the rollouts seen, the mean, the mean square
        }

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        """Add the bonus's advantages to the rollout, and keep its critic's targets for `loss`."""
        if rollout.added_advantage is None:
            raise pj.UsageError(
                "it adds to PPO's advantage, which this algorithm lacks. Use PPO, or add a bonus "
                "to the reward with an extension of your own."
            )
        hyper = context.hyper
        error = self._error(state, context.flatten_obs(rollout.next_obs))
        error = jnp.where(rollout.valid, error, 0.0)
        state, scale = self._update_scale(state, error, context)
        bonus = error / scale

        # The bonus's return ignores the ends of episodes. So a step leads to the next step's
        # observation, which after an ending is the next episode's first.
        value = self._value(state, rollout.obs, context)
        last_next_obs = jax.tree.map(lambda x: x[-1:], rollout.next_obs)
        last_next_value = self._value(state, last_next_obs, context)
        never = jnp.zeros_like(rollout.valid)
        advantage, target = pj.gae(
            rewards=bonus,
            values=value,
            next_values=jnp.concatenate([value[1:], last_next_value]),
            terminated=never,
            truncated=never,
            gamma=hyper.extra["rnd_gamma"],
            gae_lambda=hyper.gae_lambda,
        )
        added_advantage = rollout.added_advantage + hyper.extra["rnd_bonus"] * advantage
        rollout = rollout.replace(added_advantage=added_advantage, extra={"rnd": target})
        return state, rollout, {"rnd/bonus": bonus}

    def loss(
        self, state: Any, outputs: Outputs, minibatch: Minibatch, context: Context
    ) -> tuple[Any, ...]:
        """The predictor's error + value_coef · ½(V − target)² of the critic, for each sample."""
        error = self._error(state, context.flatten_obs(minibatch.next_obs))
        value = self._value(state, minibatch.obs, context)
        value_loss = 0.5 * (value - minibatch.extra["rnd"]) ** 2
        total = error + context.hyper.value_coef * value_loss
        return total, {"rnd/loss": error, "rnd/value_loss": value_loss}

    def _update_scale(
        self, state: Any, error: jax.Array, context: Context
    ) -> tuple[Any, jax.Array]:
        """Track the discounted sums of `error` [steps, rows], and give their standard deviation."""
        gamma = context.hyper.extra["rnd_gamma"]

        def accumulate(total: jax.Array, step_error: jax.Array) -> tuple[jax.Array, jax.Array]:
            total = gamma * total + step_error
            return total, total

        last_sums, sums = jax.lax.scan(accumulate, state["rows"], error)

        # Each rollout counts equally in the running mean and mean square.
        rollouts = state["moments"][0] + 1
        latest = jnp.stack([context.mean(sums), context.mean(sums**2)])
        before = state["moments"][1:]
        mean, square = before + (latest - before) / rollouts
        # The lower limit keeps the bonus from exploding where the sums hardly vary.
        variance = jnp.maximum(square - mean**2, 1e-4 * square)
        state = state | {"rows": last_sums, "moments": jnp.stack([rollouts, mean, square])}
        return state, jnp.sqrt(variance + 1e-20)

    def _error(self, state: Any, obs: jax.Array) -> jax.Array:
        """The predictor's mean squared error [...] on flattened observations [..., n]."""
        predicted: Any = self.predictor.apply({"params": state["params"]["params"]}, obs)
        return jnp.mean((predicted - self.target.apply(state["target"], obs)) ** 2, axis=-1)

    def _value(self, state: Any, obs: Any, context: Context) -> jax.Array:
        """The prediction of the bonus to come by the bonus's own critic, for each observation."""
        values: Any = self.critic.apply(state["params"]["critic"], context.flatten_obs(obs))
        return values[..., 0]
