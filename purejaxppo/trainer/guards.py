"""The guards against NaN and infinity. A bad number costs a step or an update, and not the run.

With `jax_debug_nans` the guards stand aside, so that JAX can point at where the number arose.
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
    """For `episodes.step`: a step is broken where a present agent gets such a number."""
    return None if is_debugging() else _find_broken


def made_finite(tree: PyTree) -> PyTree:
    """Zeros for such numbers. Their samples get no weight, but 0 × NaN would spoil a gradient."""
    if is_debugging():
        return tree
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0) if _is_float(x) else x, tree)


def drop_spoilt(before: Rollout, after: Rollout, axis_name: AxisName) -> tuple[Rollout, jax.Array]:
    """Samples that a user's function has spoilt become invalid. Also returns their number."""
    if is_debugging():
        return after, jnp.zeros((), jnp.int32)
    unchanged = set(map(id, jax.tree.leaves(before)))
    valid = after.valid & (jnp.abs(after.reward) < LARGEST_REWARD)
    for new in jax.tree.leaves(after):
        if id(new) not in unchanged and _is_float(new):
            valid &= jnp.isfinite(new).reshape(*valid.shape, -1).all(-1)
    spoilt = jax.lax.psum((after.valid & ~valid).sum(dtype=jnp.int32), axis_name)
    after = after.replace(valid=valid, reward=jnp.where(valid, after.reward, 0.0))
    return jax.tree.map(lambda x: x if id(x) in unchanged else made_finite(x), after), spoilt


def are_finite(tree: PyTree) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def mark(returns: jax.Array, broken: jax.Array) -> jax.Array:
    """For evaluation: an episode with a broken step has no return."""
    return returns if is_debugging() else jnp.where(broken, jnp.nan, returns)


def unless_overflowed(new: PyTree, old: PyTree, axis_name: AxisName) -> tuple[PyTree, Any]:
    """The `new` statistics, or the `old` where they have overflowed, and whether they have."""
    if is_debugging():
        return new, False
    numbers = jnp.concatenate([x.ravel() for x in jax.tree.leaves(new)], dtype=jnp.float32)
    has_overflowed = jax.lax.pmax(~jnp.isfinite(numbers).all(), axis_name)
    return optax.tree.where(has_overflowed, old, new), has_overflowed


def _find_broken(obs: PyTree, result: TimeStep, present: dict[str, jax.Array]) -> jax.Array:
    """`obs` may come from `reset`, which no step has checked."""

    def faults(agent: str) -> Iterator[jax.Array]:
        yield ~(jnp.abs(result.reward[agent]) < LARGEST_REWARD)
        for pair in zip(*map(jax.tree.leaves, (obs[agent], result.obs[agent])), strict=True):
            if _is_float(pair[0]):
                is_sound = jnp.isfinite(pair[0]) & jnp.isfinite(pair[1])
                yield ~is_sound.reshape(len(is_sound), -1).all(-1)

    return any_of(present[agent] & fault for agent in present for fault in faults(agent))


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
