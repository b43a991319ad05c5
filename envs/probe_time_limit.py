"""A probe of bootstrapping at a time limit."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj


class TimeLimitProbe:
    """Pays 1 for ever, and is cut off after 5 steps. So V = 1 / (1 − γ), as if it weren't."""

    observation_space = spaces.Box(0.0, 1.0, (1,))
    action_space: spaces.Space = spaces.Discrete(2)
    max_steps = 5
    default_params = None

    def reset(self, key: jax.Array, params: None) -> tuple[None, jax.Array]:
        return None, jnp.ones(1)

    def step(
        self, key: jax.Array, state: None, action: jax.Array, params: None
    ) -> tuple[None, pj.TimeStep]:
        return None, pj.TimeStep(obs=jnp.ones(1), reward=1.0, terminated=False)
