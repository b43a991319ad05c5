"""brax's `EpisodeWrapper` may repeat an action, and then keeps only the last step's metrics."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.environments.foreign_info import numbers
from purejaxppo.environments.info import conform, scalars

_SUMS = "sums_of_metrics"  # in `state.info`, during a step


def step_with_info(
    env: Any, state: Any, step: Callable[[Any, Any], Any]
) -> tuple[Any, dict[str, Any]]:
    """`step(env, state)`, and its metrics, with `NAME/sum` over any repeats."""
    layers = [env]
    while "env" in vars(layers[-1]):
        layers.append(layers[-1].env)
    repeating = [i for i, x in enumerate(layers[:-1]) if vars(x).get("action_repeat", 1) > 1]
    if not repeating:
        state = step(env, state)
        return state, numbers(state.metrics)
    inner: Any = _Summing(layers[repeating[-1] + 1])
    for layer in reversed(layers[: repeating[-1] + 1]):
        outer = copy.copy(layer)
        outer.env, inner = inner, outer
    zeros = jax.tree.map(jnp.zeros_like, _scalar_metrics(state))
    state = step(inner, state.replace(info=state.info | {_SUMS: zeros}))
    sums = state.info.pop(_SUMS)
    return state, numbers(state.metrics) | {f"{name}/sum": x for name, x in sums.items()}


class _Summing:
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
    found = scalars(conform(numbers(state.metrics), ()), leading=0)
    return {name: x.astype(jnp.float32) for name, x in found.items()}
