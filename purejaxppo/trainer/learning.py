"""One policy's learning in an iteration: its algorithm's `learn`, and the steps around that.

A `Team` holds what is fixed about one policy. Its *extensions* may add a bonus or a loss.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import Hyper, PyTree, UsageError, algorithms
from purejaxppo.config.errors import place_of
from purejaxppo.core import Learner, LearnerState, Metrics, Rollout
from purejaxppo.core.extension import Context
from purejaxppo.core.normalisers import discounted_returns, update_obs_stats
from purejaxppo.core.rollout import Decision, Feedback, add_values
from purejaxppo.core.statistics import moments
from purejaxppo.environments.vector import strongly_typed
from purejaxppo.networks import sort_inputs
from purejaxppo.trainer import answers, guards
from purejaxppo.trainer.teams import Team


class Experience(NamedTuple):
    """What a rollout has given one policy."""

    decisions: Decision
    feedback: Feedback
    scores: Metrics  # of the episodes that ended


def learn_from(
    experience: Experience,
    team: Team,
    learner: Learner,
    before: LearnerState,
    discounted_return: jax.Array,
    hyper: Hyper,
    key: jax.Array,
) -> tuple[LearnerState, jax.Array, Metrics]:
    """Prepare one policy's rollout, call its algorithm's `learn`, and update its normalisers.

    Args:
        experience: The policy's part of the rollout, as arrays [steps, rows, ...].
        team: What is fixed about the policy.
        learner: What `learn` is given in this iteration.
        before: The policy's state during the rollout.
        discounted_return: The discounted return of each row's episode so far, [rows]. Rewards are
            scaled by its standard deviation.
        hyper: The policy's hyperparameters in this iteration.
        key: The random key for the updates and the extensions.

    Returns:
        The next state, the next `discounted_return`, and all of the policy's metrics.
    """
    config = team.config
    extensions = team.extensions
    axis_name = learner.axis_name
    num_samples = config.batch_steps * len(team.agents)
    metrics = dict(experience.scores)
    if config.frozen:
        metrics["lost_share"] = metrics["nonfinite_steps"].astype(jnp.float32) / num_samples
        return before, discounted_return, metrics

    rollout = add_values(learner, before, experience.decisions, experience.feedback)
    at_bounds = learner.actions.share_at_bounds(rollout.action)
    if at_bounds is not None:
        _, metrics["at_bound_share"], _ = moments(at_bounds, rollout.valid, axis_name)

    # The extensions may change the rollout, for example to add a bonus to its rewards.
    if extensions.by_name and "added_advantage" not in team.algorithm.LACKS:
        rollout = rollout.replace(added_advantage=jnp.zeros_like(rollout.reward))
    context = Context(key, hyper, jnp.asarray(learner.progress), experience.scores, learner, before)
    state, rollout, num_masked, rollout_reports = extensions.on_rollout(before, rollout, context)

    ended = rollout.terminated | rollout.truncated
    next_return = discounted_return
    if config.normalize_reward:
        next_return, returns = discounted_returns(
            discounted_return, rollout.reward, ended, hyper.gamma
        )
        return_stats = state.return_stats.update(returns, rollout.valid, axis_name)
        state = state.replace(return_stats=return_stats)
        metrics["clipped_reward_share"] = _clipped_share(learner, state, rollout, hyper)
    if not config.bootstrap_truncation:
        rollout = rollout.replace(terminated=ended)

    learner = dataclasses.replace(learner, extension_loss=extensions.loss(state, context))
    state, learn_metrics, loss_reports = _checked_learn(team, learner, state, rollout, hyper, key)
    state, is_change_discarded, update_reports = extensions.on_update(state, context)

    # The observations' normaliser is updated last, so that acting and learning saw the same inputs.
    inputs = sort_inputs(rollout.obs, rollout.joint_obs)
    obs_stats = update_obs_stats(state.obs_stats, inputs, rollout.valid, axis_name)
    (obs_stats, return_stats, next_return), has_overflowed = guards.unless_overflowed(
        (obs_stats, state.return_stats, next_return),
        (before.obs_stats, before.return_stats, discounted_return),
        axis_name,
    )
    state = state.replace(obs_stats=obs_stats, return_stats=return_stats)

    # A NaN or an infinity can cost samples or whole updates. `lost_share` is the larger of those
    # two shares. "spoilt" is the share of the samples whose loss from an extension wasn't finite.
    share_of_updates = learn_metrics.pop("lost_share", 0.0)
    num_masked += jnp.round(loss_reports.pop("spoilt", 0.0) * num_samples).astype(jnp.int32)
    metrics["nonfinite_steps"] += num_masked
    share_of_samples = metrics["nonfinite_steps"].astype(jnp.float32) / num_samples
    metrics["lost_share"] = jnp.minimum(jnp.fmax(share_of_updates, share_of_samples), 1)
    metrics["discarded"] = (share_of_updates > 0) | has_overflowed | is_change_discarded

    reports = {algorithms.label(config.algorithm): {"lr": hyper.lr} | learn_metrics}
    reports |= rollout_reports | loss_reports | update_reports
    return state, next_return, answers.merge_metrics(metrics, reports)


def _clipped_share(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper
) -> jax.Array:
    """The share of the sum of |scaled reward| that `reward_clip` cuts away."""
    size = jnp.where(rollout.valid, jnp.abs(rollout.reward), 0.0) / learner.reward_scale(state)
    sums = jnp.stack([jnp.maximum(size - hyper.reward_clip, 0.0).sum(), size.sum()])
    clipped, total = jax.lax.psum(sums, learner.axis_name)
    return clipped / jnp.maximum(total, 1e-30)


def _checked_learn(
    team: Team, learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: Any
) -> tuple[LearnerState, Metrics, dict[str, PyTree]]:
    """Call the algorithm's `learn`, which may be a user's, and check what it returns.

    Returns:
        The next state, the algorithm's metrics, and those of each extension's loss.
    """
    owner = place_of(team.algorithm.learn)
    answer = team.algorithm_function("learn")(
        learner, answers.copy_containers(state), rollout, hyper, key
    )
    new_state, metrics = answers.unpack(owner, answer, "state, metrics")
    if not (isinstance(new_state, LearnerState) and isinstance(metrics, dict)):
        raise UsageError(f"{owner} must return state.replace(...) and a dict of metrics.")

    loss_reports = metrics.pop("extensions", {})
    if learner.extension_loss and not loss_reports:
        with_loss = ", ".join(team.extensions.with_method("loss"))
        raise UsageError(
            f"{with_loss} has a loss, which run_epochs would add, "
            f"but {algorithms.label(team.config.algorithm)} gives no metrics of that. Drop the "
            "extension, or choose another algorithm."
        )

    fields = {}
    for name, old_value in vars(state).items():
        new_value = getattr(new_state, name)
        fields[name] = answers.checked_like(owner, f"state.{name}", old_value, new_value)
    # An edited algorithm may have computed something from one device's rows alone. The built-in
    # ones are written not to, so those are spared the traffic between devices.
    if learner.axis_name and team.config.algorithm not in algorithms.BUILT_IN:
        trained = {name: fields[name] for name in ("params", "opt_state", "algorithm")}
        fields |= answers.synchronised(trained, learner.axis_name)
    new_state = LearnerState(**strongly_typed(fields))
    return new_state, answers.checked_metrics(owner, metrics, ()), loss_reports
