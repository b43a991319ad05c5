"""One policy's share of an iteration: all that stands around its algorithm's `learn`."""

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
    """The next state, each row's discounted return so far, and all of the policy's metrics."""
    config, extensions, axis_name = team.config, team.extensions, learner.axis_name
    steps, metrics = config.batch_steps * len(team.agents), dict(experience.scores)
    if config.frozen:
        lost = metrics["nonfinite_steps"].astype(jnp.float32) / steps
        return before, discounted_return, metrics | {"lost_share": lost}

    rollout = add_values(learner, before, experience.decisions, experience.feedback)
    at_bounds = learner.actions.share_at_bounds(rollout.action)
    if at_bounds is not None:
        metrics["at_bound_share"] = moments(at_bounds, rollout.valid, axis_name)[1]
    if extensions.by_name and "added_advantage" not in team.algorithm.LACKS:
        rollout = rollout.replace(added_advantage=jnp.zeros_like(rollout.reward))
    context = Context(key, hyper, jnp.asarray(learner.progress), experience.scores, learner, before)
    state, rollout, dropped, reports = extensions.on_rollout(before, rollout, context)

    running_return, ended = discounted_return, rollout.terminated | rollout.truncated
    if config.normalize_reward:
        running_return, sums = discounted_returns(
            running_return, rollout.reward, ended, hyper.gamma
        )
        state = state.replace(
            return_stats=state.return_stats.update(sums, rollout.valid, axis_name)
        )
        metrics["clipped_reward_share"] = _clipped_share(learner, state, rollout, hyper)
    if not config.bootstrap_truncation:
        rollout = rollout.replace(terminated=ended)

    learner = dataclasses.replace(learner, extension_loss=extensions.loss(state, context))
    state, learned, of_losses = _checked_learn(team, learner, state, rollout, hyper, key)
    state, is_refused, after_update = extensions.on_update(state, context)

    # Only now, so that acting and learning saw the same inputs.
    inputs = sort_inputs(rollout.obs, rollout.joint_obs)
    state = state.replace(
        obs_stats=update_obs_stats(state.obs_stats, inputs, rollout.valid, axis_name)
    )
    (obs_stats, return_stats, running_return), has_overflowed = guards.unless_overflowed(
        (state.obs_stats, state.return_stats, running_return),
        (before.obs_stats, before.return_stats, discounted_return),
        axis_name,
    )

    # `lost_share` is of the steps or of the updates, whichever lost more to bad numbers.
    of_updates = learned.pop("lost_share", 0.0)
    dropped += jnp.round(of_losses.pop("spoilt", 0.0) * steps).astype(jnp.int32)
    metrics["nonfinite_steps"] += dropped
    of_steps = metrics["nonfinite_steps"].astype(jnp.float32) / steps
    metrics["lost_share"] = jnp.minimum(jnp.fmax(of_updates, of_steps), 1)
    metrics["discarded"] = (of_updates > 0) | has_overflowed | is_refused
    reports = {algorithms.label(config.algorithm): {"lr": hyper.lr} | learned} | reports
    metrics = answers.merged(metrics, reports | of_losses | after_update)
    return state.replace(obs_stats=obs_stats, return_stats=return_stats), running_return, metrics


def _clipped_share(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper
) -> jax.Array:
    """How much of the rewards' size `reward_clip` cuts away."""
    size = jnp.where(rollout.valid, jnp.abs(rollout.reward), 0.0) / learner.reward_scale(state)
    sums = jnp.stack([jnp.maximum(size - hyper.reward_clip, 0.0).sum(), size.sum()])
    clipped, total = jax.lax.psum(sums, learner.axis_name)
    return clipped / jnp.maximum(total, 1e-30)


def _checked_learn(
    team: Team, learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: Any
) -> tuple[LearnerState, Metrics, dict[str, PyTree]]:
    """Also gives the metrics of the extensions' losses, by owner."""
    owner, given = place_of(team.algorithm.learn), jax.tree.map(lambda x: x, state)
    answer = team.call("learn")(learner, given, rollout, hyper, key)
    new, metrics = answers.unpack(owner, answer, "state, metrics")
    if not (isinstance(new, LearnerState) and isinstance(metrics, dict)):
        raise UsageError(f"{owner} must return state.replace(...) and a dict of metrics.")
    of_losses = metrics.pop("extensions", {})
    if learner.extension_loss and not of_losses:
        raise UsageError(
            f"{', '.join(team.extensions.having('loss'))} has a loss, which run_epochs would add, "
            f"but {algorithms.label(team.config.algorithm)} gives no metrics of that. Drop the "
            "extension, or choose another algorithm."
        )
    fields = {
        n: answers.alike(owner, f"state.{n}", x, vars(new)[n]) for n, x in vars(state).items()
    }
    if learner.axis_name and team.config.algorithm not in algorithms.BUILT_IN:
        own = {name: fields[name] for name in ("params", "opt_state", "algorithm")}
        fields |= answers.agreed(own, learner.axis_name)
    return LearnerState(**strongly_typed(fields)), answers.metrics(owner, metrics, ()), of_losses
