"""Cutting a rollout into windows, and shuffling those into minibatches.

A recurrent network learns from windows of consecutive steps. Without memory, a window is one step.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, PyTree, UsageError
from purejaxppo.core.extension import Minibatch
from purejaxppo.core.learner import Learner
from purejaxppo.core.normalisers import normalise_obs
from purejaxppo.core.rollout import Rollout
from purejaxppo.core.state import LearnerState
from purejaxppo.core.statistics import moments
from purejaxppo.kernels.packing import take_rows
from purejaxppo.kernels.shuffle import permutation
from purejaxppo.networks import Inputs, Outputs, sort_inputs


class Windows(NamedTuple):
    """A rollout cut into windows. `carry` is [windows, ...], and the rest [windows, steps, ...]."""

    carry: PyTree  # memory before each window
    inputs: Inputs
    first: jax.Array
    valid: jax.Array
    samples: Any  # what the algorithm's loss reads
    for_extensions: Minibatch | None = None

    def outputs(self, learner: Learner, state: LearnerState) -> Outputs:
        """Run the network of `state` along each window, from the memory that the rollout had."""
        inputs = normalise_obs(state.obs_stats, self.inputs)
        return learner.model.apply(state.params, self.carry, inputs, self.first)


class MinibatchInfo(NamedTuple):
    """Which windows a minibatch holds, and the statistics of its valid samples on all devices."""

    windows: jax.Array  # their indices
    num_valid: jax.Array
    statistics: dict[str, tuple[jax.Array, jax.Array]]  # by field: the mean and the deviation

    def standardise(self, samples: Any) -> Any:
        """Bring each field of `samples` that is in `statistics` to mean 0 and deviation 1."""
        standardised = {}
        for name, (mean, std) in self.statistics.items():
            standardised[name] = (getattr(samples, name) - mean) / (std + 1e-8)
        return samples._replace(**standardised) if standardised else samples


def cut_into_windows(learner: Learner, rollout: Rollout, samples: Any) -> Windows:
    """Cut each row of `rollout` and `samples` [steps, rows, ...] into windows of equal length."""
    length = learner.config.window_length
    for path, leaf in jax.tree.leaves_with_path(samples):
        if jnp.shape(leaf)[:2] != rollout.valid.shape:
            raise UsageError(
                f"samples{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}, but must begin "
                f"with the rollout's steps and rows, {rollout.valid.shape}."
            )

    def cut(tree: PyTree, padding: str = "edge") -> PyTree:
        return jax.tree.map(lambda x: _to_windows(x, length, padding), tree)

    def at_window_starts(carry: jax.Array) -> jax.Array:
        return carry[::length].reshape(-1, *carry.shape[2:])

    windows = Windows(
        carry=jax.tree.map(at_window_starts, rollout.carry),
        inputs=cut(sort_inputs(rollout.obs, rollout.joint_obs)),
        first=cut(rollout.first),
        valid=cut(rollout.valid, "constant"),  # this pads with False
        samples=cut(samples),
    )
    if not learner.extension_loss:
        return windows
    # A rollout has all of these fields but `samples`, which each gradient step fills in.
    fields: dict[str, Any] = {name: getattr(rollout, name, None) for name in Minibatch._fields}
    return windows._replace(for_extensions=cut(Minibatch(**fields)))


def shuffle_into_minibatches(
    learner: Learner,
    windows: Windows,
    standardise: tuple[str, ...],
    group_size: int,
    key: jax.Array,
) -> MinibatchInfo:
    """Draw one epoch's minibatches, so that every window is in exactly one of them.

    Args:
        learner: The policy.
        windows: The whole rollout.
        standardise: The fields of `windows.samples` whose mean and deviation are needed.
        group_size: So many neighbouring windows stay together, such as those of a team's agents.
        key: The random key for the shuffle.

    Returns:
        All the minibatches, stacked: each leaf is [minibatches, ...].
    """
    minibatches = learner.config.minibatches
    groups = len(windows.valid) // group_size
    if groups % minibatches != 0:
        raise UsageError(f"minibatches = {minibatches} must divide the {groups} samples of teams.")
    group_starts = permutation(key, groups)[:, None] * group_size
    indices = (group_starts + jnp.arange(group_size)[None]).reshape(minibatches, -1)

    fields = {name: getattr(windows.samples, name) for name in standardise}
    fields, valid = take_rows((fields, windows.valid), indices)  # [minibatches, windows, steps]
    num_valid = jax.lax.psum(valid.sum((1, 2), jnp.int32), learner.axis_name)

    def mean_and_variance(values: jax.Array, valid: jax.Array) -> tuple[jax.Array, jax.Array]:
        _, mean, variance = moments(values, valid, learner.axis_name)
        return mean, variance

    statistics = {}
    for name, values in fields.items():
        mean, variance = jax.vmap(mean_and_variance)(values, valid)
        statistics[name] = (mean, jnp.sqrt(variance))
    return MinibatchInfo(indices, num_valid, statistics)


def mean_over_rollout(
    learner: Learner,
    state: LearnerState,
    rollout: Rollout,
    samples: Any,
    measure: Callable[[Outputs, Any], jax.Array],
) -> jax.Array:
    """Run the network on the rollout again, and average a function of its outputs.

    It takes one minibatch at a time, so that it needs no more memory than a gradient step.

    Args:
        learner: The policy.
        state: The state whose network is run, such as the one after an update.
        rollout: The experience, which gives the network's inputs and memory.
        samples: What `measure` reads, with leaves [steps, rows, ...].
        measure: `measure(outputs, samples)` gives a number for each sample, [windows, steps].

    Returns:
        The mean over the valid steps.
    """
    windows = cut_into_windows(learner, rollout, samples)
    count = learner.config.minibatches
    minibatches = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), windows)

    def measure_minibatch(minibatch: Windows) -> jax.Array:
        return measure(minibatch.outputs(learner, state), minibatch.samples)

    measured = jax.lax.map(measure_minibatch, minibatches)
    _, mean, _ = moments(measured, minibatches.valid, learner.axis_name)
    return mean


def count_windows(config: Config, rows: int) -> int:
    """How many windows `cut_into_windows` makes of a rollout with so many rows."""
    return rows * math.ceil(config.rollout_steps / config.window_length)


def _to_windows(x: jax.Array, length: int, padding: str) -> jax.Array:
    """Turn [steps, rows, ...] into [windows, length, ...], and pad a short last window."""
    pad_widths = [(0, 0)] * x.ndim
    pad_widths[0] = (0, -len(x) % length)  # the steps that are missing to a multiple of `length`
    x = jnp.pad(x, pad_widths, padding)
    if length == 1:
        # The lines below give the same result, but XLA would copy the observations to swap axes.
        return x.reshape(-1, 1, *x.shape[2:])
    x = x.reshape(-1, length, *x.shape[1:])  # [windows of a row, length, rows, ...]
    x = x.swapaxes(1, 2)
    return x.reshape(-1, *x.shape[2:])
