"""XLand-MiniGrid, and its ports of MiniGrid. A tile is a pair of ids: its kind and its colour.

A *ruleset* is one task: a goal, some rules and the starting tiles. A *benchmark* is a set of them.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xminigrid
from gymnasium import spaces
from xminigrid import benchmarks, wrappers
from xminigrid.core.constants import NUM_COLORS, NUM_TILES
from xminigrid.core.goals import MAX_GOAL_ENCODING_LEN
from xminigrid.core.rules import MAX_RULE_ENCODING_LEN
from xminigrid.types import RuleSet

from purejaxppo.config import PyTree, UsageError, settings, unknown_name
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.adapters.copies import without_wrappers
from purejaxppo.environments.adapters.foreign_spaces import unbounded_like
from purejaxppo.environments.env import TimeStep

_RESETTING = wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper
_CODES = 16  # goals, rules, tiles and colours are all numbered below this
_WIDTHS = {"goal": MAX_GOAL_ENCODING_LEN, "rules": MAX_RULE_ENCODING_LEN, "init_tiles": 2}


class XMiniGridEnv(Adapter):
    """With a `benchmark`, each episode draws one of its rulesets."""

    render_fps = 5

    def __init__(self, env: Any, params: Any, benchmark: Any = None) -> None:
        if benchmark is None and hasattr(params, "ruleset") and not params.ruleset.goal.any():
            raise UsageError(
                "An XLand environment has no goal until it gets a ruleset. Give the option "
                'ruleset, or a benchmark such as "trivial-21k".'
            )
        self.unwrapped = env
        self._params = params
        self._benchmark = benchmark
        self.max_steps = settings.whole(1)("max_steps", params.max_steps)
        self.action_space = spaces.Discrete(env.num_actions(params))
        _, obs = jax.eval_shape(lambda: self.reset(jax.random.key(0), None))
        self.observation_space = self._space(obs)

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        task = self._params  # The library's parameters are fixed, so `params` isn't used.
        if self._benchmark is not None:
            key, task_key = jax.random.split(key)
            task = task.replace(ruleset=self._benchmark.sample_ruleset(task_key))
        # The library keeps the key in its state, so it gets the key as plain numbers.
        state = self.unwrapped.reset(task, jax.random.key_data(key))
        return state, state.observation

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        state = self.unwrapped.step(self._params, state, action)
        terminated = state.discount == 0
        truncated = state.last() & ~terminated
        info = {"success": state.reward > 0}
        return state, TimeStep(state.observation, state.reward, terminated, truncated, info)

    def render(self, state: PyTree, params: PyTree) -> np.ndarray:
        return self.unwrapped.render(self._params.replace(render_mode="rgb_array"), state)

    def _space(self, example: Any) -> spaces.Space:
        """The space of an observation like `example`: floats, an RGB image, or ids."""
        if isinstance(example, dict):
            return spaces.Dict({name: self._space(part) for name, part in example.items()})
        if jnp.issubdtype(example.dtype, jnp.floating):
            return unbounded_like(example)
        if example.shape[2:] == (3,):  # an RGB image
            return spaces.Box(0, 255, example.shape, np.uint8)
        counts = [NUM_TILES, NUM_COLORS]
        if len(example.shape) < 3:  # a goal or rules, which may name a position
            counts = [max(_CODES, self._params.height, self._params.width)]
        return spaces.MultiDiscrete(np.broadcast_to(counts, example.shape))


def adapt(env: Any, params: Any = None) -> XMiniGridEnv:
    """An adapter for an environment and its parameters, as `xminigrid.make` returns them."""
    if params is None:
        raise UsageError("Pass an xminigrid environment with its parameters: (env, params).")
    return XMiniGridEnv(without_wrappers(env, _RESETTING, "_env"), params)


def make(
    name: str,
    /,
    *,
    benchmark: Any = None,
    ruleset: Any = None,
    show_ruleset: bool = False,
    **options: Any,
) -> XMiniGridEnv:
    """The environment `xminigrid/NAME`.

    Args:
        name: Its name in xminigrid.
        benchmark: A set of rulesets to draw from: a name, a file, or a loaded benchmark.
        ruleset: One fixed task: its index in `benchmark`, a `RuleSet`, or a dict of its fields.
        show_ruleset: Add the goal and the rules to the observation.
        **options: Fields of its parameters.
    """
    if name not in xminigrid.registered_environments():
        raise unknown_name("xminigrid environment", name, xminigrid.registered_environments())
    env, params = xminigrid.make(name)
    known = [field.name for field in dataclasses.fields(params)]
    for option, value in options.items():
        if option not in known:
            raise unknown_name(f"option of xminigrid/{name}:", option, [*known, "benchmark"])
        if isinstance(getattr(params, option), int):
            settings.whole(1)(option, value)
    if "ruleset" not in known and (benchmark is not None or ruleset is not None):
        raise UsageError(f"{name} has a fixed task. Only XLand-MiniGrid takes rulesets.")
    if isinstance(benchmark, str):
        benchmark = _load_benchmark(benchmark)
    if ruleset is not None:
        options["ruleset"] = _ruleset(ruleset, benchmark)
        benchmark = None
    if show_ruleset:
        env = wrappers.RulesAndGoalsObservationWrapper(env)
    return XMiniGridEnv(env, params.replace(**options), benchmark)


def _load_benchmark(name: str) -> Any:
    if Path(name).is_file():
        return benchmarks.load_benchmark_from_path(name)
    if name not in xminigrid.registered_benchmarks():
        raise unknown_name("XLand benchmark", name, xminigrid.registered_benchmarks())
    try:
        return xminigrid.load_benchmark(name)
    except OSError as error:
        raise UsageError(f"The benchmark {name} couldn't be downloaded: {error}") from error


def _ruleset(option: Any, benchmark: Any) -> RuleSet:
    """The `RuleSet` for the option `ruleset`: one as it is, an index in `benchmark`, or a dict."""
    if isinstance(option, RuleSet):
        return option
    if isinstance(option, int) and benchmark is not None and 0 <= option < benchmark.num_rulesets():
        return benchmark.get_ruleset(option)
    if not (isinstance(option, Mapping) and option.keys() == _WIDTHS.keys()):
        wanted = "a number within benchmark, or a table of goal, rules and init_tiles"
        raise settings.invalid("env_options.ruleset", option, wanted)

    def padded(field: str, rows: Any) -> jax.Array:
        width = _WIDTHS[field]
        try:
            return jnp.asarray([np.pad(row, (0, width - len(row))) for row in rows], jnp.uint8)
        except (TypeError, ValueError):
            wanted = f"made of lists of up to {width} ids"
            raise settings.invalid(f"env_options.ruleset.{field}", option[field], wanted) from None

    # A row of zeros stands for no rule, or no tile.
    rules = padded("rules", option["rules"] or [[0]])
    tiles = padded("init_tiles", option["init_tiles"] or [[0]])
    goal = padded("goal", [option["goal"]])[0]
    return RuleSet(goal, rules, tiles)
