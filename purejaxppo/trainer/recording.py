"""A policy's episodes as data. They are played as evaluation plays them, but a step at a time.

A *carry* is a policy's recurrent memory. `under_way` is the state of the episodes that are being
played.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from purejaxppo.config import PyTree, UsageError
from purejaxppo.core.episode_files import Episode
from purejaxppo.core.state import TrainState
from purejaxppo.environments import episodes
from purejaxppo.environments.episodes import Episodes
from purejaxppo.environments.host.callback import own_errors
from purejaxppo.environments.host.vector import Round, Watcher
from purejaxppo.environments.vector import SOLE_AGENT
from purejaxppo.trainer import evaluation, host_evaluation
from purejaxppo.trainer.evaluation import Player
from purejaxppo.trainer.trainer import Trainer


@own_errors()
def record_episodes(
    trainer: Trainer,
    envs: Any,
    state: TrainState,
    params: PyTree,
    key: jax.Array,
    count: int,
    greedy: bool,
    max_steps: int | None,
) -> list[Episode]:
    """Play `count` episodes as `Trainer.play` does, and return each as a dict of arrays."""
    if envs.is_multi_agent:
        raise UsageError(
            f"Episodes are recorded for one agent, but this run has {', '.join(envs.agents)}. "
            "Step the environment yourself, with run.policy().act."
        )
    record = _record_on_host if envs.on_host else _record_in_jax
    return record(trainer, envs, state.learners, params, key, count, greedy, max_steps)


def _record_in_jax(
    trainer: Trainer,
    envs: Any,
    learners: PyTree,
    params: PyTree,
    key: jax.Array,
    count: int,
    greedy: bool,
    max_steps: int | None,
) -> list[Episode]:
    """Play all episodes at once, as `Player.scores` does."""
    if max_steps is None and envs.time_limit(params) is None:
        max_steps = evaluation.LONGEST_EPISODE
    player = Player(trainer.opponents.fixed(envs), trainer.teams, greedy)
    record = _recorder(trainer, player, learners, params, count, max_steps)
    return record(key)


def _record_on_host(
    trainer: Trainer,
    envs: Any,
    learners: PyTree,
    params: PyTree,
    key: jax.Array,
    count: int,
    greedy: bool,
    max_steps: int | None,
) -> list[Episode]:
    """Play the episodes in several rounds, since the host has only so many simulators."""
    if max_steps is None and not envs.env.has_time_limit:
        max_steps = host_evaluation.LONGEST_EPISODE
    rounds, per_round = host_evaluation.rounds_and_width(envs, count, trainer.config.num_envs)
    player = Player(Round(envs, Watcher()), trainer.teams, greedy)
    record = _recorder(trainer, player, learners, params, per_round, max_steps)
    recorded = []
    for number in range(rounds):
        try:
            recorded += record(jax.random.fold_in(key, number))
        finally:
            envs.pool.end_playing()
    return recorded[:count]


def _recorder(
    trainer: Trainer,
    player: Player,
    learners: PyTree,
    params: PyTree,
    count: int,
    max_steps: int | None,
) -> Callable[[jax.Array], list[Episode]]:
    """A function from a key to the first episode of each of `count` new environments."""
    begin = jax.jit(trainer.with_kernels(partial(player.begin, count=count), player.envs))
    play_step = jax.jit(trainer.with_kernels(partial(_play_step, player), player.envs))

    def record(key: jax.Array) -> list[Episode]:
        reset_key, play_key = jax.random.split(key)
        first, carries = begin(reset_key, params)
        under_way = first
        playing = np.arange(count)  # the environments that are still in their first episode
        steps: list[Episode] = []
        playing_at_step = []
        while len(playing) > 0 and len(steps) < (max_steps or math.inf):
            step_key = jax.random.fold_in(play_key, len(steps))
            under_way, carries, step, is_broken = play_step(
                learners, params, first, under_way, carries, step_key
            )
            if np.asarray(is_broken)[playing].any():
                raise UsageError(
                    f"The environment or the policy gave NaN or infinity by step {len(steps) + 1}."
                )
            step = _take_rows(jax.device_get(step), playing)
            steps.append(step)
            playing_at_step.append(playing)
            playing = playing[~(step["terminated"] | step["truncated"])]

        steps[-1]["truncated"] = ~steps[-1]["terminated"]  # for those that `max_steps` stopped
        all_steps = jax.tree.map(lambda *arrays: np.concatenate(arrays), *steps)
        all_steps["info"] = player.envs.renamed(all_steps["info"])
        env_of_step = np.concatenate(playing_at_step)
        return [_take_rows(all_steps, np.flatnonzero(env_of_step == env)) for env in range(count)]

    return record


def _play_step(
    player: Player,
    learners: PyTree,
    params: PyTree,
    first: Episodes,
    under_way: Episodes,
    carries: PyTree,
    key: jax.Array,
) -> tuple[Episodes, PyTree, Episode, jax.Array]:
    """Play one step in each environment.

    Returns:
        The next episodes and carries, the step's record [envs, ...], and whether the step gave a
        NaN or an infinity [envs].
    """
    envs = player.wrapped_envs
    actions, carries = player.act(learners, under_way, carries, key)
    stepped, outcomes = player.step_envs(under_way, actions, key, params)
    outcome = outcomes[SOLE_AGENT]

    def without_history(moment: Episodes) -> PyTree:
        _, obs = envs.unwrapped(moment.env_state, moment.obs)
        return obs[SOLE_AGENT]

    step = {
        "obs": without_history(under_way),
        "action": actions[SOLE_AGENT],
        "reward": outcome.reward,
        "next_obs": without_history(stepped),
        "terminated": outcome.terminated,
        "truncated": outcome.truncated,
        "info": outcome.info,
    }
    restarted = episodes.restart(envs, stepped, lambda: (first.env_state, first.obs))
    return restarted, carries, step, outcome.broken


def _take_rows(tree: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)
