"""The rollout: the policy acts in all environments for `rollout_steps` steps."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from purejaxppo.config import Hyper, PyTree, UsageError
from purejaxppo.config.errors import place_of
from purejaxppo.core.learner import Learner, Observation, forward
from purejaxppo.core.state import LearnerState
from purejaxppo.kernels.accelerators.scan import lean_scan
from purejaxppo.kernels.batching import map_rows, only_if_any
from purejaxppo.kernels.rows import over_rows
from purejaxppo.networks import ActionDistribution


class Decision(NamedTuple):
    """The policy's half of a step."""

    obs: Observation
    carry: PyTree  # the recurrent state before the step, or empty
    next_carry: PyTree
    distribution: ActionDistribution | None
    action: PyTree
    value: jax.Array | None  # None where the critic can wait until the rollout is over


class Feedback(NamedTuple):
    """The environment's half of a step."""

    next_obs: Observation  # the true final one where an episode ends, and not the next start
    reward: jax.Array
    terminated: jax.Array  # the task is over, so no more reward can come
    truncated: jax.Array  # the episode was stopped, as by a time limit, but could have gone on
    valid: jax.Array  # false where there is nothing to learn from, as for an agent that has left
    info: dict[str, jax.Array]  # the environment's own metrics
    level: jax.Array | None = None
    noiseless_obs: PyTree = None  # what the policy acted on, before `obs_noise`


class TrainingEnvs(Protocol):
    """Parallel environments that restart their own episodes. Each dict is by policy."""

    rollout_steps: int
    rows: dict[str, int]  # environments × the agents that follow the policy

    def draw(self, keys: jax.Array) -> Any:
        """From keys [steps, 2], the randomness of each step and of its restarts."""

    def kernel_rows(self, env_state: Any) -> PyTree:
        """Its arrays with a row for each environment, or none if a kernel can't step those."""

    def observe(self, env_state: Any) -> dict[str, Observation]: ...

    def step(
        self, env_state: Any, decisions: dict[str, Decision], randomness: Any
    ) -> tuple[Any, dict[str, Feedback]]: ...


class Rollout(struct.PyTreeNode):
    """One policy's experience in an iteration, as algorithms and extensions get it.

    Every leaf is [steps, rows, ...], with a row for each of the policy's agents in each
    environment. `rollout.replace(reward=...)` gives a changed copy.

    Attributes:
        obs: The observation as the environment gave it, with any noise and history.
        action: The action as sampled, before any clipping to its Box.
        reward: The raw reward.
        next_obs: The observation that the step led to, before any restart.
        terminated: The task ended with this step.
        truncated: The episode was stopped after this step, though the task could have gone on.
        valid: False for an agent that has left, and for a step that wasn't finite.
        first: The step begins an episode.
        log_prob: The log-probability of `action`. None if the policy gives none.
        value: The value of `obs`, in units of scaled reward. None if the algorithm has none.
        next_value: Its value of `next_obs`. It is meaningless where `terminated`.
        info: What the environment gave as `TimeStep.info`, by name.
        level: The seed of the episode's `reset`. It is None unless an extension chooses those.
        noiseless_obs: `obs` without its noise and history. It is None unless the run has
            `obs_noise`, and an extension's class has `READS_NOISELESS_OBS = True`.
        added_advantage: Zeros, to which an extension with a critic of its own can add. It joins
            the advantages after GAE, and leaves the critic's targets alone. Where rewards are
            scaled up, so is it. It is None in an algorithm that has no advantages.
        extra: Arrays that extensions add, by name, to find them again in `minibatch.extra`.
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
    next_value: jax.Array
    distribution: ActionDistribution  # that the action was drawn from
    carry: PyTree
    joint_obs: PyTree
    info: dict[str, jax.Array] = struct.field(default_factory=dict)
    level: PyTree = None
    added_advantage: PyTree = None
    extra: dict[str, PyTree] = struct.field(default_factory=dict)
    noiseless_obs: PyTree = None


@jax.named_scope("rollout")
def collect_rollout(
    learners: Mapping[str, Learner],
    states: Mapping[str, LearnerState],
    hypers: Mapping[str, Hyper],
    envs: TrainingEnvs,
    start: tuple[Any, dict[str, PyTree]],
    key: jax.Array,
) -> tuple[tuple[Any, dict[str, PyTree]], dict[str, Decision], dict[str, Feedback]]:
    """Go on from `start`, which is the environments' state and each policy's memory.

    Returns where it has stopped, and by policy, the record. Its leaves are [steps, rows, ...].
    """
    keys, env_keys = rollout_keys(key, len(learners), envs.rollout_steps)
    env_randomness = envs.draw(env_keys)

    def step(carry: Any, xs: Any) -> tuple[Any, Any]:
        (env_state, memories), (noise, randomness) = carry, xs
        obs, memories, decisions = envs.observe(env_state), dict(memories), {}
        for name, learner in learners.items():
            own = states[name], hypers[name], memories[name], obs[name], noise[name]
            decide = partial(_decide, learner, *own)
            memories[name], decisions[name] = over_rows("acting", decide, obs[name])
        env_state, feedback = envs.step(env_state, decisions, randomness)
        return (env_state, memories), (decisions, feedback)

    def all_steps() -> tuple[Any, Any]:
        action_noise = {
            name: _action_noise(learner, keys[i], envs.rollout_steps, envs.rows[name])
            for i, (name, learner) in enumerate(learners.items())
        }
        return lean_scan(step, start, (action_noise, env_randomness))

    end, (decisions, feedback) = over_rows("the rollout", all_steps, envs.kernel_rows(start[0]))
    for name, own in decisions.items():  # a transformer's steps record only what they add
        before, after = learners[name].model.replayed(start[1][name], own.carry, own.next_carry)
        decisions[name] = own._replace(carry=before, next_carry=after)
    return end, decisions, feedback


def rollout_keys(key: jax.Array, policies: int, steps: int) -> tuple[jax.Array, jax.Array]:
    """One for each policy's actions, and the environments' keys [steps, 2]."""
    keys = jax.random.split(key, policies + 2 * steps)
    return keys[:policies], keys[policies:].reshape(steps, 2)


def _action_noise(learner: Learner, key: jax.Array, steps: int, rows: int) -> PyTree:
    """The noise of a rollout's actions [steps, rows, ...]. Each draw lasts for `noise_steps`."""
    held = min(learner.config.noise_steps, steps)
    noise = learner.actions.noise(key, (math.ceil(steps / held), rows))
    if held == 1:
        return noise
    return jax.tree.map(lambda x: jnp.repeat(x, held, axis=0)[:steps], noise)


def _decide(
    learner: Learner, state: LearnerState, hyper: Hyper, carry: PyTree, obs: Observation, noise: Any
) -> tuple[PyTree, Decision]:
    model = learner.model
    outputs = forward(model, state.params, state.obs_stats, carry, obs)
    distribution = learner.act(learner, outputs, hyper)
    if not hasattr(distribution, "sample"):
        raise UsageError(f"{place_of(learner.act)} must return a distribution over actions.")
    # A recurrent critic must keep up, and one that shares the actor's layers costs nothing more.
    value = outputs.value if model.memory or not model.network.has_two_trunks else None
    before, after = map(model.recorded, (carry, outputs.carry))
    action = distribution.sample(noise)
    # A policy that can only be sampled, such as a flow, leaves nothing to record but its action.
    recorded = distribution if hasattr(distribution, "log_prob") else None
    return outputs.carry, Decision(obs, before, after, recorded, action, value)


def add_values(
    learner: Learner, state: LearnerState, decisions: Decision, feedback: Feedback
) -> Rollout:
    """Join the two halves, with V(obs) and V(next_obs) for every step."""

    def critic(inputs: tuple[PyTree, Observation]) -> jax.Array:
        return forward(learner.model, state.params, state.obs_stats, *inputs).value

    def critic_where_needed(inputs: tuple[jax.Array, Any]) -> jax.Array:
        needed, seen = inputs
        zeros = jnp.zeros(len(needed), jnp.float32)
        return only_if_any(needed, lambda: jnp.where(needed, critic(seen), zeros), zeros)

    value, next_value, parts = decisions.value, None, learner.config.minibatches
    if value is None and learner.model.network.has_two_trunks:
        value = map_rows("the values", critic, (decisions.carry, decisions.obs), parts)

    # Within an episode, V(next_obs) is the next step's value. After a truncation the next step is
    # a new episode's, and after the last step there is none: there, ask for the value of the true
    # next observation. `gae` bootstraps from it.
    if value is not None:
        has_no_successor = feedback.truncated.at[-1].set(True)
        after = has_no_successor, (decisions.next_carry, feedback.next_obs)
        final_value = map_rows("the values", critic_where_needed, after, len(value))
        next_value = jnp.where(has_no_successor, final_value, jnp.roll(value, -1, axis=0))

    distribution: Any = decisions.distribution
    return Rollout(
        obs=decisions.obs.own,
        action=decisions.action,
        reward=feedback.reward,
        next_obs=feedback.next_obs.own,
        terminated=feedback.terminated,
        truncated=feedback.truncated,
        valid=feedback.valid,
        first=decisions.obs.first,
        log_prob=None if distribution is None else distribution.log_prob(decisions.action),  # type: ignore[arg-type]
        value=value,  # type: ignore[arg-type]
        next_value=next_value,  # type: ignore[arg-type]
        distribution=distribution,
        carry=decisions.carry,
        joint_obs=decisions.obs.joint,
        info=feedback.info,
        level=feedback.level,
        noiseless_obs=feedback.noiseless_obs,
    )
