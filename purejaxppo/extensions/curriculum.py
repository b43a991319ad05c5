"""A curriculum that follows results, after OpenAI et al. 2019, arXiv:1910.07113."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Spaces

_finite = core.number("a finite number", lambda x: abs(x) < jnp.inf)


class Curriculum:
    """Moves a parameter from an easy value to the environment's own, as fast as the agent follows.

    The level runs from 0 to 1. It rises by `extra.curriculum_step` after each rollout whose
    `metric` reaches `extra.curriculum_threshold`, and falls by as much after any other.

    Args:
        param: The name of one of `env_params`.
        start: Its value at level 0.
        metric: `episode_return`, `episode_length`, `info/NAME` or `info/NAME/sum`.
    """

    EXTRA: ClassVar = {
        "curriculum_threshold": core.hyperparameter(
            None,
            core.number("a number", lambda x: x == x),
            "The metric with which a rollout passes.",
        ),
        "curriculum_step": core.hyperparameter(0.02, core.fraction, "How far the level moves."),
    }

    def __init__(self, param: str, start: float, metric: str = "episode_return") -> None:
        self.param, self.start, self.metric = param, _finite("start", start), metric

    def init(self, key: jax.Array, spaces: Spaces) -> float:
        return 0.0

    def env_params(self, level: jax.Array, params: Any, context: Context) -> Any:
        paths, structure = jax.tree.flatten_with_path(params)
        named = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in paths}
        if self.param not in named:
            raise pj.UsageError(f"param is {self.param!r}, but env_params has {list(named)}.")
        end = named[self.param]
        value = self.start + level * (end - self.start)
        is_whole = jnp.issubdtype(end.dtype, jnp.integer) and self.start.is_integer()
        named[self.param] = jnp.round(value).astype(end.dtype) if is_whole else value
        return jax.tree.unflatten(structure, named.values())

    def on_rollout(
        self, level: jax.Array, rollout: pj.Rollout, context: Context
    ) -> tuple[Any, ...]:
        if self.metric not in context.metrics:
            raise pj.UsageError(
                f"metric is {self.metric!r}, but there are {list(context.metrics)}."
            )
        extra = context.hyper.extra
        has_passed = context.metrics[self.metric] >= extra["curriculum_threshold"]
        change = jnp.where(has_passed, 1, -1) * (context.metrics["episodes"] > 0)
        next_level = jnp.clip(level + change * extra["curriculum_step"], 0, 1)
        return next_level, rollout, {f"curriculum/{self.param}/level": level}
