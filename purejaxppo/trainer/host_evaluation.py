"""Evaluation in simulators on the host.

It opens no more simulators than training has, and so plays its episodes in several rounds.
"""

import dataclasses
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from purejaxppo.config import PyTree
from purejaxppo.environments.host.vector import Round, Watcher
from purejaxppo.trainer.evaluation import Player, Scores

# Without a time limit, a poor policy may never end an episode, and each step here is slow.
LONGEST_EPISODE = 10_000
_QUIET_SECONDS = 1  # before the progress bar appears
_BAR_FORMAT = "evaluating: {n} of {total} episodes |{bar}| {desc}"


def scores_in_rounds(
    player: Player,
    learners: PyTree,
    params: PyTree,
    key: jax.Array,
    *,
    count: int,
    max_steps: int | None,
    simulators: int,
) -> Scores:
    """Score `count` episodes, on at most `simulators` simulators that each play one in a round."""
    envs: Any = player.envs
    rounds, width = rounds_and_width(envs, count, simulators)
    if not max_steps and not envs.env.has_time_limit:
        max_steps = LONGEST_EPISODE
    bar = _ProgressBar(envs, rounds * width)
    # This number depends on the weights, so under `vmap` there is one for each member. From it
    # the host learns how many members need simulators, even if they all share one key.
    weights = [leaf for leaf in jax.tree.leaves(learners) if leaf.size > 0]
    member_marker = sum(leaf.ravel()[0].astype(jnp.float32) for leaf in weights)

    def play_round(number: jax.Array) -> Scores:
        round_player = dataclasses.replace(
            player, envs=Round(envs, bar, number, rounds, member_marker)
        )
        round_key = jax.random.fold_in(key, number)
        return round_player.scores(learners, params, round_key, width, max_steps)

    by_round = jax.lax.map(play_round, jnp.arange(rounds))  # [rounds, width]
    return jax.tree.map(lambda x: x.ravel()[:count], by_round)


def rounds_and_width(envs: Any, count: int, simulators: int) -> tuple[int, int]:
    """How many rounds it takes to play `count` episodes, and how many simulators play in each."""
    if envs.env.size:
        simulators = min(simulators, envs.env.size)
    rounds = math.ceil(count / simulators)
    return rounds, math.ceil(count / rounds)


class _ProgressBar(Watcher):
    """Shows how many episodes have ended, once an evaluation has taken a second."""

    def __init__(self, envs: Any, episodes: int) -> None:
        self._envs = envs
        self._episodes = episodes

    def began(self, number: int, members: int) -> None:
        """Round `number` begins. In the first round, create the bar."""
        if number == 0:
            is_shown = self._envs.show_progress
            if is_shown is None:
                is_shown = sys.stderr.isatty() or "ipykernel" in sys.modules
            self._bar = tqdm(
                total=self._episodes * members,
                disable=not is_shown,
                bar_format=_BAR_FORMAT,
                leave=False,
                delay=_QUIET_SECONDS,
                miniters=0,
            )
            self._done = 0  # the episodes of earlier rounds
        self._steps = 0

    def stepped(self, playing: np.ndarray) -> None:
        """A step was played. `playing` flags the episodes that haven't ended yet."""
        self._steps += 1
        if not self._bar.disable:
            self._bar.set_description_str(f"step {self._steps:,}", refresh=False)
            self._bar.update(self._done + int((~playing).sum()) - self._bar.n)

    def ended(self, is_last: bool, playing: np.ndarray) -> None:
        """A round has ended. After the last round, close the bar."""
        self._done += playing.size
        if is_last:
            self._bar.close()
