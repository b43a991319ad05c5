"""A curriculum that follows results, after OpenAI et al. 2019, arXiv:1910.07113.

The *level* is the task's difficulty, from 0 for the easiest to 1 for the environment's own.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Spaces

_finite = core.number("a finite number", lambda x: abs(x) < jnp.inf)


class Curriculum:
    """Moves a parameter from an easy value to the environment's own, as fast as the agent follows.

        the parameter = start + level · (the environment's own value − start)

    The level runs from 0 to 1. It rises by `extra.curriculum_step` after each rollout whose
    `metric` reaches `extra.curriculum_threshold`, and falls by as much after one that misses it.
    It stays where it is if no episode ended.

    Args:
        param: The name of one of `env_params`.
        start: Its value at level 0.
        metric: `episode_return`, `episode_length`, `info/NAME` or `info/NAME/sum`.
    """

    EXTRA: ClassVar = {
        "curriculum_threshold": core.hyperparameter(
            None,
            core.number("a number", lambda x: x == x),  # only NaN differs from itself
            "The metric with which a rollout passes.",
        ),
        "curriculum_step": core.hyperparameter(0.02, core.fraction, "How far the level moves."),
    }

    def __init__(self, param: str, start: float, metric: str = "episode_return") -> None:
        self.param = param
        self.start = _finite("start", start)
        self.metric = metric

    def init(self, key: jax.Array, spaces: Spaces) -> float:
        """The state is the level, which starts at 0."""
        return 0.0

    def env_params(self, level: jax.Array, params: Any, context: Context) -> Any:
        """The environment's parameters for the next rollout, with `param` set by the level."""
        leaves, structure = jax.tree.flatten_with_path(params)
        by_name = {}
        for path, leaf in leaves:
            by_name[jax.tree_util.keystr(path, simple=True, separator=".")] = leaf
        if self.param not in by_name:
            raise pj.UsageError(f"param is {self.param!r}, but env_params has {list(by_name)}.")

        end = by_name[self.param]
        value = self.start + level * (end - self.start)
        if jnp.issubdtype(end.dtype, jnp.integer) and self.start.is_integer():
            value = jnp.round(value).astype(end.dtype)
        by_name[self.param] = value
        return jax.tree.unflatten(structure, by_name.values())

    def on_rollout(
        self, level: jax.Array, rollout: pj.Rollout, context: Context
    ) -> tuple[Any, ...]:
        """Move the level up or down, by the score of the episodes that ended in the rollout."""
        if self.metric not in context.metrics:
            raise pj.UsageError(
                f"metric is {self.metric!r}, but there are {list(context.metrics)}."
            )
        extra = context.hyper.extra
        has_passed = context.metrics[self.metric] >= extra["curriculum_threshold"]
        direction = jnp.where(has_passed, 1, -1)
        direction = jnp.where(context.metrics["episodes"] > 0, direction, 0)
        next_level = jnp.clip(level + direction * extra["curriculum_step"], 0, 1)
        return next_level, rollout, {f"curriculum/{self.param}/level": level}
