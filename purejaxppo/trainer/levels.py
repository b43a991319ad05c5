"""Extensions that choose what is played next. A *level* is the seed of an episode's `reset`."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp

from purejaxppo.config import Config, Hyper, PyTree, UsageError
from purejaxppo.core import Context, Learner
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.trainer.evaluation import Player
from purejaxppo.trainer.extension_state import ExtensionId, States
from purejaxppo.trainer.extensions import Reports
from purejaxppo.trainer.teams import Team

# It is folded into a key, to give the levels other keys than the rollout's and the updates'.
_LEVELS_STREAM = 2**28


class LevelChoice:
    """Calls the extensions that have the method `choose_levels`.

    Without such an extension there are no levels, and each `reset` gets an ordinary key.
    """

    def __init__(
        self,
        envs: VectorEnv,
        teams: Mapping[str, Team],
        config: Config,
        duplicates: Mapping[ExtensionId, ExtensionId],
    ) -> None:
        self._teams = teams
        self._config = config
        self._choosers: list[ExtensionId] = []
        for policy, team in teams.items():
            for name in team.extensions.with_method("choose_levels"):
                if (policy, name) not in duplicates:
                    _check_can_choose(name, envs, config)
                    self._choosers.append((policy, name))

    def first(self, key: jax.Array) -> jax.Array | None:
        """The levels of the run's first episodes, [envs]."""
        if not self._choosers:
            return None
        return _random_levels(key, (self._config.num_envs,))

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
        """Draw random levels for a rollout in `count` environments, and let extensions change them.

        Returns:
            Each policy's next state, the levels [steps, envs], and each policy's metrics. If an
            episode ends at a step, the level there is the one that its environment begins next.
        """
        reports: dict[str, Reports] = {policy: {} for policy in self._teams}
        if not self._choosers:
            return states, None, reports

        levels = _random_levels(key, (self._config.rollout_steps, count))
        play = partial(_play, Player(envs, self._teams, greedy=False), states, params)
        new_states = dict(states)
        for number, (policy, name) in enumerate(self._choosers, 1):
            learner = learners[policy]
            state = new_states[policy]
            chooser_key = jax.random.fold_in(key, _LEVELS_STREAM + number)
            progress = jnp.asarray(learner.progress)
            context = Context(chooser_key, hypers[policy], progress, {}, learner, state, play)
            extensions = self._teams[policy].extensions
            state, levels, report = extensions.choose_levels(name, state, levels, context)
            new_states[policy] = state
            reports[policy] |= report
        return new_states, levels, reports


def _check_can_choose(name: str, envs: VectorEnv, config: Config) -> None:
    """Refuse the extension `name` where it couldn't choose the seeds of `reset`."""
    if envs.on_host:
        raise UsageError(
            f"{name} chooses the keys of reset, so it needs a JAX environment. "
            "Simulators on the host draw their own starts."
        )
    if config.reset_pool:
        raise UsageError(f"{name} and reset_pool both choose the starts. Drop one.")


def _random_levels(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.bits(jax.random.fold_in(key, _LEVELS_STREAM), shape, jnp.uint32)


def _play(
    player: Player, states: States, params: PyTree, levels: jax.Array, key: jax.Array
) -> dict[str, jax.Array]:
    """For `context.play`: the return and the `info` metrics of one episode in each level."""
    scores = player.scores(states, params, key, len(levels), levels=levels.astype(jnp.uint32))
    return {"episode_return": jnp.asarray(sum(scores.returns.values()))} | scores.info
