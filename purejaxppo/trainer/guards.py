"""The guards against NaN and infinity. A bad number costs a step or an update, and not the run.

With `jax_debug_nans` the guards do nothing, so that JAX can point at where the number arose.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from purejaxppo.config import AxisName, PyTree
from purejaxppo.core.rollout import Rollout
from purejaxppo.core.statistics import is_debugging
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.episodes import FindBroken, any_of

LARGEST_REWARD = 1e18  # its square must fit in float32


def step_guard() -> FindBroken | None:
    """The function by which `episodes.step` finds the steps that gave a NaN or an infinity."""
    return None if is_debugging() else _find_broken


def zero_nonfinite(tree: PyTree) -> PyTree:
    """Replace each NaN and infinity by 0.

    A sample that has one gets no weight anyway, but 0 × NaN is NaN, which would reach the gradient.
    """

    def replace(array: jax.Array) -> jax.Array:
        if not _is_float(array):
            return array
        return jnp.where(jnp.isfinite(array), array, 0)

    if is_debugging():
        return tree
    return jax.tree.map(replace, tree)


def mask_nonfinite(
    before: Rollout, after: Rollout, axis_name: AxisName
) -> tuple[Rollout, jax.Array]:
    """Mark as invalid the samples into which a user's function has put a NaN or an infinity.

    Args:
        before: The rollout before that function. Its arrays need no second check.
        after: The rollout after it.
        axis_name: The axes of the devices over which the environments are split, if any.

    Returns:
        `after` with zeros for those numbers, and how many samples have become invalid.
    """
    if is_debugging():
        return after, jnp.zeros((), jnp.int32)
    unchanged = {id(array) for array in jax.tree.leaves(before)}
    valid = after.valid & (jnp.abs(after.reward) < LARGEST_REWARD)
    for array in jax.tree.leaves(after):
        if id(array) not in unchanged and _is_float(array):
            valid &= jnp.isfinite(array).reshape(*valid.shape, -1).all(-1)
    num_masked = jax.lax.psum((after.valid & ~valid).sum(dtype=jnp.int32), axis_name)
    after = after.replace(valid=valid, reward=jnp.where(valid, after.reward, 0.0))
    after = jax.tree.map(lambda x: x if id(x) in unchanged else zero_nonfinite(x), after)
    return after, num_masked


def are_finite(tree: PyTree) -> jax.Array:
    """Whether every number in `tree` is finite, as a scalar."""
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def nan_where(is_broken: jax.Array, scores: jax.Array) -> jax.Array:
    """`scores` [episodes], with NaN where `is_broken`: such an episode has no true score."""
    return scores if is_debugging() else jnp.where(is_broken, jnp.nan, scores)


def unless_overflowed(new: PyTree, old: PyTree, axis_name: AxisName) -> tuple[PyTree, Any]:
    """The `new` statistics, or the `old` if any new one isn't finite, and a flag for that case."""
    if is_debugging():
        return new, False
    numbers = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(new)], dtype=jnp.float32)
    has_overflowed = jax.lax.pmax(~jnp.isfinite(numbers).all(), axis_name)
    return optax.tree.where(has_overflowed, old, new), has_overflowed


def _find_broken(obs: PyTree, result: TimeStep, present: dict[str, jax.Array]) -> jax.Array:
    """Whether a present agent has a bad reward or observation, for each environment [envs].

    The `obs` before the step is checked too, since it may come from `reset`, which has no guard.
    """

    def faults() -> Iterator[jax.Array]:
        for agent, is_present in present.items():
            yield is_present & ~(jnp.abs(result.reward[agent]) < LARGEST_REWARD)
            parts = jax.tree.leaves(obs[agent])
            next_parts = jax.tree.leaves(result.obs[agent])
            for part, next_part in zip(parts, next_parts, strict=True):
                if _is_float(part):
                    is_finite = jnp.isfinite(part) & jnp.isfinite(next_part)
                    yield is_present & ~is_finite.reshape(len(is_finite), -1).all(-1)

    return any_of(faults())


def _is_float(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)
