"""An environment whose NaN only a trained policy meets. The tests find lines by their marks."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj


class Rocket:
    """Height is rewarded, and the formula for the air's density fails above the `ceiling`."""

    observation_space = spaces.Dict(
        {"height": spaces.Box(-jnp.inf, jnp.inf, (1,)), "time": spaces.Box(0, 1, (1,))}
    )
    action_space = spaces.Box(-1, 1, (1,))
    max_steps = 32
    default_params = {"ceiling": 22.0, "start": 0.0}

    def reset(self, key, params):
        height = 0 * jnp.log(1 - params["start"] * jax.random.uniform(key))  # mark: reset
        state = {"height": height, "time": 0.0, "key": key, "limit": jnp.inf}
        return state, self._observe(state)

    def step(self, key, state, action, params):
        def substep(height, _):
            harmless = jnp.where(height > 1e6, jnp.sqrt(height - 1e6), 0.0)
            density = jnp.sqrt(1 - height / params["ceiling"])  # mark: density
            return height + harmless + action[0] / 4 - 0.001 * density, None

        height, _ = jax.lax.scan(substep, state["height"], length=4)
        state = state | {"height": jnp.minimum(height, state["limit"]), "time": state["time"] + 1}
        return state, pj.TimeStep(self._observe(state), action[0], False)

    def _observe(self, state):
        return {"height": jnp.reshape(state["height"], 1), "time": jnp.full(1, state["time"] / 32)}
