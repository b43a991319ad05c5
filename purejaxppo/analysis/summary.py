"""A run's summary, kept readable however many numbers its environment reports.

The summary is a table with a row for each member, with its settings and its scores.
"""

import re

import pandas as pd

from purejaxppo.config import Ranking

_MOST_INFO_COLUMNS = 4
_INFO = re.compile(r"eval_([^/]+/)?info/")


def return_last(summary: pd.DataFrame) -> pd.DataFrame:
    """Move the environment's own numbers in `summary` to just before the return.

    pandas hides the middle columns of a wide table, so the return stays visible.
    """
    info = [name for name in summary if _INFO.match(name)]
    rest = [name for name in summary if name not in info]
    place = rest.index("eval_return")
    return summary[rest[:place] + info + rest[place:]]


def shortened(
    summary: pd.DataFrame, ranking: Ranking, where_complete: str
) -> tuple[pd.DataFrame, list[str]]:
    """The columns of a summary to print, and sentences to go below them.

    Args:
        summary: A row for each member.
        ranking: What makes a member the best. Its column is always kept.
        where_complete: Where the reader finds all columns, as the subject of a sentence.
    """
    summary = return_last(summary)
    notes = []
    info = [name for name in summary if _INFO.match(name) and name != ranking.eval_metric]
    if len(info) > _MOST_INFO_COLUMNS:
        sums = [name for name in info if name.endswith("/sum")]
        is_enough_to_hide_sums = len(info) - len(sums) <= _MOST_INFO_COLUMNS
        hidden = sums if is_enough_to_hide_sums else info
        summary = summary.drop(columns=hidden)
        notes.append(f"{where_complete} has {len(hidden)} more columns, such as {hidden[0]}.")

    is_default_ranking = ranking == Ranking()
    if not is_default_ranking and ranking.eval_metric in summary and len(summary) > 1:
        notes += _notes_on_best(summary, ranking)
    return summary, notes


def _notes_on_best(summary: pd.DataFrame, ranking: Ranking) -> list[str]:
    """A sentence that names the best member, or none if no member has a score."""
    scores = ranking.sign * summary[ranking.eval_metric][~summary.diverged].dropna()
    best_rows = scores.index[scores == scores.max()]
    best = summary.member[best_rows].tolist()
    if not best:
        return []
    extreme = "lowest" if ranking.sign < 0 else "highest"
    what = f"the {extreme} {ranking.eval_metric}"
    if len(best) > 1:
        return [f"Member {best[0]} ties with {len(best) - 1} more for {what}."]
    return [f"Member {best[0]} is the best, with {what}."]
