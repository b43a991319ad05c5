"""Groups in the order of their scores, and who has won."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from purejaxppo.analysis.comparison import EVERYTHING, EnvComparison, Group, listed
from purejaxppo.analysis.statistics import probability_of_beating

FEW_SEEDS = 5


class Place(NamedTuple):
    group: Group
    rank: int | None  # equal scores share one, and no score has none
    score: float
    low: float
    high: float


def rank(
    comparison: EnvComparison, groups: Sequence[Group], statistic: str = "mean"
) -> list[Place]:
    """Best first. A group with a diverged member ranks below all without."""

    def standing(place: Place) -> tuple[bool, bool, float]:
        # Scores are float32, so a difference beyond its digits comes from the order of a sum.
        score = float(f"{np.nan_to_num(place.score):.7g}")
        return not place.group.counted, place.group.diverged > 0, -comparison.scoring.sign * score

    places = sorted((Place(group, None, *group.score(statistic)) for group in groups), key=standing)
    first: dict[object, int] = {}
    return [
        place._replace(rank=first.setdefault(standing(place), i)) if place.group.counted else place
        for i, place in enumerate(places, 1)
    ]


def beats(comparison: EnvComparison, first: Group, second: Group) -> float:
    """A single seed would give 0 or 1, and pass for certainty."""
    if first is second or any(each.is_pbt or len(each.scores) < 2 for each in (first, second)):
        return np.nan
    sign = comparison.scoring.sign
    return round(float(probability_of_beating(sign * first.scores, sign * second.scores)), 4)


def verdict(places: Sequence[Place]) -> str:
    """Who is first, and how clearly."""
    best = [place for place in places if place.rank == 1]
    if len(places) < 2 or not best:
        return ""
    if len(best) > 1:
        names = listed([f"“{place.group.label}”" for place in best])
        who = f"All {len(best)} groups" if len(best) == len(places) else names
        return f"{who} tie for first place."
    [first], others = best, places[1:]
    close = sum(place.low <= first.high and first.low <= place.high for place in others)
    overlap = "that of 1 other group" if close == 1 else f"those of {close} other groups"
    doubt = f", but its interval overlaps {overlap}" if close else ""
    return f"First is {first.group.label}{doubt}."


def best_of_each_run(comparison: EnvComparison) -> dict[int, tuple[int, str]]:
    """By run, the best run first: the best member of its best settings, and why it is that.

    The highest score of all may be a lucky seed of settings that do worse on average.
    """
    members, by_run = comparison.members, dict[int, list[Place]]()
    for place in rank(comparison, comparison.groups(EVERYTHING)):
        by_run.setdefault(int(members.run[place.group.members[0]]), []).append(place)
    found = {}
    for run, (first, *others) in by_run.items():
        scores = comparison.scoring.sign * members.score[list(first.group.counted)]
        row = int(scores.idxmax()) if len(scores) else first.group.members[0]
        equals = int((scores == scores.max()).sum()) - 1
        tied = sum(place.rank == first.rank for place in others)
        kind = "member" if first.group.is_pbt else "seed"
        why = f"It is the best of {len(scores)} {kind}s" if len(scores) > 1 else ""
        why += f", tied with {_others(equals)}" * (equals > 0) + "." * bool(why)
        if others and first.rank:
            standing = f"tie with {_others(tied)} for" if tied else "have"
            why = f"These settings {standing} the run's best mean score. {why}".strip()
        found[run] = row, why
    return found


def _others(count: int) -> str:
    return f"{count} other{'s' * (count > 1)}"
