"""A study's groups in the order of their scores, and who has won."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from purejaxppo.analysis.comparison import EVERYTHING, EnvComparison
from purejaxppo.analysis.groups import Group
from purejaxppo.analysis.matching import grouped
from purejaxppo.analysis.statistics import probability_of_beating
from purejaxppo.analysis.studies import Study, split
from purejaxppo.analysis.wording import counted, quoted


class Place(NamedTuple):
    group: Group
    rank: int | None  # equal scores share one
    score: float
    low: float
    high: float


def rank(study: Study, statistic: str = "mean") -> list[Place]:
    """Best first. A group with a diverged member ranks below all without.

    One seed can't tell a method from its luck, so such a group comes after those with a rank.
    """
    places = [Place(group, None, *group.score(statistic)) for group in study.groups]
    places.sort(key=lambda place: _standing(place, study))
    rivals = [place for place in places if len(place.group.scores) > 1]
    if len(rivals) < 2 or not study.is_fair:
        return places
    first: dict[object, int] = {}
    ranked = [
        place._replace(rank=first.setdefault(_standing(place, study), i))
        for i, place in enumerate(rivals, 1)
    ]
    return ranked + [place for place in places if len(place.group.scores) < 2]


def _standing(place: Place, study: Study) -> tuple[bool, bool, float]:
    # Scores are float32, so a difference beyond its digits comes from the order of a sum.
    score = float(f"{np.nan_to_num(place.score):.7g}")
    return not len(place.group.scores), place.group.diverged > 0, -study.scoring.sign * score


def beats(study: Study, first: Place, second: Place) -> float:
    if first is second or first.rank is None or second.rank is None:
        return np.nan
    scores = (study.scoring.sign * place.group.scores for place in (first, second))
    return round(float(probability_of_beating(*scores)), 4)


def verdict(study: Study, places: Sequence[Place]) -> str:
    """Who is first, and how clearly. `ranking.js` says the same of the runs that are ticked."""
    if not study.is_fair or len(places) < 2:
        return ""
    ranked = [place for place in places if place.rank]
    best = [place for place in ranked if place.rank == 1]
    if not ranked:
        return "No verdict: that takes two groups with at least two seeds each."
    if len(best) > 1:
        return f"{quoted(place.group.label for place in best)} tie for first place."
    first, *others = ranked
    close = sum(place.low <= first.high and first.low <= place.high for place in others)
    if not close:
        return f"First is “{first.group.label}”."
    return (
        f"No clear winner: “{first.group.label}” leads, but its interval overlaps that of "
        f"{counted(close, 'other group')}."
    )


def leaders(comparison: EnvComparison) -> dict[str, list[Place]]:
    """By the run's name, the best run first: its choices of settings that share its best score."""
    found: dict[str, list[Place]] = {}
    for study in split(comparison, [EVERYTHING]).studies:
        places = sorted(rank(study), key=lambda place: _standing(place, study))
        for own in grouped(places, lambda place: place.group.choices[0].run.name):
            best = [x for x in own if _standing(x, study) == _standing(own[0], study)]
            found.setdefault(own[0].group.choices[0].run.name, best)
    return found


def best_member(places: Sequence[Place]) -> tuple[int, str]:
    """The row of the best member of a run's best settings, and why it is that.

    The highest score of all may be a lucky seed of settings that do worse on average.
    """
    group, tied = places[0].group, len(places) - 1
    if not group.is_counted.any():
        return group.members[0], ""
    [choice] = group.choices
    scores = choice.scoring.sign * group.member_scores[group.is_counted]
    equals, sentences = int((scores == scores.max()).sum()) - 1, []
    if choice.swept:
        standing = f"tie with {counted(tied, 'other')} for" if tied else "have"
        sentences.append(f"These settings {standing} the run's best mean score.")
    if len(scores) > 1:
        among = counted(len(scores), "member" if group.is_pbt else "seed")
        tie = f", tied with {counted(equals, 'other')}" * (equals > 0)
        sentences.append(f"It is the best of {among}{tie}.")
    return int(np.array(group.members)[group.is_counted][scores.argmax()]), " ".join(sentences)
