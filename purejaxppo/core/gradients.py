"""The gradient of a loss on one minibatch, with the extensions' losses added.

A *window* is a stretch of consecutive steps of one row. Without memory, it is a single step.
`over_rows` calls the function that it is given, as one fast compiled kernel where it can.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import Hyper, PyTree, UsageError
from purejaxppo.config.errors import place_of
from purejaxppo.core.extension import Minibatch
from purejaxppo.core.learner import Learner
from purejaxppo.core.minibatches import MinibatchInfo, Windows
from purejaxppo.core.state import LearnerState, Metrics
from purejaxppo.kernels.accelerators.short_axes import norm, weighted_sums
from purejaxppo.kernels.flattening import as_vector
from purejaxppo.kernels.rows import over_rows
from purejaxppo.kernels.target import grad_with_aux
from purejaxppo.networks import Outputs

# loss(params, outputs, samples, hyper) gives a loss and metrics for each sample.
Loss = Callable[[PyTree, Outputs, Any, Hyper], tuple[jax.Array, Metrics]]
# Gives the windows of a rollout that have these indices.
WindowReader = Callable[[jax.Array], Windows]


class Gradient(NamedTuple):
    """The gradient of a minibatch's mean loss, and the means of its metrics, over all devices."""

    vector: jax.Array  # [parameters]
    metrics: Metrics  # those of the algorithm's loss, and `grad_norm`
    extension_metrics: Metrics


def minibatch_gradient(
    learner: Learner,
    state: LearnerState,
    read_windows: WindowReader,
    minibatch: MinibatchInfo,
    loss: Loss,
    hyper: Hyper,
    algorithm_params: PyTree = None,
) -> Gradient:
    """Run the network on a minibatch, and differentiate the mean loss of its valid samples.

    Args:
        learner: The policy.
        state: Its state.
        read_windows: Gives the rollout's windows by their indices.
        minibatch: Which windows to read, and their statistics.
        loss: As for `run_epochs`.
        hyper: The hyperparameters.
        algorithm_params: Parameters outside the network, such as those of REPPO's critic. If they
            are given, the gradient is with respect to them, and no extension's loss is added.
            Otherwise it is with respect to `state.params`.
    """
    trains_network = algorithm_params is None

    def run_network(params: PyTree) -> tuple[Outputs, Windows]:
        windows = read_windows(minibatch.windows)
        return windows.outputs(learner, state.replace(params=params)), windows

    def extension_inputs() -> tuple[Outputs, Minibatch]:
        outputs, windows = run_network(state.params)
        return outputs, _extension_minibatch(windows)

    extension_loss = None
    if learner.extension_loss and trains_network:
        extension_loss = learner.extension_loss(state.params, minibatch.windows, extension_inputs)

    # A traced function can return only arrays, so `mean_loss` leaves the metrics' names here.
    metric_names: list[str] = []

    def mean_loss(params: PyTree) -> tuple[jax.Array, Any]:
        outputs, windows = run_network(params if trains_network else state.params)
        losses, metrics = loss(params, outputs, minibatch.standardise(windows.samples), hyper)
        _check_shapes(loss, {"loss": losses} | metrics, windows.valid.shape)
        # Invalid samples hold finite numbers too, so a weight of 0 removes them.
        weight = windows.valid / jnp.maximum(minibatch.num_valid, 1)

        def weighted_mean(values: jax.Array) -> jax.Array:
            return (weight * values).sum()

        extension_means = {}
        if extension_loss:
            added, extension_metrics = extension_loss(
                params, outputs, _extension_minibatch(windows)
            )
            losses += added
            extension_means["extensions"] = jax.tree.map(weighted_mean, extension_metrics)

        metric_names[:] = sorted(metrics)
        means: Any = ()
        if metric_names:
            means = weighted_sums([metrics[name] for name in metric_names], weight)
        return weighted_mean(losses), (means, extension_means)

    def differentiate() -> tuple[PyTree, Any]:
        return grad_with_aux(mean_loss)(state.params if trains_network else algorithm_params)

    grads, (means, extension_means) = over_rows("the gradient", differentiate, minibatch.windows)
    # The weights divide by the number of valid samples on all devices, so these sums are means.
    vector, means, extension_means = jax.lax.psum(
        (as_vector(grads), means, extension_means), learner.axis_name
    )
    metrics = dict(zip(metric_names, means, strict=True))
    metrics["grad_norm"] = norm(vector)
    return Gradient(vector, metrics, extension_means)


def _extension_minibatch(windows: Windows) -> Minibatch:
    """The `Minibatch` that an extension's loss reads, from the windows of one gradient step."""
    assert windows.for_extensions
    return windows.for_extensions._replace(valid=windows.valid, samples=windows.samples)


def _check_shapes(loss: Loss, results: Metrics, shape: tuple[int, ...]) -> None:
    """Refuse a `loss` whose results don't have `shape`, which is one number for each sample."""
    for name, values in results.items():
        if jnp.shape(values) != shape:
            raise UsageError(
                f"{place_of(loss)} gave {name} the shape {jnp.shape(values)}, but must give one "
                f"for each sample, {shape}. Leave the averaging to run_epochs."
            )
