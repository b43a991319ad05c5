"""A run's summary, kept readable however many numbers its environment reports."""

import re

import pandas as pd

from purejaxppo.config import Ranking

_MOST_INFO_COLUMNS = 4
_INFO = re.compile(r"eval_([^/]+/)?info/")


def return_last(summary: pd.DataFrame) -> pd.DataFrame:
    """The environment's numbers in the middle, which is what pandas hides of a wide table."""
    info = [name for name in summary if _INFO.match(name)]
    rest = [name for name in summary if name not in info]
    place = rest.index("eval_return")
    return summary[[*rest[:place], *info, *rest[place:]]]


def shortened(
    summary: pd.DataFrame, ranking: Ranking, whole: str
) -> tuple[pd.DataFrame, list[str]]:
    """The columns to print, and sentences to go below them. `whole` says where the rest are."""
    summary, ranked, notes = return_last(summary), ranking.eval_metric, []
    info = [name for name in summary if _INFO.match(name) and name != ranked]
    if len(info) > _MOST_INFO_COLUMNS:
        sums = [name for name in info if name.endswith("/sum")]
        hidden = sums if len(info) - len(sums) <= _MOST_INFO_COLUMNS else info
        summary = summary.drop(columns=hidden)
        notes.append(f"{whole} has {len(hidden)} more columns, such as {hidden[0]}.")
    if ranking != Ranking() and ranked in summary and len(summary) > 1:
        scores = ranking.sign * summary[ranked][~summary.diverged].dropna()
        best = summary.member[scores.index[scores == scores.max()]].tolist()
        what = f"the {'lowest' if ranking.sign < 0 else 'highest'} {ranked}"
        if len(best) > 1:
            notes.append(f"Member {best[0]} ties with {len(best) - 1} more for {what}.")
        elif best:
            notes.append(f"Member {best[0]} is the best, with {what}.")
    return summary, notes
