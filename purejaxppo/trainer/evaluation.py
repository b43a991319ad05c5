"""Playing whole episodes without learning."""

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
    """Arrays [episodes]."""

    returns: dict[str, jax.Array]  # raw, by agent
    info: dict[str, jax.Array]  # `info/NAME` and `info/NAME/sum`, as means over the agents
    is_cut: jax.Array  # by the limit on an evaluation's steps, before it had ended


class _Progress(NamedTuple):
    step: jax.Array | int
    under_way: Episodes
    carries: dict[str, PyTree]
    playing: jax.Array  # still in its first episode
    scores: tuple[dict[str, jax.Array], dict[str, jax.Array]]


@dataclass(frozen=True)
class Player:
    """Trained policies in their environments, for evaluation and for videos."""

    envs: VectorEnv
    teams: Mapping[str, Team]
    greedy: bool

    @cached_property
    def wrapped_envs(self) -> VectorEnv:
        """With the wrappers that the policies were trained in."""
        return wrapped(self.envs, self.teams)

    def begin(
        self, key: jax.Array, params: PyTree, count: int, levels: jax.Array | None = None
    ) -> tuple[Episodes, PyTree]:
        """`count` new episodes, and each policy's memory for them."""
        carries = {
            name: team.model.blank_carry(count * len(team.agents))
            for name, team in self.teams.items()
        }
        return episodes.begin(self.wrapped_envs, key, params, count, levels=levels), carries

    def step(
        self,
        learners: dict[str, LearnerState],
        under_way: Episodes,
        carries: dict[str, PyTree],
        key: jax.Array,
        params: PyTree,
    ) -> tuple[Episodes, dict[str, PyTree], dict[str, Outcome]]:
        """Act and step, without restarting. Also returns each agent's outcome."""
        actions, carries = self.act(learners, under_way, carries, key)
        stepped, outcomes = self.step_envs(under_way, actions, key, params)
        return stepped, carries, outcomes

    def act(
        self,
        learners: dict[str, LearnerState],
        under_way: Episodes,
        carries: dict[str, PyTree],
        key: jax.Array,
    ) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
        """The first half of `step`: the actions by agent, and each policy's next memory."""
        keys, carries = jax.random.split(key, 2 + len(self.teams)), dict(carries)
        actions: dict[str, PyTree] = {}
        for (name, team), own_key in zip(self.teams.items(), keys[2:], strict=True):
            obs, own = team.observe(under_way.obs, under_way.steps == 0), learners[name]
            carries[name], distribution, *_ = forward(
                team.model, own.params, own.obs_stats, carries[name], obs
            )
            space = team.model.actions
            noise = space.noise(own_key, obs.first.shape)
            action = distribution.mode() if self.greedy else distribution.sample(noise)
            actions |= team.from_rows(space.clip(guards.made_finite(action)))
        return actions, carries

    def step_envs(
        self, under_way: Episodes, actions: dict[str, PyTree], key: jax.Array, params: PyTree
    ) -> tuple[Episodes, dict[str, Outcome]]:
        """The second half of `step`. It takes the same key, and uses another part of it."""
        key = jax.random.split(key, 2 + len(self.teams))[0]
        guard = guards.step_guard()
        return episodes.step(self.wrapped_envs, under_way, actions, key, params, guard)

    def scores(
        self,
        learners: dict[str, LearnerState],
        params: PyTree,
        key: jax.Array,
        count: int,
        max_steps: int | None = None,
        levels: jax.Array | None = None,
    ) -> Scores:
        """From one episode in each of `count` new environments, or its first `max_steps`.

        Taking each environment's first episode, not the first to end, favours no length.
        An episode with a broken step returns NaN, and so do all if a parameter isn't finite.
        """
        envs, (reset_key, play_key) = self.wrapped_envs, jax.random.split(key)
        limit = envs.time_limit(params)
        if max_steps or limit is None:  # an episode still ends at the environment's own limit
            limit = max_steps or LONGEST_EPISODE
        first, carries = self.begin(reset_key, params, count, levels)

        def is_unfinished(loop: _Progress) -> jax.Array:
            return any_row(loop.playing & (loop.step < limit))

        def play_step(loop: _Progress) -> _Progress:
            key = jax.random.fold_in(play_key, loop.step)
            stepped, carries, outcomes = self.step(
                learners, loop.under_way, loop.carries, key, params
            )
            agents = envs.agents
            scores = jax.tree.map(
                lambda new, old: jnp.where(
                    loop.playing, guards.mark(new, outcomes[agents[0]].broken), old
                ),
                (stepped.returns, episodes.info_metrics(stepped, outcomes, agents)),
                loop.scores,
            )
            # No later episode counts, so each replays its first start, which costs no reset.
            restarted = episodes.restart(envs, stepped, lambda: (first.env_state, first.obs))
            playing = loop.playing & ~episodes.has_ended(stepped)
            return _Progress(loop.step + 1, restarted, carries, playing, scores)

        info = dict.fromkeys(metric_names(first.info_sums), jnp.zeros(count, jnp.float32))
        start = _Progress(0, first, carries, jnp.ones(count, bool), (first.returns, info))

        def play_to_the_end() -> tuple[PyTree, jax.Array]:
            end = jax.lax.while_loop(is_unfinished, play_step, start)
            envs.release(end.under_way.env_state)
            return end.scores, end.playing

        scores, is_cut = over_rows("evaluation", play_to_the_end, envs.kernel_rows(first))
        is_sound = guards.are_finite([own.params for own in learners.values()])
        returns, info = jax.tree.map(lambda x: guards.mark(x, ~is_sound), scores)
        return Scores(returns, info, is_cut)
