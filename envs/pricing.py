"""Sell a flight's seats before it leaves. Few people buy at most of the prices that are allowed."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj


class Pricing:
    """The state is the seats and the days that are left. The action is today's price in dollars."""

    observation_space = spaces.Box(0.0, 300.0, (2,))
    action_space = spaces.Box(10.0, 2_000.0, (1,))
    max_steps = 60
    default_params: ClassVar = {"visitors": 30.0, "mean_budget": 100.0}

    def reset(self, key: jax.Array, params: dict[str, float]) -> tuple[jax.Array, jax.Array]:
        state = jnp.array([300.0, 60.0])
        return state, state

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: dict[str, float]
    ) -> tuple[jax.Array, pj.TimeStep]:
        seats, days = state
        price = action[0]
        visitors = params["visitors"] * jax.random.uniform(key, minval=0.5, maxval=1.5)
        buyers = visitors * jnp.exp(-price / params["mean_budget"])
        sold = jnp.minimum(buyers, seats)
        state = jnp.array([seats - sold, days - 1])
        return state, pj.TimeStep(state, price * sold, terminated=days <= 1)
