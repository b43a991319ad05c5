"""Who the other players are, in a game in turns: the policy, its past selves, or a fixed one."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo.config import SETTINGS, Config, PyTree, UsageError
from purejaxppo.core.normalisers import Moments
from purejaxppo.core.state import TrainState
from purejaxppo.environments.games import Seat
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.trainer.policy import Policy, first_carry, has_spaces_of
from purejaxppo.trainer.teams import Team


class PolicyOpponent(NamedTuple):
    """In each game one of `policies`, drawn by `shares`. It samples, so that games differ."""

    policies: Sequence[Policy]
    shares: Sequence[float]
    greedy: bool = False

    def begin(self, key: jax.Array) -> PyTree:
        carry = first_carry(self.policies[0])
        return jax.random.choice(key, len(self.shares), p=jnp.array(self.shares)), carry

    def act(self, obs: PyTree, memory: PyTree, key: jax.Array) -> tuple[jax.Array, PyTree]:
        chosen, carry = memory
        answers = [policy.act(obs, carry, None if self.greedy else key) for policy in self.policies]
        action, carry = jax.tree.map(lambda *xs: jax.lax.select_n(chosen, *xs), *answers)
        return action, (chosen, carry)


class Opponents:
    """For any other environment, each method leaves what it is given as it is."""

    def __init__(self, envs: VectorEnv, teams: Sequence[Team], config: Config) -> None:
        self._team, self._config, self._is_game = teams[0], config, isinstance(envs.env, Seat)
        self.plays_itself = self._is_game and config.self_play
        # A run replaces this, so as to keep the policy.
        self.read: Callable[[Any], Any] = _read_opponent
        self._pool_size = config.opponent_pool if self.plays_itself and config.past_share else 0
        for name, each in () if self._is_game else SETTINGS.items():
            if each.is_for_games and getattr(config, name) != each.default:
                raise UsageError(f"{name} is for games in turns, such as pgx/connect_four.")

    def empty_pool(self, state: TrainState) -> PyTree:
        if not self._pool_size:
            return {}
        return jax.tree.map(
            lambda x: jnp.zeros((self._pool_size, *x.shape), x.dtype), self._weights(state)
        )

    def remember(self, state: TrainState) -> TrainState:
        """Reservoir sampling keeps the pool an even sample of all iterations so far.

        Against recent selves alone, a policy can go round in circles (Bansal et al. 2018).
        """
        if not self._pool_size:
            return state
        drawn = jax.random.randint(_pool_keys(state)[0], (), 0, state.iteration + 1)
        slot = jnp.where(state.iteration < self._pool_size, state.iteration, drawn)
        pool = jax.tree.map(
            lambda kept, x: kept.at[slot].set(x, mode="drop"),
            state.past_selves,
            self._weights(state),
        )
        return state.replace(past_selves=pool)

    def in_training(self, envs: VectorEnv, state: TrainState) -> VectorEnv:
        """One rollout's environments. Its games against the past all meet one of the pool."""
        if not self.plays_itself:
            return self.fixed(envs)
        weights, shares = [self._weights(state)], [1.0]
        if self._pool_size:
            filled = jnp.minimum(state.iteration + 1, self._pool_size)
            slot = jax.random.randint(_pool_keys(state)[1], (), 0, filled)
            weights.append(jax.tree.map(lambda x: x[slot], state.past_selves))
            shares = [1 - self._config.past_share, self._config.past_share]
        model, agents = self._team.model, self._team.agents
        policies = [
            Policy(x["params"], x["obs_stats"], Moments.start(), model, agents) for x in weights
        ]
        return envs.around(envs.env.against(PolicyOpponent(policies, shares)))

    def fixed(self, envs: VectorEnv) -> VectorEnv:
        """`envs` against `Config.opponent`."""
        if not isinstance(envs.env, Seat) or self._config.opponent == "random":
            return envs
        return envs.around(envs.env.against(PolicyOpponent([self.fixed_policy], [1.0])))

    @cached_property
    def fixed_policy(self) -> Policy:
        """Read on first use, so that a run's own policies open without its opponent's folder."""
        try:
            with jax.core.eval_context():
                policy = self.read(self._config.opponent)
        except UsageError as error:
            raise UsageError(f"Can't read the opponent: {error}") from error
        if not (isinstance(policy, Policy) and has_spaces_of(policy, self._team.model)):
            raise UsageError("The opponent wasn't trained on this game: its spaces are others.")
        return policy

    def _weights(self, state: TrainState) -> dict[str, PyTree]:
        own = state.learners[self._team.name]
        params = {part: x for part, x in own.params.items() if part != "extensions"}
        return {"params": params, "obs_stats": own.obs_stats}


def _read_opponent(source: Any) -> Any:
    if not isinstance(source, str):
        return source
    return pj.load_policy(source) if Path(source).is_file() else pj.load(source).policy("best")


def _pool_keys(state: TrainState) -> jax.Array:
    """Without the device's number, so that all devices keep the same pool."""
    return jax.random.split(
        jax.random.fold_in(jax.random.fold_in(state.key, state.iteration), 2**29)
    )
