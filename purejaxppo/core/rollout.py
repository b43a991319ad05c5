"""The rollout: the policy acts in all environments for `rollout_steps` steps.

A *carry* is a recurrent network's memory. A *kernel* is one fast function that our compiler makes
for a CPU.
"""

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
    """The policy's half of a step: what it saw, and what it did. Each leaf is [rows, ...]."""

    obs: Observation
    carry: PyTree  # the memory before the step, which is empty without a recurrent network
    next_carry: PyTree  # the memory after it
    distribution: ActionDistribution | None  # None if the policy has no `log_prob`
    action: PyTree
    value: jax.Array | None  # None where the critic can wait until the rollout is over


class Feedback(NamedTuple):
    """The environment's half of a step: what the action led to. Each leaf is [rows, ...]."""

    next_obs: Observation  # the true final one where an episode ends, and not the next start
    reward: jax.Array
    terminated: jax.Array  # the task is over, so no more reward can come
    truncated: jax.Array  # the episode was stopped, as by a time limit, but could have gone on
    valid: jax.Array  # false where there is nothing to learn from, as for an agent that has left
    info: dict[str, jax.Array]  # the environment's own metrics
    level: jax.Array | None = None  # the seed of the episode's `reset`, if an extension chose it
    noiseless_obs: PyTree = None  # what the policy acted on, before `obs_noise`


class TrainingEnvs(Protocol):
    """Parallel environments that restart their own episodes. Dicts are keyed by policy name."""

    rollout_steps: int
    rows: dict[str, int]  # environments × the agents that follow the policy

    def draw(self, keys: jax.Array) -> Any:
        """Draw the random numbers of all steps and of their restarts, from keys [steps, 2]."""

    def kernel_rows(self, env_state: Any) -> PyTree:
        """The state's arrays that have a row for each environment, if a kernel can step them."""

    def observe(self, env_state: Any) -> dict[str, Observation]:
        """What each policy sees now."""

    def step(
        self, env_state: Any, decisions: dict[str, Decision], randomness: Any
    ) -> tuple[Any, dict[str, Feedback]]:
        """Take the policies' actions, with one step's share of what `draw` gave."""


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
        next_value: The value of `next_obs`. It is meaningless where `terminated`.
        info: What the environment gave as `TimeStep.info`, by name.
        level: The seed of the episode's `reset`. It is None unless an extension chooses those.
        noiseless_obs: `obs` without its noise and history. It is None unless the run has
            `obs_noise`, and an extension's class has `READS_NOISELESS_OBS = True`.
        added_advantage: Zeros, to which an extension with a critic of its own can add. It is added
            to the advantages after GAE, and leaves the critic's targets alone. Where rewards are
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
    distribution: ActionDistribution  # the one that the action was drawn from
    carry: PyTree  # the memory before the step
    joint_obs: PyTree  # all agents' observations for a central critic, or None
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
    """Let the policies act in all environments for `rollout_steps` steps.

    Args:
        learners: The policies, by name. A task with one agent has one.
        states: What each has learned.
        hypers: The hyperparameters of each.
        envs: The environments.
        start: The environments' state and each policy's memory, as the last rollout left them.
        key: The random key for the actions and the environments.

    Returns:
        The `start` of the next rollout, each policy's decisions, and the feedback on them. The
        leaves of the last two are [steps, rows, ...].
    """
    start_env_state, start_memories = start
    action_keys, env_keys = rollout_keys(key, len(learners), envs.rollout_steps)
    env_randomness = envs.draw(env_keys)

    def step(carry: Any, random_numbers: Any) -> tuple[Any, Any]:
        env_state, memories = carry
        noise, randomness = random_numbers
        obs = envs.observe(env_state)

        next_memories = {}
        decisions = {}
        for name, learner in learners.items():
            decide = partial(
                _decide, learner, states[name], hypers[name], memories[name], obs[name], noise[name]
            )
            # `over_rows` calls a function, as one fast kernel where it can.
            next_memories[name], decisions[name] = over_rows("acting", decide, obs[name])

        env_state, feedback = envs.step(env_state, decisions, randomness)
        return (env_state, next_memories), (decisions, feedback)

    def all_steps() -> tuple[Any, Any]:
        noise = {}
        for i, (name, learner) in enumerate(learners.items()):
            noise[name] = _action_noise(
                learner, action_keys[i], envs.rollout_steps, envs.rows[name]
            )
        return lean_scan(step, start, (noise, env_randomness))

    env_rows = envs.kernel_rows(start_env_state)
    end, (decisions, feedback) = over_rows("the rollout", all_steps, env_rows)

    # A transformer's step records only the newest entry of its memory, so the rest is put back.
    for name, decision in decisions.items():
        model = learners[name].model
        before, after = model.replayed(start_memories[name], decision.carry, decision.next_carry)
        decisions[name] = decision._replace(carry=before, next_carry=after)
    return end, decisions, feedback


def rollout_keys(key: jax.Array, policies: int, steps: int) -> tuple[jax.Array, jax.Array]:
    """Split `key` into keys for the actions [policies], and for the environments [steps, 2]."""
    keys = jax.random.split(key, policies + 2 * steps)
    return keys[:policies], keys[policies:].reshape(steps, 2)


def _action_noise(learner: Learner, key: jax.Array, steps: int, rows: int) -> PyTree:
    """The noise of a rollout's actions [steps, rows, ...]. Each draw lasts for `noise_steps`."""
    steps_per_draw = min(learner.config.noise_steps, steps)
    draws = math.ceil(steps / steps_per_draw)
    noise = learner.actions.noise(key, (draws, rows))
    if steps_per_draw == 1:
        return noise
    return jax.tree.map(lambda x: jnp.repeat(x, steps_per_draw, axis=0)[:steps], noise)


def _decide(
    learner: Learner, state: LearnerState, hyper: Hyper, carry: PyTree, obs: Observation, noise: Any
) -> tuple[PyTree, Decision]:
    """Run the network on one step and sample the actions. Returns the next memory too."""
    model = learner.model
    outputs = forward(model, state.params, state.obs_stats, carry, obs)
    distribution = learner.act(learner, outputs, hyper)
    if not hasattr(distribution, "sample"):
        raise UsageError(f"{place_of(learner.act)} must return a distribution over actions.")

    # A recurrent critic must run at every step, and one that shares the actor's layers costs
    # nothing more. Any other critic runs later, on the whole rollout at once, in `add_values`.
    records_value_now = model.memory or not model.network.has_two_trunks
    decision = Decision(
        obs=obs,
        carry=model.recorded(carry),
        next_carry=model.recorded(outputs.carry),
        # A policy that can only be sampled, such as a flow, has no distribution to record.
        distribution=distribution if hasattr(distribution, "log_prob") else None,
        action=distribution.sample(noise),
        value=outputs.value if records_value_now else None,
    )
    return outputs.carry, decision


def add_values(
    learner: Learner, state: LearnerState, decisions: Decision, feedback: Feedback
) -> Rollout:
    """Join a policy's decisions and their feedback into a `Rollout`, with V(obs) and V(next_obs).

    Every leaf is [steps, rows, ...]. `map_rows` applies a function to all those steps and rows.
    """

    def critic(inputs: tuple[PyTree, Observation]) -> jax.Array:
        carry, obs = inputs
        return forward(learner.model, state.params, state.obs_stats, carry, obs).value

    def critic_where_needed(inputs: tuple[jax.Array, Any]) -> jax.Array:
        """V for the rows that are flagged as `needed`, and 0 for the others."""
        needed, critic_inputs = inputs
        zeros = jnp.zeros(len(needed), jnp.float32)
        return only_if_any(needed, lambda: jnp.where(needed, critic(critic_inputs), zeros), zeros)

    value: Any = decisions.value
    if value is None and learner.model.network.has_two_trunks:
        before = (decisions.carry, decisions.obs)
        value = map_rows("the values", critic, before, parts=learner.config.minibatches)

    # Within an episode, V(next_obs) is the next step's value. After a truncation the next step is
    # a new episode's, and after the last step there is none: there, ask for the value of the true
    # next observation. `gae` bootstraps from it.
    next_value: Any = None
    if value is not None:
        has_no_successor = feedback.truncated.at[-1].set(True)
        after = (decisions.next_carry, feedback.next_obs)
        final_value = map_rows(
            "the values", critic_where_needed, (has_no_successor, after), parts=len(value)
        )
        next_value = jnp.where(has_no_successor, final_value, jnp.roll(value, -1, axis=0))

    distribution: Any = decisions.distribution
    log_prob: Any = None
    if distribution is not None:
        log_prob = distribution.log_prob(decisions.action)

    return Rollout(
        obs=decisions.obs.own,
        action=decisions.action,
        reward=feedback.reward,
        next_obs=feedback.next_obs.own,
        terminated=feedback.terminated,
        truncated=feedback.truncated,
        valid=feedback.valid,
        first=decisions.obs.first,
        log_prob=log_prob,
        value=value,
        next_value=next_value,
        distribution=distribution,
        carry=decisions.carry,
        joint_obs=decisions.obs.joint,
        info=feedback.info,
        level=feedback.level,
        noiseless_obs=feedback.noiseless_obs,
    )
