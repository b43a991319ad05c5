"""The guards against NaN and infinity. A bad number costs a step or an update, and not the run.

With `jax_debug_nans` the guards stand aside, so that JAX can point at where the number arose.
"""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import optax

from purejaxppo.config import AxisName, Hyper, PyTree
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.episodes import FindBroken, any_of
from purejaxppo.ppo.learner import Learner
from purejaxppo.ppo.rollout import Rollout
from purejaxppo.ppo.state import Metrics, TrainState

_LARGEST_REWARD = 1e18  # its square must fit in float32


def is_debugging() -> bool:
    return jax.config.values["jax_debug_nans"]


def step_guard() -> FindBroken | None:
    """For `episodes.step`: a step is broken where a present agent gets such a number."""
    return None if is_debugging() else _find_broken


def made_finite(tree: PyTree) -> PyTree:
    """Zeros for such numbers. Their samples get no weight, but 0 × NaN would spoil a gradient."""
    if is_debugging():
        return tree
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0) if _is_float(x) else x, tree)


def guard_postprocess(learner: Learner, dropped: dict[str, jax.Array]) -> Learner:
    """Samples that the user's `postprocess` spoils become invalid, and count in `dropped`."""

    def guarded(before: Rollout, hyper: Hyper) -> Rollout:
        after = learner.postprocess(before, hyper)
        after, dropped[learner.name] = drop_spoilt(before, after, learner.axis_name)
        return after

    return (
        dataclasses.replace(learner, postprocess=guarded) if learner.config.postprocess else learner
    )


def drop_spoilt(before: Rollout, after: Rollout, axis_name: AxisName) -> tuple[Rollout, jax.Array]:
    """Samples that a user's function has spoilt become invalid. Also returns their number."""
    if is_debugging():
        return after, jnp.zeros((), jnp.int32)
    unchanged = set(map(id, jax.tree.leaves(before)))
    valid = after.valid & (jnp.abs(after.reward) < _LARGEST_REWARD)
    for new in jax.tree.leaves(after):
        if id(new) not in unchanged and _is_float(new):
            valid &= jnp.isfinite(new).reshape(*valid.shape, -1).all(-1)
    spoilt = jax.lax.psum((after.valid & ~valid).sum(dtype=jnp.int32), axis_name)
    after = after.replace(valid=valid, reward=jnp.where(valid, after.reward, 0.0))
    return jax.tree.map(lambda x: x if id(x) in unchanged else made_finite(x), after), spoilt


def is_finite(scalars: PyTree) -> jax.Array:
    """For `Learner`: a gradient step is taken only if its norm and its losses are finite."""
    return jnp.isfinite(sum(jax.tree.leaves(scalars))) | is_debugging()


def are_finite(tree: PyTree) -> jax.Array:
    return jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def mark(returns: jax.Array, broken: jax.Array) -> jax.Array:
    """For evaluation: an episode with a broken step has no return."""
    return returns if is_debugging() else jnp.where(broken, jnp.nan, returns)


def restore_overflowed_statistics(
    before: TrainState, after: TrainState, metrics: dict[str, Metrics], axis_name: AxisName
) -> tuple[TrainState, dict[str, Metrics]]:
    """Where an iteration made a policy's normalisers overflow, it keeps the ones that it had."""

    def statistics(state: TrainState, name: str) -> PyTree:
        learner = state.learners[name]
        return learner.obs_stats, learner.return_stats, state.discounted_returns[name]

    learners, returns, metrics = dict(after.learners), dict(after.discounted_returns), dict(metrics)
    for name in (name for name, own in metrics.items() if own and not is_debugging()):
        old, new = statistics(before, name), statistics(after, name)
        numbers = jnp.concatenate([x.ravel() for x in jax.tree.leaves(new)], dtype=jnp.float32)
        overflowed = jax.lax.pmax(~jnp.isfinite(numbers).all(), axis_name)
        obs_stats, return_stats, returns[name] = optax.tree.where(overflowed, old, new)
        learners[name] = learners[name].replace(obs_stats=obs_stats, return_stats=return_stats)
        metrics[name] = metrics[name] | {"discarded": metrics[name]["discarded"] | overflowed}
    return after.replace(learners=learners, discounted_returns=returns), metrics


def _find_broken(obs: PyTree, result: TimeStep, present: dict[str, jax.Array]) -> jax.Array:
    """`obs` may come from `reset`, which no step has checked."""

    def faults(agent: str) -> Iterator[jax.Array]:
        yield ~(jnp.abs(result.reward[agent]) < _LARGEST_REWARD)
        for pair in zip(*map(jax.tree.leaves, (obs[agent], result.obs[agent])), strict=True):
            if _is_float(pair[0]):
                is_sound = jnp.isfinite(pair[0]) & jnp.isfinite(pair[1])
                yield ~is_sound.reshape(len(is_sound), -1).all(-1)

    return any_of(present[agent] & fault for agent in present for fault in faults(agent))


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
