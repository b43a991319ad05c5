"""The scores that stand for 0 and 1 on each task, such as a random policy's and an expert's."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purejaxppo.analysis.spreadsheets import read_spreadsheet
from purejaxppo.config import UsageError, local_path, settings

Baselines = dict[str, tuple[float, float]]  # Each task's low and high score.


def read_baselines(given: Any) -> Baselines | None:
    """Check the user's baselines.

    Args:
        given: None, a mapping from tasks to pairs of scores, or the path of a CSV file with the
            columns `task`, `low` and `high`.
    """
    if given is None:
        return None
    if isinstance(given, Mapping):
        baselines = {}
        for task, pair in given.items():
            baselines[str(task)] = _parse_pair(f"baselines[{task!r}]", pair)
        return baselines
    if not isinstance(given, str | os.PathLike):
        raise settings.invalid("baselines", given, 'a CSV file, or {"CartPole-v1": (20, 500)}')
    return _read_file(local_path(given))


def _read_file(path: Path) -> Baselines:
    """The baselines in a CSV file with the columns `task`, `low` and `high`."""
    table = read_spreadsheet(path, ("task", "low", "high"))
    lows = table.numbers("low").to_dict()
    highs = table.numbers("high").to_dict()
    baselines: Baselines = {}
    for row, task in table.names("task").items():
        if task in baselines:
            raise UsageError(f"{table.where(row)} names {task} a second time. Remove one.")
        baselines[task] = _parse_pair(table.where(row), (lows[row], highs[row]))
    return baselines


def _parse_pair(where: str, pair: Any) -> tuple[float, float]:
    """Check that `pair` is two different finite numbers. `where` names it in the error."""
    error = UsageError(
        f"{where} has {pair!r}, but needs two different numbers, written as in -1200.5: the "
        "scores that count as 0 and as 1."
    )
    if isinstance(pair, str):  # Otherwise "05" would be read as the pair (0, 5).
        raise error
    try:
        low, high = map(float, pair)
    except (TypeError, ValueError):
        raise error from None
    if not math.isfinite(high - low) or low == high:
        raise error
    return low, high
