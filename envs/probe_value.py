"""A probe of the critic and the discount."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj


class ValueProbe:
    """The observation is [sign, time]. The second and last step pays the sign.

    So V([s, 1]) = s and V([s, 0]) = γ·s, whatever the policy.
    """

    observation_space = spaces.Box(-1.0, 2.0, (2,))
    action_space: spaces.Space = spaces.Discrete(2)
    max_steps = None
    default_params = None

    def reset(self, key: jax.Array, params: None) -> tuple[jax.Array, jax.Array]:
        obs = jnp.array([jax.random.rademacher(key, ()), 0.0])
        return obs, obs

    def step(
        self, key: jax.Array, obs: jax.Array, action: jax.Array, params: None
    ) -> tuple[jax.Array, pj.TimeStep]:
        obs = obs.at[1].add(1)
        over = obs[1] == 2
        return obs, pj.TimeStep(obs=obs, reward=obs[0] * over, terminated=over)
