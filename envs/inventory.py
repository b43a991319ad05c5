"""An inventory with lost sales, in its own units. The best order is near the action's lower bound.

A base-stock rule scores about −2,400, and never ordering −17,300.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj


class Inventory:
    """The state is the stock, and three orders on their way. The action is today's order."""

    observation_space = spaces.Box(0.0, jnp.inf, (4,))
    action_space = spaces.Box(0.0, 200.0, (1,))
    max_steps = 100
    default_params: ClassVar = {
        "demand": 20.0,
        "demand_std": 5.0,
        "holding_cost": 1.0,
        "lost_sale_cost": 9.0,
    }

    def reset(self, key: jax.Array, params: dict[str, float]) -> tuple[jax.Array, jax.Array]:
        state = jnp.full(4, 20.0)
        return state, state

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: dict[str, float]
    ) -> tuple[jax.Array, pj.TimeStep]:
        stock, on_their_way = state[0], state[1:]
        demand = jnp.maximum(params["demand"] + params["demand_std"] * jax.random.normal(key), 0.0)
        left_over, lost = jnp.maximum(stock - demand, 0.0), jnp.maximum(demand - stock, 0.0)
        cost = params["holding_cost"] * left_over + params["lost_sale_cost"] * lost
        state = jnp.concatenate([left_over + on_their_way[:1], on_their_way[1:], action])
        return state, pj.TimeStep(state, -cost, terminated=False)
