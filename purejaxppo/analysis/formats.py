"""A table as CSV and as short text. In both, a user's text stays text."""

import math
import re
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.analysis.wording import as_text

# By it Excel knows a file for UTF-8.
BYTE_ORDER_MARK = "\ufeff"
_FORMULA = re.compile(r"\s*[=+\-@]")
HEADS = {
    "rank": "Rank", "environment": "Environment", "run": "Run", "folder": "Folder",
    "mean": "Mean", "iqm": "IQM", "median": "Median", "optimality_gap": "Optimality gap",
    "seeds": "Seeds", "diverged": "Diverged", "beats_first": "Beats the first", "task": "Task",
    "method": "Method", "other": "Other", "probability": "Probability", "score": "Score",
    "status": "Status", "members": "Members", "steps": "Steps so far",
    "steps_planned": "Steps planned",
    "steps_per_second": "Steps a second", "devices": "Devices",
    "normalised": "Normalised", "score_of_0": "Score of 0", "score_of_1": "Score of 1",
    "group": "Group", "study": "Study", "settings": "Settings", "seed": "Seed",
}  # fmt: skip
_PROBABILITIES = ("beats_first", "probability")


class Sheet(NamedTuple):
    """A column X may have an interval, in X_low and X_high."""

    table: pd.DataFrame
    caption: str
    verdict: str = ""
    brief: pd.DataFrame | None = None  # what a paper's page gets, if not the whole table


def as_csv(table: pd.DataFrame) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, str) and _FORMULA.match(value):
            return f"'{value}"  # or a spreadsheet would run it
        return value

    safe = table.rename(columns=cell).astype(object).map(cell)
    # Any line ending within a cell is quoted only if both marks end the lines.
    return safe.to_csv(index=False, lineterminator="\r\n")


def as_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Text for people to read: numbers are rounded, and an interval joins its value."""
    cells = {}
    for name, values in table.items():
        if f"{name}_low" in table:
            ends = table[f"{name}_low"], table[f"{name}_high"]
            cells[name] = [*map(_with_interval, values, *ends)]
        elif name in _PROBABILITIES:
            cells[name] = [_rounded(value, decimals=2) for value in values]
        elif name.rpartition("_")[0] not in table or not name.endswith(("_low", "_high")):
            # A setting's column holds objects, and keeps the digits that tell its values apart.
            cells[name] = [*map(_rounded if values.dtype == float else _text, values)]
    return pd.DataFrame(cells).rename(columns=HEADS)


def _text(value: Any) -> str:
    if type(value) is int and value >= 10_000:
        return f"{value:,}"
    return "–" if value is None or value is pd.NA else as_text(value)


def _rounded(value: float, decimals: int | None = None) -> str:
    if not math.isfinite(value):
        return _text(value)
    text = f"{value:,.{decimals or 0}f}"
    if abs(value) >= 1e9 or (decimals is None and abs(value) < 1000):
        text = f"{value:.4g}"
    return text.replace("-", "−")


def _with_interval(value: float, low: float, high: float) -> str:
    """All three to the same decimal place."""
    if math.isnan(value):
        return _rounded(value)
    largest = max(abs(x) for x in (value, low, high) if not math.isnan(x))
    decimals = None if 0 < largest < 0.01 else 3 - sum(largest >= x for x in (10, 100, 1000))
    value_text, *ends = (_rounded(x, decimals) for x in (value, low, high))
    return f"{value_text} [{', '.join(ends)}]" if low <= high else value_text
