"""The arguments that an extension's methods get: `Spaces`, `Minibatch` and `Context`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import Hyper, PyTree, UsageError
from purejaxppo.core.learner import Learner
from purejaxppo.core.state import LearnerState
from purejaxppo.core.statistics import moments
from purejaxppo.networks import Outputs


class Spaces(NamedTuple):
    """What an extension's `init` is told about its policy.

    Attributes:
        policy: The policy's name.
        observation: One agent's observation space, before any `history`.
        action: Its action space.
        info: The shape of each entry of `rollout.info`, by name.
        obs_size: The width of what `context.flatten_obs` gives.
        action_size: The width of what `context.flatten_action` gives.
        feature_size: The width of `outputs.features`.
    """

    policy: str
    observation: Any
    action: Any
    info: dict[str, tuple[int, ...]]
    obs_size: int
    action_size: int
    feature_size: int


class Minibatch(NamedTuple):
    """The samples of one gradient step. Every leaf is [samples, ...].

    Most fields are those of the `Rollout`, as `on_rollout` left them.

    Attributes:
        reward: After reward scaling.
        extra: What extensions put into `rollout.extra`.
        samples: What the algorithm's own loss reads, before any of it is standardised.
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    next_obs: PyTree
    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array
    first: jax.Array
    log_prob: jax.Array
    value: jax.Array
    info: dict[str, jax.Array]
    extra: dict[str, PyTree]
    samples: Any

    @property
    def advantage(self) -> Any:
        """Each sample's advantage with any `added_advantage`, or None if the algorithm has none."""
        return getattr(self.samples, "advantage", None)

    @property
    def target(self) -> Any:
        """What the critic is trained towards, or None if the algorithm's samples lack it."""
        return getattr(self.samples, "target", None)


@dataclass(frozen=True)
class Context:
    """The last argument of each of an extension's methods but `init`.

    Attributes:
        key: A random key, for this call alone.
        hyper: The policy's hyperparameters, as scheduled and annealed, with yours in `hyper.extra`.
        progress: 0 in the first iteration, and 1 in the last. It never decreases.
        metrics: The scores of the episodes that ended in this rollout: `episodes` counts them, and
            `episode_return`, `episode_length`, `info/NAME` and `info/NAME/sum` are means, or NaN
            if none ended. It is empty in the methods that come before the rollout.
        spaces: The `Spaces` that the extension's `init` was given.
    """

    key: jax.Array
    hyper: Hyper
    progress: jax.Array
    metrics: Mapping[str, jax.Array]
    _learner: Learner = field(repr=False)
    _state: LearnerState = field(repr=False)
    _play: Callable[..., dict[str, jax.Array]] | None = field(default=None, repr=False)
    spaces: Any = field(default=None, repr=False)

    def apply(self, obs: PyTree, params: PyTree = None) -> Outputs:
        """Run the network on observations. A memory starts empty, as at an episode's first step.

        In an extension's `loss`, gradients flow through this call.

        Args:
            obs: Raw observations, with any leading axes.
            params: The network's parameters, by layer. Without them, it uses the present ones.
        """
        return self._learner.apply(self._state, obs, params)

    def mean(self, x: jax.Array, where: jax.Array | None = None) -> jax.Array:
        """The mean of `x` over all of the member's devices.

        Samples that aren't finite are left out. If no sample is left, the result is 0.

        Args:
            x: An array, of which each device holds its own environments' share.
            where: Flags such as `rollout.valid`. The mean is over their axes, and where they are
                true. Without them, it is over all of `x`.
        """
        x = jnp.asarray(x, jnp.float32)
        if where is None:
            where = jnp.ones_like(x, bool)
        is_finite = jnp.isfinite(x).reshape(*where.shape, -1).all(-1)
        _, mean, _ = moments(x, where & is_finite, self._learner.axis_name)
        return mean

    def sum(self, x: PyTree) -> PyTree:
        """Add up the `x` of all devices, element by element. Use it for counts."""
        return jax.lax.psum(x, self._learner.axis_name)

    def gather(self, x: PyTree) -> PyTree:
        """Join the `x` of all devices along the first axis, so that all can keep one state."""
        axis_name = self._learner.axis_name
        return jax.lax.all_gather(x, axis_name, tiled=True) if axis_name else x

    def play(self, levels: jax.Array, key: jax.Array) -> dict[str, jax.Array]:
        """Play one episode on each level, with sampled actions and no learning.

        Only an extension's `choose_levels` may call it.

        Args:
            levels: The seeds of `reset`, as uint32 [episodes].
            key: The random key for the actions and the steps.

        Returns:
            `episode_return`, `info/NAME` and `info/NAME/sum`, each [episodes].
        """
        if self._play is None:
            raise UsageError("context.play is for an extension's method choose_levels.")
        return self._play(levels, key)

    def scale_rewards(self, rewards: jax.Array) -> jax.Array:
        """Scale raw rewards as the algorithm does, to the units of `rollout.value`."""
        return self._learner.scale_rewards(self._state, rewards, self.hyper)

    def unscale_values(self, values: jax.Array) -> jax.Array:
        """Convert values to the units of raw reward, which stay the same as training goes on."""
        return values * self._learner.reward_scale(self._state)

    def newest_obs(self, obs: PyTree) -> PyTree:
        """Drop the history from a rollout's `obs`, which leaves what `Policy.act` takes."""
        history = self._learner.model.history
        return history.newest(obs) if history else obs

    def flatten_obs(self, obs: PyTree) -> jax.Array:
        """Turn the actor's part of raw observations into normalised vectors [..., obs_size]."""
        return self._learner.flatten_obs(self._state, obs)

    def flatten_action(self, action: PyTree) -> jax.Array:
        """Turn actions into vectors [..., action_size]: choices one-hot, and bounds at ±1."""
        return self._learner.actions.as_vectors(action)
