"""Sampling for learnability (Rutherford et al. 2024, arXiv:2408.15099).

A *level* is the seed of an episode's `reset`. Its *learnability* is p(1 − p), where p is the
policy's rate of success on it. A *search* plays new levels, and keeps the most learnable.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Spaces

_MOST_EPISODES = 10**8  # in one search
_MOST_AT_ONCE = 2**14  # episodes, so that a search's memory hardly grows with its candidates
_finite = core.number("a finite number", lambda x: abs(x) < jnp.inf)


class Learnability:
    """Trains on the levels that the policy sometimes solves, but not always.

    A level is the seed of an episode's `reset`. Every so often the policy plays new levels, and
    those with the highest learnability p(1 − p) are kept, where p is its rate of success. The share
    `extra.learnability_share` of the environments then train on those, and the rest on new ones.
    The episodes of that search don't count in `total_steps`.

    Args:
        capacity: How many levels are kept.
        candidates: How many each search tries.
        attempts: How many episodes it plays on each.
        every: Iterations from one search to the next.
        metric: `episode_return`, `info/NAME` or `info/NAME/sum`.
        threshold: An episode is a success if its `metric` is above this.
    """

    EXTRA: ClassVar = {
        "learnability_share": core.hyperparameter(
            0.5, core.fraction, "The share of the environments that play the kept levels."
        ),
    }

    def __init__(
        self,
        capacity: int = 100,
        candidates: int = 5000,
        attempts: int = 8,
        every: int = 50,
        metric: str = "episode_return",
        threshold: float = 0.0,
    ) -> None:
        self.capacity = core.whole(1)("capacity", capacity)
        self.candidates = core.whole(1)("candidates", candidates)
        self.attempts = core.whole(2)("attempts", attempts)
        self.every = core.whole(1)("every", every)
        self.metric = metric
        self.threshold = _finite("threshold", threshold)
        if self.candidates * self.attempts > _MOST_EPISODES:
            raise pj.UsageError(
                f"candidates × attempts = {self.candidates:,} × {self.attempts:,} episodes in each "
                f"search, and the limit is {_MOST_EPISODES:,}. Lower either."
            )
        if self.capacity > self.candidates:
            raise pj.UsageError(
                f"capacity = {self.capacity:,} is more than the {self.candidates:,} candidates "
                "that a search tries. Lower capacity, or raise candidates."
            )

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        levels = jnp.zeros(self.capacity, jnp.uint32)
        return {"levels": levels, "learnability": jnp.zeros(self.capacity), "iteration": 0}

    def choose_levels(self, state: Any, new: jax.Array, context: Context) -> tuple[Any, ...]:
        """Search if that is due, and put kept levels in the place of some `new` ones."""
        search_key, choice_key = jax.random.split(context.key)

        def search(i: jax.Array, kept: Any) -> tuple[jax.Array, jax.Array]:
            # The key depends on the counter, or the compiler would move the search out of the loop.
            return self._search(jax.random.fold_in(search_key, i), context)

        # A loop that runs once or never serves as an `if`. Under `vmap`, `jax.lax.cond` would
        # compute both branches, and so search in every iteration.
        is_due = state["iteration"] % self.every == 0
        kept = (state["levels"], state["learnability"])
        levels, learnability = jax.lax.fori_loop(0, is_due.astype(jnp.int32), search, kept)

        envs = new.shape[1]
        share = context.hyper.extra["learnability_share"]
        plays_kept = jnp.arange(envs)[None] + 0.5 < share * envs
        chosen = jnp.where(plays_kept, jax.random.choice(choice_key, levels, new.shape), new)
        state = {
            "levels": levels,
            "learnability": learnability,
            "iteration": state["iteration"] + 1,
        }
        return state, chosen, {"learnability/kept": learnability.mean()}

    def _search(self, key: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        """Try new levels. Returns the most learnable ones and their p(1 − p), each [capacity]."""
        level_key, play_key = jax.random.split(key)
        devices = context.sum(1)
        candidates_per_device = math.ceil(self.candidates / devices)
        batches = math.ceil(candidates_per_device / _MOST_AT_ONCE)
        batch_size = math.ceil(candidates_per_device / batches)
        levels = jax.random.bits(level_key, (batches, batch_size), jnp.uint32)

        def succeeds(batch: jax.Array, key: jax.Array) -> jax.Array:
            scores = context.play(batch, key)
            if self.metric not in scores:
                raise pj.UsageError(f"metric is {self.metric!r}, but there are {list(scores)}.")
            return scores[self.metric] > self.threshold

        def rate_of_success(batch_and_keys: tuple[jax.Array, jax.Array]) -> jax.Array:
            batch, keys = batch_and_keys
            return jax.lax.map(lambda key: succeeds(batch, key), keys).mean(0)

        keys = jax.random.split(play_key, (batches, self.attempts))
        rate = jax.lax.map(rate_of_success, (levels, keys))
        levels, rate = context.gather((levels.ravel(), rate.ravel()))
        learnability, best = jax.lax.top_k(rate * (1 - rate), self.capacity)
        return levels[best], learnability
