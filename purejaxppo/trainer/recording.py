"""A policy's episodes as data. They are played as evaluation plays them, but a step at a time."""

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
from purejaxppo.kernels.target import for_each_platform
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
    """The episodes that `Trainer.play` scores, when it is given the same arguments."""
    if envs.is_multi_agent:
        raise UsageError(
            f"Episodes are recorded for one agent, but this run has {', '.join(envs.agents)}. "
            "Step the environment yourself, with run.policy().act."
        )
    if not envs.on_host:
        if max_steps is None and envs.time_limit(params) is None:
            max_steps = evaluation.LONGEST_EPISODE
        player = Player(trainer.opponents.fixed(envs), trainer.teams, greedy)
        return _recorder(trainer, player, state.learners, params, count, max_steps)(key)

    if max_steps is None and not envs.env.has_time_limit:
        max_steps = host_evaluation.LONGEST_EPISODE
    rounds, width = host_evaluation.rounds_and_width(envs, count, trainer.config.num_envs)
    player = Player(Round(envs, Watcher()), trainer.teams, greedy)
    record = _recorder(trainer, player, state.learners, params, width, max_steps)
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

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        with_kernels = trainer.choosing_kernels()(function)
        return jax.jit(for_each_platform(with_kernels, calls_host=player.envs.on_host))

    begin = compiled(partial(player.begin, count=count))
    play_step = compiled(partial(_play_step, player))

    def record(key: jax.Array) -> list[Episode]:
        reset_key, play_key = jax.random.split(key)
        first, carries = begin(reset_key, params)
        under_way, playing = first, np.arange(count)
        steps: list[Episode] = []
        players = []  # at each step, the environments that were still in their first episode
        while len(playing) > 0 and len(steps) < (max_steps or math.inf):
            step_key = jax.random.fold_in(play_key, len(steps))
            under_way, carries, step, is_broken = play_step(
                learners, params, first, under_way, carries, step_key
            )
            if np.asarray(is_broken)[playing].any():
                raise UsageError(
                    f"The environment or the policy gave NaN or infinity by step {len(steps) + 1}."
                )
            step = _rows(jax.device_get(step), playing)
            steps.append(step)
            players.append(playing)
            playing = playing[~(step["terminated"] | step["truncated"])]

        steps[-1]["truncated"] = ~steps[-1]["terminated"]  # for those that `max_steps` stopped
        table = jax.tree.map(lambda *x: np.concatenate(x), *steps)
        table["info"] = player.envs.renamed(table["info"])
        environments = np.concatenate(players)
        return [_rows(table, np.flatnonzero(environments == row)) for row in range(count)]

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
    """What to go on from, the step's record [environments, ...], and where it is broken."""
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


def _rows(tree: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x[rows], tree)
