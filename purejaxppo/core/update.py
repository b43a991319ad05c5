"""Gradient steps: a single one, or epochs of them over a rollout.

The parameters are one vector meanwhile, so that clipping and Adam are a few operations in all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import Hyper, PyTree, UsageError
from purejaxppo.config.errors import place_of
from purejaxppo.core.learner import Learner
from purejaxppo.core.minibatches import (
    MinibatchInfo,
    Windows,
    cut_into_windows,
    shuffle_into_minibatches,
)
from purejaxppo.core.optimizers import flat_optimizer
from purejaxppo.core.rollout import Rollout
from purejaxppo.core.state import LearnerState, Metrics
from purejaxppo.core.statistics import is_debugging, ratio_or_nan
from purejaxppo.kernels.accelerators.short_axes import norm, weighted_sums
from purejaxppo.kernels.batching import any_row
from purejaxppo.kernels.flattening import as_vector
from purejaxppo.kernels.keys import consecutive_keys
from purejaxppo.kernels.packing import row_reader
from purejaxppo.kernels.rows import over_rows
from purejaxppo.kernels.target import grad_with_aux
from purejaxppo.networks import Outputs
from purejaxppo.networks.distributions import LOG_STD_RANGE

Loss = Callable[[PyTree, Outputs, Any, Hyper], tuple[jax.Array, Metrics]]


def gradient_step(
    learner: Learner,
    loss: Callable[[PyTree], tuple[jax.Array, Metrics]],
    params: PyTree,
    opt_state: optax.OptState,
    hyper: Hyper,
) -> tuple[PyTree, optax.OptState, Metrics]:
    """One step of the optimiser at the rate `hyper.lr`, with the gradient's norm clipped.

    A step whose gradient or metrics aren't finite is dropped.

    Args:
        learner: The policy, whose `optimizer` it uses.
        loss: From `params` to one number, and a dict of metrics.
        params: Any pytree of float32 arrays.
        opt_state: From `learner.init_optimizer(params)`, or `state.opt_state` for `state.params`.
        hyper: The hyperparameters.

    Returns:
        The new parameters and state, and the metrics with `grad_norm` and `lost_share`, which is 1
        for a dropped step.
    """
    vector, unravel = as_vector(params), ravel_pytree(params)[1]
    grads, metrics = over_rows("the gradient", lambda: grad_with_aux(loss)(params), rows=None)
    grads, metrics = jax.lax.pmean((as_vector(grads), metrics), learner.axis_name)
    metrics = metrics | {"grad_norm": norm(grads)}
    optimizer = flat_optimizer(learner.config.optimizer, params, hyper.lr)
    vector, opt_state, is_finite = _descend(optimizer, hyper, vector, opt_state, grads, metrics)
    return unravel(vector), opt_state, metrics | {"lost_share": 1.0 - is_finite}


def train_if(
    is_due: jax.Array, train: Callable[[], tuple[LearnerState, Metrics]], state: LearnerState
) -> tuple[LearnerState, Metrics]:
    """`train()` where it is due, and otherwise `state`, with NaN for each metric.

    Under `vmap`, `jax.lax.cond` would always do the work. This waits until a member needs it.
    """
    train = jax.jit(train)  # so that it is traced once
    metrics = jax.eval_shape(train)[1]
    idle = state, {name: ratio_or_nan(jnp.zeros((), x.dtype), 0) for name, x in metrics.items()}
    chosen = partial(jax.tree.map, lambda new, old: jnp.where(is_due, new, old))
    return jax.lax.cond(any_row(is_due), lambda: chosen(train(), idle), lambda: idle)


@jax.named_scope("epochs")
def run_epochs(
    learner: Learner,
    state: LearnerState,
    rollout: Rollout,
    samples: Any,
    loss: Loss,
    hyper: Hyper,
    key: jax.Array,
    *,
    standardise: tuple[str, ...] = (),
    stop: Callable[[Metrics, Hyper], jax.Array] | None = None,
    by_team: bool = False,
) -> tuple[LearnerState, Metrics]:
    """Take `epochs` × `minibatches` gradient steps on the network, with extensions' losses added.

    Each epoch shuffles the rollout anew. Invalid steps have no weight.

    Args:
        learner: The policy.
        state: Its state.
        rollout: It gives the network's inputs and memory.
        samples: A named tuple of what `loss` reads, with leaves [steps, rows, ...].
        loss: `loss(params, outputs, samples, hyper)` on one minibatch, whose leaves are
            [windows, steps, ...]. It gives each sample's loss, and metrics of the same shape.
        hyper: The hyperparameters.
        key: For the shuffles.
        standardise: Fields of `samples` to standardise within each minibatch.
        stop: Once `stop(metrics, hyper)` is true for a minibatch, no more steps are taken.
        by_team: The agents of an environment stay side by side in each minibatch.

    Returns:
        The new state, and each metric's mean, with `grad_norm` and `lost_share`.
    """
    windows = cut_into_windows(learner, rollout, samples)
    outputs = jax.eval_shape(partial(windows.outputs, learner), state)
    losses, metrics = jax.eval_shape(loss, state.params, outputs, windows.samples, hyper)
    for name, x in [("loss", losses), *metrics.items()]:
        if x.shape != windows.valid.shape:
            raise UsageError(
                f"{place_of(loss)} gave {name} the shape {x.shape}, but must give one for each "
                f"sample, {windows.valid.shape}. Leave the averaging to run_epochs."
            )
    together = len(learner.agents) if by_team else 1
    minibatch_gradient = _gradient_function(learner, state, windows, loss, tuple(metrics), hyper)
    optimizer = flat_optimizer(learner.config.optimizer, state.params, hyper.lr)

    def step(carry: UpdateState, minibatch: MinibatchInfo) -> tuple[UpdateState, PyTree]:
        found = minibatch_gradient(carry.params, minibatch)
        grads, means, of_extensions = jax.lax.psum(found, learner.axis_name)
        measured = dict(zip(metrics, means, strict=True)) | {"grad_norm": norm(grads)}

        is_counted = ~carry.has_stopped & (minibatch.num_valid > 0)
        has_stopped = carry.has_stopped | (stop(measured, hyper) if stop else False)
        is_wanted = is_counted & ~has_stopped
        params, opt_state, is_finite = _descend(
            optimizer, hyper, carry.params, carry.opt_state, grads, measured, is_wanted
        )

        measured |= {"lost_share": (~is_finite).astype(jnp.float32), "steps": jnp.float32(1)}
        totals = {n: jnp.where(is_counted, x + measured[n], x) for n, x in carry.totals.items()}
        return UpdateState(params, opt_state, has_stopped, totals), of_extensions

    def epoch(carry: UpdateState, key: jax.Array) -> tuple[UpdateState, PyTree]:
        minibatches = shuffle_into_minibatches(learner, windows, standardise, together, key)
        return jax.lax.scan(step, carry, minibatches)

    vector, unravel = ravel_pytree(state.params)
    names = (*metrics, "grad_norm", "lost_share", "steps")
    zeros = dict.fromkeys(names, jnp.zeros((), jnp.float32))
    start = UpdateState(vector, state.opt_state, jnp.array(False), zeros)
    end, of_extensions = jax.lax.scan(epoch, start, consecutive_keys(key, learner.config.epochs))

    # A step that was dropped counts in the means, so they show which number wasn't finite.
    totals = dict(end.totals)
    steps = totals.pop("steps")
    averages = {name: ratio_or_nan(total, steps) for name, total in totals.items()}
    params = unravel(end.params)
    if "log_std" in params:
        (low, high), before = LOG_STD_RANGE, state.params["log_std"]  # it may begin outside
        bounds = jnp.minimum(before, low), jnp.maximum(before, high)
        params["log_std"] = jnp.clip(params["log_std"], *bounds)
        averages["action_std"] = jnp.exp(params["log_std"]).mean()
    averages |= jax.tree.map(jnp.mean, of_extensions)
    return state.replace(params=params, opt_state=end.opt_state), averages


class UpdateState(NamedTuple):
    """What passes from one gradient step to the next."""

    params: jax.Array
    opt_state: optax.OptState
    has_stopped: jax.Array
    totals: Metrics  # sums over the steps so far, and their number


def _gradient_function(
    learner: Learner,
    state: LearnerState,
    windows: Windows,
    loss: Loss,
    metric_names: tuple[str, ...],
    hyper: Hyper,
) -> Callable[[jax.Array, MinibatchInfo], tuple[Any, ...]]:
    """It gives a minibatch's gradient, the means of `metric_names`, and the extensions' metrics."""
    _, unravel = ravel_pytree(state.params)
    take = row_reader(windows)

    def gradient(vector: jax.Array, minibatch: MinibatchInfo) -> tuple[Any, ...]:
        def run_network(params: PyTree) -> tuple[Outputs, Windows]:
            own = take(minibatch.windows)
            return own.outputs(learner, state.replace(params=params)), own

        def for_extensions(outputs: Outputs, own: Windows) -> tuple[Outputs, Any]:
            assert own.for_extensions
            return outputs, own.for_extensions._replace(valid=own.valid)

        extension_loss = learner.extension_loss and learner.extension_loss(
            unravel(vector),
            minibatch.windows,
            lambda: for_extensions(*run_network(unravel(vector))),
        )

        def mean_loss(params: PyTree) -> tuple[jax.Array, Any]:
            outputs, own = run_network(params)
            losses, metrics = loss(params, outputs, minibatch.standardise(own.samples), hyper)
            # Invalid samples hold finite numbers too, so a weight of 0 removes them.
            weight, of_extensions = own.valid / jnp.maximum(minibatch.num_valid, 1), {}
            if extension_loss:
                more, measured = extension_loss(params, *for_extensions(outputs, own))
                losses += more
                of_extensions["extensions"] = jax.tree.map(lambda x: (weight * x).sum(), measured)
            columns = [metrics[name] for name in metric_names]
            means = weighted_sums(columns, weight) if columns else ()
            return (weight * losses).sum(), (means, of_extensions)

        grads, metrics = over_rows(
            "the gradient", lambda: grad_with_aux(mean_loss)(unravel(vector)), minibatch.windows
        )
        return as_vector(grads), *metrics

    return gradient


def _descend(
    optimizer: optax.GradientTransformation,
    hyper: Hyper,
    params: jax.Array,
    opt_state: optax.OptState,
    grads: jax.Array,
    metrics: Metrics,
    is_wanted: Any = True,
) -> tuple[jax.Array, optax.OptState, jax.Array]:
    """A compiled loop can't break, so a step that mustn't be taken is computed and dropped."""
    is_finite = jnp.isfinite(sum(metrics.values())) | is_debugging()

    def step() -> tuple[jax.Array, optax.OptState]:
        clipped = grads * jnp.minimum(1.0, hyper.max_grad_norm / metrics["grad_norm"])
        updates, moved = optimizer.update(clipped, opt_state, params)
        after, before = (params + updates, moved), (params, opt_state)
        return optax.tree.where(is_wanted & is_finite, after, before)

    return *over_rows("the optimiser", step, rows=params), is_finite
