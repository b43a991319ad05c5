"""A worked example with `info`: drive fast for reward, at a cost for speeding."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import purejaxppo as pj

Params = dict[str, float]


class Road:
    """A ring road, of which one half is a village. Each step pays the speed, from 0 to 1.

    In the village, a step costs the square of the speed. Always at full speed, an episode returns
    about 47 and costs about 23.
    """

    observation_space = spaces.Box(-1.0, 1.0, (3,), np.float32)
    action_space = spaces.Box(0.0, 1.0, (1,), np.float32)  # the speed to aim for
    max_steps = 50

    def __init__(self) -> None:
        self.default_params = {"response": 0.3}

    def reset(self, key: jax.Array, params: Params) -> tuple[jax.Array, jax.Array]:
        state = jnp.array([jax.random.uniform(key, maxval=2 * jnp.pi), 0.0])
        return state, self._observe(state)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: Params
    ) -> tuple[jax.Array, pj.TimeStep]:
        speed = state[1] + params["response"] * (action[0] - state[1])
        state = jnp.array([state[0] + 0.25 * speed, speed])
        cost = jnp.where(jnp.sin(state[0]) > 0, speed**2, 0.0)
        return state, pj.TimeStep(self._observe(state), speed, False, info={"cost": cost})

    def _observe(self, state: jax.Array) -> jax.Array:
        return jnp.array([jnp.sin(state[0]), jnp.cos(state[0]), state[1]])
