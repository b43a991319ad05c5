"""Extensions that choose what is played next. A *level* is the seed of an episode's `reset`."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, Hyper, PyTree, UsageError
from purejaxppo.core import Context, Learner
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.trainer.evaluation import Player
from purejaxppo.trainer.extensions import Owned, Reports, States
from purejaxppo.trainer.teams import Team

_STREAM = 2**28  # of keys, apart from the rollout's and the updates'


class LevelChoice:
    """Without such an extension there are no levels, and each `reset` gets an ordinary key."""

    def __init__(
        self,
        envs: VectorEnv,
        teams: Mapping[str, Team],
        config: Config,
        sharing: Mapping[Owned, Owned],
    ) -> None:
        self._teams, self._config = teams, config
        self._choosers = [
            (policy, name)
            for policy, team in teams.items()
            for name in team.extensions.having("choose_levels")
            if (policy, name) not in sharing
        ]
        for _, name in self._choosers:
            if envs.on_host:
                raise UsageError(
                    f"{name} chooses the keys of reset, so it needs a JAX environment. "
                    "Simulators on the host draw their own starts."
                )
            if config.reset_pool:
                raise UsageError(f"{name} and reset_pool both choose the starts. Drop one.")

    def first(self, key: jax.Array) -> jax.Array | None:
        return _new_levels(key, (self._config.num_envs,)) if self._choosers else None

    def choose(
        self,
        envs: VectorEnv,
        params: PyTree,
        learners: Mapping[str, Learner],
        states: States,
        hypers: Mapping[str, Hyper],
        key: jax.Array,
        count: int,
    ) -> tuple[States, jax.Array | None, dict[str, Reports]]:
        """Levels [steps, envs]: what each environment begins if its episode ends there."""
        states, reports = dict(states), {policy: Reports() for policy in self._teams}
        if not self._choosers:
            return states, None, reports
        levels = _new_levels(key, (self._config.rollout_steps, count))
        play = partial(_play, Player(envs, self._teams, greedy=False), dict(states), params)
        for i, (policy, name) in enumerate(self._choosers, 1):
            learner, own_key = learners[policy], jax.random.fold_in(key, _STREAM + i)
            progress = jnp.asarray(learner.progress)
            context = Context(own_key, hypers[policy], progress, {}, learner, states[policy], play)
            states[policy], levels, own = self._teams[policy].extensions.choose_levels(
                name, states[policy], levels, context
            )
            reports[policy] |= own
        return states, levels, reports


def _new_levels(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.bits(jax.random.fold_in(key, _STREAM), shape, jnp.uint32)


def _play(
    player: Player, states: States, params: PyTree, levels: jax.Array, key: jax.Array
) -> dict[str, jax.Array]:
    scores = player.scores(states, params, key, len(levels), levels=levels.astype(jnp.uint32))
    return {"episode_return": jnp.asarray(sum(scores.returns.values()))} | scores.info
