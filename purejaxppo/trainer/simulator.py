"""`learner.simulator`, through which an algorithm can step the environments by itself."""

from typing import Any

import jax

from purejaxppo.config import PyTree
from purejaxppo.core.rollout import Decision, rollout_keys
from purejaxppo.core.simulator import Transition
from purejaxppo.trainer.training_envs import Randomness, ScoredEpisodes, TeamEnvs


class TeamSimulator:
    """Lets an algorithm step the training environments, in a run that has one policy.

    Args:
        envs: The environments of this iteration.
        policy: The policy's name.
        start: Their state before the rollout.
        key: The rollout's key.
        actions: The rollout's actions, [steps, rows, ...].
    """

    def __init__(
        self, envs: TeamEnvs, policy: str, start: ScoredEpisodes, key: jax.Array, actions: PyTree
    ) -> None:
        self._envs = envs
        self._policy = policy
        self._key = key
        self._actions = actions
        self.start = start

    def states(self) -> ScoredEpisodes:
        """Play the rollout again, and return the state before each step, stacked [steps, ...]."""

        def replay(state: ScoredEpisodes, step: Any) -> tuple[ScoredEpisodes, ScoredEpisodes]:
            action, randomness = step
            next_state, _ = self._step(state, action, randomness)
            return next_state, state

        _, env_keys = rollout_keys(self._key, 1, self._envs.rollout_steps)
        _, states = jax.lax.scan(replay, self.start, (self._actions, self._envs.draw(env_keys)))
        return states

    def observe(self, state: ScoredEpisodes) -> PyTree:
        return self._envs.observe(state)[self._policy].own

    def step(
        self, state: ScoredEpisodes, action: PyTree, key: jax.Array
    ) -> tuple[ScoredEpisodes, Transition]:
        # `draw` is for a whole rollout, so this draws a rollout of one step.
        randomness = self._envs.draw(jax.random.split(key)[None])
        return self._step(state, action, jax.tree.map(lambda x: x[0], randomness))

    def _step(
        self, state: ScoredEpisodes, action: PyTree, randomness: Randomness
    ) -> tuple[ScoredEpisodes, Transition]:
        """Step every environment with `action`. Returns the next state and the `Transition`."""
        obs = self._envs.observe(state)[self._policy]
        # Of a decision, the environments read only the observation and the action.
        decision = Decision(obs, None, None, None, action, None)
        state, by_policy = self._envs.step(state, {self._policy: decision}, randomness)
        feedback = by_policy[self._policy]
        transition = Transition(
            obs=obs.own,
            action=action,
            reward=feedback.reward,
            next_obs=feedback.next_obs.own,
            terminated=feedback.terminated,
            valid=feedback.valid,
            truncated=feedback.truncated,
        )
        return state, transition
