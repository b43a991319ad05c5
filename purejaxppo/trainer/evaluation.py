"""Playing whole episodes without learning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config.types import PyTree
from purejaxppo.environments import episodes
from purejaxppo.environments.episodes import Episodes
from purejaxppo.environments.vector import VectorEnv
from purejaxppo.kernels.batching import in_any_member
from purejaxppo.ppo.learner import forward
from purejaxppo.ppo.state import LearnerState
from purejaxppo.trainer import guards
from purejaxppo.trainer.policy_groups import PolicyGroup

# An environment without a time limit may never end, and a compiled loop can't be interrupted.
LONGEST_EPISODE = 100_000


class _Progress(NamedTuple):
    step: jax.Array | int
    under_way: Episodes
    carries: dict[str, PyTree]
    playing: jax.Array  # still in its first episode
    returns: dict[str, jax.Array]


@dataclass(frozen=True)
class Player:
    """Trained policies in their environments, for evaluation and for videos."""

    envs: VectorEnv
    groups: Mapping[str, PolicyGroup]
    greedy: bool

    def begin(self, key: jax.Array, params: PyTree, count: int) -> tuple[Episodes, PyTree]:
        """`count` new episodes, and each policy's memory for them."""
        carries = {
            name: group.model.blank_carry(count * len(group.agents))
            for name, group in self.groups.items()
        }
        return episodes.begin(self.envs, key, params, count), carries

    def step(
        self,
        learners: dict[str, LearnerState],
        under_way: Episodes,
        carries: dict[str, PyTree],
        key: jax.Array,
        params: PyTree,
    ) -> tuple[Episodes, dict[str, PyTree], jax.Array]:
        """Act and step, without restarting. Also returns where the step was broken."""
        keys, carries = jax.random.split(key, 2 + len(self.groups)), dict(carries)
        actions: dict[str, PyTree] = {}
        for (name, group), own_key in zip(self.groups.items(), keys[2:], strict=True):
            obs, own = group.observe(under_way.obs, under_way.steps == 0), learners[name]
            carries[name], distribution, *_ = forward(
                group.model, own.params, own.obs_stats, carries[name], obs
            )
            space = group.model.actions
            noise = space.noise(own_key, obs.first.shape)
            action = distribution.mode() if self.greedy else distribution.sample(noise)
            actions |= group.from_rows(space.clip(action))
        stepped, outcomes = episodes.step(
            self.envs, under_way, actions, keys[0], params, guards.step_guard()
        )
        return stepped, carries, outcomes[self.envs.agents[0]].broken

    def returns(
        self, learners: dict[str, LearnerState], params: PyTree, key: jax.Array, count: int
    ) -> dict[str, jax.Array]:
        """Each agent's raw return [count] from one episode in each of `count` new environments.

        Taking each environment's first episode, not the first to end, favours no length.
        An episode with a broken step returns NaN.
        """
        reset_key, play_key = jax.random.split(key)
        limit = self.envs.time_limit(params)
        first, carries = self.begin(reset_key, params, count)

        def is_unfinished(loop: _Progress) -> jax.Array:
            in_time = loop.step < (LONGEST_EPISODE if limit is None else limit)
            return in_any_member((loop.playing & in_time).any())

        def play_step(loop: _Progress) -> _Progress:
            key = jax.random.fold_in(play_key, loop.step)
            stepped, carries, broken = self.step(
                learners, loop.under_way, loop.carries, key, params
            )
            returns = jax.tree.map(
                lambda new, old: jnp.where(loop.playing, guards.mark(new, broken), old),
                stepped.returns,
                loop.returns,
            )
            # No later episode counts, so each replays its first start, which costs no reset.
            restarted = episodes.restart(self.envs, stepped, lambda: (first.env_state, first.obs))
            playing = loop.playing & ~episodes.has_ended(stepped)
            return _Progress(loop.step + 1, restarted, carries, playing, returns)

        start = _Progress(0, first, carries, jnp.ones(count, bool), first.returns)
        end = jax.lax.while_loop(is_unfinished, play_step, start)
        self.envs.release(end.under_way.env_state)
        return end.returns
