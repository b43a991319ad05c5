"""Keep two chemicals in a tank at their targets. Every number is tiny, since all are in moles."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import purejaxppo as pj


class Dosing:
    """The state is the amount of each chemical. The action is the dose of each."""

    observation_space = spaces.Box(0.0, 1.0, (2,))
    action_space = spaces.Box(0.0, np.array([2e-4, 5e-6], np.float32))
    max_steps = 50
    default_params: ClassVar = {"decay": 0.1}
    targets = np.array([3e-4, 4e-5], np.float32)

    def reset(self, key: jax.Array, params: dict[str, float]) -> tuple[jax.Array, jax.Array]:
        state = jax.random.uniform(key, (2,), maxval=2.0) * self.targets
        return state, state

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: dict[str, float]
    ) -> tuple[jax.Array, pj.TimeStep]:
        decay = params["decay"] * jax.random.uniform(key, (2,), minval=0.5, maxval=1.5)
        state = (1 - decay) * state + action
        relative_error = jnp.abs(state - self.targets) / self.targets
        return state, pj.TimeStep(state, -1e-3 * relative_error.sum(), terminated=False)
