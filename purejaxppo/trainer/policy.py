"""Trained policies, to be used one observation at a time."""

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


class _Recall(NamedTuple):
    """The carry of a policy with `history`. It is all float32, and zeros begin an episode."""

    memory: PyTree
    past: PyTree
    action: PyTree  # the last one, if the history holds actions
    has_begun: jax.Array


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
        return _like(obs, self, action), carry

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
        inputs = sort_inputs(jax.vmap(lambda x: self._shown(self._for_actor(x), None)[0])(obs))
        everything = jnp.ones(len(jax.tree.leaves(inputs)[0]), bool)
        stats = update_obs_stats(self.obs_stats, inputs, everything, ())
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
        return _save({SOLE_AGENT: self}, False, path)

    def _conform(self, obs: PyTree) -> PyTree:
        space = self.model.raw_obs_space
        has_mask = isinstance(obs, Mapping) and spaces.MASK_KEY in obs
        if isinstance(space, dict) and spaces.MASK_KEY in space and not has_mask:
            raise UsageError(
                f"This policy was trained with masks, so obs must be a dict of {list(space)}. "
                "Without the mask, it would take illegal actions."
            )
        return spaces.conform(space, obs, "obs")

    def _for_actor(self, obs: PyTree) -> PyTree:
        space = self.model.raw_obs_space
        if spaces.is_bare(space) and not isinstance(obs, Mapping):
            obs = {spaces.BARE_KEY: obs}
        if isinstance(space, dict) and spaces.CRITIC_KEY in space and isinstance(obs, Mapping):
            obs = {spaces.CRITIC_KEY: spaces.zeros(space[spaces.CRITIC_KEY]), **obs}
        return self._conform(obs)

    def _shown(self, obs: PyTree, carry: PyTree) -> tuple[PyTree, PyTree]:
        """What the network reads, and the history with `obs` in it."""
        if not (history := self.model.history):
            return obs, None
        past = history.begin(obs)
        if isinstance(carry, _Recall):
            pushed = history.push(carry.past, carry.action, obs)
            past = jax.tree.map(
                lambda new, first: jnp.where(carry.has_begun > 0, new, first).astype(first.dtype),
                pushed,
                past,
            )
        return history.shown(past, obs), past

    def _forward(self, obs: PyTree, carry: PyTree, joint_obs: PyTree) -> tuple[Outputs, PyTree]:
        """Also gives the history."""
        if carry is not None and not same_structure(carry, first_carry(self)):
            raise UsageError("carry must be None or what act returned. Pass a key as key=key.")
        model, (obs, past) = self.model, self._shown(obs, carry)
        carry = carry.memory if isinstance(carry, _Recall) else carry
        if not (model.joint_space and joint_obs):
            joint_obs = spaces.zeros(model.joint_space)
        row = Observation(obs, joint_obs, first=jnp.array(False)), carry
        observation, carry = jax.tree.map(lambda x: x[None], row)
        carry = model.blank_carry(1) if carry is None else carry
        outputs = forward(model, self.params, self.obs_stats, carry, observation)
        return jax.tree.map(lambda x: x[0], outputs), past


def first_carry(policy: Policy) -> PyTree:
    """What `act` takes None for, in the shape that it returns."""
    model = policy.model
    memory = jax.tree.map(lambda x: x[0], model.blank_carry(1))
    past = model.history and model.history.begin(spaces.zeros(model.raw_obs_space))
    carry = _carry(model, memory, past, spaces.zeros(model.actions.tree))
    return jax.tree.map(jnp.zeros_like, carry) if model.history else carry


def _carry(model: Model, memory: PyTree, past: PyTree, action: PyTree) -> PyTree:
    memory = memory if model.config.memory else None
    if not model.history:
        return memory
    kept = past, action if model.config.action_delay else None, True
    return _Recall(memory, *jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), kept))


def scaling_of(policy: Any) -> Any:
    """The rules that its weights were trained with."""
    own = next(iter(policy.policies.values())) if isinstance(policy, JointPolicy) else policy
    return own.model.config.scaling if isinstance(own, Policy) else None


def has_spaces_of(policy: Policy, model: Model) -> bool:
    own = policy.model
    return bool((own.raw_obs_space, own.actions.tree) == (model.raw_obs_space, model.actions.tree))


def _save(policies: Mapping[str, Policy], is_joint: bool, path: str | os.PathLike[str]) -> Path:
    networks, arrays = {}, {}
    for name, policy in policies.items():
        if policy.return_stats.mean.ndim:
            raise UsageError(
                "This holds several policies side by side. Pick one to save, with "
                "jax.tree.map(lambda x: x[0], policy)."
            )
        networks[name] = describe_network(policy.model, policy.agents, scales_rewards=True)
        parts = spaces.named_parts({part: getattr(policy, part) for part in POLICY_PARTS})
        arrays[name] = {part: np.asarray(x) for part, x in parts.items()}
    write_policy(local_path(path), StoredPolicy(is_joint, networks, arrays))
    return local_path(path)


def _like(obs: PyTree, policy: Policy, action: PyTree) -> PyTree:
    """`action` in NumPy's types, if `obs` came in those."""
    is_traced = isinstance(jax.tree.leaves(action)[0], jax.core.Tracer)
    if is_traced or any(isinstance(x, jax.Array) for x in jax.tree.leaves(obs)):
        return action
    return jax.tree.map(_as_numpy, policy.model.actions.tree, action)


def _as_numpy(part: Any, action: jax.Array) -> Any:
    array = np.array(action, part.dtype)
    return np.asarray(array.clip(part.low, part.high)) if isinstance(part, Box) else array[()]


@jax.jit
def _act(
    policy: Policy, obs: PyTree, carry: PyTree, key: jax.Array | None, joint_obs: PyTree
) -> tuple[PyTree, PyTree]:
    actions = policy.model.actions
    (memory, distribution, *_), past = policy._forward(obs, carry, joint_obs)
    action = distribution.mode() if key is None else distribution.sample(actions.noise(key, ()))
    action = actions.clip(action)
    return action, _carry(policy.model, memory, past, action)


@jax.jit
def _value(policy: Policy, obs: PyTree, carry: PyTree, joint_obs: PyTree) -> jax.Array:
    if (value := policy._forward(obs, carry, joint_obs)[0].value) is None:
        raise UsageError("This algorithm's policy has no value of an observation alone.")
    return value * reward_scale(policy.return_stats)


class JointPolicy(struct.PyTreeNode):
    """All policies of a multi-agent run: dicts by agent in and out. `joint[name]` is one."""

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
        seen = {agent: policy._for_actor(obs[agent]) for agent, policy in policies.items()}
        joint_obs = self._joint_obs(seen, carry)
        actions, carries = {}, {}
        for i, (agent, policy) in enumerate(policies.items()):
            own_key = None if key is None else jax.random.fold_in(key, i)
            own_carry = (carry or {}).get(agent)
            action, carries[agent] = _act(policy, seen[agent], own_carry, own_key, joint_obs)
            actions[agent] = _like(obs, policy, action)
        return actions, carries

    def value(self, obs: Mapping[str, PyTree], carry: PyTree = None) -> dict[str, jax.Array]:
        """As `Policy.value`, for the agents in `obs`."""
        policies = self._by_agent(obs)
        obs = {agent: policy._conform(obs[agent]) for agent, policy in policies.items()}
        joint_obs = self._joint_obs(obs, carry)
        return {
            agent: _value(policy, obs[agent], (carry or {}).get(agent), joint_obs)
            for agent, policy in policies.items()
        }

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write all the policies to one file, for `load_policy`.

        Args:
            path: The file to write, such as `policy.npz`.

        Returns:
            The file's path.
        """
        return _save(self.policies, True, path)

    def _by_agent(self, obs: Mapping[str, PyTree]) -> dict[str, Policy]:
        known = {agent: each for each in self.policies.values() for agent in each.agents}
        if not isinstance(obs, Mapping):
            raise UsageError(f"obs must be a dict by agent: {', '.join(known)}.")
        for agent in obs.keys() - known.keys():
            raise unknown_name("agent", agent, known)
        return {agent: policy for agent, policy in known.items() if agent in obs}

    def _joint_obs(self, obs: dict[str, PyTree], carry: PyTree) -> dict[str, PyTree]:
        """As in training, an agent that has left shows zeros to a central critic."""
        return {
            agent: policy._shown(obs[agent], (carry or {}).get(agent))[0]
            if agent in obs
            else spaces.zeros(policy.model.obs_space)
            for policy in self.policies.values()
            for agent in policy.agents
        }
