"""The update: several epochs over the rollout, with one gradient step for each minibatch.

The parameters are one vector meanwhile, so that clipping and Adam are a few operations in all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import Hyper
from purejaxppo.kernels.keys import consecutive_keys
from purejaxppo.kernels.packing import row_reader
from purejaxppo.kernels.short_axes import norm
from purejaxppo.kernels.target import grad_with_aux
from purejaxppo.networks.distributions import LOG_STD_RANGE
from purejaxppo.ppo.learner import Learner
from purejaxppo.ppo.loss import LossMetrics, loss
from purejaxppo.ppo.minibatches import MinibatchInfo, Samples, shuffle_into_minibatches
from purejaxppo.ppo.state import LearnerState, Metrics
from purejaxppo.ppo.statistics import ratio_or_nan

_KL_STOP_MARGIN = 1.5  # as in OpenAI's Spinning Up

Gradient = Callable[[jax.Array, MinibatchInfo], tuple[jax.Array, tuple[LossMetrics, Metrics]]]


class UpdateState(NamedTuple):
    """What passes from one gradient step to the next."""

    params: jax.Array
    opt_state: optax.OptState
    early_stopped: jax.Array
    totals: Metrics  # sums over the steps so far, and their number


def loss_gradient(
    learner: Learner, state: LearnerState, samples: Samples, hyper: Hyper
) -> Gradient:
    """A function from parameters and a minibatch to the gradient of `loss`, and its metrics."""
    _, unravel = ravel_pytree(state.params)
    take = row_reader(samples)

    def gradient(params: jax.Array, minibatch: MinibatchInfo) -> tuple[jax.Array, Any]:
        grads, metrics = grad_with_aux(loss)(
            unravel(params), learner, state.obs_stats, take(minibatch.windows), minibatch, hyper
        )
        return ravel_pytree(grads)[0], metrics

    return gradient


@jax.named_scope("epochs")
def run_epochs(
    learner: Learner,
    state: LearnerState,
    samples: Samples,
    hyper: Hyper,
    key: jax.Array,
    make_gradient: Callable[..., Gradient] = loss_gradient,
) -> tuple[LearnerState, Metrics]:
    gradient = make_gradient(learner, state, samples, hyper)

    def minibatch_step(carry: UpdateState, minibatch: MinibatchInfo) -> tuple[UpdateState, Metrics]:
        grads, (metrics, extension_metrics) = jax.lax.psum(
            gradient(carry.params, minibatch), learner.axis_name
        )
        carry = apply_gradient(learner, hyper, carry, grads, norm(grads), metrics, minibatch)
        return carry, extension_metrics

    def epoch(carry: UpdateState, key: jax.Array) -> tuple[UpdateState, Metrics]:
        return jax.lax.scan(minibatch_step, carry, shuffle_into_minibatches(learner, samples, key))

    epoch_keys = consecutive_keys(key, learner.config.epochs)
    carry, extension_metrics = jax.lax.scan(epoch, start_update(state), epoch_keys)
    state, metrics = finish_update(state, carry)
    return state, metrics | jax.tree.map(jnp.mean, extension_metrics)


def apply_gradient(
    learner: Learner,
    hyper: Hyper,
    carry: UpdateState,
    grads: jax.Array,
    grad_norm: jax.Array,
    metrics: LossMetrics,
    minibatch: MinibatchInfo,
) -> UpdateState:
    """Clip the gradient by its norm, and take one step of the optimiser."""
    grads *= jnp.minimum(1.0, hyper.max_grad_norm / grad_norm)
    optimizer = learner.make_optimizer(hyper.lr)
    updates, opt_state = optimizer.update(grads, carry.opt_state, carry.params)

    is_counted = ~carry.early_stopped & (minibatch.num_valid > 0)
    measured = {**metrics._asdict(), "grad_norm": grad_norm, "lost_share": 0.0, "steps": 1.0}
    totals = {
        name: jnp.where(is_counted, x + measured[name], x) for name, x in carry.totals.items()
    }

    early_stopped = carry.early_stopped
    if learner.config.kl_stop:
        early_stopped |= ~(metrics.approx_kl <= _KL_STOP_MARGIN * hyper.kl_target)
    # A compiled loop can't break, so a step that mustn't be taken is computed and dropped.
    is_finite = learner.is_finite(measured)
    totals["lost_share"] += (is_counted & ~is_finite).astype(jnp.float32)
    accepted = is_counted & ~early_stopped & is_finite
    params, opt_state = optax.tree.where(
        accepted, (carry.params + updates, opt_state), (carry.params, carry.opt_state)
    )
    return UpdateState(params, opt_state, early_stopped, totals)


def start_update(state: LearnerState) -> UpdateState:
    names = (*LossMetrics._fields, "grad_norm", "lost_share", "steps")
    totals = dict.fromkeys(names, jnp.zeros((), jnp.float32))
    return UpdateState(ravel_pytree(state.params)[0], state.opt_state, jnp.array(False), totals)


def finish_update(state: LearnerState, carry: UpdateState) -> tuple[LearnerState, Metrics]:
    """The new state, and each metric's mean over the gradient steps."""
    totals = dict(carry.totals)
    steps = totals.pop("steps")
    metrics = {name: ratio_or_nan(total, steps) for name, total in totals.items()}
    # Some step was dropped as not finite. It counts in the means, so they show which number it was.
    metrics["discarded"] = ~jnp.isfinite(sum(totals.values()))
    params = ravel_pytree(state.params)[1](carry.params)
    if "log_std" in params:
        (low, high), before = LOG_STD_RANGE, state.params["log_std"]  # which may begin outside it
        bounds = jnp.minimum(before, low), jnp.maximum(before, high)
        params["log_std"] = jnp.clip(params["log_std"], *bounds)
        metrics["action_std"] = jnp.exp(params["log_std"]).mean()
    return state.replace(params=params, opt_state=carry.opt_state), metrics
