"""Heat a room on a cold day. Temperatures are in kelvin, power in watts, and cost in cents."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj


class Heating:
    """The state is the temperature of the room, of the radiator and of the air outside."""

    observation_space = spaces.Box(0.0, 400.0, (3,))
    action_space = spaces.Box(0.0, 12_000.0, (1,))
    max_steps = 144  # a day, in steps of ten minutes
    default_params: ClassVar = {"target": 294.0, "cents_per_watt": 0.005}

    def reset(self, key: jax.Array, params: dict[str, float]) -> tuple[jax.Array, jax.Array]:
        outside = jax.random.uniform(key, minval=268.0, maxval=288.0)
        state = jnp.array([291.0, 291.0, outside])
        return state, state

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: dict[str, float]
    ) -> tuple[jax.Array, pj.TimeStep]:
        room, radiator, outside = state
        watts = action[0]
        new_radiator = radiator + 0.004 * watts - 0.2 * (radiator - room)
        new_room = room + 0.02 * (radiator - room) - 0.03 * (room - outside)
        new_outside = outside + 0.2 * jax.random.normal(key)
        state = jnp.array([new_room, new_radiator, new_outside])
        discomfort = 5.0 * jnp.abs(new_room - params["target"])
        cost = params["cents_per_watt"] * watts + discomfort
        return state, pj.TimeStep(state, -cost, terminated=False)
