"""Craftax and Craftax-Classic, through `step_env`, which never resets."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from gymnasium import spaces

from purejaxppo.config import PyTree, UsageError, settings, unknown_name
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.adapters.copies import NO_LIMIT
from purejaxppo.environments.adapters.foreign_spaces import as_gymnasium_space
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.params import is_numeric
from purejaxppo.environments.spaces import Flags, Grid

_NAMES = [
    "Craftax-Symbolic-v1",
    "Craftax-Pixels-v1",
    "Craftax-Classic-Symbolic-v1",
    "Craftax-Classic-Pixels-v1",
]
_FULL_HEALTH = 9
_HEALTH_REWARD = 0.1  # for each point of health that is gained


class _Tiles(Flags, Grid):
    """The symbolic map, with a channel for each kind of block, item and creature."""


class CraftaxEnv(Adapter):
    """A Craftax game. With `split`, the observed vector comes in two parts, `map` and `player`."""

    def __init__(self, env: Any, params: PyTree = None, split: bool = False) -> None:
        self.unwrapped = env
        self.default_params = env.default_params if params is None else params
        self.observation_space = as_gymnasium_space(env.observation_space(self.default_params))
        self.action_space = as_gymnasium_space(env.action_space(self.default_params))
        self.max_steps = int(self.default_params.max_timesteps)
        self._is_classic = "classic" in type(self.default_params).__module__
        self._package = "craftax.craftax_classic" if self._is_classic else "craftax.craftax"
        self._map_shape: tuple[int, ...] = ()
        if split:
            symbolic = import_module(f"{self._package}.envs.craftax_symbolic_env")
            self._map_shape = symbolic.get_map_obs_shape()
            player = spaces.Box(-np.inf, np.inf, (symbolic.get_inventory_obs_shape(),))
            self.observation_space = spaces.Dict(map=_Tiles(0, 1, self._map_shape), player=player)

    def max_steps_for(self, params: PyTree) -> Any:
        return params.max_timesteps

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.unwrapped.reset_env(key, params)
        return state, self._observe(obs)

    def step(
        self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        obs, state, reward, done, _ = self.unwrapped.step_env(key, state, action, params)
        # Craftax's `done` includes the time limit.
        terminated = self.unwrapped.is_terminal(state, params.replace(max_timesteps=NO_LIMIT))
        obs = self._observe(obs)
        info = self._info(state)
        return state, TimeStep(obs, reward, terminated, done & ~terminated, info)

    def render(self, state: PyTree, params: PyTree) -> np.ndarray:
        return np.asarray(self._draw(state)).astype(np.uint8)

    def _observe(self, obs: jax.Array) -> PyTree:
        """The observation as it is, or with `split`, cut into the map and the player's numbers."""
        if not self._map_shape:
            return obs
        tiles, player = jnp.split(obs, [math.prod(self._map_shape)])
        return {"map": tiles.reshape(self._map_shape), "player": player}

    def _info(self, state: PyTree) -> dict[str, jax.Array]:
        """The achievements and the score so far.

        Craftax's own `info` is 0 until `done`, which an evaluation that is cut short never reaches.
        """
        common = import_module(f"{self._package}.envs.common")
        if self._is_classic:
            return common.compute_score(state, True)
        worth = common.ACHIEVEMENT_REWARD_MAP
        lost = _HEALTH_REWARD * (_FULL_HEALTH - state.player_health)
        score = 100 * (jnp.sum(state.achievements * worth) - lost) / worth.sum()
        return common.log_achievements_to_info(state, True) | {"score": score}

    @cached_property
    def _draw(self) -> Callable[[PyTree], jax.Array]:
        renderer = import_module(f"{self._package}.renderer")
        with contextlib.redirect_stdout(sys.stderr):
            return jax.jit(renderer.make_craftax_pixel_renderer(renderer.BLOCK_PIXEL_SIZE_IMG))


def adapt(env: Any, params: PyTree = None) -> CraftaxEnv:
    """An adapter for a Craftax environment that the user has built."""
    return CraftaxEnv(env, params)


def make(name: str, /, *, split: bool = False, **options: Any) -> CraftaxEnv:
    """The game `craftax/NAME`. Each of `options` is a field of its parameters, static or not."""
    if name not in _NAMES:
        raise unknown_name("Craftax environment", name, _NAMES)
    if settings.switch("env_options.split", split) and "Symbolic" not in name:
        raise UsageError(f"split is for symbolic observations, and {name} gives a picture.")
    with contextlib.redirect_stdout(sys.stderr):  # it reports on its textures
        env = make_craftax_env_from_name(name, auto_reset=False)
        known = dataclasses.asdict(env.static_env_params) | dataclasses.asdict(env.default_params)
        for option, value in options.items():
            if option not in known:
                raise unknown_name(f"option of craftax/{name}:", option, known)
            if np.shape(value) != np.shape(known[option]) or not is_numeric(value):
                raise settings.invalid(f"env_options.{option}", value, f"like {known[option]}")
        static_params = _with_options(env.static_env_params, options)
        params = _with_options(env.default_params, options)
        if params.max_timesteps < 1:
            raise UsageError("env_options.max_timesteps must be at least 1.")
        return CraftaxEnv(type(env)(static_params), params, split)


def _with_options(params: Any, options: dict[str, Any]) -> Any:
    """`params` with those of `options` that are its fields."""
    changes = {}
    for name, value in options.items():
        if hasattr(params, name):
            changes[name] = tuple(value) if isinstance(value, list) else value
    return params.replace(**changes)
