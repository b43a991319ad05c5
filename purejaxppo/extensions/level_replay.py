"""Prioritised level replay (Jiang et al. 2021, arXiv:2010.03934 and arXiv:2110.02439).

A *level* is the seed of an episode's `reset`. A buffer, `kept`, holds the levels with the highest
*score*, which estimates how much is left to learn on each. The score `max_mc` is a level's highest
return so far, less the mean of the critic's values.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

import purejaxppo as pj
from purejaxppo import core
from purejaxppo.core import Context, Hyper, Spaces

SCORES = ("max_mc", "positive_value_loss", "value_loss")
_LEAST_FILL = 0.5  # this share of the buffer must be filled before any level is replayed
_EPISODES_AVERAGED = 8  # a level's score forgets older episodes, which a worse policy played
_MOST_LEVELS = 10**7  # they are sorted in every iteration


class Levels(NamedTuple):
    """Arrays with an entry for each level. A level is the seed of an episode's `reset`.

    Scores and returns are in raw reward: the unit of scaled reward moves as the policy learns.
    """

    seed: jax.Array
    score: jax.Array  # −inf marks an empty slot of the buffer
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
        """An empty buffer of levels."""
        zeros = jnp.zeros(self.capacity, jnp.int32)
        lowest = jnp.full(self.capacity, -jnp.inf)
        kept = Levels(
            seed=zeros.astype(jnp.uint32),
            score=lowest,
            episodes=zeros,
            highest_return=lowest,
            last_played=zeros,
        )
        # An episode may span rollouts, so each row keeps its length, return and score so far.
        return {"kept": kept, "iteration": 0, "rows": jnp.zeros(3)}

    def choose_levels(self, state: Any, new: jax.Array, context: Context) -> tuple[Any, ...]:
        """Put kept levels in the place of some `new` ones, once the buffer is half full."""
        kept = state["kept"]
        replay_key, choice_key = jax.random.split(context.key)
        fill = jnp.isfinite(kept.score).mean()
        chance = jnp.where(fill >= _LEAST_FILL, context.hyper.extra["replay_probability"], 0.0)

        probabilities = replay_probabilities(kept, state["iteration"], context.hyper)
        replayed = jax.random.choice(choice_key, kept.seed, new.shape, p=probabilities)
        is_replay = jax.random.bernoulli(replay_key, chance, new.shape)
        chosen = jnp.where(is_replay, replayed, new)

        mean_score = (probabilities * jnp.where(probabilities > 0, kept.score, 0.0)).sum()
        return state, chosen, {"level_replay/fill": fill, "level_replay/score": mean_score}

    def on_rollout(self, state: Any, rollout: pj.Rollout, context: Context) -> tuple[Any, ...]:
        """Score the episodes that ended in the rollout, and update the buffer with their levels."""
        if rollout.value is None:
            raise pj.UsageError(
                "it scores levels by the value of each observation, which this algorithm lacks. "
                "Use the extension learnability, which needs none."
            )
        # What each step adds to its episode's length, return and score, [steps, rows, 3].
        ones = jnp.ones_like(rollout.reward)
        terms = jnp.stack([ones, rollout.reward, self._score_terms(rollout, context)], axis=-1)
        terms = jnp.where(rollout.valid[..., None], terms, 0.0)

        def accumulate(sums: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            is_first, step_terms = step
            sums = jnp.where(is_first[:, None], 0.0, sums) + step_terms
            return sums, sums

        last_sums, sums = jax.lax.scan(accumulate, state["rows"], (rollout.first, terms))
        ends = rollout.valid & (rollout.terminated | rollout.truncated)
        seeds, ends, sums = context.gather(
            (rollout.level.ravel(), ends.ravel(), sums.reshape(-1, 3))
        )
        now = state["iteration"]
        kept = self._with_episodes(state["kept"], seeds, ends, sums, now, context.hyper)
        return {"kept": kept, "iteration": now + 1, "rows": last_sums}, rollout, {}

    def _score_terms(self, rollout: pj.Rollout, context: Context) -> jax.Array:
        """Each step's share of the score [steps, rows]. `max_mc` adds the best return later."""
        if self.score == "max_mc":
            return -context.unscale_values(rollout.value)
        advantage, _ = pj.gae(
            context.scale_rewards(rollout.reward),
            rollout.value,
            rollout.next_value,
            rollout.terminated,
            rollout.truncated,
            gamma=context.hyper.gamma,
            gae_lambda=vars(context.hyper).get("gae_lambda", 0.95),  # an algorithm may have none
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
        """The buffer after a rollout's episodes.

        Args:
            kept: The buffer before them.
            seeds: The level of each of the rollout's steps, [samples].
            ends: Whether an episode ends with that step, [samples].
            sums: Its episode's length, return and sum of score terms so far, [samples, 3].
            now: The iteration.
            hyper: The hyperparameters.
        """
        played, count = self._played_levels(seeds, ends, sums, now)

        # Each kept level is looked up among the played ones by binary search. That needs sorted
        # seeds, so the padding after the first `count` is overwritten with the largest.
        is_real = jnp.arange(len(seeds)) < count
        sorted_seeds = jnp.where(is_real, played.seed, played.seed[count - 1])
        index = jnp.searchsorted(sorted_seeds, kept.seed).clip(max=count - 1)
        is_match = jnp.isfinite(kept.score) & (played.seed[index] == kept.seed)
        was_played = is_match & (played.episodes[index] > 0)
        merged = self._merged(kept, jax.tree.map(lambda x: x[index], played))
        kept = jax.tree.map(lambda new, old: jnp.where(was_played, new, old), merged, kept)

        # A played level is new if no kept level has found it.
        matches = jnp.zeros(len(seeds)).at[index].add(was_played * 1.0)
        is_new = (played.episodes > 0) & (matches == 0)
        return self._with_new_levels(kept, played, is_new, now, hyper)

    def _played_levels(
        self, seeds: jax.Array, ends: jax.Array, sums: jax.Array, now: jax.Array
    ) -> tuple[Levels, jax.Array]:
        """The distinct levels of these steps, sorted by seed and scored, and how many they are.

        An array's size must be known when it is compiled, so the levels are padded to [samples].
        """
        size = len(seeds)
        distinct_seeds, level_of_step = jnp.unique(seeds, return_inverse=True, size=size)
        length, episode_return, term_sum = sums.T

        def sum_by_level(values: jax.Array) -> jax.Array:
            return jnp.zeros(size).at[level_of_step].add(values)

        episodes = sum_by_level(ends * 1.0)
        episode_scores = jnp.where(ends, term_sum / jnp.maximum(length, 1), 0.0)
        score = sum_by_level(episode_scores) / jnp.maximum(episodes, 1)
        returns = jnp.where(ends, episode_return, -jnp.inf)
        highest_return = (jnp.zeros(size) - jnp.inf).at[level_of_step].max(returns)
        if self.score == "max_mc":
            score += highest_return
        played = Levels(
            seed=distinct_seeds,
            score=score,
            episodes=episodes.astype(jnp.int32),
            highest_return=highest_return,
            last_played=jnp.full(size, now),
        )
        return played, level_of_step.max() + 1

    def _with_new_levels(
        self, kept: Levels, played: Levels, is_new: jax.Array, now: jax.Array, hyper: Hyper
    ) -> Levels:
        """Let new levels replace the kept ones that are least likely to be replayed.

        The best new level is compared with the least likely one, the second best with the next,
        and so on. Each replaces the other if its score is higher. Empty slots go first.
        """
        pairs = min(len(played.seed), self.capacity)
        new_scores, best = jax.lax.top_k(jnp.where(is_new, played.score, -jnp.inf), pairs)
        priority = jnp.where(jnp.isfinite(kept.score), replay_probabilities(kept, now, hyper), -1.0)
        slots = jnp.argsort(priority)[:pairs]
        is_better = new_scores > kept.score[slots]

        def replaced(new: jax.Array, old: jax.Array) -> jax.Array:
            return old.at[slots].set(jnp.where(is_better, new[best], old[slots]))

        return jax.tree.map(replaced, played, kept)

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
        """Each level's score, less the highest return that `max_mc` adds. It is 0 if unplayed."""
        mean = jnp.where(levels.episodes > 0, levels.score, 0.0)
        if self.score == "max_mc":
            mean -= jnp.where(levels.episodes > 0, levels.highest_return, 0.0)
        return mean


def replay_probabilities(kept: Levels, now: jax.Array, hyper: Hyper) -> jax.Array:
    """The probability of replaying each kept level, at the iteration `now`.

    It is (1 − ρ) · P_score + ρ · P_staleness. P_score favours the levels with the highest scores,
    and P_staleness those that have gone unplayed for longest.
    """
    is_filled = jnp.isfinite(kept.score)
    positions = jnp.arange(len(kept.score))
    best_first = jnp.argsort(-kept.score)
    rank = positions.at[best_first].set(positions + 1)  # 1 for the highest score

    by_score = is_filled * rank ** (-1.0 / hyper.extra["replay_temperature"])
    by_staleness = is_filled * (now - kept.last_played)
    by_score = by_score / jnp.maximum(by_score.sum(), 1)
    by_staleness = by_staleness / jnp.maximum(by_staleness.sum(), 1)
    staleness_share = hyper.extra["replay_staleness"]
    return (1 - staleness_share) * by_score + staleness_share * by_staleness
