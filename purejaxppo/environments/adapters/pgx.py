"""Pgx's games. A game of several players is wrapped in a `Seat`, which plays one of them."""

import io
from typing import Any

import jax
import numpy as np
import pgx
import resvg_py
from gymnasium import spaces
from PIL import Image

from purejaxppo.config import PyTree, UsageError, check_options, unknown_name
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.games import Seat
from purejaxppo.environments.spaces import MASK_KEY

# Their two players take turns without exception: a pass is a move.
_ALTERNATING = (
    "animal_shogi",
    "chess",
    "connect_four",
    "gardner_chess",
    "go_9x9",
    "go_19x19",
    "hex",
    "kuhn_poker",
    "othello",
    "shogi",
    "tic_tac_toe",
)


class PgxEnv(Adapter):
    """A Pgx game. With one player it is an `Env`. With several, it must be wrapped in a `Seat`."""

    render_fps = 1

    def __init__(self, env: pgx.Env) -> None:
        self.unwrapped = env
        self.players = env.num_players
        self.alternates = env.id in _ALTERNATING
        # A `Seat` calls these in several places, and under `jit` each is traced only once.
        self._init = jax.jit(env.init)
        self._step = jax.jit(env.step)

        state = jax.eval_shape(self._init, jax.random.key(0))
        board = state.observation
        if board.dtype == bool:
            board_space = spaces.Box(0, 1, board.shape, np.uint8)
        else:
            board_space = spaces.Box(-np.inf, np.inf, board.shape, np.float32)
        (moves,) = state.legal_action_mask.shape
        self.action_space = spaces.Discrete(moves)
        self.observation_space = spaces.Dict(
            {"observation": board_space, MASK_KEY: spaces.MultiBinary(moves)}
        )

    def to_move(self, state: PyTree) -> jax.Array:
        return state.current_player

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        state = self._init(key)
        return state, _observe(state)

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        state = self._step(state, action, key)
        reward = state.rewards if self.players > 1 else state.rewards[0]
        return state, TimeStep(_observe(state), reward, state.terminated, state.truncated)

    def render(self, state: PyTree, params: PyTree) -> Image.Image:
        drawing = jax.device_put(state).to_svg()
        return Image.open(io.BytesIO(resvg_py.svg_to_bytes(drawing, background="white", dpi=96)))


def _observe(state: PyTree) -> dict[str, jax.Array]:
    return {"observation": state.observation, MASK_KEY: state.legal_action_mask}


def adapt(env: pgx.Env) -> Adapter:
    """An adapter for a Pgx game that the user has built."""
    game = PgxEnv(env)
    return Seat(game) if game.players > 1 else game


def make(name: str, /, **options: Any) -> Adapter:
    """The game `pgx/NAME`. It takes no options."""
    if name == "bridge_bidding":
        raise UsageError(
            "pgx/bridge_bidding needs tables of solved deals. Build pgx.bridge_bidding."
            "BridgeBidding with their path, and pass that object as the environment."
        )
    if name not in pgx.available_envs():
        raise unknown_name("Pgx game", name, pgx.available_envs())
    check_options(lambda: None, options, f"pgx/{name}")
    return adapt(pgx.make(name))
