"""Epochs of gradient steps over a rollout, with one loss or with several.

A *window* is a stretch of consecutive steps of one row. Without memory, it is a single step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.config import Hyper, Number, PyTree
from purejaxppo.core.gradients import Gradient, Loss, WindowReader, minibatch_gradient
from purejaxppo.core.learner import Learner
from purejaxppo.core.minibatches import MinibatchInfo, cut_into_windows, shuffle_into_minibatches
from purejaxppo.core.optimizers import flat_optimizer
from purejaxppo.core.rollout import Rollout
from purejaxppo.core.state import LearnerState, Metrics
from purejaxppo.core.statistics import ratio_or_nan
from purejaxppo.core.update import descend
from purejaxppo.kernels.flattening import as_vector
from purejaxppo.kernels.keys import consecutive_keys
from purejaxppo.kernels.packing import row_reader


class _EpochCarry(NamedTuple):
    """What passes from one gradient step of `run_epochs` to the next."""

    params: jax.Array  # as one vector
    opt_state: optax.OptState
    has_stopped: jax.Array
    totals: Metrics  # each metric's sum over the steps so far, and their number under "steps"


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
    """Train the network on a rollout, with `epochs` × `minibatches` gradient steps.

    Each epoch shuffles the rollout and cuts it into minibatches. Each step minimises the mean loss
    of one minibatch's valid samples, with the extensions' losses added.

    Args:
        learner: The policy.
        state: Its state.
        rollout: The experience, which gives the network's inputs and memory.
        samples: A named tuple of what `loss` reads, with leaves [steps, rows, ...].
        loss: `loss(params, outputs, samples, hyper)` on one minibatch, whose leaves are
            [windows, steps, ...]. It returns each sample's loss [windows, steps], and a dict of
            metrics of that shape. Without memory, a window has one step.
        hyper: The hyperparameters.
        key: The random key for the shuffles.
        standardise: Fields of `samples` to bring to mean 0 and deviation 1 in each minibatch.
        stop: Once `stop(metrics, hyper)` is true for a minibatch, no more steps are taken.
        by_team: Whether the agents of an environment stay side by side in each minibatch.
        critic_lr: The learning rate of the layers that only the critic uses. Without it, they
            learn at `hyper.lr` as the others do.

    Returns:
        The new state, and each metric's mean over the gradient steps. The metrics include
        `grad_norm`, and `lost_share`, the share of steps that were dropped as not finite.
    """
    windows = cut_into_windows(learner, rollout, samples)
    read_windows = row_reader(windows)
    group_size = len(learner.agents) if by_team else 1
    optimizer = _network_optimizer(learner, state.params, hyper.lr, critic_lr)
    # The loop keeps the parameters as one vector, so that clipping and Adam are a few operations.
    vector, unravel = ravel_pytree(state.params)

    def step(carry: _EpochCarry, minibatch: MinibatchInfo) -> tuple[_EpochCarry, PyTree]:
        current = state.replace(params=unravel(carry.params))
        grads, metrics, extension_metrics = minibatch_gradient(
            learner, current, read_windows, minibatch, loss, hyper
        )

        # The minibatch that triggers the stop counts in the metrics, but its step isn't taken.
        is_counted = ~carry.has_stopped & (minibatch.num_valid > 0)
        should_stop = stop(metrics, hyper) if stop else False
        has_stopped = carry.has_stopped | should_stop
        is_wanted = is_counted & ~has_stopped
        params, opt_state, is_finite = descend(
            optimizer, hyper, carry.params, carry.opt_state, grads, metrics, is_wanted
        )

        metrics["lost_share"] = (~is_finite).astype(jnp.float32)
        metrics["steps"] = jnp.float32(1)
        totals = {}
        for name, total in carry.totals.items():
            totals[name] = jnp.where(is_counted, total + metrics[name], total)
        return _EpochCarry(params, opt_state, has_stopped, totals), extension_metrics

    def epoch(carry: _EpochCarry, key: jax.Array) -> tuple[_EpochCarry, PyTree]:
        minibatches = shuffle_into_minibatches(learner, windows, standardise, group_size, key)
        return jax.lax.scan(step, carry, minibatches)

    def loss_on_all_windows() -> tuple[jax.Array, Metrics]:
        return loss(state.params, windows.outputs(learner, state), windows.samples, hyper)

    # `eval_shape` computes nothing. It only shows which metrics the loss has.
    _, loss_metrics = jax.eval_shape(loss_on_all_windows)
    names = [*loss_metrics, "grad_norm", "lost_share", "steps"]
    zeros = dict.fromkeys(names, jnp.zeros((), jnp.float32))
    start = _EpochCarry(vector, state.opt_state, has_stopped=jnp.array(False), totals=zeros)
    epoch_keys = consecutive_keys(key, learner.config.epochs)
    end, extension_metrics = jax.lax.scan(epoch, start, epoch_keys)

    # A step that was dropped counts in the means, so they show which number wasn't finite.
    totals = dict(end.totals)
    steps = totals.pop("steps")
    averages = {name: ratio_or_nan(total, steps) for name, total in totals.items()}
    params, network_metrics = learner.model.constrained(unravel(end.params), state.params)
    averages |= network_metrics
    averages |= jax.tree.map(jnp.mean, extension_metrics)
    return state.replace(params=params, opt_state=end.opt_state), averages


@dataclass(frozen=True)
class Batch:
    """One minibatch of `run_updates`, on which an algorithm takes as many steps as it likes.

    Both methods take a `loss` as `run_epochs` does, whose first argument is the parameters that
    the step trains. Both return the means of its metrics over the valid samples, with `grad_norm`
    and `lost_share`.

    Attributes:
        key: A random key, for this minibatch alone.
    """

    key: jax.Array
    _learner: Learner = field(repr=False)
    _read_windows: WindowReader = field(repr=False)
    _info: MinibatchInfo = field(repr=False)

    def train_network(
        self, state: LearnerState, loss: Loss, hyper: Hyper
    ) -> tuple[LearnerState, Metrics]:
        """Take one gradient step on `state.params`, with the extensions' losses added.

        Returns:
            The new state, and the metrics.
        """
        gradient = minibatch_gradient(
            self._learner, state, self._read_windows, self._info, loss, hyper
        )
        params, opt_state, metrics = self._descend(state.params, state.opt_state, hyper, gradient)
        return state.replace(params=params, opt_state=opt_state), metrics

    def train_own(
        self,
        state: LearnerState,
        loss: Loss,
        params: PyTree,
        opt_state: optax.OptState,
        hyper: Hyper,
    ) -> tuple[PyTree, optax.OptState, Metrics]:
        """Take one gradient step on parameters that the algorithm keeps outside the network.

        Args:
            state: The policy's state. Its network gives the `outputs` that `loss` gets.
            loss: The loss of each sample, and its metrics.
            params: The parameters to train, such as those of a critic in `state.algorithm`.
            opt_state: Their optimiser's state, at first from `learner.init_optimizer(params)`.
            hyper: The hyperparameters.

        Returns:
            The new `params`, the new `opt_state`, and the metrics.
        """
        gradient = minibatch_gradient(
            self._learner, state, self._read_windows, self._info, loss, hyper, params
        )
        return self._descend(params, opt_state, hyper, gradient)

    def _descend(
        self, params: PyTree, opt_state: optax.OptState, hyper: Hyper, gradient: Gradient
    ) -> tuple[PyTree, optax.OptState, Metrics]:
        """Take an optimiser's step along `gradient`, unless the minibatch has no valid sample."""
        optimizer = flat_optimizer(self._learner.config.optimizer, params, hyper.lr)
        vector = as_vector(params)
        has_samples = self._info.num_valid > 0
        vector, opt_state, is_finite = descend(
            optimizer, hyper, vector, opt_state, gradient.vector, gradient.metrics, has_samples
        )
        metrics = gradient.metrics | gradient.extension_metrics
        metrics["lost_share"] = (~is_finite).astype(jnp.float32)
        _, unravel = ravel_pytree(params)
        return unravel(vector), opt_state, metrics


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
    """Call `update` on each minibatch of each epoch.

    Use it in place of `run_epochs` where an algorithm has several losses, each with its own step.

    Args:
        learner: The policy.
        state: Its state. All of it passes from one call to the next, `state.algorithm` too.
        rollout: The experience, which gives the network's inputs and memory.
        samples: A named tuple of what the losses read, with leaves [steps, rows, ...].
        update: `update(state, batch)` takes steps with a `Batch`, and returns the next state and a
            dict of numbers. That dict must hold the metrics of `batch.train_network`.
        key: The random key for the shuffles, and for each `batch.key`.
        standardise: Fields of `samples` to bring to mean 0 and deviation 1 in each minibatch.

    Returns:
        The new state, and each metric's mean over the calls.
    """
    windows = cut_into_windows(learner, rollout, samples)
    read_windows = row_reader(windows)

    def step(
        state: LearnerState, inputs: tuple[jax.Array, MinibatchInfo]
    ) -> tuple[LearnerState, Metrics]:
        key, minibatch = inputs
        return update(state, Batch(key, learner, read_windows, minibatch))

    def epoch(state: LearnerState, key: jax.Array) -> tuple[LearnerState, Metrics]:
        shuffle_key, batch_key = jax.random.split(key)
        minibatches = shuffle_into_minibatches(
            learner, windows, standardise, group_size=1, key=shuffle_key
        )
        batch_keys = jax.random.split(batch_key, learner.config.minibatches)
        return jax.lax.scan(step, state, (batch_keys, minibatches))

    end, metrics = jax.lax.scan(epoch, state, jax.random.split(key, learner.config.epochs))
    params, network_metrics = learner.model.constrained(end.params, state.params)
    return end.replace(params=params), jax.tree.map(jnp.mean, metrics) | network_metrics


def _network_optimizer(
    learner: Learner, params: PyTree, lr: Number, critic_lr: "Number | None"
) -> optax.GradientTransformation:
    """The optimiser of the network as one vector, with `critic_lr` for the critic's own layers."""
    if critic_lr is None:
        return flat_optimizer(learner.config.optimizer, params, lr)

    rates = {}
    for name, layer in params.items():
        rate = critic_lr if learner.model.is_for_critic_alone(name) else lr
        rates[name] = jax.tree.map(partial(jnp.full_like, fill_value=rate), layer)
    # An optimiser's step is in proportion to its learning rate. So one optimiser runs at the
    # rate 1, and each parameter's step is then multiplied by that parameter's rate.
    at_unit_rate = flat_optimizer(learner.config.optimizer, params, 1.0)
    rate_vector = as_vector(rates)

    def update(grads: Any, opt_state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, opt_state = at_unit_rate.update(grads, opt_state, params)
        return updates * rate_vector, opt_state

    return optax.GradientTransformation(at_unit_rate.init, update)
