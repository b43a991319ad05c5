"""Evaluation on the host: in rounds, on no more simulators than training has."""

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
_QUIET_SECONDS = 1
_LAYOUT = "evaluating: {n} of {total} episodes |{bar}| {desc}"


def scores_in_rounds(
    player: Player, learners: PyTree, params: PyTree, key: jax.Array, *, count: int,
    max_steps: int | None, simulators: int,
) -> Scores:  # fmt: skip
    """As `Player.scores`. In a round, each simulator plays one episode."""
    envs: Any = player.envs
    rounds, width = rounds_and_width(envs, count, simulators)
    is_unbounded = not (max_steps or envs.env.has_time_limit)
    watcher = _Progress(envs, rounds * width)
    member = sum(x.ravel()[0].astype(jnp.float32) for x in jax.tree.leaves(learners) if x.size)

    def play(number: jax.Array) -> Scores:
        own = dataclasses.replace(player, envs=Round(envs, watcher, number, rounds, member))
        limit = LONGEST_EPISODE if is_unbounded else max_steps
        return own.scores(learners, params, jax.random.fold_in(key, number), width, limit)

    return jax.tree.map(lambda x: x.ravel()[:count], jax.lax.map(play, jnp.arange(rounds)))


def rounds_and_width(envs: Any, count: int, simulators: int) -> tuple[int, int]:
    """How many rounds play `count` episodes, and on how many simulators each."""
    rounds = math.ceil(count / min(simulators, envs.env.size or simulators))
    return rounds, math.ceil(count / rounds)


class _Progress(Watcher):
    """A bar, once evaluation has taken a second."""

    def __init__(self, envs: Any, episodes: int) -> None:
        self._envs, self._episodes = envs, episodes

    def began(self, number: int, members: int) -> None:
        if number == 0:
            show = self._envs.show_progress
            show = sys.stderr.isatty() or "ipykernel" in sys.modules if show is None else show
            self._bar = tqdm(
                total=self._episodes * members, disable=not show, bar_format=_LAYOUT, leave=False,
                delay=_QUIET_SECONDS, miniters=0,
            )  # fmt: skip
            self._done = 0
        self._steps = 0

    def stepped(self, playing: np.ndarray) -> None:
        self._steps += 1
        if not self._bar.disable:
            self._bar.set_description_str(f"step {self._steps:,}", refresh=False)
            self._bar.update(self._done + int((~playing).sum()) - self._bar.n)

    def ended(self, is_last: bool, playing: np.ndarray) -> None:
        self._done += playing.size
        if is_last:
            self._bar.close()
