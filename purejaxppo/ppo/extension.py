"""What an extension is given, and where the algorithm calls a policy's extensions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName, Hyper, PyTree
from purejaxppo.networks.model import Model, Outputs, sort_inputs
from purejaxppo.ppo.normalisers import ObsStats, normalise_obs
from purejaxppo.ppo.state import LearnerState, Metrics
from purejaxppo.ppo.statistics import moments

if TYPE_CHECKING:
    from purejaxppo.ppo.rollout import Rollout


class Spaces(NamedTuple):
    """What an extension's `init` is told about its policy.

    Attributes:
        policy: The policy's name.
        observation: One agent's observation space.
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
        advantage: With any `added_advantage`, and before it is standardised.
        target: What the critic is trained towards.
        extra: What extensions put into `rollout.extra`.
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
    advantage: jax.Array
    target: jax.Array


@dataclass(frozen=True)
class Context:
    """The last argument of each of an extension's methods but `init`.

    Attributes:
        key: A random key, for this call alone.
        hyper: The policy's numbers as this iteration uses them, with your own in `hyper.extra`.
        progress: 0 in the first iteration, and 1 in the last. It never goes back.
        metrics: The scores of the episodes that ended in this rollout: `episodes` counts them, and
            `episode_return`, `episode_length`, `info/NAME` and `info/NAME/sum` are means, or NaN
            if none ended. It is empty in `env_params`, which comes before the rollout.
    """

    key: jax.Array
    hyper: Hyper
    progress: jax.Array
    metrics: Mapping[str, jax.Array]
    _model: Model = field(repr=False)
    _obs_stats: ObsStats = field(repr=False)
    _axis_name: AxisName = field(repr=False)

    def mean(self, x: jax.Array, where: jax.Array | None = None) -> jax.Array:
        """The mean on all of the member's devices together, or 0 of nothing.

        Samples that aren't finite are left out.

        Args:
            x: An array, of which each device holds its own environments' share.
            where: Flags such as `rollout.valid`. The mean is over their axes, and where they are
                true. Without them, it is over all of `x`.
        """
        x = jnp.asarray(x, jnp.float32)
        where = jnp.ones_like(x, bool) if where is None else where
        where &= jnp.isfinite(x).reshape(*where.shape, -1).all(-1)
        return moments(x, where, self._axis_name)[1]

    def sum(self, x: PyTree) -> PyTree:
        """The sum of each device's `x`, in the same shape. It is for counts."""
        return jax.lax.psum(x, self._axis_name)

    def flatten_obs(self, obs: PyTree) -> jax.Array:
        """What the actor sees of `obs`, scaled as for the actor, as vectors [..., obs_size]."""
        own = self._obs_stats._replace(private=None, mask=None)
        inputs = normalise_obs(own, sort_inputs(obs)._replace(critic=None, mask=None))
        return self._model.flatten_obs(inputs.actor)

    def flatten_action(self, action: PyTree) -> jax.Array:
        """Vectors [..., action_size], with choices one-hot and a Box's bounds at ±1."""
        return self._model.actions.as_vectors(action)


# From the parameters, the network's outputs, the samples and their windows' indices:
# a loss for each sample [windows, steps], and metrics of the same shape.
ExtensionLoss = Callable[[PyTree, Outputs, Minibatch, jax.Array], tuple[jax.Array, Metrics]]


class Extensions(Protocol):
    """All of one policy's extensions, in order. The trainer builds it, and checks each answer."""

    def init(self, key: jax.Array) -> tuple[PyTree, PyTree]:
        """Their parameters, which train with the network's, and the rest of their state."""

    def on_rollout(
        self, state: LearnerState, rollout: "Rollout", context: Context
    ) -> tuple[LearnerState, "Rollout", Metrics]: ...

    def loss(self, state: LearnerState, context: Context) -> ExtensionLoss | None:
        """Their part of the loss for this iteration, if they have one."""
