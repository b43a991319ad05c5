"""The opponents in a game in turns: the policy itself, its past selves, or a fixed policy.

A *past self* is a copy of the policy's weights from an earlier iteration. The *pool* holds several
of those. A `Seat` is a game as one of its players meets it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import SETTINGS, Config, PyTree, UsageError
from purejaxppo.core.normalisers import Moments
from purejaxppo.core.state import TrainState
from purejaxppo.environments.games import Seat
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.trainer.policy import Policy, first_carry, has_spaces_of, network_params
from purejaxppo.trainer.teams import Team

# It is folded into the iteration's key, to give the pool of past selves keys of its own.
_POOL_STREAM = 2**29


class PolicyOpponent(NamedTuple):
    """An opponent that draws one of `policies` for each game.

    Attributes:
        policies: They must all have the same network.
        shares: The probability with which each is drawn.
        greedy: Take the deterministic action. By default it is sampled, so that games differ.
    """

    policies: Sequence[Policy]
    shares: Sequence[float]
    greedy: bool = False

    def begin(self, key: jax.Array) -> PyTree:
        """The opponent's memory for a new game: which policy plays, and that policy's carry."""
        carry = first_carry(self.policies[0])
        chosen = jax.random.choice(key, len(self.shares), p=jnp.array(self.shares))
        return chosen, carry

    def act(self, obs: PyTree, memory: PyTree, key: jax.Array) -> tuple[jax.Array, PyTree]:
        """The action for one observation, and the next memory."""
        chosen, carry = memory
        action_key = None if self.greedy else key
        # `chosen` is traced, so every policy acts, and one result is selected afterwards.
        results = [policy.act(obs, carry, action_key) for policy in self.policies]
        action, carry = jax.tree.map(partial(jax.lax.select_n, chosen), *results)
        return action, (chosen, carry)


class Opponents:
    """Chooses the opponents for training and evaluation, and keeps the pool of past selves.

    If the environment is no game in turns, each method returns what it is given.
    """

    def __init__(self, envs: VectorEnv, teams: Sequence[Team], config: Config) -> None:
        self._team = teams[0]  # a game in turns has one policy
        self._config = config
        is_game = isinstance(envs.env, Seat)
        if not is_game:
            _refuse_game_settings(config)
        self.plays_itself = is_game and config.self_play
        self._pool_size = config.opponent_pool if self.plays_itself and config.past_share else 0
        # This gives the policy for `Config.opponent`. `pj.Trainer` and the runner replace it by a
        # function that can load a path.
        self.read: Callable[[Any], Any] = _already_loaded

    def empty_pool(self, state: TrainState) -> PyTree:
        """The first value of `state.past_selves`: zeros [opponent_pool, ...] for each weight."""
        if not self._pool_size:
            return {}
        return jax.tree.map(
            lambda x: jnp.zeros((self._pool_size, *x.shape), x.dtype), self._weights(state)
        )

    def remember(self, state: TrainState) -> TrainState:
        """Perhaps add the present weights to the pool of past selves.

        Reservoir sampling keeps the pool a uniform sample of all iterations so far. A policy that
        meets only its recent selves can forget how to beat older ones (Bansal et al. 2018).
        """
        if not self._pool_size:
            return state
        store_key, _ = _pool_keys(state)
        drawn = jax.random.randint(store_key, (), 0, state.iteration + 1)
        slot = jnp.where(state.iteration < self._pool_size, state.iteration, drawn)
        # With mode="drop", a slot beyond the pool's end leaves the pool as it is.
        pool = jax.tree.map(
            lambda pool, weights: pool.at[slot].set(weights, mode="drop"),
            state.past_selves,
            self._weights(state),
        )
        return state.replace(past_selves=pool)

    def in_training(self, envs: VectorEnv, state: TrainState) -> VectorEnv:
        """`envs` with the opponents of one rollout: the present self, and one past self."""
        if not self.plays_itself:
            return self.fixed(envs)
        policies = [self._as_policy(self._weights(state))]
        shares = [1.0]
        if self._pool_size:
            num_filled = jnp.minimum(state.iteration + 1, self._pool_size)
            _, draw_key = _pool_keys(state)
            slot = jax.random.randint(draw_key, (), 0, num_filled)
            past_weights = jax.tree.map(lambda pool: pool[slot], state.past_selves)
            policies.append(self._as_policy(past_weights))
            shares = [1 - self._config.past_share, self._config.past_share]
        one_game = envs.env.against(PolicyOpponent(policies, shares))
        return envs.copies_of(one_game)

    def fixed(self, envs: VectorEnv) -> VectorEnv:
        """`envs` with the opponent that `Config.opponent` names."""
        if not isinstance(envs.env, Seat) or self._config.opponent == "random":
            return envs
        one_game = envs.env.against(PolicyOpponent([self.fixed_policy], [1.0]))
        return envs.copies_of(one_game)

    @cached_property
    def fixed_policy(self) -> Policy:
        """The policy that `Config.opponent` names.

        It is read on first use, so that a run's own policies open without its opponent's folder.
        """
        try:
            with jax.core.eval_context():
                policy = self.read(self._config.opponent)
        except UsageError as error:
            raise UsageError(f"Can't read the opponent: {error}") from error
        if not (isinstance(policy, Policy) and has_spaces_of(policy, self._team.model)):
            raise UsageError("The opponent wasn't trained on this game: it has other spaces.")
        return policy

    def _weights(self, state: TrainState) -> dict[str, PyTree]:
        """The policy's present `params` and `obs_stats`, which are what the pool stores."""
        learner_state = state.learners[self._team.name]
        params = network_params(learner_state.params)
        return {"params": params, "obs_stats": learner_state.obs_stats}

    def _as_policy(self, weights: dict[str, PyTree]) -> Policy:
        team = self._team
        return_stats = Moments.start()  # an opponent only acts, so it needs no scale for values
        return Policy(
            weights["params"], weights["obs_stats"], return_stats, team.model, team.agents
        )


def _refuse_game_settings(config: Config) -> None:
    """For an environment that is no game in turns: refuse any setting that only games use."""
    for name, setting in SETTINGS.items():
        if setting.is_for_games and getattr(config, name) != setting.default:
            raise UsageError(f"{name} is for games in turns, such as pgx/connect_four.")


def _already_loaded(opponent: Any) -> Any:
    """`opponent` itself, if it is a policy. A path is refused, since this can't read files."""
    if isinstance(opponent, str):
        raise UsageError(f"this trainer can't load {opponent}. Use pj.Trainer, or give a policy.")
    return opponent


def _pool_keys(state: TrainState) -> jax.Array:
    """Two keys: to store a past self, and to draw one. All devices get the same keys."""
    key = jax.random.fold_in(state.key, state.iteration)
    return jax.random.split(jax.random.fold_in(key, _POOL_STREAM))
