"""A task with an action mask, which an illegal action would give away."""

import jax
import jax.numpy as jnp
from gymnasium import spaces

import purejaxppo as pj

Obs = dict[str, jax.Array]


class MaskedChoice:
    """Each step offers some of the doors, and the open door with the largest prize pays 1.

    An illegal action ends the episode and costs 1,000. So as long as there is none, every
    episode lasts exactly `max_steps`, and the best return is `max_steps`.
    """

    max_steps = 10
    default_params = None

    def __init__(self, doors: int = 6) -> None:
        self.doors = doors
        self.action_space: spaces.Space = spaces.Discrete(doors)
        # The mask reaches the action distribution alone: the network never learns what is open.
        self.observation_space = spaces.Dict(
            {"prizes": spaces.Box(0.0, 1.0, (doors,)), "action_mask": spaces.MultiBinary(doors)}
        )

    def reset(self, key: jax.Array, params: None) -> tuple[Obs, Obs]:
        prize_key, open_key, spare_key = jax.random.split(key, 3)
        always_open = jax.random.randint(spare_key, (), 0, self.doors)
        obs = {
            "prizes": jax.random.uniform(prize_key, (self.doors,)),
            "action_mask": jax.random.bernoulli(open_key, 0.4, (self.doors,))
            .at[always_open]
            .set(True),
        }
        return obs, obs

    def step(
        self, key: jax.Array, offer: Obs, action: jax.Array, params: None
    ) -> tuple[Obs, pj.TimeStep]:
        best = jnp.argmax(jnp.where(offer["action_mask"], offer["prizes"], -1.0))
        illegal = ~offer["action_mask"][action]
        reward = jnp.where(illegal, -1000.0, action == best)
        offer, obs = self.reset(key, params)
        return offer, pj.TimeStep(obs=obs, reward=reward, terminated=illegal)
