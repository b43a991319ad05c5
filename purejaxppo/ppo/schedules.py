"""How the learning rate and the KL coefficient move between iterations.

Adaptation keeps a multiplier on the value in `Hyper`, so that changing `Hyper` always has effect.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, Hyper, Number
from purejaxppo.ppo.learner import Learner
from purejaxppo.ppo.minibatches import Samples
from purejaxppo.ppo.normalisers import normalise_obs
from purejaxppo.ppo.state import LearnerState, Metrics, TrainState
from purejaxppo.ppo.statistics import moments


class Rule(NamedTuple):
    """Multiply by `if_high` above `band` × target, and by `if_low` below target / `band`."""

    band: float
    if_high: float
    if_low: float
    reach: float  # the multiplier stays within 1/reach and reach, so that it can always come back


KL_COEF_RULES = {
    "paper": Rule(band=1.5, if_high=2.0, if_low=0.5, reach=1e6),
    "rllib": Rule(band=2.0, if_high=1.5, if_low=0.5, reach=1e6),
}
LR_RULE = Rule(band=2.0, if_high=1 / 1.5, if_low=1.5, reach=100.0)


def progress(config: Config, state: TrainState) -> jax.Array:
    """0 in the first iteration, and 1 from the last. In a run that was extended, it waits."""
    share = jnp.minimum(state.iteration / max(config.iterations - 1, 1), 1.0)
    return jnp.maximum(share.astype(jnp.float32), state.progress)


def anneals(learner: Learner, hyper: Hyper) -> bool:
    """A schedule takes the place of annealing, for the policies whose rate it sets."""
    scheduled = learner.config.schedule
    follows_the_runs = "lr" in scheduled and "lr" not in hyper.policies.get(learner.name, {})
    is_scheduled = follows_the_runs or f"policies.{learner.name}.lr" in scheduled
    return learner.config.anneal_lr and not is_scheduled


def current_hyper(
    learner: Learner, state: LearnerState, hyper: Hyper, iteration: jax.Array
) -> Hyper:
    """The numbers that this policy uses in this iteration."""
    is_annealed = anneals(learner, hyper)
    own: dict[str, Any] = dict(hyper.policies.get(learner.name, {}))
    own["extra"] = hyper.extra | own.get("extra", {})
    hyper = hyper.replace(**own, policies={})
    lr = hyper.lr
    if is_annealed:  # linearly, to 0 just after the last iteration
        lr *= jnp.maximum(1 - iteration / learner.config.iterations, 0.0).astype(jnp.float32)
    return hyper.replace(lr=lr * state.lr_multiplier, kl_coef=hyper.kl_coef * state.kl_multiplier)


def adapt_to_kl(
    learner: Learner, state: LearnerState, samples: Samples, hyper: Hyper
) -> tuple[LearnerState, Metrics]:
    """Move the multipliers by how far the update took the policy. Section 4 of the paper."""
    metrics = {"lr": jnp.asarray(hyper.lr)}
    if learner.adapts_kl or learner.config.kl_lr:
        metrics["kl"] = measure_kl(learner, state, samples)
    if learner.adapts_kl:
        metrics["kl_coef"] = jnp.asarray(hyper.kl_coef)
        rule = KL_COEF_RULES[learner.config.kl_rule]
        multiplier = adapt(state.kl_multiplier, metrics["kl"], hyper.kl_target, rule)
        state = state.replace(kl_multiplier=multiplier)
    if learner.config.kl_lr:
        multiplier = adapt(state.lr_multiplier, metrics["kl"], hyper.kl_target, LR_RULE)
        state = state.replace(lr_multiplier=multiplier)
    return state, metrics


def adapt(multiplier: jax.Array, kl: jax.Array, target: Number, rule: Rule) -> jax.Array:
    factor = jnp.where(kl < target / rule.band, rule.if_low, 1.0)
    factor = jnp.where(kl > target * rule.band, rule.if_high, factor)
    return jnp.clip(multiplier * factor, 1 / rule.reach, rule.reach)


def measure_kl(learner: Learner, state: LearnerState, samples: Samples) -> jax.Array:
    """The mean exact KL from the rollout's policy to the updated one, over the whole rollout."""

    def kl(part: Samples) -> jax.Array:
        inputs = normalise_obs(state.obs_stats, part.inputs)
        new = learner.model.apply(state.params, part.carry, inputs, part.first).distribution
        return part.old_distribution.kl_divergence(new)

    # A minibatch at a time, to need no more memory than an update.
    parts = jax.tree.map(lambda x: x.reshape(learner.config.minibatches, -1, *x.shape[1:]), samples)
    return moments(jax.lax.map(kl, parts), parts.valid, learner.axis_name)[1]
