"""Prioritised level replay (Jiang et al. 2021, arXiv:2010.03934 and arXiv:2110.02439)."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Hyper, Spaces

SCORES = ("max_mc", "positive_value_loss", "value_loss")
_LEAST_FILL = 0.5  # of the buffer, before any level is replayed
_EPISODES_AVERAGED = 8  # a level's score forgets older ones, which a worse policy played
_MOST_LEVELS = 10**7  # they are sorted in every iteration


class Levels(NamedTuple):
    """Arrays with an entry for each level.

    Scores and returns are in raw reward: the unit of scaled reward moves as the policy learns.
    """

    seed: jax.Array
    score: jax.Array  # -inf in an empty place
    episodes: jax.Array  # how many the score is a mean of
    highest_return: jax.Array
    last_played: jax.Array  # the iteration


class LevelReplay:
    """Replays the levels on which the critic suggests that there is most left to learn.

    An episode is a replay with probability `extra.replay_probability`, and draws from

        P = (1 − ρ) · P_score + ρ · P_staleness

    P_score is in proportion to (1 / rank)^(1 / β), and P_staleness to the time since a level was
    played. ρ is `extra.replay_staleness`, and β is `extra.replay_temperature`.
    A new level takes the place of one of the least probable, if its score is higher.

    The defaults replay less, and more evenly, than is usual. One rollout here holds hundreds of
    episodes, and a policy that plays most of them on a few levels learns those by heart.

    Args:
        capacity: How many levels are kept.
        score: What is averaged over an episode. `max_mc`: the level's best return so far, less
            the value. `positive_value_loss`: max(A, 0), of GAE's advantage. `value_loss`: |A|.
    """

    EXTRA: ClassVar = {
        "replay_probability": core.hyperparameter(
            0.3, core.fraction, "The share of episodes that are replays."
        ),
        "replay_temperature": core.hyperparameter(
            2.0, core.limit, "The higher it is, the more evenly the kept levels are replayed."
        ),
        "replay_staleness": core.hyperparameter(
            0.3, core.fraction, "The share of replays that go by the time since a level was played."
        ),
    }

    def __init__(self, capacity: int = 4000, score: str = "max_mc") -> None:
        self.capacity = core.whole(1, _MOST_LEVELS)("capacity", capacity)
        self.score = core.choice(SCORES)("score", score)

    def init(self, key: jax.Array, spaces: Spaces) -> dict[str, Any]:
        zeros, lowest = jnp.zeros(self.capacity, jnp.int32), jnp.full(self.capacity, -jnp.inf)
        kept = Levels(zeros.astype(jnp.uint32), lowest, zeros, lowest, zeros)
        # An episode may span rollouts, so each row keeps its length, return and score so far.
        return {"kept": kept, "iteration": 0, "rows": jnp.zeros(3)}

    def choose_levels(self, state: Any, new: jax.Array, context: Context) -> tuple[Any, ...]:
        kept, (replay_key, choice_key) = state["kept"], jax.random.split(context.key)
        fill = jnp.isfinite(kept.score).mean()
        chance = context.hyper.extra["replay_probability"] * (fill >= _LEAST_FILL)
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
        reward = rollout.reward
        terms = jnp.stack([jnp.ones_like(reward), reward, self._terms(rollout, context)], -1)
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

    def _terms(self, rollout: pj.Rollout, context: Context) -> jax.Array:
        """What each step adds to its episode's score. That of `max_mc` lacks the best return."""
        if self.score == "max_mc":
            return -context.unscale_values(rollout.value)
        advantage, _ = pj.gae(
            context.scale_rewards(rollout.reward),
            rollout.value,
            rollout.next_value,
            rollout.terminated,
            rollout.truncated,
            gamma=context.hyper.gamma,
            gae_lambda=vars(context.hyper).get("gae_lambda", 0.95),
        )
        advantage = context.unscale_values(advantage)
        return jnp.abs(advantage) if self.score == "value_loss" else jnp.maximum(advantage, 0.0)

    def _with_episodes(
        self,
        kept: Levels,
        seeds: jax.Array,
        ends: jax.Array,
        sums: jax.Array,
        now: jax.Array,
        hyper: Hyper,
    ) -> Levels:
        """The buffer after the episodes that end at these steps, with their `sums`."""
        seeds, group = jnp.unique(seeds, return_inverse=True, size=len(seeds))
        length, episode_return, total = sums.T
        blank = jnp.zeros(len(seeds))
        episodes = blank.at[group].add(ends * 1.0)
        score = blank.at[group].add(jnp.where(ends, total / jnp.maximum(length, 1), 0.0))
        score = score / jnp.maximum(episodes, 1)
        highest = (blank - jnp.inf).at[group].max(jnp.where(ends, episode_return, -jnp.inf))
        if self.score == "max_mc":
            score += highest
        played = Levels(
            seeds, score, episodes.astype(jnp.int32), highest, jnp.full(len(seeds), now)
        )

        # `unique` pads with its smallest value, which would spoil the order.
        count = group.max() + 1
        in_order = jnp.where(jnp.arange(len(seeds)) < count, seeds, seeds[count - 1])
        place = jnp.searchsorted(in_order, kept.seed).clip(max=count - 1)
        was_played = jnp.isfinite(kept.score) & (seeds[place] == kept.seed) & (episodes[place] > 0)
        merged = self._merged(kept, jax.tree.map(lambda x: x[place], played))
        kept = jax.tree.map(lambda new, old: jnp.where(was_played, new, old), merged, kept)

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

    def _merged(self, old: Levels, new: Levels) -> Levels:
        """The same levels, with a running mean of their old and their new episodes' scores."""
        remembered = jnp.clip(_EPISODES_AVERAGED - new.episodes, 0, old.episodes)
        episodes = remembered + new.episodes
        total = remembered * self._mean_term(old) + new.episodes * self._mean_term(new)
        score = total / jnp.maximum(episodes, 1)
        highest = jnp.maximum(old.highest_return, new.highest_return)
        if self.score == "max_mc":
            score += highest
        return Levels(new.seed, score, episodes, highest, new.last_played)

    def _mean_term(self, levels: Levels) -> jax.Array:
        """The score without the best return, which may rise, or 0 where there is no episode."""
        mean = jnp.where(levels.episodes > 0, levels.score, 0.0)
        if self.score == "max_mc":
            mean -= jnp.where(levels.episodes > 0, levels.highest_return, 0.0)
        return mean


def replay_probabilities(kept: Levels, now: jax.Array, hyper: Hyper) -> jax.Array:
    is_filled, extra = jnp.isfinite(kept.score), hyper.extra
    places = jnp.arange(len(kept.score))
    rank = places.at[jnp.argsort(-kept.score)].set(places + 1)
    by_score = is_filled * rank ** (-1.0 / extra["replay_temperature"])
    by_staleness = is_filled * (now - kept.last_played)
    by_score, by_staleness = (x / jnp.maximum(x.sum(), 1) for x in (by_score, by_staleness))
    share = extra["replay_staleness"]
    return (1 - share) * by_score + share * by_staleness
