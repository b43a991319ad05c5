"""Sampling for learnability (Rutherford et al. 2024, arXiv:2408.15099)."""

from typing import Any

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Spaces


class Learnability:
    """Trains on the levels that the policy sometimes solves, but not always.

    Every so often the policy plays new levels, and those with the highest p(1 − p) are kept, where
    p is its rate of success. The share `extra.learnability_share` (0.5) of the environments play
    those, and the rest play new ones. The episodes of that search don't count in `total_steps`.

    Args:
        capacity: How many levels are kept.
        candidates: How many each search tries.
        attempts: How many episodes it plays on each.
        every: Iterations from one search to the next.
        metric: `episode_return`, `info/NAME` or `info/NAME/sum`.
        threshold: An episode is a success if its `metric` is above this.
    """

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
        self.candidates = core.whole(self.capacity)("candidates", candidates)
        self.attempts = core.whole(2)("attempts", attempts)
        self.every = core.whole(1)("every", every)
        self.metric, self.threshold = metric, float(threshold)

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        levels = jnp.zeros(self.capacity, jnp.uint32)
        return {"levels": levels, "learnability": jnp.zeros(self.capacity), "iteration": 0}

    def choose_levels(self, state: Any, new: jax.Array, context: Context) -> tuple[Any, ...]:
        search_key, choice_key = jax.random.split(context.key)
        # It runs once or never. Under `vmap`, a branch would search at every iteration.
        # So would a loop whose body ignores its counter, which the compiler moves out of it.
        searches = (state["iteration"] % self.every == 0).astype(jnp.int32)
        kept = state["levels"], state["learnability"]
        levels, learnability = jax.lax.fori_loop(
            0, searches, lambda i, _: self._search(jax.random.fold_in(search_key, i), context), kept
        )

        envs, share = new.shape[1], context.hyper.extra.get("learnability_share", 0.5)
        plays_kept = jnp.arange(envs)[None] + 0.5 < share * envs
        chosen = jnp.where(plays_kept, jax.random.choice(choice_key, levels, new.shape), new)
        state = {
            "levels": levels,
            "learnability": learnability,
            "iteration": state["iteration"] + 1,
        }
        return state, chosen, {"learnability/kept": learnability.mean()}

    def _search(self, key: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
        level_key, play_key = jax.random.split(key)
        own_share = -(-self.candidates // context.sum(1))  # each device tries some
        levels = jax.random.bits(level_key, (own_share,), jnp.uint32)

        def succeeds(key: jax.Array) -> jax.Array:
            scores = context.play(levels, key)
            if self.metric not in scores:
                raise pj.UsageError(f"metric is {self.metric!r}, but there are {list(scores)}.")
            return scores[self.metric] > self.threshold

        rate = jax.lax.map(succeeds, jax.random.split(play_key, self.attempts)).mean(0)
        levels, rate = context.gather((levels, rate))
        learnability, best = jax.lax.top_k(rate * (1 - rate), self.capacity)
        return levels[best], learnability
