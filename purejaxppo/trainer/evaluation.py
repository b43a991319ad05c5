"""Playing whole episodes without learning.

A *carry* is a policy's recurrent memory. `under_way` is the state of the episodes that are being
played. A step is *broken* if it gave a NaN or an infinity.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.core.learner import forward
from purejaxppo.core.state import LearnerState
from purejaxppo.environments import episodes
from purejaxppo.environments.episodes import Episodes, Outcome
from purejaxppo.environments.info import metric_names
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.kernels.batching import any_row
from purejaxppo.kernels.rows import over_rows
from purejaxppo.trainer import guards
from purejaxppo.trainer.teams import Team
from purejaxppo.trainer.wrapped_envs import wrapped

# An environment without a time limit may never end, and a compiled loop can't be interrupted.
LONGEST_EPISODE = 100_000


class Scores(NamedTuple):
    """The results of an evaluation. Each array is [episodes]."""

    returns: dict[str, jax.Array]  # raw, by agent
    info: dict[str, jax.Array]  # `info/NAME` and `info/NAME/sum`, as means over the agents
    is_cut: jax.Array  # whether the limit on an evaluation's steps stopped it before its end


class _Loop(NamedTuple):
    """The state of the loop in `Player.scores`."""

    step: jax.Array | int
    under_way: Episodes
    carries: dict[str, PyTree]
    playing: jax.Array  # whether each environment is still in its first episode
    scores: tuple[dict[str, jax.Array], dict[str, jax.Array]]  # the returns, and the `info` metrics


@dataclass(frozen=True)
class Player:
    """Trained policies in their environments, for evaluation and for videos."""

    envs: VectorEnv
    teams: Mapping[str, Team]
    greedy: bool

    @cached_property
    def wrapped_envs(self) -> VectorEnv:
        """The environments, with the wrappers that the policies were trained in."""
        return wrapped(self.envs, self.teams)

    def begin(
        self, key: jax.Array, env_params: PyTree, count: int, levels: jax.Array | None = None
    ) -> tuple[Episodes, PyTree]:
        """`count` new episodes, and each policy's memory for them."""
        carries = {}
        for name, team in self.teams.items():
            carries[name] = team.model.blank_carry(count * len(team.agents))
        return episodes.begin(self.wrapped_envs, key, env_params, count, levels=levels), carries

    def step(
        self,
        learners: dict[str, LearnerState],
        under_way: Episodes,
        carries: dict[str, PyTree],
        key: jax.Array,
        env_params: PyTree,
    ) -> tuple[Episodes, dict[str, PyTree], dict[str, Outcome]]:
        """Act and step once, without restarting the episodes that end.

        Returns:
            The episodes after the step, each policy's next memory, and each agent's outcome.
        """
        actions, carries = self.act(learners, under_way, carries, key)
        stepped, outcomes = self.step_envs(under_way, actions, key, env_params)
        return stepped, carries, outcomes

    def act(
        self,
        learners: dict[str, LearnerState],
        under_way: Episodes,
        carries: dict[str, PyTree],
        key: jax.Array,
    ) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        """The first half of `step`: the actions by agent, and each policy's next memory."""
        policy_keys = jax.random.split(key, 2 + len(self.teams))[2:]
        actions: dict[str, PyTree] = {}
        next_carries = dict(carries)
        for (name, team), policy_key in zip(self.teams.items(), policy_keys, strict=True):
            obs = team.observe(under_way.obs, under_way.steps == 0)
            state = learners[name]
            outputs = forward(team.model, state.params, state.obs_stats, carries[name], obs)
            next_carries[name] = outputs.carry

            action_space = team.model.actions
            noise = action_space.noise(policy_key, obs.first.shape)
            if self.greedy:
                action = outputs.distribution.mode()
            else:
                action = outputs.distribution.sample(noise)
            actions |= team.from_rows(action_space.clip(guards.zero_nonfinite(action)))
        return actions, next_carries

    def step_envs(
        self, under_way: Episodes, actions: dict[str, PyTree], key: jax.Array, env_params: PyTree
    ) -> tuple[Episodes, dict[str, Outcome]]:
        """The second half of `step`: apply the actions. It takes the same `key` as `act`."""
        key = jax.random.split(key, 2 + len(self.teams))[0]
        guard = guards.step_guard()
        return episodes.step(self.wrapped_envs, under_way, actions, key, env_params, guard)

    def scores(
        self,
        learners: dict[str, LearnerState],
        env_params: PyTree,
        key: jax.Array,
        count: int,
        max_steps: int | None = None,
        levels: jax.Array | None = None,
    ) -> Scores:
        """Play one episode in each of `count` new environments.

        Each environment's first episode counts. Taking the first `count` episodes to end would
        favour short ones.

        Args:
            learners: Each policy's `params` and `obs_stats`, by its name.
            env_params: The environment's parameters.
            key: Decides the episodes, and the actions if they are sampled.
            count: The number of episodes.
            max_steps: Stop each episode after so many steps.
            levels: The seeds of the episodes' `reset`, [count]. Without them, `key` gives those.

        Returns:
            The scores. Those of an episode with a broken step are NaN, and so are all if a weight
            isn't finite.
        """
        envs = self.wrapped_envs
        reset_key, play_key = jax.random.split(key)
        limit = envs.time_limit(env_params)
        if max_steps or limit is None:  # an episode still ends at the environment's own limit
            limit = max_steps or LONGEST_EPISODE
        first, carries = self.begin(reset_key, env_params, count, levels)

        def is_unfinished(loop: _Loop) -> jax.Array:
            return any_row(loop.playing & (loop.step < limit))

        def play_step(loop: _Loop) -> _Loop:
            key = jax.random.fold_in(play_key, loop.step)
            stepped, carries, outcomes = self.step(
                learners, loop.under_way, loop.carries, key, env_params
            )
            is_broken = outcomes[envs.agents[0]].broken

            def update_while_playing(new: jax.Array, old: jax.Array) -> jax.Array:
                """The `new` score in an environment's first episode, and the `old` one later."""
                return jnp.where(loop.playing, guards.nan_where(is_broken, new), old)

            new_scores = (stepped.returns, episodes.info_metrics(stepped, outcomes, envs.agents))
            scores = jax.tree.map(update_while_playing, new_scores, loop.scores)
            # No later episode counts, so each begins from the first start, which saves a reset.
            restarted = episodes.restart(envs, stepped, lambda: (first.env_state, first.obs))
            playing = loop.playing & ~episodes.has_ended(stepped)
            return _Loop(loop.step + 1, restarted, carries, playing, scores)

        info = dict.fromkeys(metric_names(first.info_sums), jnp.zeros(count, jnp.float32))
        start = _Loop(0, first, carries, jnp.ones(count, bool), (first.returns, info))

        def play_to_the_end() -> tuple[PyTree, jax.Array]:
            end = jax.lax.while_loop(is_unfinished, play_step, start)
            envs.release(end.under_way.env_state)
            return end.scores, end.playing

        scores, is_cut = over_rows("evaluation", play_to_the_end, envs.kernel_rows(first))
        weights_are_finite = guards.are_finite([state.params for state in learners.values()])
        returns, info = jax.tree.map(lambda x: guards.nan_where(~weights_are_finite, x), scores)
        return Scores(returns, info, is_cut)
