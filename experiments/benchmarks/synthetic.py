"""An environment of any shape, whose step is so cheap that a timing shows the learner."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import purejaxppo as pj

Params = dict[str, float]
_GRID, _IMAGE = (10, 10, 4), (44, 44, 4)  # as MinAtar's, and about half of Atari's sides
_CATEGORIES = 8


class State(NamedTuple):
    phase: jax.Array
    steps: jax.Array


class Waves:
    """Each part of the observation is a sawtooth wave of one phase, which the action moves on.

    Args:
        observation: `"vector"`, `"categories"`, `"grid"` or `"image"`.
        inputs: The length of the first two.
        actions: How many choices there are, or with `is_continuous`, how many numbers.
    """

    max_steps = 200

    def __init__(
        self,
        observation: str = "vector",
        inputs: int = 8,
        actions: int = 4,
        is_continuous: bool = False,
    ) -> None:
        self.default_params = {"speed": 0.01}
        self._kind = observation
        self.observation_space: Any = {
            "vector": spaces.Box(0.0, 1.0, (inputs,), np.float32),
            "categories": spaces.MultiDiscrete([_CATEGORIES] * inputs),
            "grid": spaces.MultiBinary(_GRID),
            "image": spaces.Box(0, 255, _IMAGE, np.uint8),
        }[observation]
        self.action_space: Any = spaces.Discrete(actions)
        if is_continuous:
            self.action_space = spaces.Box(-1.0, 1.0, (actions,), np.float32)
        generator = np.random.default_rng(0)
        self._offsets = generator.random(self.observation_space.shape, np.float32)

    def reset(self, key: jax.Array, params: Params) -> tuple[State, jax.Array]:
        state = State(jax.random.uniform(key), jnp.int32(0))
        return state, self._observe(state)

    def step(
        self, key: jax.Array, state: State, action: jax.Array, params: Params
    ) -> tuple[State, pj.TimeStep]:
        push = jnp.mean(action.astype(jnp.float32))
        state = State(state.phase + params["speed"] * (1 + push), state.steps + 1)
        reward = push * (state.phase - 0.5)
        # Extensions read these two.
        info = {"cost": push**2, "lives": 3 - state.steps // 32}
        return state, pj.TimeStep(self._observe(state), reward, state.phase > 2, info=info)

    def _observe(self, state: State) -> jax.Array:
        waves = state.phase + self._offsets
        waves -= jnp.floor(waves)
        if self._kind == "categories":
            return (waves * _CATEGORIES).astype(jnp.int32)
        if self._kind == "grid":
            return (waves < 0.05).astype(jnp.int8)
        if self._kind == "image":
            return (waves * 255).astype(jnp.uint8)
        return waves
