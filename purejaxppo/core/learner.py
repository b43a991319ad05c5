"""One policy as its algorithm sees it: its settings, and how its network is called.

A *carry* is a recurrent network's memory. `sort_inputs` splits an observation into what the actor
reads, what only the critic reads, and the action mask.
"""

import math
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
from purejaxppo.networks.inputs import leading_shape


@dataclass(frozen=True)
class Learner:
    """What is fixed about a policy: its settings, its network and its agents.

    It is the first argument of an algorithm's functions. All that changes is in `LearnerState`.

    Attributes:
        config: The policy's settings, including the algorithm's own. Where a setting names code,
            as in `file.py:function`, it holds the loaded object.
        agents: The names of the agents that follow the policy. Each environment has a row for each
            of them, and those rows are next to each other.
        progress: 0 in the first iteration, and 1 in the last.
        axis_name: For `jax.lax.psum`, where the environments are split over devices.
    """

    config: Config
    model: Model
    agents: tuple[str, ...]
    act: Callable[..., Any]  # the algorithm's function `act`
    progress: Number = 0.0
    axis_name: AxisName = ()
    extension_loss: Callable[..., Any] | None = None  # the trainer sets it, for `run_epochs`
    # The trainer sets this to the simulator before `learn`, or to the reason why there is none.
    simulator_or_reason: Simulator | str = "it is for `learn`"

    @property
    def actions(self) -> ActionSpace:
        """The action space, which turns the network's outputs into a distribution."""
        return self.model.actions

    @property
    def simulator(self) -> Simulator:
        """The rollout's environments, which `learn` can step and differentiate through."""
        if isinstance(self.simulator_or_reason, str):
            raise UsageError(f"There is no learner.simulator, since {self.simulator_or_reason}.")
        return self.simulator_or_reason

    def apply(self, state: LearnerState, obs: PyTree, params: PyTree = None) -> Outputs:
        """Run the network on observations. A memory starts empty, as at an episode's first step.

        Args:
            state: The policy's state, whose statistics normalise the observations.
            obs: Raw observations [..., *shape], with any leading axes.
            params: The network's parameters. Without them, it uses `state.params`.

        Returns:
            The network's outputs, with the same leading axes.
        """
        model = self.model
        if params is None:
            params = state.params

        # The network takes one axis of rows, so the leading axes are merged and later restored.
        leading = leading_shape(model.obs_space, obs)
        obs = jax.tree.map(lambda part, x: x.reshape(-1, *part.shape), model.obs_space, obs)
        rows = math.prod(leading)
        first_step = Observation(
            own=obs, joint=spaces.zeros(model.joint_space, (rows,)), first=jnp.ones(rows, bool)
        )
        outputs = forward(model, params, state.obs_stats, model.blank_carry(rows), first_step)
        return jax.tree.map(lambda x: x.reshape((*leading, *x.shape[1:])), outputs)

    def flatten_obs(self, state: LearnerState, obs: PyTree, for_critic: bool = False) -> jax.Array:
        """Turn observations into normalised vectors, for a network of the algorithm's own.

        Args:
            state: The policy's state, whose statistics normalise the observations.
            obs: Raw observations [..., *shape]. An `action_mask` is left out.
            for_critic: Whether to include the part `critic`, which the actor mustn't see.

        Returns:
            Vectors [..., n], in which categories are one-hot.
        """
        stats = state.obs_stats._replace(mask=None)
        inputs = sort_inputs(obs)._replace(mask=None)
        if not (for_critic and inputs.critic):
            stats = stats._replace(critic=None)
            inputs = inputs._replace(critic=None)

        normalised = normalise_obs(stats, inputs)
        vectors = [self.model.flatten_obs(normalised.actor, "actor")]
        if normalised.critic is not None:
            vectors.append(self.model.flatten_obs(normalised.critic, "critic"))
        return jnp.concatenate(vectors, axis=-1)

    def blank_obs(self, leading: tuple[int, ...] = ()) -> PyTree:
        """Zeros [*leading, *shape] in the dtypes of a rollout's observations, as for a buffer."""

        def blank(part: spaces.Part) -> jax.Array:
            dtype = jnp.uint8 if isinstance(part, spaces.Flags) else spaces.dtype_of(part)
            return jnp.zeros((*leading, *part.shape), dtype)  # type: ignore[misc]

        return jax.tree.map(blank, self.model.obs_space)

    def reward_scale(self, state: LearnerState) -> Number:
        """The standard deviation of the discounted return, or 1 without `normalize_reward`."""
        return reward_scale(state.return_stats) if self.config.normalize_reward else 1.0

    def scale_rewards(self, state: LearnerState, rewards: jax.Array, hyper: Hyper) -> jax.Array:
        """Scale rewards r to clip(r / `reward_scale`, ±reward_clip), so that values stay near 1.

        No mean is subtracted, since that would change the task.
        """
        if not self.config.normalize_reward:
            return rewards
        return jnp.clip(rewards / self.reward_scale(state), -hyper.reward_clip, hyper.reward_clip)

    def added_advantage(self, state: LearnerState, rollout: Any) -> Number:
        """What extensions add to the advantages [steps, rows], or 0 if there are no extensions.

        Where scaling enlarges small rewards, it enlarges this by the same factor, up to 1,000. A
        small cost for each step would otherwise outweigh an exploration bonus.
        """
        if rollout.added_advantage is None:
            return 0.0
        return rollout.added_advantage / jnp.clip(self.reward_scale(state), 1e-3, 1.0)

    def init_optimizer(self, params: PyTree) -> optax.OptState:
        """The first `opt_state` of any `params`, for `gradient_step` or `Batch.train_own`."""
        optimizer = flat_optimizer(self.config.optimizer, params, lr=1.0)
        vector, _ = ravel_pytree(params)
        return optimizer.init(vector)


class Observation(NamedTuple):
    """What a policy sees at one step. It has a row for each of its agents in each environment."""

    own: PyTree  # each agent's own observation
    joint: PyTree  # all agents' observations for a central critic, or None
    first: jax.Array  # this step begins an episode


def forward(
    model: Model, params: PyTree, obs_stats: Inputs, carry: PyTree, obs: Observation
) -> Outputs:
    """Run the network on one step. The leaves of `carry`, `obs` and the result are [rows, ...]."""
    # The network reads sequences [rows, steps, ...], so the step becomes a sequence of length 1.
    inputs = jax.tree.map(lambda x: x[:, None], sort_inputs(obs.own, obs.joint))
    first = obs.first[:, None]
    outputs = model.apply(params, carry, normalise_obs(obs_stats, inputs), first)
    # The carry alone has no axis of steps.
    one_step = jax.tree.map(lambda x: x[:, 0], outputs._replace(carry=None))
    return one_step._replace(carry=outputs.carry)
