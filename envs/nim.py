"""A worked example of a game in turns, with a known best play."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj

State = tuple[jax.Array, jax.Array]  # the stones that are left, and who is to move


class Nim:
    """Two players in turn take one to three stones from a heap. Who takes the last one wins.

    The winning move leaves a multiple of four.
    """

    players = 2
    observation_space = spaces.Dict(
        {"stones": spaces.Discrete(13), "action_mask": spaces.MultiBinary(3)}
    )
    action_space: spaces.Space = spaces.Discrete(3, start=1)

    def to_move(self, state: State) -> jax.Array:
        return state[1]

    def reset(self, key: jax.Array, params: None) -> tuple[State, dict[str, jax.Array]]:
        stones = jax.random.randint(key, (), 5, 13)
        return (stones, jnp.array(0)), self._observe(stones)

    def step(
        self, key: jax.Array, state: State, taken: jax.Array, params: None
    ) -> tuple[State, pj.TimeStep]:
        stones, mover = state[0] - taken, state[1]
        rewards = jnp.where(jnp.arange(2) == mover, 1.0, -1.0) * (stones == 0)
        return (stones, 1 - mover), pj.TimeStep(self._observe(stones), rewards, stones == 0)

    def _observe(self, stones: jax.Array) -> dict[str, jax.Array]:
        return {"stones": stones, "action_mask": jnp.arange(1, 4) <= stones}
