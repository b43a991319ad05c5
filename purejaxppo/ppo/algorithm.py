"""One iteration of PPO, from top to bottom."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

from purejaxppo.config import Hyper
from purejaxppo.ppo import schedules
from purejaxppo.ppo.extension import Context
from purejaxppo.ppo.gae import estimate_advantages
from purejaxppo.ppo.learner import EachPolicy, Learner
from purejaxppo.ppo.minibatches import make_samples
from purejaxppo.ppo.normalisers import reward_scale, scale_rewards, update_obs_stats
from purejaxppo.ppo.rollout import Decision, Feedback, TrainingEnvs, add_values, collect_rollout
from purejaxppo.ppo.state import LearnerState, Metrics, TrainState
from purejaxppo.ppo.statistics import explained_variance
from purejaxppo.ppo.update import run_epochs


def iteration(
    each_policy: EachPolicy, envs: TrainingEnvs, state: TrainState, key: jax.Array
) -> tuple[TrainState, dict[str, Metrics]]:
    """Algorithm 1 of Schulman et al. 2017: act with the current policy, then learn from that."""
    rollout_key, *update_keys = jax.random.split(key, 1 + len(state.learners))
    state, decisions, feedback = collect_rollout(each_policy, envs, state, rollout_key)
    experience = decisions, feedback, envs.metrics(state.episodes)

    # For each policy, call `learn` with its `Learner` and its own entry of each argument.
    learn_now = partial(
        learn, hyper=state.hyper, iteration=state.iteration, progress=state.progress
    )
    learner_states, running_returns, metrics = each_policy(
        learn_now, state.learners, state.discounted_returns, *experience, update_keys
    )
    return state.replace(
        iteration=state.iteration + 1, learners=learner_states, discounted_returns=running_returns
    ), metrics


def learn(
    learner: Learner,
    state: LearnerState,
    running_return: jax.Array,  # what reward scaling carries from one rollout to the next
    decisions: Decision,
    feedback: Feedback,
    scores: Metrics,  # of the episodes that ended, for extensions
    key: jax.Array,
    hyper: Hyper,
    iteration: jax.Array,
    progress: jax.Array,
) -> tuple[LearnerState, jax.Array, Metrics]:
    """From one policy's rollout to its next parameters."""
    if learner.config.frozen:
        return state, running_return, {}
    hyper = schedules.current_hyper(learner, state, hyper, iteration)

    rollout = add_values(learner, state, decisions, feedback)
    rollout = learner.postprocess(rollout, hyper)
    extension_metrics: Metrics = {}
    if learner.extensions:
        context = extension_context(learner, state, key, hyper, progress, scores)
        state, rollout, extension_metrics = learner.extensions.on_rollout(state, rollout, context)
        learner = dataclasses.replace(
            learner, extension_loss=learner.extensions.loss(state, context)
        )
    if learner.config.normalize_reward:
        return_stats, running_return, reward = scale_rewards(
            state.return_stats, running_return, rollout, hyper, learner.axis_name
        )
        state, rollout = state.replace(return_stats=return_stats), rollout.replace(reward=reward)

    advantages, targets = estimate_advantages(rollout, hyper, learner.config.bootstrap_truncation)
    if learner.extensions:
        # Where scaling magnifies tiny rewards, such as a step's cost, they mustn't drown a bonus.
        scale = reward_scale(state.return_stats) if learner.config.normalize_reward else 1.0
        advantages += rollout.added_advantage / jnp.clip(scale, 1e-3, 1.0)
    samples = make_samples(learner, rollout, advantages, targets)
    update = learner.fused_epochs or run_epochs  # a GPU may have it as one kernel
    state, metrics = update(learner, state, samples, hyper, key)
    state, schedule_metrics = schedules.adapt_to_kl(learner, state, samples, hyper)

    # Only now, so that acting and learning saw the same inputs, and the first ratio was 1.
    obs_stats = update_obs_stats(state.obs_stats, samples.inputs, samples.valid, learner.axis_name)
    metrics["explained_variance"] = explained_variance(
        samples.target - samples.old_value, samples.target, samples.valid, learner.axis_name
    )
    metrics |= schedule_metrics | extension_metrics
    return state.replace(obs_stats=obs_stats), running_return, metrics


def extension_context(
    learner: Learner,
    state: LearnerState,
    key: jax.Array,
    hyper: Hyper,
    progress: jax.Array,
    scores: Metrics,
) -> Context:
    return Context(key, hyper, progress, scores, learner.model, state.obs_stats, learner.axis_name)
