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
    """`carry` is [windows, ...], and the rest [windows, steps, ...]."""

    carry: PyTree  # memory before each window
    inputs: Inputs
    first: jax.Array
    valid: jax.Array
    samples: Any  # what the algorithm's loss reads
    for_extensions: Minibatch | None = None

    def outputs(self, learner: Learner, state: LearnerState) -> Outputs:
        inputs = normalise_obs(state.obs_stats, self.inputs)
        return learner.model.apply(state.params, self.carry, inputs, self.first)


class MinibatchInfo(NamedTuple):
    """Which windows a minibatch holds, and the statistics of its valid samples on all devices."""

    windows: jax.Array
    num_valid: jax.Array
    standardised: dict[str, tuple[jax.Array, jax.Array]]  # by field: the mean and the deviation

    def standardise(self, samples: Any) -> Any:
        for name, (mean, std) in self.standardised.items():
            samples = samples._replace(**{name: (getattr(samples, name) - mean) / (std + 1e-8)})
        return samples


def cut_into_windows(learner: Learner, rollout: Rollout, samples: Any) -> Windows:
    length = learner.config.window_length
    for path, x in jax.tree.leaves_with_path(samples):
        if jnp.shape(x)[:2] != rollout.valid.shape:
            raise UsageError(
                f"samples{jax.tree_util.keystr(path)} has shape {jnp.shape(x)}, but must begin "
                f"with the rollout's steps and rows, {rollout.valid.shape}."
            )

    def cut(tree: PyTree, padding: str = "edge") -> PyTree:
        return jax.tree.map(lambda x: _to_windows(x, length, padding), tree)

    whole = Minibatch(*(vars(rollout).get(name) for name in Minibatch._fields))  # type: ignore[arg-type]
    return Windows(
        carry=jax.tree.map(lambda x: x[::length].reshape(-1, *x.shape[2:]), rollout.carry),
        inputs=cut(sort_inputs(rollout.obs, rollout.joint_obs)),
        first=cut(rollout.first),
        valid=cut(rollout.valid, "constant"),  # padding isn't valid
        samples=cut(samples),
        for_extensions=cut(whole) if learner.extension_loss else None,
    )


def shuffle_into_minibatches(
    learner: Learner, windows: Windows, standardise: tuple[str, ...], together: int, key: jax.Array
) -> MinibatchInfo:
    """One epoch's minibatches, stacked. Every window is in exactly one, with those `together`."""
    count, minibatches = len(windows.valid) // together, learner.config.minibatches
    if count % minibatches:
        raise UsageError(f"minibatches = {minibatches} must divide the {count} samples of teams.")
    order = permutation(key, count)[:, None] * together + jnp.arange(together)[None]
    order = order.reshape(minibatches, -1)
    fields = {name: getattr(windows.samples, name) for name in standardise}
    fields, valid = take_rows((fields, windows.valid), order)
    num_valid = jax.lax.psum(valid.sum((1, 2), jnp.int32), learner.axis_name)
    statistics = jax.vmap(lambda x, valid: moments(x, valid, learner.axis_name)[1:])
    found = {name: statistics(x, valid) for name, x in fields.items()}
    return MinibatchInfo(order, num_valid, {n: (x, jnp.sqrt(var)) for n, (x, var) in found.items()})


def mean_over_rollout(
    learner: Learner,
    state: LearnerState,
    rollout: Rollout,
    samples: Any,
    measure: Callable[[Outputs, Any], jax.Array],
) -> jax.Array:
    """The mean of `measure(outputs, samples)` over the valid steps, with the network as it is now.

    It takes a minibatch at a time, to need no more memory than an update.
    """
    windows = cut_into_windows(learner, rollout, samples)
    parts = jax.tree.map(lambda x: x.reshape(learner.config.minibatches, -1, *x.shape[1:]), windows)
    found = jax.lax.map(lambda part: measure(part.outputs(learner, state), part.samples), parts)
    return moments(found, parts.valid, learner.axis_name)[1]


def count_windows(config: Config, rows: int) -> int:
    return rows * math.ceil(config.rollout_steps / config.window_length)


def _to_windows(x: jax.Array, length: int, padding: str) -> jax.Array:
    """[steps, rows, ...] to [windows, length, ...], padding a last short window."""
    x = jnp.pad(x, [(0, -len(x) % length)] + [(0, 0)] * (x.ndim - 1), padding)
    if length == 1:  # the same, but XLA would copy the observations for the swap
        return x.reshape(-1, 1, *x.shape[2:])
    x = x.reshape(-1, length, *x.shape[1:]).swapaxes(1, 2)
    return x.reshape(-1, *x.shape[2:])
