"""One policy as its algorithm sees it: its settings, and how its network is called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import AxisName, Config, Hyper, Number, PyTree, UsageError
from purejaxppo.core.normalisers import normalise_obs, reward_scale
from purejaxppo.core.optimizers import flat_optimizer
from purejaxppo.core.simulator import Simulator
from purejaxppo.core.state import LearnerState
from purejaxppo.environments import spaces
from purejaxppo.networks import ActionSpace, Inputs, Model, Outputs, sort_inputs


@dataclass(frozen=True)
class Learner:
    """The first argument of an algorithm's functions. What learning changes is in `LearnerState`.

    Attributes:
        config: The policy's settings, with the algorithm's own, and with named code loaded.
        agents: Those that follow the policy. Each environment has a row for each, side by side.
        progress: 0 in the first iteration, and 1 in the last.
        axis_name: For `jax.lax.psum`, where the environments are split over devices.
    """

    config: Config
    model: Model
    agents: tuple[str, ...]
    act: Callable[..., Any]  # the algorithm's
    progress: Number = 0.0
    axis_name: AxisName = ()
    extension_loss: Callable[..., Any] | None = None  # the trainer sets it, for `run_epochs`
    # Likewise: the simulator, or why there is none.
    simulator_or_reason: Simulator | str = "it is for `learn`"

    @property
    def actions(self) -> ActionSpace:
        return self.model.actions

    @property
    def simulator(self) -> Simulator:
        """In `learn`: the rollout's environments, to step and to differentiate through."""
        if isinstance(self.simulator_or_reason, str):
            raise UsageError(f"There is no learner.simulator, since {self.simulator_or_reason}.")
        return self.simulator_or_reason

    def apply(self, state: LearnerState, obs: PyTree, params: PyTree = None) -> Outputs:
        """The network on raw observations [..., *shape], each as an episode's first.

        Without `params`, it has those of `state`.
        """
        model = self.model
        part, x = jax.tree.leaves(model.obs_space)[0], jax.tree.leaves(obs)[0]
        leading = x.shape[: x.ndim - len(part.shape)]
        obs = jax.tree.map(lambda part, x: x.reshape(-1, *part.shape), model.obs_space, obs)
        rows = len(jax.tree.leaves(obs)[0])
        seen = Observation(obs, spaces.zeros(model.joint_space, (rows,)), jnp.ones(rows, bool))
        params = state.params if params is None else params
        outputs = forward(model, params, state.obs_stats, model.blank_carry(rows), seen)
        return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), outputs)

    def flatten_obs(self, state: LearnerState, obs: PyTree, for_critic: bool = False) -> jax.Array:
        """Raw observations as normalised vectors [..., n], `for_critic` with its own part too."""
        stats, inputs = state.obs_stats._replace(mask=None), sort_inputs(obs)._replace(mask=None)
        if not (for_critic and inputs.critic):
            stats, inputs = stats._replace(critic=None), inputs._replace(critic=None)
        seen = normalise_obs(stats, inputs)._asdict().items()
        return jnp.concatenate([self.model.flatten_obs(x, n) for n, x in seen if x is not None], -1)

    def blank_obs(self, leading: tuple[int, ...] = ()) -> PyTree:
        """Zeros in the shapes and dtypes of a rollout's observations, to store those in."""

        def blank(part: spaces.Part) -> jax.Array:
            dtype = jnp.uint8 if isinstance(part, spaces.Flags) else spaces.dtype_of(part)
            return jnp.zeros((*leading, *part.shape), dtype)  # type: ignore[misc]

        return jax.tree.map(blank, self.model.obs_space)

    def reward_scale(self, state: LearnerState) -> Number:
        """The deviation of the discounted return so far, or 1 without `normalize_reward`."""
        return reward_scale(state.return_stats) if self.config.normalize_reward else 1.0

    def scale_rewards(self, state: LearnerState, rewards: jax.Array, hyper: Hyper) -> jax.Array:
        """clip(r / `reward_scale`, ±reward_clip), so that values stay near 1.

        No mean is subtracted, which would change the task.
        """
        if not self.config.normalize_reward:
            return rewards
        return jnp.clip(rewards / self.reward_scale(state), -hyper.reward_clip, hyper.reward_clip)

    def added_advantage(self, state: LearnerState, rollout: Any) -> Number:
        """What extensions add to the advantages, in the units of scaled reward, or else 0.

        Where scaling magnifies tiny rewards, such as a step's cost, they mustn't drown a bonus.
        """
        if rollout.added_advantage is None:
            return 0.0
        return rollout.added_advantage / jnp.clip(self.reward_scale(state), 1e-3, 1.0)

    def init_optimizer(self, params: PyTree) -> optax.OptState:
        """The first state of the optimiser that `gradient_step` runs, for any parameters."""
        return flat_optimizer(self.config.optimizer, params, 1.0).init(ravel_pytree(params)[0])


class Observation(NamedTuple):
    """What a policy sees at one step. It has a row for each of its agents in each environment."""

    own: PyTree
    joint: PyTree  # all agents' observations for a central critic, or None
    first: jax.Array  # this step begins an episode


def forward(
    model: Model, params: PyTree, obs_stats: Inputs, carry: PyTree, obs: Observation
) -> Outputs:
    """The network on one step [rows, ...], as a window of length 1."""
    inputs, first = jax.tree.map(lambda x: x[:, None], (sort_inputs(obs.own, obs.joint), obs.first))
    carry, *outputs = model.apply(params, carry, normalise_obs(obs_stats, inputs), first)
    return Outputs(carry, *jax.tree.map(lambda x: x[:, 0], outputs))
