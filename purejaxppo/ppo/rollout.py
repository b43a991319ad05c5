"""The rollout: the policy acts in all environments for `rollout_steps` steps."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct

from purejaxppo.config import PyTree
from purejaxppo.kernels.batching import map_rows, map_rows_where
from purejaxppo.kernels.scan import lean_scan
from purejaxppo.networks.actions import ActionDistribution
from purejaxppo.ppo.learner import EachPolicy, Learner, Observation, forward
from purejaxppo.ppo.state import LearnerState, Metrics, TrainState


class Decision(NamedTuple):
    """The policy's half of a step."""

    obs: Observation
    carry: PyTree  # the recurrent state before the step, or empty
    next_carry: PyTree
    distribution: ActionDistribution
    action: PyTree
    value: jax.Array | None  # None where the critic can wait until the rollout is over


class Feedback(NamedTuple):
    """The environment's half of a step."""

    next_obs: Observation  # the true final one where an episode ends, and not the next start
    reward: jax.Array
    terminated: jax.Array  # the task is over, so no more reward can come
    truncated: jax.Array  # the episode was stopped, as by a time limit, but could have gone on
    valid: jax.Array  # false where there is nothing to learn from, as for an agent that has left
    info: dict[str, jax.Array]  # the environment's own numbers


class TrainingEnvs(Protocol):
    """Parallel environments that restart their own episodes. Each dict is by policy."""

    rollout_steps: int
    rows: dict[str, int]  # environments × the agents that follow the policy

    def draw(self, keys: jax.Array) -> Any:
        """From keys [steps, 2], the randomness of each step and of its restarts."""

    def observe(self, env_state: Any) -> dict[str, Observation]: ...

    def step(
        self, env_state: Any, decisions: dict[str, Decision], randomness: Any
    ) -> tuple[Any, dict[str, Feedback]]: ...

    def metrics(self, env_state: Any) -> dict[str, Metrics]:
        """The scores of the episodes that have ended in this rollout."""


class Rollout(struct.PyTreeNode):
    """One policy's experience in an iteration, as extensions and `postprocess` get it.

    Every leaf is [steps, rows, ...], with a row for each of the policy's agents in each
    environment. `rollout.replace(reward=...)` gives a changed copy.

    Attributes:
        obs: The observation, as the environment gave it.
        action: The action as sampled, before any clipping to its Box.
        reward: The raw reward.
        next_obs: The observation that the step led to, before any restart.
        terminated: The task ended with this step.
        truncated: The episode was stopped after this step, though the task could have gone on.
        valid: False for an agent that has left, and for a step that wasn't finite.
        first: The step begins an episode.
        log_prob: The log-probability of `action`.
        value: The critic's value of `obs`, in units of scaled reward.
        next_value: Its value of `next_obs`. It is meaningless where `terminated`.
        info: What the environment gave as `TimeStep.info`, by name.
        added_advantage: Zeros, to which an extension with a critic of its own can add. It joins
            the advantages after GAE, and leaves the critic's targets alone. Where rewards are
            scaled up, so is it.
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
    distribution: ActionDistribution  # π_old
    carry: PyTree
    joint_obs: PyTree
    info: dict[str, jax.Array] = struct.field(default_factory=dict)
    added_advantage: PyTree = None
    extra: dict[str, PyTree] = struct.field(default_factory=dict)


@jax.named_scope("rollout")
def collect_rollout(
    each_policy: EachPolicy, envs: TrainingEnvs, state: TrainState, key: jax.Array
) -> tuple[TrainState, dict[str, Decision], dict[str, Feedback]]:
    """Go on from where the last rollout stopped. Every leaf of the record is [steps, rows, ...]."""
    policies = len(state.learners)
    keys = jax.random.split(key, policies + 2 * envs.rollout_steps)
    action_noise = each_policy(draw_noise, keys[:policies], envs.rows)
    env_randomness = envs.draw(keys[policies:].reshape(-1, 2))

    def step(carry: Any, xs: Any) -> tuple[Any, Any]:
        (env_state, rnn_state), (noise, randomness) = carry, xs
        obs = envs.observe(env_state)
        rnn_state, decision = each_policy(act, state.learners, rnn_state, obs, noise)
        env_state, feedback = envs.step(env_state, decision, randomness)
        return (env_state, rnn_state), (decision, feedback)

    (env_state, rnn_state), (decisions, feedback) = lean_scan(
        step, (state.episodes, state.carries), (action_noise, env_randomness)
    )
    decisions = each_policy(replay_carries, state.carries, decisions)
    return state.replace(episodes=env_state, carries=rnn_state), decisions, feedback


def draw_noise(learner: Learner, key: jax.Array, rows: int) -> list[jax.Array]:
    """The randomness of all the rollout's actions, drawn at once."""
    return learner.model.actions.noise(key, (learner.config.rollout_steps, rows))


def act(
    learner: Learner, state: LearnerState, carry: PyTree, obs: Observation, noise: list[jax.Array]
) -> tuple[PyTree, Decision]:
    """Sample an action from π(· | obs). Also returns the recurrent state for the next step."""
    outputs = forward(learner.model, state.params, state.obs_stats, carry, obs)
    action = outputs.distribution.sample(noise)
    # A recurrent critic must keep up, and one that shares the actor's layers costs nothing more.
    critic_runs_anyway = learner.config.memory or learner.config.shared
    value = outputs.value if critic_runs_anyway else None
    before, after = map(learner.model.recorded, (carry, outputs.carry))
    return outputs.carry, Decision(obs, before, after, outputs.distribution, action, value)


def replay_carries(learner: Learner, start: PyTree, decisions: Decision) -> Decision:
    """A transformer's steps record only what they add to its carry."""
    before, after = learner.model.replayed(start, decisions.carry, decisions.next_carry)
    return decisions._replace(carry=before, next_carry=after)


def add_values(
    learner: Learner, state: LearnerState, decisions: Decision, feedback: Feedback
) -> Rollout:
    """Join the two halves, with V(obs) and V(next_obs) for every step."""

    def critic(inputs: tuple[PyTree, Observation]) -> jax.Array:
        return forward(learner.model, state.params, state.obs_stats, *inputs).value

    parts = learner.config.minibatches
    value = decisions.value
    if value is None:
        value = map_rows(critic, (decisions.carry, decisions.obs), parts)

    # Within an episode, V(next_obs) is the next step's value. After a truncation the next step is
    # a new episode's, and after the last step there is none: there, ask for the value of the true
    # next observation. `gae` bootstraps from it.
    has_no_successor = feedback.truncated.at[-1].set(True)
    final_value = map_rows_where(
        has_no_successor, critic, (decisions.next_carry, feedback.next_obs), parts
    )
    next_value = jnp.where(has_no_successor, final_value, jnp.roll(value, -1, axis=0))

    return Rollout(
        obs=decisions.obs.own,
        action=decisions.action,
        reward=feedback.reward,
        next_obs=feedback.next_obs.own,
        terminated=feedback.terminated,
        truncated=feedback.truncated,
        valid=feedback.valid,
        first=decisions.obs.first,
        log_prob=decisions.distribution.log_prob(decisions.action),
        value=value,
        next_value=next_value,
        distribution=decisions.distribution,
        carry=decisions.carry,
        joint_obs=decisions.obs.joint,
        info=feedback.info,
        added_advantage=jnp.zeros_like(value) if learner.extensions else None,
    )
