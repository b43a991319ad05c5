"""Epochs of gradient steps over a rollout, with one loss or with several."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import Hyper, Number, PyTree, UsageError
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
from purejaxppo.core.statistics import ratio_or_nan
from purejaxppo.core.update import descend
from purejaxppo.kernels.accelerators.short_axes import norm, weighted_sums
from purejaxppo.kernels.flattening import as_vector
from purejaxppo.kernels.keys import consecutive_keys
from purejaxppo.kernels.packing import row_reader
from purejaxppo.kernels.rows import over_rows
from purejaxppo.kernels.target import grad_with_aux
from purejaxppo.networks import Outputs

Loss = Callable[[PyTree, Outputs, Any, Hyper], tuple[jax.Array, Metrics]]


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
    critic_lr: "Number | None" = None,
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
        critic_lr: The rate for the layers that the critic alone uses. Without it, `hyper.lr`.

    Returns:
        The new state, and each metric's mean, with `grad_norm` and `lost_share`.
    """
    windows = cut_into_windows(learner, rollout, samples)
    take, together = row_reader(windows), len(learner.agents) if by_team else 1
    optimizer = _network_optimizer(learner, state.params, hyper.lr, critic_lr)
    # The parameters are one vector meanwhile, so that clipping and Adam are a few operations.
    vector, unravel = ravel_pytree(state.params)

    def step(carry: _Progress, minibatch: MinibatchInfo) -> tuple[_Progress, PyTree]:
        now = state.replace(params=unravel(carry.params))
        grads, measured, of_extensions = _gradient(learner, now, take, minibatch, loss, hyper)

        is_counted = ~carry.has_stopped & (minibatch.num_valid > 0)
        has_stopped = carry.has_stopped | (stop(measured, hyper) if stop else False)
        is_wanted = is_counted & ~has_stopped
        params, opt_state, is_finite = descend(
            optimizer, hyper, carry.params, carry.opt_state, grads, measured, is_wanted
        )

        measured |= {"lost_share": (~is_finite).astype(jnp.float32), "steps": jnp.float32(1)}
        totals = {n: jnp.where(is_counted, x + measured[n], x) for n, x in carry.totals.items()}
        return _Progress(params, opt_state, has_stopped, totals), of_extensions

    def epoch(carry: _Progress, key: jax.Array) -> tuple[_Progress, PyTree]:
        minibatches = shuffle_into_minibatches(learner, windows, standardise, together, key)
        return jax.lax.scan(step, carry, minibatches)

    def on_all_windows() -> tuple[jax.Array, Metrics]:
        return loss(state.params, windows.outputs(learner, state), windows.samples, hyper)

    names = (*jax.eval_shape(on_all_windows)[1], "grad_norm", "lost_share", "steps")
    zeros = dict.fromkeys(names, jnp.zeros((), jnp.float32))
    start = _Progress(vector, state.opt_state, jnp.array(False), zeros)
    end, of_extensions = jax.lax.scan(epoch, start, consecutive_keys(key, learner.config.epochs))

    # A step that was dropped counts in the means, so they show which number wasn't finite.
    totals = dict(end.totals)
    steps = totals.pop("steps")
    averages = {name: ratio_or_nan(total, steps) for name, total in totals.items()}
    params, of_network = learner.model.constrained(unravel(end.params), state.params)
    averages |= of_network | jax.tree.map(jnp.mean, of_extensions)
    return state.replace(params=params, opt_state=end.opt_state), averages


class _Progress(NamedTuple):
    """What passes from one of `run_epochs`' gradient steps to the next."""

    params: jax.Array
    opt_state: optax.OptState
    has_stopped: jax.Array
    totals: Metrics  # sums over the steps so far, and their number


@dataclass(frozen=True)
class Batch:
    """One minibatch of `run_updates`, on which an algorithm takes as many steps as it likes.

    Each `loss` is as for `run_epochs`, and gets the parameters that its step trains. Each step
    gives its metrics' means over the valid samples, with `grad_norm` and `lost_share`.

    Attributes:
        key: A random key, for this minibatch alone.
    """

    key: jax.Array
    _learner: Learner = field(repr=False)
    _take: Callable[[jax.Array], Windows] = field(repr=False)
    _info: MinibatchInfo = field(repr=False)

    def train_network(
        self, state: LearnerState, loss: Loss, hyper: Hyper
    ) -> tuple[LearnerState, Metrics]:
        """One step on `state.params`, with extensions' losses added."""
        found = _gradient(self._learner, state, self._take, self._info, loss, hyper)
        params, opt_state, metrics = self._descend(state.params, state.opt_state, hyper, *found)
        return state.replace(params=params, opt_state=opt_state), metrics

    def train_own(
        self,
        state: LearnerState,
        loss: Loss,
        params: PyTree,
        opt_state: optax.OptState,
        hyper: Hyper,
    ) -> tuple[PyTree, optax.OptState, Metrics]:
        """One step on the algorithm's own `params`. The loss's `outputs` are those of `state`."""
        found = _gradient(self._learner, state, self._take, self._info, loss, hyper, params)
        return self._descend(params, opt_state, hyper, *found)

    def _descend(
        self,
        params: PyTree,
        opt_state: optax.OptState,
        hyper: Hyper,
        grads: jax.Array,
        metrics: Metrics,
        of_extensions: Metrics,
    ) -> tuple[PyTree, optax.OptState, Metrics]:
        optimizer = flat_optimizer(self._learner.config.optimizer, params, hyper.lr)
        vector, opt_state, is_finite = descend(
            optimizer, hyper, as_vector(params), opt_state, grads, metrics, self._info.num_valid > 0
        )
        metrics = metrics | of_extensions | {"lost_share": (~is_finite).astype(jnp.float32)}
        return ravel_pytree(params)[1](vector), opt_state, metrics


@jax.named_scope("epochs")
def run_updates(
    learner: Learner,
    state: LearnerState,
    rollout: Rollout,
    samples: Any,
    update: Callable[[LearnerState, Batch], tuple[LearnerState, Metrics]],
    key: jax.Array,
    *,
    standardise: tuple[str, ...] = (),
) -> tuple[LearnerState, Metrics]:
    """Call `update` on each of `epochs` × `minibatches`. It is `run_epochs` for several losses.

    Args:
        learner: The policy.
        state: Its state. All of it passes from one call to the next, `state.algorithm` too.
        rollout: It gives the network's inputs and memory.
        samples: A named tuple of what the losses read, with leaves [steps, rows, ...].
        update: `update(state, batch)` takes steps with a `Batch`, and returns the next state and a
            dict of numbers. That dict must hold the metrics of `batch.train_network`.
        key: For the shuffles, and for each `batch.key`.
        standardise: Fields of `samples` to standardise within each minibatch.

    Returns:
        The new state, and each metric's mean.
    """
    windows = cut_into_windows(learner, rollout, samples)
    take = row_reader(windows)

    def step(state: LearnerState, drawn: Any) -> tuple[LearnerState, Metrics]:
        key, minibatch = drawn
        return update(state, Batch(key, learner, take, minibatch))

    def epoch(state: LearnerState, key: jax.Array) -> tuple[LearnerState, Metrics]:
        shuffle_key, batch_key = jax.random.split(key)
        minibatches = shuffle_into_minibatches(learner, windows, standardise, 1, shuffle_key)
        keys = jax.random.split(batch_key, learner.config.minibatches)
        return jax.lax.scan(step, state, (keys, minibatches))

    end, metrics = jax.lax.scan(epoch, state, jax.random.split(key, learner.config.epochs))
    params, of_network = learner.model.constrained(end.params, state.params)
    return end.replace(params=params), jax.tree.map(jnp.mean, metrics) | of_network


def _gradient(
    learner: Learner,
    state: LearnerState,
    take: Callable[[jax.Array], Windows],
    minibatch: MinibatchInfo,
    loss: Loss,
    hyper: Hyper,
    own_params: PyTree = None,
) -> tuple[jax.Array, Metrics, Metrics]:
    """The gradient on all devices as a vector, the metrics' means, and the extensions' metrics.

    It is with respect to `own_params`, or without those, the network's.
    """
    trains_network, names = own_params is None, list[str]()

    def run_network(params: PyTree) -> tuple[Outputs, Windows]:
        own = take(minibatch.windows)
        return own.outputs(learner, state.replace(params=params)), own

    def for_extensions(outputs: Outputs, own: Windows) -> tuple[Outputs, Any]:
        assert own.for_extensions
        return outputs, own.for_extensions._replace(valid=own.valid, samples=own.samples)

    extension_loss = None
    if learner.extension_loss and trains_network:
        extension_loss = learner.extension_loss(
            state.params, minibatch.windows, lambda: for_extensions(*run_network(state.params))
        )

    def mean_loss(params: PyTree) -> tuple[jax.Array, Any]:
        outputs, own = run_network(params if trains_network else state.params)
        losses, metrics = loss(params, outputs, minibatch.standardise(own.samples), hyper)
        _check_shapes(loss, {"loss": losses} | metrics, own.valid.shape)
        # Invalid samples hold finite numbers too, so a weight of 0 removes them.
        weight, of_extensions = own.valid / jnp.maximum(minibatch.num_valid, 1), {}
        if extension_loss:
            more, measured = extension_loss(params, *for_extensions(outputs, own))
            losses += more
            of_extensions["extensions"] = jax.tree.map(lambda x: (weight * x).sum(), measured)
        names[:] = sorted(metrics)
        means = weighted_sums([metrics[name] for name in names], weight) if names else ()
        return (weight * losses).sum(), (means, of_extensions)

    params = state.params if trains_network else own_params
    grads, metrics = over_rows(
        "the gradient", lambda: grad_with_aux(mean_loss)(params), minibatch.windows
    )
    vector, means, of_extensions = jax.lax.psum((as_vector(grads), *metrics), learner.axis_name)
    return vector, dict(zip(names, means, strict=True)) | {"grad_norm": norm(vector)}, of_extensions


def _check_shapes(loss: Loss, results: Metrics, shape: tuple[int, ...]) -> None:
    for name, x in results.items():
        if jnp.shape(x) != shape:
            raise UsageError(
                f"{place_of(loss)} gave {name} the shape {jnp.shape(x)}, but must give one for "
                f"each sample, {shape}. Leave the averaging to run_epochs."
            )


def _network_optimizer(
    learner: Learner, params: PyTree, lr: Number, critic_lr: "Number | None"
) -> optax.GradientTransformation:
    if critic_lr is None:
        return flat_optimizer(learner.config.optimizer, params, lr)
    rates = {}
    for name, layer in params.items():
        rate = critic_lr if learner.model.is_for_critic_alone(name) else lr
        rates[name] = jax.tree.map(lambda x, rate=rate: jnp.full_like(x, rate), layer)
    # An optimiser's step is in proportion to its rate, so a step at the rate 1 serves both.
    inner, vector = flat_optimizer(learner.config.optimizer, params, 1.0), as_vector(rates)

    def update(grads: Any, opt_state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, opt_state = inner.update(grads, opt_state, params)
        return updates * vector, opt_state

    return optax.GradientTransformation(inner.init, update)
