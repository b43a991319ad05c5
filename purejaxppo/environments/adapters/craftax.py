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
from purejaxppo.environments.adapters.foreign_spaces import convert
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.spaces import Flags, Grid

_NAMES = [f"Craftax{a}-{b}-v1" for a in ("", "-Classic") for b in ("Symbolic", "Pixels")]
_FULL_HEALTH, _HEALTH_REWARD = 9, 0.1


class _Tiles(Flags, Grid):
    """The symbolic map, with a channel for each kind of block, item and creature."""


class CraftaxEnv(Adapter):
    """With `split`, the symbolic vector comes as its two parts, `map` and `player`."""

    def __init__(self, env: Any, params: PyTree = None, split: bool = False) -> None:
        self.unwrapped = env
        self.default_params = env.default_params if params is None else params
        self.observation_space = convert(env.observation_space(self.default_params))
        self.action_space = convert(env.action_space(self.default_params))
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
        terminated = self.unwrapped.is_terminal(state, params.replace(max_timesteps=NO_LIMIT))
        obs, info = self._observe(obs), self._info(state)
        return state, TimeStep(obs, reward, terminated, done & ~terminated, info)

    def render(self, state: PyTree, params: PyTree) -> np.ndarray:
        return np.asarray(self._draw(state)).astype(np.uint8)

    def _observe(self, obs: jax.Array) -> PyTree:
        if not self._map_shape:
            return obs
        tiles, player = jnp.split(obs, [math.prod(self._map_shape)])
        return {"map": tiles.reshape(self._map_shape), "player": player}

    def _info(self, state: PyTree) -> dict[str, jax.Array]:
        """Craftax's own is 0 until `done`, which an evaluation that is cut short never sees."""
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
    return CraftaxEnv(env, params)


def make(name: str, /, *, split: bool = False, **options: Any) -> CraftaxEnv:
    """Any other option is a field of Craftax's parameters, static or not."""
    if name not in _NAMES:
        raise unknown_name("Craftax environment", name, _NAMES)
    if settings.switch("env_options.split", split) and "Symbolic" not in name:
        raise UsageError(f"split is for symbolic observations, and {name} gives a picture.")
    with contextlib.redirect_stdout(sys.stderr):  # it reports on its textures
        env = make_craftax_env_from_name(name, auto_reset=False)
        static, params = env.static_env_params, env.default_params
        known = dataclasses.asdict(static) | dataclasses.asdict(params)
        for option, value in options.items():
            if option not in known:
                raise unknown_name(f"option of craftax/{name}:", option, known)
            is_like = np.shape(value) == np.shape(known[option])
            if not (is_like and np.asarray(value).dtype.kind in "biuf"):
                raise settings.invalid(f"env_options.{option}", value, f"like {known[option]}")
        given = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
        static, params = (
            each.replace(**{k: v for k, v in given.items() if hasattr(each, k)})
            for each in (static, params)
        )
        if params.max_timesteps < 1:
            raise UsageError("env_options.max_timesteps must be at least 1.")
        return CraftaxEnv(type(env)(static), params, split)
