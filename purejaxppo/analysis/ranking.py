"""A leaderboard's groups in the order of their scores, and the verdict in one sentence.

A leaderboard holds scores that can be compared with each other. A group is the seeds of one method
on it, such as one algorithm or one value of `lr`. The verdict says which group won. An outside
table has scores from another library or a paper.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from purejaxppo.analysis.comparison import EnvComparison, grouped
from purejaxppo.analysis.formats import number_format
from purejaxppo.analysis.groups import Group
from purejaxppo.analysis.leaderboards import Leaderboard, split
from purejaxppo.analysis.outside import OUTSIDE
from purejaxppo.analysis.statistics import probability_of_beating
from purejaxppo.analysis.wording import as_steps, counted, quoted, unique


class Place(NamedTuple):
    """A group on a leaderboard, with its score and the ends of the score's 95% interval."""

    group: Group
    rank: int | None  # Equal scores share a rank.
    score: float
    low: float
    high: float


class Standing(NamedTuple):
    """A row of a ranking, as far as a verdict needs it."""

    label: str
    runs: Sequence[str]
    steps: set[int]  # Empty if an outside table doesn't say.
    seeds: int
    score: float
    low: float
    high: float
    text: str  # The score, as the table shows it.


class Verdict(NamedTuple):
    """Who won a ranking."""

    sentence: str
    rows: Sequence[Standing] = ()  # The rows that the sentence names.
    is_clear: bool = False  # Whether the first row's interval overlaps no other.


def rank(board: Leaderboard, statistic: str = "mean") -> list[Place]:
    """The groups of `board`, the best first by `statistic`, which is "mean" or "iqm".

    One seed can't tell a good method from good luck, so such a group gets a place but no rank.
    """

    def order(place: Place) -> tuple[bool, float]:
        """A sort key by which a better place is smaller."""
        if math.isnan(place.score):
            # Groups without a score come last, sorted by the share of members that diverged.
            return True, place.group.diverged / len(place.group.rows)
        return False, -board.scoring.sign * _rounded(place.score)

    places = []
    for group in board.groups:
        score, low, high = group.score(statistic)
        places.append(Place(group, None, score, low, high))
    places.sort(key=order)

    rankable = [place for place in places if len(place.group.scores) > 1]
    if len(rankable) < 2 or board.objection:
        return places
    rank_by_order: dict[tuple[bool, float], int] = {}
    for number, place in enumerate(rankable, start=1):
        rank_by_order.setdefault(order(place), number)

    ranked = []
    for place in places:
        if len(place.group.scores) > 1:
            place = place._replace(rank=rank_by_order[order(place)])
        ranked.append(place)
    return ranked


def beats(board: Leaderboard, first: Place, second: Place) -> float:
    """The probability of improvement: that a seed of `first` beats a seed of `second`.

    It is NaN unless they are two different places of `board` that both have a rank.
    """
    if first is second or first.rank is None or second.rank is None:
        return np.nan
    sign = board.scoring.sign
    probability = probability_of_beating(sign * first.group.scores, sign * second.group.scores)
    return round(float(probability), 4)


def standings(places: Sequence[Place]) -> list[Standing]:
    """One leaderboard's `places`, in the form that `verdict` takes."""
    as_number = number_format([place.score for place in places])
    rows = []
    for place in places:
        group = place.group
        standing = Standing(
            label=group.label,
            runs=group.runs,
            steps={row.steps for row in group.rows if row.steps is not None},
            seeds=group.seeds,
            score=place.score,
            low=place.low,
            high=place.high,
            text=as_number(place.score),
        )
        rows.append(standing)
    return rows


def verdict(rows: Sequence[Standing], scope: str = "") -> Verdict:
    """Compare the best row with its closest rival.

    Args:
        rows: A ranking, the best first. With fewer than two rows, the sentence is empty.
        scope: Words to begin the sentence with, such as "Over 3 tasks".
    """
    if len(rows) < 2:
        return Verdict("")
    scored = [row for row in rows if not math.isnan(row.score)]
    if not scored:
        return Verdict("No verdict: no method has a score from all of its seeds.")
    first = scored[0]
    if len(scored) == 1:
        sentence = f"No verdict: only “{first.label}” has a score from all of its seeds."
        unscored = [row for row in rows if row is not first]
        return Verdict(sentence, [first, unscored[0]])

    ranked = [row for row in scored if row.seeds > 1]
    if first.seeds == 1 and len(ranked) > 1:
        among_ranked = verdict(ranked, scope)
        aside = f"{_with_score(first)} has the best score, but one seed has no rank"
        sentence = f"{among_ranked.sentence.removesuffix('.')}; {aside}."
        return Verdict(sentence, [*among_ranked.rows, first])

    rival = _closest_rival(first, scored[1:])
    claim, is_clear = _claim(first, rival)
    where = _where(first, rival)
    opening = f"{scope}, {where}" if scope else where[0].upper() + where[1:]
    return Verdict(f"{opening}, {claim}.", [first, rival], is_clear)


def _closest_rival(first: Standing, others: Sequence[Standing]) -> Standing:
    """The row to compare the first with: the best one whose interval overlaps the first's.

    Without any, it is the best that has an interval. It is simply the runner-up after a tie, or if
    the intervals are missing.
    """
    runner_up = others[0]
    if _is_tie(first.score, runner_up.score) or not _has_interval(first):
        return runner_up
    for row in others:
        if _overlap(first, row):
            return row
    for row in others:
        if _has_interval(row):
            return row
    return runner_up


def _claim(first: Standing, rival: Standing) -> tuple[str, bool]:
    """What can be said of the first against its closest rival, and whether it clearly wins."""
    if _is_tie(first.score, rival.score):
        return f"“{first.label}” and “{rival.label}” tie at {first.text}", False

    leads = f"{_with_score(first)} leads {_with_score(rival)}"
    if not (_has_interval(first) and _has_interval(rival)):
        seeds = rival.seeds if _has_interval(first) else first.seeds
        reason = "one seed has no rank" if seeds == 1 else f"{seeds} seeds give no interval"
        return f"{leads}, but {reason}, so there is no winner", False
    if bool(first.steps) != bool(rival.steps):
        return f"{leads}, but the outside table gives no steps, so there is no winner", False
    if _overlap(first, rival):
        return f"{leads}, but their 95% intervals overlap, so there is no clear winner", False

    wins = f"{_with_score(first)} beats {_with_score(rival)}"
    return f"{wins}, and its 95% interval overlaps no other", True


def _with_score(row: Standing) -> str:
    return f"“{row.label}” ({row.text})"


def _has_interval(row: Standing) -> bool:
    return not math.isnan(row.low)


def _overlap(first: Standing, second: Standing) -> bool:
    """Whether two intervals overlap. It is false if either is NaN."""
    return second.low <= first.high and first.low <= second.high


def _where(first: Standing, second: Standing) -> str:
    """Where two rows were scored, such as "after 2,048 steps in the run “sweep”"."""
    where = f"after {as_steps(first.steps | second.steps)}"
    runs = unique(run for run in (*first.runs, *second.runs) if not run.endswith(OUTSIDE))
    if set(runs) <= {first.label, second.label}:  # The sentence names these runs anyway.
        return where
    noun = "run" if len(runs) == 1 else "runs"
    return f"{where} in the {noun} {quoted(runs)}"


def _is_tie(first_score: float, second_score: float) -> bool:
    return _rounded(first_score) == _rounded(second_score)


def _rounded(score: float) -> float:
    """The score to float32's 7 digits. Any smaller difference comes from the order of a sum."""
    return float(f"{score:.7g}")


def leaders(comparison: EnvComparison) -> dict[str, list[Place]]:
    """For each run of the `comparison`, the choices of settings that share its best score.

    The keys are the runs' names, the best run first.
    """
    by_run: dict[str, list[Place]] = {}
    for board in split(comparison, by=[]).boards:
        for places in grouped(rank(board), lambda place: place.group.run):
            best = places[0]
            tied = [place for place in places[1:] if _is_tie(place.score, best.score)]
            by_run.setdefault(best.group.run.name, [best, *tied])
    return by_run


def best_member(places: Sequence[Place]) -> tuple[int, str]:
    """The best member among those with a run's best settings.

    It need not have the highest score of all, which may be a lucky seed of worse settings.

    Args:
        places: One run's entry in `leaders`.

    Returns:
        The member's row in the comparison's `members`, and sentences on why it was chosen.
    """
    group = places[0].group
    rows = [row for row in group.rows if row.has_score]
    if not rows:
        return group.members[0], ""
    scores = np.array([row.scoring.sign * row.score for row in rows])

    sentences = []
    if group.run.grid and len(places) > 1:
        others = counted(len(places) - 1, "other")
        sentences.append(f"These settings tie with {others} for the run's best mean score.")
    elif group.run.grid and len(group.scores) > 0:
        sentences.append("These settings have the run's best mean score.")
    if len(rows) > 1:
        among = counted(len(rows), "member" if group.run.is_pbt else "seed")
        ties = int((scores == scores.max()).sum()) - 1
        if ties > 0:
            sentences.append(f"It is the best of {among}, tied with {counted(ties, 'other')}.")
        else:
            sentences.append(f"It is the best of {among}.")
    return rows[scores.argmax()].position, " ".join(sentences)
