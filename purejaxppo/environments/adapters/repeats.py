"""Summing a physics environment's metrics over the repeats of an action.

brax's `EpisodeWrapper` may repeat each action, and then keeps only the last step's metrics.
"""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.environments.foreign_info import numeric_entries
from purejaxppo.environments.info import conform, scalars

_SUMS = "sums_of_metrics"  # in `state.info`, during a step


def step_with_info(
    env: Any, state: Any, step: Callable[[Any, Any], Any]
) -> tuple[Any, dict[str, Any]]:
    """Call `step(env, state)`, and return the new state and its metrics.

    If a wrapper of `env` repeats the action, each metric `NAME` also gets its total, `NAME/sum`.
    """
    summing_env = _with_summing(env)
    if summing_env is None:
        state = step(env, state)
        return state, numeric_entries(state.metrics)
    zeros = jax.tree.map(jnp.zeros_like, _scalar_metrics(state))
    state = step(summing_env, state.replace(info=state.info | {_SUMS: zeros}))
    sums = {f"{name}/sum": total for name, total in state.info.pop(_SUMS).items()}
    return state, numeric_entries(state.metrics) | sums


def _with_summing(env: Any) -> Any:
    """A copy of `env` with `_Summing` inside the innermost wrapper that repeats actions.

    It is None if there is no such wrapper.
    """
    if "env" not in vars(env):
        return None
    inner = _with_summing(env.env)
    if inner is None:
        if vars(env).get("action_repeat", 1) <= 1:
            return None
        inner = _Summing(env.env)
    wrapper = copy.copy(env)
    wrapper.env = inner
    return wrapper


class _Summing:
    """A wrapper that adds each step's metrics to the sums in `state.info`."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, state: Any, action: jax.Array) -> Any:
        info = dict(state.info)
        sums = info.pop(_SUMS)
        state = self._env.step(state.replace(info=info), action)
        sums = jax.tree.map(jnp.add, sums, _scalar_metrics(state))
        return state.replace(info=state.info | {_SUMS: sums})


def _scalar_metrics(state: Any) -> dict[str, Any]:
    """The state's metrics that are single numbers, as float32 in a flat dict."""
    metrics = conform(numeric_entries(state.metrics), agents=())
    return {name: value.astype(jnp.float32) for name, value in scalars(metrics, leading=0).items()}
