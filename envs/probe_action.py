"""A probe of the actor."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj


class ActionProbe:
    """Shows 0 or 1 for one step, and charges for the distance from the right answer.

    That is the observation itself, or in the lopsided Box from 100 to 140, 110 for 0 and 130 for 1.
    """

    observation_space: spaces.Space = spaces.Discrete(2)
    max_steps = None
    default_params = None

    def __init__(self, continuous: bool = False) -> None:
        self.action_space = spaces.Box(100.0, 140.0, ()) if continuous else spaces.Discrete(2)
        self.answers = (110, 130) if continuous else (0, 1)

    def reset(self, key: jax.Array, params: None) -> tuple[jax.Array, jax.Array]:
        cue = jax.random.randint(key, (), 0, 2)
        return cue, cue

    def step(
        self, key: jax.Array, cue: jax.Array, action: jax.Array, params: None
    ) -> tuple[jax.Array, pj.TimeStep]:
        distance = jnp.abs(action - jnp.array(self.answers)[cue])
        return cue, pj.TimeStep(obs=cue, reward=-distance, terminated=True)
