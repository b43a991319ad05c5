"""`learner.simulator`: an iteration's environments, in the hands of its algorithm."""

from typing import Any

import jax

from purejaxppo.config import PyTree
from purejaxppo.core.rollout import Decision, rollout_keys
from purejaxppo.core.simulator import Transition
from purejaxppo.trainer.training_envs import Randomness, ScoredEpisodes, TeamEnvs


class TeamSimulator:
    """For a run of one policy, in a JAX environment. `key` and `actions` are the rollout's."""

    def __init__(
        self, envs: TeamEnvs, policy: str, start: ScoredEpisodes, key: jax.Array, actions: PyTree
    ) -> None:
        self._envs, self._policy, self._key, self._actions = envs, policy, key, actions
        self.start = start

    def states(self) -> ScoredEpisodes:
        def step(state: ScoredEpisodes, taken: Any) -> tuple[ScoredEpisodes, ScoredEpisodes]:
            return self._step(state, *taken)[0], state

        _, env_keys = rollout_keys(self._key, 1, self._envs.rollout_steps)
        return jax.lax.scan(step, self.start, (self._actions, self._envs.draw(env_keys)))[1]

    def observe(self, state: ScoredEpisodes) -> PyTree:
        return self._envs.observe(state)[self._policy].own

    def step(
        self, state: ScoredEpisodes, action: PyTree, key: jax.Array
    ) -> tuple[ScoredEpisodes, Transition]:
        randomness = self._envs.draw(jax.random.split(key)[None])
        return self._step(state, action, jax.tree.map(lambda x: x[0], randomness))

    def _step(
        self, state: ScoredEpisodes, action: PyTree, randomness: Randomness
    ) -> tuple[ScoredEpisodes, Transition]:
        obs = self._envs.observe(state)[self._policy]
        decision = Decision(obs, None, None, None, action, None)
        state, feedback = self._envs.step(state, {self._policy: decision}, randomness)
        own = feedback[self._policy]
        return state, Transition(
            obs.own, action, own.reward, own.next_obs.own, own.terminated, own.valid, own.truncated
        )
