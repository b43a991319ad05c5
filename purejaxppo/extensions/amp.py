"""Adversarial motion priors (Peng et al. 2021, arXiv:2104.02180).

A discriminator D learns to tell the demonstrations' transitions from the policy's.
"""

from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Spaces

_UNSEEN_PARTS = ("critic", "action_mask")  # the discriminator doesn't read these
_CLIP = 10.0  # in standard deviations


class AMP:
    """Rewards transitions that a discriminator D mistakes for those of demonstrations.

        style  = max(0, 1 − ¼ (D(s, s') − 1)²)
        reward = amp_task_weight · the task's reward + amp_style_weight · style

    D learns by least squares to give 1 for the demonstrations and −1 for the policy, with a penalty
    on its gradient at the demonstrations. It has an optimiser of its own, so it works with any
    algorithm. It reads what the actor sees of one observation and of the next.

    Args:
        demonstrations: A file or a list of episodes, as `pj.load_episodes` takes. It needs no
            actions and no rewards.
        hidden: The width of the discriminator's two layers.
        updates: How many gradient steps it takes after each rollout.
        batch_size: How many demonstrated transitions such a step reads, and how many played ones.
    """

    EXTRA: ClassVar = {
        "amp_style_weight": core.hyperparameter(
            1.0, core.non_negative, "Weight of the style reward, which is between 0 and 1."
        ),
        "amp_task_weight": core.hyperparameter(
            1.0, core.non_negative, "Weight of the task's own reward."
        ),
        "amp_gradient_penalty": core.hyperparameter(
            10.0, core.non_negative, "Weight of the penalty on the discriminator's gradient."
        ),
        "amp_lr": core.hyperparameter(
            1e-3, core.non_negative, "The discriminator's learning rate."
        ),
    }
    DATA: ClassVar = ("demonstrations",)

    def __init__(
        self, demonstrations: Any, hidden: int = 64, updates: int = 8, batch_size: int = 256
    ) -> None:
        episodes = pj.load_episodes(demonstrations)
        # Each field's arrays are joined, so that the episodes follow each other in one dict.
        self.demonstrations = jax.tree.map(lambda *arrays: np.concatenate(arrays), *episodes)
        self.updates = core.whole(1, 2**20)("updates", updates)
        self.batch_size = core.whole(1, 2**20)("batch_size", batch_size)
        hidden = core.whole(1, 2**14)("hidden", hidden)
        self.discriminator = nn.Sequential(
            [nn.Dense(hidden), nn.relu, nn.Dense(hidden), nn.relu, nn.Dense(1)]
        )

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        """A new discriminator, and the state of its optimiser."""
        inputs = self._demonstrated(spaces.observation)[:1]
        weights = self.discriminator.init(key, inputs)
        return {"weights": weights, "opt_state": optax.adam(1.0).init(weights)}

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        """Train the discriminator on the rollout, and then add the style reward to it."""
        space = context.spaces.observation
        raw_demonstrated = self._demonstrated(space)
        obs = context.newest_obs(rollout.obs)
        next_obs = context.newest_obs(rollout.next_obs)
        played = _transitions(space, obs, next_obs)  # [steps, rows, n]
        played = jnp.where(rollout.valid[..., None], _standardised(played, raw_demonstrated), 0.0)
        demonstrated = jnp.asarray(_standardised(raw_demonstrated, raw_demonstrated))

        played_samples = played.reshape(rollout.valid.size, -1)
        valid = rollout.valid.ravel()
        state, metrics = self._train(state, demonstrated, played_samples, valid, context)

        score = self._score(state["weights"], played)
        style = jnp.maximum(0.0, 1 - 0.25 * (score - 1) ** 2)
        extra = context.hyper.extra
        reward = extra["amp_task_weight"] * rollout.reward + extra["amp_style_weight"] * style
        return state, rollout.replace(reward=reward), metrics | {"amp/style_reward": style}

    def _demonstrated(self, space: Any) -> np.ndarray:
        """The demonstrations' transitions [steps, n]. They are a constant that all seeds share."""
        steps = core.read_demonstrations(self.demonstrations, space)
        if not steps.has_next_obs.any():
            raise pj.UsageError(
                "the demonstrations hold no transition, since each episode has one step. Add "
                "next_obs, or check terminated and truncated."
            )
        with jax.ensure_compile_time_eval():
            transitions = _transitions(space, steps.obs, steps.next_obs)
        return np.asarray(transitions)[steps.has_next_obs]

    def _train(
        self,
        state: Any,
        demonstrated: jax.Array,
        played: jax.Array,
        valid: jax.Array,
        context: Context,
    ) -> tuple[Any, core.Metrics]:
        """Train D on demonstrated (real) and played (fake) transitions, each [samples, n]."""
        optimizer = optax.adam(context.hyper.extra["amp_lr"])
        penalty_weight = context.hyper.extra["amp_gradient_penalty"]

        def loss(weights: Any, real: jax.Array, fake: jax.Array, is_valid: jax.Array) -> Any:
            """E_real[(D − 1)²] + E_fake[(D + 1)²] + ½ · penalty_weight · E_real[‖∇D‖²]."""
            score_and_slope = jax.value_and_grad(partial(self._score, weights))
            real_score, slope = jax.vmap(score_and_slope)(real)
            fake_score = self._score(weights, fake)
            share = is_valid / jnp.maximum(is_valid.sum(), 1)
            error = jnp.mean((real_score - 1) ** 2) + jnp.sum(share * (fake_score + 1) ** 2)
            penalty = jnp.mean(jnp.sum(slope**2, axis=-1))
            total = error + 0.5 * penalty_weight * penalty
            metrics = {
                "amp/loss": error,
                "amp/demonstration_score": real_score.mean(),
                "amp/policy_score": jnp.sum(share * fake_score),
            }
            return total, metrics

        def update(state: Any, indices: tuple[jax.Array, jax.Array]) -> tuple[Any, core.Metrics]:
            real_indices, fake_indices = indices
            real = demonstrated[real_indices]
            fake = played[fake_indices]
            is_valid = valid[fake_indices]
            grads, metrics = jax.grad(loss, has_aux=True)(state["weights"], real, fake, is_valid)
            # Where environments are split over devices, all must take the same step. A sum serves
            # as well as a mean, since Adam divides by the gradient's size.
            changes, opt_state = optimizer.update(context.sum(grads), state["opt_state"])
            weights = optax.apply_updates(state["weights"], changes)
            return {"weights": weights, "opt_state": opt_state}, metrics

        real_key, fake_key = jax.random.split(context.key)
        shape = (self.updates, self.batch_size)
        real_indices = jax.random.randint(real_key, shape, 0, len(demonstrated))
        fake_indices = jax.random.randint(fake_key, shape, 0, len(played))
        state, metrics = jax.lax.scan(update, state, (real_indices, fake_indices))
        return state, jax.tree.map(jnp.mean, metrics)

    def _score(self, weights: Any, transitions: jax.Array) -> jax.Array:
        """The discriminator's output for each of the transitions [..., n], as [...]."""
        scores: Any = self.discriminator.apply(weights, transitions)
        return scores[..., 0]


def _transitions(space: Any, obs: Any, next_obs: Any) -> jax.Array:
    """The discriminator's inputs [..., n]: s beside the change s' − s.

    Where steps are short, s' itself is nearly s, and would hide how the agent moves.
    """
    before = _as_vectors(space, obs)
    after = _as_vectors(space, next_obs)
    return jnp.concatenate([before, after - before], axis=-1)


def _as_vectors(space: Any, obs: Any, unseen: tuple[str, ...] = _UNSEEN_PARTS) -> jax.Array:
    """Observations [..., *shape] as vectors [..., n], with categories one-hot."""
    if isinstance(space, Dict):
        names = sorted(space.keys() - unseen)
        vectors = [_as_vectors(space[name], obs[name], unseen=()) for name in names]
        return jnp.concatenate(vectors, axis=-1)
    if isinstance(space, Tuple):
        vectors = [_as_vectors(part, obs[i], unseen=()) for i, part in enumerate(space)]
        return jnp.concatenate(vectors, axis=-1)
    leading = obs.shape[: obs.ndim - len(space.shape)]
    if isinstance(space, Discrete | MultiDiscrete):
        widest = space.n if isinstance(space, Discrete) else space.nvec.max()
        obs = jax.nn.one_hot(obs - space.start, int(widest))
    return jnp.asarray(obs, jnp.float32).reshape(*leading, -1)


def _standardised(transitions: Any, demonstrated: np.ndarray) -> Any:
    """Standardise by the demonstrations' statistics, which stay the same as the policy changes."""
    mean = demonstrated.mean(0, np.float64)
    std = demonstrated.std(0, np.float64)
    std = np.where(std > 1e-6 * np.abs(mean), std, 1.0)  # a constant has no scale
    leading_axes = tuple(range(transitions.ndim - 1))
    mean = np.expand_dims(mean, leading_axes).astype(np.float32)
    std = np.expand_dims(std, leading_axes).astype(np.float32)
    return ((transitions - mean) / std).clip(-_CLIP, _CLIP)
