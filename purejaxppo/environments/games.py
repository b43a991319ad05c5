"""A game in turns, presented as an environment for one of its players.

The other players are part of that player's environment, so only its own moves are trained on. One
step runs from its move to its next turn, and the step's reward is all that it earned in between.

That player is *ours*, and its number is the `seat`. The *opponent* is the policy of the others.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purejaxppo.config import PyTree, UsageError, settings
from purejaxppo.environments.adapter import Adapter
from purejaxppo.environments.env import TimeStep
from purejaxppo.environments.info import conform, scalars
from purejaxppo.environments.spaces import MASK_KEY
from purejaxppo.environments.vector import is_state_and_time_step, select, strongly_typed

_GAMES_CHECKED = 8
_MOVES_CHECKED = 256


class Opponent(Protocol):
    """The policy that moves for each of the other players."""

    def begin(self, key: jax.Array) -> PyTree:
        """One player's memory at the start of a game."""

    def act(self, obs: PyTree, memory: PyTree, key: jax.Array) -> tuple[jax.Array, PyTree]:
        """The player's move, and its new memory."""


class RandomOpponent(NamedTuple):
    """Each legal move is as likely as any other."""

    moves: spaces.Discrete

    def begin(self, key: jax.Array) -> None:
        return None

    def act(self, obs: PyTree, memory: None, key: jax.Array) -> tuple[jax.Array, None]:
        is_legal = obs.get(MASK_KEY, True) if isinstance(obs, Mapping) else True
        logits = jnp.where(is_legal, jnp.zeros(int(self.moves.n)), -jnp.inf)
        return int(self.moves.start) + jax.random.categorical(key, logits), None


class GameState(NamedTuple):
    """One game under way."""

    game: PyTree  # the state that the game's own `step` takes
    obs: PyTree  # of the player to move
    seat: jax.Array  # which player is ours
    memories: PyTree  # the opponents', with a leading axis of players
    totals: jax.Array  # each player's reward so far, of shape [players]
    paid: jax.Array  # how much of our total the earlier steps have given as reward
    is_over: jax.Array
    info: dict[str, Any]  # the game's `info`, summed over the moves since our last step
    last_info: Any = None  # the `info` of the latest move. It is None between steps.


class Seat(Adapter):
    """An `Env` for one player of a game in turns. Which player it is, is drawn for each episode.

    Args:
        game: Like an `Env`, but it has `players` and `to_move(state)`, and its reward has the
            shape [players].
        opponent: It moves for the other players. By default they make legal moves at random.
    """

    def __init__(self, game: Any, opponent: Opponent | None = None) -> None:
        self.game = game
        self.unwrapped = getattr(game, "unwrapped", game)
        needed = "players", "observation_space", "action_space", "reset", "step"
        missing = [name for name in needed if not hasattr(game, name)]
        if missing:
            raise UsageError(f"{type(game).__name__} has to_move, but no {', '.join(missing)}.")
        self.players = settings.whole(2)("players", game.players)
        self.observation_space = game.observation_space
        self.action_space = game.action_space
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(f"A game in turns needs Discrete moves, not {self.action_space}.")
        self.default_params = getattr(game, "default_params", None)
        self.max_steps = getattr(game, "max_steps", None)
        self._opponent = opponent or RandomOpponent(self.action_space)
        if hasattr(game, "render"):
            self.render = lambda state, params: game.render(state.game, params)
            self.render_fps = getattr(game, "render_fps", 1)

    def against(self, opponent: Opponent) -> "Seat":
        """The same game, with another opponent."""
        return Seat(self.game, opponent)

    def reset(self, key: jax.Array, params: PyTree) -> tuple[GameState, PyTree]:
        """Begin a game, and let the opponents play until our first turn."""
        state, move_key = self._new_game(key, params)
        state = self._until_our_turn(move_key, state, params)
        return state, state.obs

    def step(
        self, key: jax.Array, state: GameState, action: jax.Array, params: PyTree
    ) -> tuple[GameState, TimeStep]:
        """Make our move, and let the opponents play until our next turn or the game's end."""
        our_key, their_key = jax.random.split(key)
        moved = self._move(our_key, state._replace(last_info=state.info), action, params)
        # A game may have ended before our first turn. This step then only reports that.
        last_info = jax.tree.map(lambda x, like: x.astype(like.dtype), state.info, moved.last_info)
        state = select(state.is_over, state._replace(last_info=last_info), moved)
        state = self._until_our_turn(their_key, state, params)

        our_total = state.totals[state.seat]
        best_other_total = state.totals.at[state.seat].set(-jnp.inf).max()
        lead = our_total - best_other_total
        standings = {"win": lead > 0, "draw": lead == 0, "loss": lead < 0}
        info = {name: holds & state.is_over for name, holds in standings.items()}
        info |= state.last_info
        for name, total in scalars(conform(state.info, ()), leading=0).items():
            info[f"{name}/sum"] = total

        result = TimeStep(state.obs, our_total - state.paid, state.is_over, info=info)
        zeros = jax.tree.map(jnp.zeros_like, state.info)
        return state._replace(paid=our_total, info=zeros, last_info=None), result

    def check_turns(self) -> list[str]:
        """Play some games at random. Give a message for each `to_move` that names no player."""
        params = strongly_typed(self.default_params)

        def random_move(state: GameState, key: jax.Array) -> tuple[GameState, jax.Array]:
            player = jnp.where(state.is_over, 0, self.game.to_move(state.game))
            action, _ = RandomOpponent(self.action_space).act(state.obs, None, key)
            moved = self._move(key, state, action, params)
            return select(state.is_over, state, moved), player

        def players_in_one_game(key: jax.Array) -> jax.Array:
            state, _ = self._new_game(key, params)
            _, players = jax.lax.scan(random_move, state, jax.random.split(key, _MOVES_CHECKED))
            return players

        keys = jax.random.split(jax.random.key(0), _GAMES_CHECKED)
        players = jax.jit(jax.vmap(players_in_one_game))(keys)
        faults = []
        for player in np.unique(players).tolist():
            if player not in range(self.players):
                faults.append(
                    f"{type(self.game).__name__}.to_move gave {player}, but with players = "
                    f"{self.players} it must be a whole number from 0 to {self.players - 1}."
                )
        return faults

    def _new_game(self, key: jax.Array, params: PyTree) -> tuple[GameState, jax.Array]:
        """A game before anyone has moved, and a key for the first moves."""
        game_key, seat_key, memory_key, move_key = jax.random.split(key, 4)
        game, obs = self.game.reset(game_key, params)
        # The carry of a JAX loop can't change its types. So the start is cast to the types that a
        # move gives, and it has an `info` of zeros.
        action = jnp.asarray(self.action_space.start, jnp.int32)
        moved, result = jax.eval_shape(self._game_step, key, game, action, params)
        game, obs = jax.tree.map(
            lambda x, like: jnp.asarray(x, like.dtype), (game, obs), (moved, result.obs)
        )
        state = GameState(
            game=game,
            obs=obs,
            seat=jax.random.randint(seat_key, (), 0, self.players),
            memories=jax.vmap(self._opponent.begin)(jax.random.split(memory_key, self.players)),
            totals=jnp.zeros(self.players, jnp.float32),
            paid=jnp.zeros((), jnp.float32),
            is_over=jnp.array(False),
            info=jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), dict(result.info)),
        )
        return state, move_key

    def _until_our_turn(self, key: jax.Array, state: GameState, params: PyTree) -> GameState:
        """Let the opponents move until it is our turn, or the game is over."""

        def is_their_turn(carry: tuple[jax.Array, GameState]) -> jax.Array:
            _, state = carry
            return ~state.is_over & (self.game.to_move(state.game) != state.seat)

        def their_move(carry: tuple[jax.Array, GameState]) -> tuple[jax.Array, GameState]:
            key, state = carry
            key, act_key, move_key = jax.random.split(key, 3)
            player = self.game.to_move(state.game)
            memory = jax.tree.map(lambda x: x[player], state.memories)
            action, memory = self._opponent.act(state.obs, memory, act_key)
            memories = jax.tree.map(lambda x, new: x.at[player].set(new), state.memories, memory)
            return key, self._move(move_key, state._replace(memories=memories), action, params)

        if getattr(self.game, "alternates", False):
            # At most one move comes before ours, so no loop is needed. That is faster on a GPU,
            # which waits for the host each time that a loop tests its condition.
            must_move = is_their_turn((key, state))
            _, moved = their_move((key, state))
            return select(must_move, moved, state)
        _, state = jax.lax.while_loop(is_their_turn, their_move, (key, state))
        return state

    def _move(
        self, key: jax.Array, state: GameState, action: jax.Array, params: PyTree
    ) -> GameState:
        """One move by whoever's turn it is."""
        game, result = self._game_step(key, state.game, action, params)
        info = dict(result.info)
        return state._replace(
            game=game,
            obs=result.obs,
            totals=state.totals + result.reward.astype(jnp.float32),
            is_over=(result.terminated | result.truncated).astype(bool),
            info=jax.tree.map(lambda total, x: total + x.astype(jnp.float32), state.info, info),
            last_info=None if state.last_info is None else info,
        )

    def _game_step(
        self, key: jax.Array, game: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """The game's own `step`, with its result checked."""
        returned = self.game.step(key, game, action.astype(jnp.int32), params)
        if not is_state_and_time_step(returned):
            raise UsageError("step must return (state, pj.TimeStep(obs, rewards, terminated)).")
        game, result = strongly_typed(returned)
        if getattr(result.reward, "shape", None) != (self.players,):
            raise UsageError(
                f"In a game in turns, step's reward must be an array [{self.players}], with an "
                "entry for each player."
            )
        return game, result
