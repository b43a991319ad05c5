"""Prioritised level replay (Jiang et al. 2021, arXiv:2010.03934 and arXiv:2110.02439)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Hyper, Spaces

SCORES = ("max_mc", "positive_value_loss", "value_loss")
_LEAST_FILL = 0.5  # of the buffer, before any level is replayed


class Levels(NamedTuple):
    """Arrays with an entry for each level."""

    seed: jax.Array
    score: jax.Array  # of its latest episodes. It is -inf in an empty place.
    best_return: jax.Array  # in units of scaled reward
    last_played: jax.Array  # the iteration


class LevelReplay:
    """Replays the levels on which the critic suggests that there is most left to learn.

    An episode is a replay with probability `extra.replay_probability` (0.8), and draws from

        P = (1 − ρ) · P_score + ρ · P_staleness

    P_score is in proportion to (1 / rank)^(1 / β), and P_staleness to the time since a level was
    played. ρ is `extra.replay_staleness` (0.3), and β is `extra.replay_temperature` (0.3).
    A new level takes the place of one of the least probable, if its score is higher.

    Args:
        capacity: How many levels are kept.
        score: What is averaged over an episode. `max_mc`: the level's best return so far, less
            the value. `positive_value_loss`: max(A, 0), of GAE's advantage. `value_loss`: |A|.
    """

    def __init__(self, capacity: int = 4000, score: str = "max_mc") -> None:
        self.capacity = core.whole(1)("capacity", capacity)
        self.score = core.choice(SCORES)("score", score)

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        zeros, lowest = jnp.zeros(self.capacity, jnp.int32), jnp.full(self.capacity, -jnp.inf)
        kept = Levels(zeros.astype(jnp.uint32), lowest, lowest, zeros)
        # An episode may span rollouts, so each row keeps its length, return and score so far.
        return {"kept": kept, "iteration": 0, "rows": jnp.zeros(3)}

    def choose_levels(self, state: Any, new: jax.Array, context: Context) -> tuple[Any, ...]:
        kept, (replay_key, choice_key) = state["kept"], jax.random.split(context.key)
        fill = jnp.isfinite(kept.score).mean()
        chance = context.hyper.extra.get("replay_probability", 0.8) * (fill >= _LEAST_FILL)
        probabilities = replay_probabilities(kept, state["iteration"], context.hyper)
        replayed = jax.random.choice(choice_key, kept.seed, new.shape, p=probabilities)
        chosen = jnp.where(jax.random.bernoulli(replay_key, chance, new.shape), replayed, new)
        expected = (probabilities * jnp.where(probabilities > 0, kept.score, 0.0)).sum()
        return state, chosen, {"level_replay/fill": fill, "level_replay/score": expected}

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        if rollout.value is None:
            raise pj.UsageError(
                "it scores levels by the value of each observation, which this algorithm lacks. "
                "Use the extension learnability, which needs none."
            )
        reward = context.scale_rewards(rollout.reward)
        terms = jnp.stack(
            [jnp.ones_like(reward), reward, self._terms(rollout, reward, context)], -1
        )
        terms = jnp.where(rollout.valid[..., None], terms, 0.0)

        def add(sums: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            is_first, more = step
            sums = jnp.where(is_first[:, None], 0.0, sums) + more
            return sums, sums

        rows, sums = jax.lax.scan(add, state["rows"], (rollout.first, terms))
        ends = rollout.valid & (rollout.terminated | rollout.truncated)
        seeds, ends, sums = context.gather(
            (rollout.level.ravel(), ends.ravel(), sums.reshape(-1, 3))
        )
        now = state["iteration"]
        kept = self._with_episodes(state["kept"], seeds, ends, sums, now, context.hyper)
        return {"kept": kept, "iteration": now + 1, "rows": rows}, rollout, {}

    def _terms(self, rollout: pj.Rollout, reward: jax.Array, context: Context) -> jax.Array:
        if self.score == "max_mc":
            return -rollout.value
        hyper = context.hyper
        advantage, _ = pj.gae(
            reward, rollout.value, rollout.next_value, rollout.terminated, rollout.truncated,
            gamma=hyper.gamma, gae_lambda=vars(hyper).get("gae_lambda", 0.95),
        )  # fmt: skip
        return jnp.abs(advantage) if self.score == "value_loss" else jnp.maximum(advantage, 0.0)

    def _with_episodes(
        self, kept: Levels, seeds: jax.Array, ends: jax.Array, sums: jax.Array, now: jax.Array,
        hyper: Hyper,
    ) -> Levels:  # fmt: skip
        """The buffer after the episodes that end at these steps, with their `sums`."""
        seeds, group = jnp.unique(seeds, return_inverse=True, size=len(seeds))
        length, episode_return, total = sums.T
        blank = jnp.zeros(len(seeds))
        episodes = blank.at[group].add(ends * 1.0)
        score = blank.at[group].add(jnp.where(ends, total / jnp.maximum(length, 1), 0.0))
        best_return = (blank - jnp.inf).at[group].max(jnp.where(ends, episode_return, -jnp.inf))

        # `unique` pads with its smallest value, which would spoil the order.
        count = group.max() + 1
        in_order = jnp.where(jnp.arange(len(seeds)) < count, seeds, seeds[count - 1])
        place = jnp.searchsorted(in_order, kept.seed).clip(max=count - 1)
        was_played = jnp.isfinite(kept.score) & (seeds[place] == kept.seed) & (episodes[place] > 0)
        best_return = best_return.at[place].max(jnp.where(was_played, kept.best_return, -jnp.inf))
        score = score / jnp.maximum(episodes, 1) + (best_return if self.score == "max_mc" else 0.0)
        played = Levels(seeds, score, best_return, jnp.full(len(seeds), now))
        kept = jax.tree.map(lambda x, old: jnp.where(was_played, x[place], old), played, kept)

        # The best newcomer meets the least probable level, the second best the next, and so on.
        is_new = (episodes > 0) & (blank.at[place].add(was_played * 1.0) == 0)
        offered, best = jax.lax.top_k(
            jnp.where(is_new, score, -jnp.inf), min(len(seeds), self.capacity)
        )
        priority = jnp.where(jnp.isfinite(kept.score), replay_probabilities(kept, now, hyper), -1.0)
        least = jnp.argsort(priority)[: len(best)]
        wins = offered > kept.score[least]
        return jax.tree.map(
            lambda x, old: old.at[least].set(jnp.where(wins, x[best], old[least])), played, kept
        )


def replay_probabilities(kept: Levels, now: jax.Array, hyper: Hyper) -> jax.Array:
    is_filled, extra = jnp.isfinite(kept.score), hyper.extra
    places = jnp.arange(len(kept.score))
    rank = places.at[jnp.argsort(-kept.score)].set(places + 1)
    by_score = is_filled * rank ** (-1.0 / extra.get("replay_temperature", 0.3))
    by_staleness = is_filled * (now - kept.last_played)
    by_score, by_staleness = (x / jnp.maximum(x.sum(), 1) for x in (by_score, by_staleness))
    share = extra.get("replay_staleness", 0.3)
    return (1 - share) * by_score + share * by_staleness
