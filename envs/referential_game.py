"""A referential game: two agents must invent a language for pictures."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import purejaxppo as pj

COLOURS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], np.float32)
SHAPES = ("disc", "square", "cross")
KINDS = len(COLOURS) * len(SHAPES)
SPEAK, POINT, OVER = range(3)


class Round(NamedTuple):
    kinds: jax.Array  # [candidates], all different
    centres: jax.Array  # [candidates, 2], as shares of the side
    target: jax.Array
    message: jax.Array
    turn: jax.Array


class ReferentialGame:
    """The sender sees the target and speaks. Then the receiver points at one of the candidates.

    Each observes (images, message, turn). The sender's images are the target and blanks, and the
    receiver's are all the candidates. An action out of turn is ignored. A right answer pays each
    agent 1, so an agent's mean return is the share of right answers.
    """

    agents = ("sender", "receiver")
    max_steps = None
    default_params = None

    def __init__(
        self, candidates: int = 2, side: int = 32, words: int = 20, vocabulary: int = 10
    ) -> None:
        self.candidates, self.side, self.words = candidates, side, words
        message = spaces.MultiDiscrete([vocabulary] * words)
        images = spaces.Box(0, 1, (candidates, 3, side, side))
        seen = spaces.Tuple([images, message, spaces.Discrete(3)])
        self.observation_space = dict.fromkeys(self.agents, seen)
        self.action_space = {"sender": message, "receiver": spaces.Discrete(candidates)}

    def reset(self, key: jax.Array, params: None) -> tuple[Round, dict[str, Any]]:
        kind_key, centre_key, target_key = jax.random.split(key, 3)
        state = Round(
            kinds=jax.random.choice(kind_key, KINDS, (self.candidates,), replace=False),
            centres=jax.random.uniform(centre_key, (self.candidates, 2), minval=0.3, maxval=0.7),
            target=jax.random.randint(target_key, (), 0, self.candidates),
            message=jnp.zeros(self.words, int),
            turn=jnp.array(SPEAK),
        )
        return state, self._observe(state)

    def step(
        self, key: jax.Array, state: Round, action: dict[str, jax.Array], params: None
    ) -> tuple[Round, pj.TimeStep]:
        right = (state.turn == POINT) & (action["receiver"] == state.target)
        message = jnp.where(state.turn == SPEAK, action["sender"], state.message)
        state = state._replace(message=message, turn=state.turn + 1)
        return state, pj.TimeStep(self._observe(state), reward=right, terminated=state.turn == OVER)

    def _observe(self, state: Round) -> dict[str, Any]:
        images = jax.vmap(self._draw)(state.kinds, state.centres)
        target_alone = jnp.zeros_like(images).at[0].set(images[state.target])
        return {
            "sender": (target_alone, state.message, state.turn),
            "receiver": (images, state.message, state.turn),
        }

    def _draw(self, kind: jax.Array, centre: jax.Array) -> jax.Array:
        """[3, side, side]: one coloured shape on black."""
        colour, shape = jnp.divmod(kind, len(SHAPES))
        cells = (jnp.arange(self.side) + 0.5) / self.side
        dy, dx = jnp.abs(cells[:, None] - centre[0]), jnp.abs(cells - centre[1])
        disc = dx**2 + dy**2 < 0.28**2
        square = jnp.maximum(dx, dy) < 0.25
        cross = (jnp.maximum(dx, dy) < 0.3) & (jnp.minimum(dx, dy) < 0.1)
        inside = jnp.stack([disc, square, cross])[shape]
        return jnp.asarray(COLOURS)[colour, :, None, None] * inside
