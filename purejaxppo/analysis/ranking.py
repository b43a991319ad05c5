"""A leaderboard's groups in the order of their scores, and the verdict in one sentence."""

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
from purejaxppo.analysis.wording import as_steps, counted, quoted


class Place(NamedTuple):
    group: Group
    rank: int | None  # equal scores share one
    score: float
    low: float
    high: float


class Standing(NamedTuple):
    """A row of a ranking, as far as a verdict needs it. The rows come best first."""

    label: str
    runs: Sequence[str]
    steps: set[int]  # empty if an outside table doesn't say
    seeds: int
    score: float
    low: float
    high: float
    text: str  # the score, as the table shows it


class Verdict(NamedTuple):
    sentence: str
    rows: Sequence[Standing] = ()  # that it names
    is_clear: bool = False  # whether the first row's interval overlaps no other


def rank(board: Leaderboard, statistic: str = "mean") -> list[Place]:
    """Best first. One seed can't tell a method from its luck, so it gets a place but no rank."""

    def order(place: Place) -> tuple[bool, float]:
        if math.isnan(place.score):
            return True, place.group.diverged / len(place.group.rows)
        return False, -board.scoring.sign * _rounded(place.score)

    places = sorted((Place(x, None, *x.score(statistic)) for x in board.groups), key=order)
    rivals = [place for place in places if len(place.group.scores) > 1]
    if len(rivals) < 2 or board.objection:
        return places
    ranks: dict[object, int] = {}
    for number, place in enumerate(rivals, 1):
        ranks.setdefault(order(place), number)
    return [x._replace(rank=ranks[order(x)]) if len(x.group.scores) > 1 else x for x in places]


def beats(board: Leaderboard, first: Place, second: Place) -> float:
    """The probability of improvement: that a seed of the first beats a seed of the second."""
    if first is second or first.rank is None or second.rank is None:
        return np.nan
    scores = (board.scoring.sign * place.group.scores for place in (first, second))
    return round(float(probability_of_beating(*scores)), 4)


def standings(places: Sequence[Place]) -> list[Standing]:
    as_number, found = number_format([place.score for place in places]), []
    for group, _, score, low, high in places:
        steps = {row.steps for row in group.rows if row.steps is not None}
        text = as_number(score)
        found.append(Standing(group.label, group.runs, steps, group.seeds, score, low, high, text))
    return found


def verdict(rows: Sequence[Standing], scope: str = "") -> Verdict:
    """The first row against its closest rival. `scope` may begin it, as in "Over 3 tasks"."""
    scored = [row for row in rows if not math.isnan(row.score)]
    if len(rows) < 2:
        return Verdict("")
    if not scored:
        return Verdict("No verdict: no method has a score from all of its seeds.")
    if len(scored) == 1:
        only = scored[0]
        sentence = f"No verdict: only “{only.label}” has a score from all of its seeds."
        return Verdict(sentence, [only, next(row for row in rows if row is not only)])

    ranked = [row for row in scored if row.seeds > 1]
    if scored[0].seeds == 1 and len(ranked) > 1:
        lucky, among = scored[0], verdict(ranked, scope)
        aside = f"“{lucky.label}” ({lucky.text}) has the best score, but one seed has no rank"
        return Verdict(f"{among.sentence.removesuffix('.')}; {aside}.", [*among.rows, lucky])

    first, *others = scored
    certain = [row for row in others if not math.isnan(row.low)]
    close = [row for row in certain if row.low <= first.high and first.low <= row.high]
    is_tie = _rounded(first.score) == _rounded(others[0].score)
    rival = others[0] if is_tie or math.isnan(first.low) else (close or certain or others)[0]
    one, other = f"“{first.label}” ({first.text})", f"“{rival.label}” ({rival.text})"
    is_clear = False
    if is_tie:
        claim = f"“{first.label}” and “{rival.label}” tie at {first.text}"
    elif math.isnan(first.low) or math.isnan(rival.low):
        seeds = first.seeds if math.isnan(first.low) else rival.seeds
        lack = "one seed has no rank" if seeds == 1 else f"{seeds} seeds give no interval"
        claim = f"{one} leads {other}, but {lack}, so there is no winner"
    elif bool(first.steps) != bool(rival.steps):
        claim = f"{one} leads {other}, but the outside table gives no steps, so there is no winner"
    elif close:
        claim = f"{one} leads {other}, but their 95% intervals overlap, so there is no clear winner"
    else:
        claim, is_clear = f"{one} beats {other}, and its 95% interval overlaps no other", True
    where = _where(first, rival)
    opening = f"{scope}, {where}" if scope else where[0].upper() + where[1:]
    return Verdict(f"{opening}, {claim}.", [first, rival], is_clear)


def _where(*sides: Standing) -> str:
    """Such as "after 2,048 steps in the run “sweep”"."""
    steps = set().union(*(side.steps for side in sides))
    where = f"after {as_steps(steps)}" if steps else "after an unknown number of steps"
    runs = [run for side in sides for run in side.runs if not run.endswith(OUTSIDE)]
    runs = list(dict.fromkeys(runs))
    if set(runs) <= {side.label for side in sides}:
        return where
    return f"{where} in the {'run' if len(runs) == 1 else 'runs'} {quoted(runs)}"


def _rounded(score: float) -> float:
    """Scores are float32, so a difference beyond its digits comes from the order of a sum."""
    return float(f"{score:.7g}")


def leaders(comparison: EnvComparison) -> dict[str, list[Place]]:
    """By the run's name, the best run first: its choices of settings that share its best score."""
    found: dict[str, list[Place]] = {}
    for board in split(comparison, []).boards:
        for own in grouped(rank(board), lambda place: place.group.run):
            tied = [x for x in own[1:] if _rounded(x.score) == _rounded(own[0].score)]
            found.setdefault(own[0].group.run.name, [own[0], *tied])
    return found


def best_member(places: Sequence[Place]) -> tuple[int, str]:
    """The position of the best member of a run's best settings, and why it is that.

    The highest score of all may be a lucky seed of settings that do worse on average.
    """
    group = places[0].group
    rows = [row for row in group.rows if not (row.diverged or math.isnan(row.score))]
    if not rows:
        return group.members[0], ""
    scores = np.array([row.scoring.sign * row.score for row in rows])
    sentences = []
    if group.run.grid and len(places) > 1:
        others = counted(len(places) - 1, "other")
        sentences.append(f"These settings tie with {others} for the run's best mean score.")
    elif group.run.grid and len(group.scores):
        sentences.append("These settings have the run's best mean score.")
    if len(rows) > 1:
        among = counted(len(rows), "member" if group.run.is_pbt else "seed")
        equals = int((scores == scores.max()).sum()) - 1
        tie = f", tied with {counted(equals, 'other')}" if equals else ""
        sentences.append(f"It is the best of {among}{tie}.")
    return rows[scores.argmax()].position, " ".join(sentences)
