"""The scores that stand for 0 and 1 on each task, such as a random policy's and an expert's."""

import math
import os
from collections.abc import Mapping
from typing import Any

from purejaxppo.analysis.spreadsheets import read_table
from purejaxppo.config import UsageError, local_path, settings

Baselines = dict[str, tuple[float, float]]


def read_baselines(given: Any) -> Baselines | None:
    """From a mapping of tasks to pairs, or from a CSV file."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {str(task): _pair(f"baselines[{task!r}]", pair) for task, pair in given.items()}
    if not isinstance(given, str | os.PathLike):
        raise settings.invalid("baselines", given, 'a CSV file, or {"CartPole-v1": (20, 500)}')
    table, found = read_table(local_path(given), ("task", "low", "high")), Baselines()
    low, high = table.numbers("low").to_dict(), table.numbers("high").to_dict()
    for row, task in table.names("task").items():
        if task in found:
            raise UsageError(f"{table.where(row)} names {task} a second time. Remove one.")
        found[task] = _pair(table.where(row), (low[row], high[row]))
    return found


def _pair(where: str, pair: Any) -> tuple[float, float]:
    try:
        low, high = map(float, [] if isinstance(pair, str) else pair)
    except (TypeError, ValueError):
        low = high = math.nan
    if not math.isfinite(high - low) or low == high:
        raise UsageError(
            f"{where} has {pair!r}, but needs two different numbers, written as in -1200.5: the "
            "scores that count as 0 and as 1."
        )
    return low, high
