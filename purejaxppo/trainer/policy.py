"""Trained policies, to be used one observation at a time.

A *carry* is what a policy remembers between steps: its recurrent memory, and its *history*, which
is the last few observations. An observation's `critic` part is seen by the critic alone.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.spaces import Box

from purejaxppo.config import PyTree, UsageError, local_path, require_extra, unknown_name
from purejaxppo.core.learner import Observation, forward
from purejaxppo.core.normalisers import Moments, reward_scale, update_obs_stats
from purejaxppo.environments import spaces
from purejaxppo.environments.vector import SOLE_AGENT, same_structure
from purejaxppo.networks import Inputs, Model, Outputs, sort_inputs
from purejaxppo.trainer.policy_description import describe_network
from purejaxppo.trainer.policy_file import StoredPolicy, write_policy

POLICY_PARTS = ("params", "obs_stats", "return_stats")  # of a `LearnerState`


class HistoryCarry(NamedTuple):
    """The carry of a policy with `history`. It is all float32, and zeros begin an episode."""

    memory: PyTree  # the network's own carry, if it has memory
    past: PyTree  # the earlier observations and actions
    action: PyTree  # the last one, if the history holds actions
    has_begun: jax.Array  # 0 before an episode's first step, and 1 after it


class Policy(struct.PyTreeNode):
    """One network with its normaliser. It is a pytree, so it works under `jit` and `vmap`.

    It comes from `PPO.policy`, `Run.policy` or `load_policy`, can be differentiated, and can be
    pickled to send it to another process.
    """

    params: PyTree
    obs_stats: Inputs
    return_stats: Moments
    model: Model = struct.field(pytree_node=False)
    agents: tuple[str, ...] = struct.field(pytree_node=False)

    @property
    def observation_space(self) -> Any:
        """The Gymnasium space of one observation, with any `critic` part and before any history."""
        return spaces.as_space(self.model.raw_obs_space)

    @property
    def action_space(self) -> Any:
        """The Gymnasium space of one action."""
        return spaces.as_space(self.model.actions.tree)

    def act(
        self, obs: PyTree, carry: PyTree = None, key: jax.Array | None = None
    ) -> tuple[PyTree, PyTree]:
        """Choose an action for one observation. For a batch, use `jax.vmap`.

        Args:
            obs: As the environment gives it. Its `critic` part may be left out.
            carry: The memory and history that the last call returned. Begin each episode with None.
            key: With a key the action is sampled, and without one it is deterministic.

        Returns:
            An action within its space, and the carry for the next call. The action is NumPy's if
            the observation is, as a Gymnasium environment wants it.
        """
        action, carry = _act(self, self._for_actor(obs), carry, key, None)
        return _as_numpy_if_obs_is(obs, self, action), carry

    def value(self, obs: PyTree, carry: PyTree = None) -> jax.Array:
        """The critic's estimate of the discounted return, with reward scaling undone.

        Args:
            obs: One observation, with its `critic` part if it has one.
            carry: The memory before this step, as for `act`.
        """
        if self.model.config.central_critic:
            raise UsageError("A central critic reads all agents: use ppo.policy(state).value(obs).")
        return _value(self, self._conform(obs), carry, None)

    def distribution(self, obs: PyTree, carry: PyTree = None) -> Any:
        """The distribution of the action, before any clipping. It needs the distrax extra.

        Args:
            obs: One observation, as for `act`.
            carry: The memory before this step.

        Returns:
            A distrax distribution. For a Dict or Tuple of actions, it is a `distrax.Joint`.
        """
        require_extra("distrax", "distrax", "policy.distribution")
        from purejaxppo.networks.as_distrax import as_distrax

        outputs, _ = self._forward(self._for_actor(obs), carry, None)
        if not hasattr(outputs.distribution, "log_prob"):
            raise UsageError("This algorithm's policy can only be sampled, as by act with a key.")
        return as_distrax(outputs.distribution)

    def fit_normalizer(self, obs: PyTree) -> "Policy":
        """A copy whose normaliser has also seen these observations.

        Call it before cloning behaviour. Otherwise training leaves the inputs unscaled.

        Args:
            obs: A batch of observations, each part with a leading axis. The `critic` part may be
                left out, and its statistics then stay as they are.
        """
        if self.model.config.central_critic:
            raise UsageError("fit_normalizer can't see what a central critic reads. Turn that off.")

        def network_input(one_obs: PyTree) -> PyTree:
            with_history, _ = self._with_history(self._for_actor(one_obs), None)
            return with_history

        inputs = sort_inputs(jax.vmap(network_input)(obs))
        valid = jnp.ones(len(jax.tree.leaves(inputs)[0]), bool)
        stats = update_obs_stats(self.obs_stats, inputs, valid, ())
        if not (isinstance(obs, Mapping) and spaces.CRITIC_KEY in obs):
            stats = stats._replace(critic=self.obs_stats.critic)
        return self.replace(obs_stats=stats)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the weights, the normaliser, the spaces and the settings, for `load_policy`.

        Args:
            path: The file to write, such as `policy.npz`.

        Returns:
            The file's path.
        """
        return _save({SOLE_AGENT: self}, path, is_joint=False)

    def _conform(self, obs: PyTree) -> PyTree:
        """`obs` as arrays with the shapes and dtypes of the observation space."""
        space = self.model.raw_obs_space
        has_mask = isinstance(obs, Mapping) and spaces.MASK_KEY in obs
        if isinstance(space, dict) and spaces.MASK_KEY in space and not has_mask:
            raise UsageError(
                f"This policy was trained with masks, so obs must be a dict of {list(space)}. "
                "Without the mask, it would take illegal actions."
            )
        return spaces.conform(space, obs, "obs")

    def _for_actor(self, obs: PyTree) -> PyTree:
        """`obs` as arrays that fit its space, with zeros for a missing `critic` part."""
        space = self.model.raw_obs_space
        if spaces.is_bare(space) and not isinstance(obs, Mapping):
            obs = {spaces.BARE_KEY: obs}
        if isinstance(space, dict) and spaces.CRITIC_KEY in space and isinstance(obs, Mapping):
            obs = {spaces.CRITIC_KEY: spaces.zeros(space[spaces.CRITIC_KEY]), **obs}
        return self._conform(obs)

    def _with_history(self, obs: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        """What the network reads, and the history after `obs` has joined it."""
        history = self.model.history
        if not history:
            return obs, None
        past = history.begin(obs)
        if isinstance(carry, HistoryCarry):

            def unless_first_step(pushed: jax.Array, first: jax.Array) -> jax.Array:
                return jnp.where(carry.has_begun > 0, pushed, first).astype(first.dtype)

            pushed = history.push(carry.past, carry.action, obs)
            past = jax.tree.map(unless_first_step, pushed, past)
        return history.shown(past, obs), past

    def _forward(self, obs: PyTree, carry: PyTree, joint_obs: PyTree) -> tuple[Outputs, PyTree]:
        """The network's outputs for one observation, and the history after it."""
        if carry is not None and not same_structure(carry, first_carry(self)):
            raise UsageError("carry must be None or what act returned. Pass a key as key=key.")
        model = self.model
        obs, past = self._with_history(obs, carry)
        memory = carry.memory if isinstance(carry, HistoryCarry) else carry
        if not (model.joint_space and joint_obs):
            joint_obs = spaces.zeros(model.joint_space)

        # The network takes a batch, so it gets a batch of one row.
        observation = Observation(obs, joint_obs, first=jnp.array(False))
        observation, memory = jax.tree.map(lambda x: x[None], (observation, memory))
        if memory is None:
            memory = model.blank_carry(1)
        outputs = forward(model, self.params, self.obs_stats, memory, observation)
        return jax.tree.map(lambda x: x[0], outputs), past


def first_carry(policy: Policy) -> PyTree:
    """The carry that begins an episode, as None does, in the structure that `act` returns."""
    model = policy.model
    memory = jax.tree.map(lambda x: x[0], model.blank_carry(1))
    if not model.history:
        return _make_carry(model, memory, past=None, action=None)
    past = model.history.begin(spaces.zeros(model.raw_obs_space))
    carry = _make_carry(model, memory, past, spaces.zeros(model.actions.tree))
    return jax.tree.map(jnp.zeros_like, carry)


def network_params(params: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """A `LearnerState`'s parameters without the extensions', which only training needs."""
    return {name: part for name, part in params.items() if name != "extensions"}


def scaling_of(policy: Any) -> Any:
    """The setting `scaling` that a policy was trained with, or None for any other object."""
    if isinstance(policy, JointPolicy):
        policy = next(iter(policy.policies.values()))
    return policy.model.config.scaling if isinstance(policy, Policy) else None


def has_spaces_of(policy: Policy, model: Model) -> bool:
    """Whether `policy` has the same spaces of observations and actions as `model`."""
    same_observations = policy.model.raw_obs_space == model.raw_obs_space
    return bool(same_observations and policy.model.actions.tree == model.actions.tree)


def _make_carry(model: Model, memory: PyTree, past: PyTree, action: PyTree) -> PyTree:
    """What `act` returns as the carry. It holds only the parts that the policy uses."""
    if not model.config.memory:
        memory = None
    if not model.history:
        return memory
    if not model.config.action_delay:
        action = None
    past, action = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (past, action))
    return HistoryCarry(memory, past, action, has_begun=jnp.asarray(True, jnp.float32))


def _save(policies: Mapping[str, Policy], path: str | os.PathLike[str], *, is_joint: bool) -> Path:
    """Write the policies' descriptions and arrays to one file, and return its path."""
    networks = {}
    arrays = {}
    for name, policy in policies.items():
        if policy.return_stats.mean.ndim > 0:
            raise UsageError(
                "This holds several policies side by side. Pick one to save, with "
                "jax.tree.map(lambda x: x[0], policy)."
            )
        networks[name] = describe_network(policy.model, policy.agents, scales_rewards=True)
        parts = spaces.named_parts({part: getattr(policy, part) for part in POLICY_PARTS})
        arrays[name] = {part: np.asarray(array) for part, array in parts.items()}
    file = local_path(path)
    write_policy(file, StoredPolicy(is_joint, networks, arrays))
    return file


def _as_numpy_if_obs_is(obs: PyTree, policy: Policy, action: PyTree) -> PyTree:
    """`action` in NumPy's types if `obs` came in those, and else as it is."""
    is_traced = isinstance(jax.tree.leaves(action)[0], jax.core.Tracer)
    if is_traced or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(obs)):
        return action
    return jax.tree.map(_as_numpy, policy.model.actions.tree, action)


def _as_numpy(space: Any, action: jax.Array) -> Any:
    """One part of an action in NumPy's types, as its Gymnasium `space` accepts it."""
    array = np.array(action, space.dtype)
    if isinstance(space, Box):  # float32 may have rounded a bound to just outside the Box
        return np.asarray(array.clip(space.low, space.high))
    return array[()]  # this makes a scalar of an array without axes, and leaves others as they are


@jax.jit
def _act(
    policy: Policy, obs: PyTree, carry: PyTree, key: jax.Array | None, joint_obs: PyTree
) -> tuple[PyTree, PyTree]:
    """The action and the next carry. With a `key` the action is sampled, and without, the mode."""
    action_space = policy.model.actions
    outputs, past = policy._forward(obs, carry, joint_obs)
    if key is None:
        action = outputs.distribution.mode()
    else:
        action = outputs.distribution.sample(action_space.noise(key, ()))
    action = action_space.clip(action)
    return action, _make_carry(policy.model, outputs.carry, past, action)


@jax.jit
def _value(policy: Policy, obs: PyTree, carry: PyTree, joint_obs: PyTree) -> jax.Array:
    outputs, _ = policy._forward(obs, carry, joint_obs)
    if outputs.value is None:
        raise UsageError("This algorithm's policy has no value of an observation alone.")
    return outputs.value * reward_scale(policy.return_stats)


class JointPolicy(struct.PyTreeNode):
    """All policies of a multi-agent run. Its methods take and return dicts by agent.

    `joint[name]` is the `Policy` of that name.
    """

    policies: dict[str, Policy]

    def __getitem__(self, name: str) -> Policy:
        if name not in self.policies:
            raise unknown_name("policy", name, self.policies)
        return self.policies[name]

    def act(
        self, obs: Mapping[str, PyTree], carry: PyTree = None, key: jax.Array | None = None
    ) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        """As `Policy.act`, for the agents in `obs`. Actions and carries are dicts by agent."""
        policies = self._by_agent(obs)
        inputs = {agent: policy._for_actor(obs[agent]) for agent, policy in policies.items()}
        carry = carry or {}
        joint_obs = self._joint_obs(inputs, carry)
        actions = {}
        next_carry = {}
        for number, (agent, policy) in enumerate(policies.items()):
            agent_key = None if key is None else jax.random.fold_in(key, number)
            action, next_carry[agent] = _act(
                policy, inputs[agent], carry.get(agent), agent_key, joint_obs
            )
            actions[agent] = _as_numpy_if_obs_is(obs, policy, action)
        return actions, next_carry

    def value(self, obs: Mapping[str, PyTree], carry: PyTree = None) -> dict[str, jax.Array]:
        """As `Policy.value`, for the agents in `obs`."""
        policies = self._by_agent(obs)
        inputs = {agent: policy._conform(obs[agent]) for agent, policy in policies.items()}
        carry = carry or {}
        joint_obs = self._joint_obs(inputs, carry)
        values = {}
        for agent, policy in policies.items():
            values[agent] = _value(policy, inputs[agent], carry.get(agent), joint_obs)
        return values

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write all the policies to one file, for `load_policy`.

        Args:
            path: The file to write, such as `policy.npz`.

        Returns:
            The file's path.
        """
        return _save(self.policies, path, is_joint=True)

    def _by_agent(self, obs: Mapping[str, PyTree]) -> dict[str, Policy]:
        """The policy of each agent that is in `obs`."""
        policy_of = {}
        for policy in self.policies.values():
            for agent in policy.agents:
                policy_of[agent] = policy
        if not isinstance(obs, Mapping):
            raise UsageError(f"obs must be a dict by agent: {', '.join(policy_of)}.")
        for agent in obs:
            if agent not in policy_of:
                raise unknown_name("agent", agent, policy_of)
        return {agent: policy for agent, policy in policy_of.items() if agent in obs}

    def _joint_obs(self, obs: dict[str, PyTree], carry: dict[str, PyTree]) -> dict[str, PyTree]:
        """What a central critic reads. As in training, an agent that has left shows zeros."""
        joint_obs = {}
        for policy in self.policies.values():
            for agent in policy.agents:
                if agent in obs:
                    joint_obs[agent], _ = policy._with_history(obs[agent], carry.get(agent))
                else:
                    joint_obs[agent] = spaces.zeros(policy.model.obs_space)
        return joint_obs
