"""Cutting a rollout into samples, and shuffling those into minibatches.

A recurrent network learns from windows of consecutive steps. Without memory, a window is one step.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, PyTree
from purejaxppo.kernels.packing import take_rows
from purejaxppo.kernels.shuffle import permutation
from purejaxppo.networks.actions import ActionDistribution
from purejaxppo.networks.model import Inputs, sort_inputs
from purejaxppo.ppo.extension import Minibatch
from purejaxppo.ppo.learner import Learner
from purejaxppo.ppo.rollout import Rollout
from purejaxppo.ppo.statistics import moments


class Samples(NamedTuple):
    """What the loss reads. `carry` is [windows, ...], and the rest [windows, steps, ...]."""

    carry: PyTree  # memory before each window
    inputs: Inputs
    first: jax.Array
    valid: jax.Array
    action: PyTree
    old_distribution: ActionDistribution
    old_log_prob: jax.Array
    old_value: jax.Array
    advantage: jax.Array
    target: jax.Array
    for_extensions: Minibatch | None = None


class MinibatchInfo(NamedTuple):
    """Which samples a minibatch holds, and the statistics of its valid ones on all devices."""

    windows: jax.Array  # indices into `Samples`
    num_valid: jax.Array
    advantage_mean: jax.Array
    advantage_std: jax.Array


def make_samples(
    learner: Learner, rollout: Rollout, advantages: jax.Array, targets: jax.Array
) -> Samples:
    length = window_length(learner.config)
    fields: dict[str, PyTree] = vars(rollout) | {"advantage": advantages, "target": targets}
    whole = Minibatch(*(fields[name] for name in Minibatch._fields))

    def cut(tree: PyTree, padding: str = "edge") -> PyTree:
        return jax.tree.map(lambda x: _to_windows(x, length, padding), tree)

    return Samples(
        carry=jax.tree.map(lambda x: x[::length].reshape(-1, *x.shape[2:]), rollout.carry),
        inputs=cut(sort_inputs(rollout.obs, rollout.joint_obs)),
        first=cut(rollout.first),
        valid=cut(rollout.valid, "constant"),  # padding isn't valid
        action=cut(rollout.action),
        old_distribution=cut(rollout.distribution),
        old_log_prob=cut(rollout.log_prob),
        old_value=cut(rollout.value),
        advantage=cut(advantages),
        target=cut(targets),
        for_extensions=cut(whole) if learner.extension_loss else None,
    )


def shuffle_into_minibatches(learner: Learner, samples: Samples, key: jax.Array) -> MinibatchInfo:
    """One epoch's minibatches, stacked. Every window is in exactly one."""
    order = permutation(key, len(samples.valid)).reshape(learner.config.minibatches, -1)
    advantages, valid = take_rows((samples.advantage, samples.valid), order)
    num_valid, mean, variance = jax.vmap(lambda a, v: moments(a, v, learner.axis_name))(
        advantages, valid
    )
    return MinibatchInfo(order, num_valid, mean, jnp.sqrt(variance))


def window_length(config: Config) -> int:
    return (config.window or config.rollout_steps) if config.memory else 1


def count_windows(config: Config, rows: int) -> int:
    return rows * math.ceil(config.rollout_steps / window_length(config))


def _to_windows(x: jax.Array, length: int, padding: str) -> jax.Array:
    """[steps, rows, ...] to [windows, length, ...], padding a last short window."""
    x = jnp.pad(x, [(0, -len(x) % length)] + [(0, 0)] * (x.ndim - 1), padding)
    if length == 1:  # the same, but XLA would copy the observations for the swap
        return x.reshape(-1, 1, *x.shape[2:])
    x = x.reshape(-1, length, *x.shape[1:]).swapaxes(1, 2)
    return x.reshape(-1, *x.shape[2:])
