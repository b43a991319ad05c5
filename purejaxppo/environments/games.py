"""Games in turns, as one player meets them.

The other players are part of that player's environment. So only its own moves are trained on, and
one step runs from its move to its next turn, with all that it earned between them.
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
from purejaxppo.environments.vector import select, strongly_typed


class Opponent(Protocol):
    """What moves for each of the other players."""

    def begin(self, key: jax.Array) -> PyTree:
        """One player's memory at the start of a game."""

    def act(self, obs: PyTree, memory: PyTree, key: jax.Array) -> tuple[jax.Array, PyTree]: ...


class RandomOpponent(NamedTuple):
    """Each legal move is as likely as any other."""

    moves: spaces.Discrete

    def begin(self, key: jax.Array) -> None:
        return None

    def act(self, obs: PyTree, memory: None, key: jax.Array) -> tuple[jax.Array, None]:
        is_legal = obs.get(MASK_KEY, True) if isinstance(obs, Mapping) else True
        logits = jnp.where(is_legal, jnp.zeros(int(self.moves.n)), -jnp.inf)
        return int(self.moves.start) + jax.random.categorical(key, logits), None


class Table(NamedTuple):
    """One game under way."""

    game: PyTree  # its own state
    obs: PyTree  # of the player to move
    seat: jax.Array  # which player is ours
    memories: PyTree  # the opponents', with a leading axis of players
    totals: jax.Array  # each player's reward so far
    paid: jax.Array  # how much of ours the steps have reported
    is_over: jax.Array
    info: dict[str, Any]  # the game's own: the sums over the moves that no step has reported
    last_info: Any = None  # within a step, that of the last move


class Seat(Adapter):
    """An `Env` for one player of `game`, who is drawn anew for each episode."""

    def __init__(self, game: Any, opponent: Opponent | None = None) -> None:
        self.game, self.unwrapped = game, getattr(game, "unwrapped", game)
        needed = "players", "observation_space", "action_space", "reset", "step"
        if missing := [name for name in needed if not hasattr(game, name)]:
            raise UsageError(f"{type(game).__name__} has to_move, but no {', '.join(missing)}.")
        self.players = settings.whole(2)("players", game.players)
        self.observation_space, self.action_space = game.observation_space, game.action_space
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(f"A game in turns needs Discrete moves, not {self.action_space}.")
        self.default_params = getattr(game, "default_params", None)
        self.max_steps = getattr(game, "max_steps", None)
        self._opponent = opponent or RandomOpponent(self.action_space)
        if hasattr(game, "render"):
            self.render = lambda table, params: game.render(table.game, params)
            self.render_fps = getattr(game, "render_fps", 1)

    def against(self, opponent: Opponent) -> "Seat":
        return Seat(self.game, opponent)

    def reset(self, key: jax.Array, params: PyTree) -> tuple[Table, PyTree]:
        table, move_key = self._deal(key, params)
        table = self._until_our_turn(move_key, table, params)
        return table, table.obs

    def _deal(self, key: jax.Array, params: PyTree) -> tuple[Table, jax.Array]:
        game_key, seat_key, memory_key, move_key = jax.random.split(key, 4)
        state, obs = self.game.reset(game_key, params)
        # A loop needs the types that a move leaves, and `info` before the first one.
        action = jnp.asarray(self.action_space.start, jnp.int32)
        moved, result = jax.eval_shape(self._game_step, key, state, action, params)
        state, obs = jax.tree.map(
            lambda x, like: jnp.asarray(x, like.dtype), (state, obs), (moved, result.obs)
        )
        table = Table(
            game=state,
            obs=obs,
            seat=jax.random.randint(seat_key, (), 0, self.players),
            memories=jax.vmap(self._opponent.begin)(jax.random.split(memory_key, self.players)),
            totals=jnp.zeros(self.players, jnp.float32),
            paid=jnp.zeros((), jnp.float32),
            is_over=jnp.array(False),
            info=jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), dict(result.info)),
        )
        return table, move_key

    def step(
        self, key: jax.Array, table: Table, action: jax.Array, params: PyTree
    ) -> tuple[Table, TimeStep]:
        own_key, their_key = jax.random.split(key)
        moved = self._move(own_key, table._replace(last_info=table.info), action, params)
        # A game may have ended before our first turn. This step then only reports that.
        last = jax.tree.map(lambda x, like: x.astype(like.dtype), table.info, moved.last_info)
        table = select(table.is_over, table._replace(last_info=last), moved)
        table = self._until_our_turn(their_key, table, params)

        ours = table.totals[table.seat]
        lead = ours - table.totals.at[table.seat].set(-jnp.inf).max()
        results = {"win": lead > 0, "draw": lead == 0, "loss": lead < 0}
        info = {name: x & table.is_over for name, x in results.items()} | table.last_info
        info |= {f"{name}/sum": x for name, x in scalars(conform(table.info, ()), 0).items()}
        result = TimeStep(table.obs, ours - table.paid, table.is_over, info=info)
        zeros = jax.tree.map(jnp.zeros_like, table.info)
        return table._replace(paid=ours, info=zeros, last_info=None), result

    def check_turns(self) -> list[str]:
        """Play some games at random, to find a `to_move` that names no player."""

        def turns(key: jax.Array) -> jax.Array:
            def move(table: Table, key: jax.Array) -> tuple[Table, jax.Array]:
                player = jnp.where(table.is_over, 0, self.game.to_move(table.game))
                action, _ = RandomOpponent(self.action_space).act(table.obs, None, key)
                return select(table.is_over, table, self._move(key, table, action, params)), player

            return jax.lax.scan(move, self._deal(key, params)[0], jax.random.split(key, 256))[1]

        params = strongly_typed(self.default_params)
        found = np.unique(jax.jit(jax.vmap(turns))(jax.random.split(jax.random.key(0), 8)))
        return [
            f"{type(self.game).__name__}.to_move gave {player}, but with players = "
            f"{self.players} it must be a whole number from 0 to {self.players - 1}."
            for player in sorted(set(found.tolist()) - set(range(self.players)))
        ]

    def _until_our_turn(self, key: jax.Array, table: Table, params: PyTree) -> Table:
        def is_theirs(carry: tuple[jax.Array, Table]) -> jax.Array:
            table = carry[1]
            return ~table.is_over & (self.game.to_move(table.game) != table.seat)

        def their_move(carry: tuple[jax.Array, Table]) -> tuple[jax.Array, Table]:
            (key, act_key, move_key), table = jax.random.split(carry[0], 3), carry[1]
            player = self.game.to_move(table.game)
            memory = jax.tree.map(lambda x: x[player], table.memories)
            action, memory = self._opponent.act(table.obs, memory, act_key)
            memories = jax.tree.map(lambda x, own: x.at[player].set(own), table.memories, memory)
            return key, self._move(move_key, table._replace(memories=memories), action, params)

        if getattr(self.game, "alternates", False):  # a GPU waits for the host at each loop's test
            return select(is_theirs((key, table)), their_move((key, table))[1], table)
        return jax.lax.while_loop(is_theirs, their_move, (key, table))[1]

    def _move(self, key: jax.Array, table: Table, action: jax.Array, params: PyTree) -> Table:
        state, result = self._game_step(key, table.game, action, params)
        return table._replace(
            game=state,
            obs=result.obs,
            totals=table.totals + result.reward.astype(jnp.float32),
            is_over=(result.terminated | result.truncated).astype(bool),
            info=jax.tree.map(
                lambda a, b: a + b.astype(jnp.float32), table.info, dict(result.info)
            ),
            last_info=None if table.last_info is None else dict(result.info),
        )

    def _game_step(
        self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        answer = self.game.step(key, state, action.astype(jnp.int32), params)
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], TimeStep)):
            raise UsageError("step must return (state, pj.TimeStep(obs, rewards, terminated)).")
        state, result = strongly_typed(answer)
        if getattr(result.reward, "shape", None) != (self.players,):
            raise UsageError(
                f"In a game in turns, step's reward must be an array [{self.players}], with an "
                "entry for each player."
            )
        return state, result
