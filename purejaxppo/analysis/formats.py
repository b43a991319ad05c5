"""A table as CSV and as short text. In both, a user's text stays text."""

import csv
import io
import math
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from purejaxppo.analysis.wording import ABSENT, as_text

# By it Excel knows a file for UTF-8.
BYTE_ORDER_MARK = "\ufeff"
_FORMULA = re.compile(r"\s*[=+\-@]")
HEADS = {
    "rank": "Rank", "environment": "Environment", "run": "Run", "runs": "Runs", "folder": "Folder",
    "mean": "Mean", "iqm": "IQM", "median": "Median", "optimality_gap": "Optimality gap",
    "seeds": "Seeds", "diverged": "Diverged", "beats_first": "Beats the first", "task": "Task",
    "method": "Method", "other": "Other", "probability": "Probability", "score": "Score",
    "status": "Status", "members": "Members", "steps": "Steps", "steps_planned": "Steps planned",
    "steps_per_second": "Steps a second", "devices": "Devices",
    "normalised": "Normalised", "score_of_0": "Counts as 0", "score_of_1": "Counts as 1",
    "group": "Method", "study": "Study", "settings": "Settings", "seed": "Seed",
}  # fmt: skip
_PROBABILITIES = ("beats_first", "probability")


class Sheet(NamedTuple):
    """A table and its words. A column X may have an interval, in X_low and X_high."""

    table: pd.DataFrame
    caption: str  # at most two sentences
    verdicts: Sequence[str] = ()  # one sentence for each ranking in it
    notes: Sequence[str] = ()  # what was left out, and whatever else a reader should know
    brief: pd.DataFrame | None = None  # what a paper's page gets, if not the whole table
    bold: Sequence[int] = ()  # the rows of clear winners


class Lines(NamedTuple):
    """A file with a line for each row of its table, so that the page can leave some out."""

    rows: list[str]
    between: dict[int, str]  # what stands before a row. After the last one comes the file's end.

    def text(self) -> str:
        parts = [self.between.get(i, "") + row for i, row in enumerate([*self.rows, ""])]
        return "".join(parts)


def as_csv(table: pd.DataFrame) -> str:
    return csv_lines(table).text()


def csv_lines(table: pd.DataFrame) -> Lines:
    rows = [csv_line(row) for row in table.astype(object).to_numpy().tolist()]
    return Lines(rows, {0: csv_line(table.columns)})


def csv_line(values: Iterable[Any]) -> str:
    cells = []
    for value in values:
        if isinstance(value, str) and _FORMULA.match(value):
            value = f"'{value}"  # or a spreadsheet would run it
        is_missing = value is pd.NA or (isinstance(value, float) and math.isnan(value))
        cells.append(None if is_missing else value)
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue()


def as_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Text for people to read: numbers are rounded, and an interval joins its value."""
    table = table.reset_index(drop=True)
    # Each task has its own scale.
    keys = [name for name in ("environment", "study", "task") if name in table]
    blocks = table.groupby(keys, sort=False).indices.values() if keys else [table.index]
    cells = {}
    for name, values in table.items():
        if name.endswith(("_low", "_high")) and name.rpartition("_")[0] in table:
            continue
        if name in ("steps", "steps_planned"):
            cells[name] = [ABSENT if pd.isna(value) else f"{int(value):,}" for value in values]
            continue
        if values.dtype != float:  # a setting's column, too, which keeps all its digits
            cells[name] = [_text(value) for value in values]
            continue
        unknown = pd.Series(np.nan, table.index)
        ends = [table.get(f"{name}_{end}", unknown) for end in ("low", "high")]
        numbers, texts = np.column_stack([values, *ends]), [""] * len(table)
        for rows in blocks:
            as_number = number_format(numbers[rows, 0], 2 if name in _PROBABILITIES else None)
            for row in rows:
                value, low, high = numbers[row]
                texts[row] = as_number(value)
                if low <= high:
                    texts[row] += f" [{as_number(low)}, {as_number(high)}]"
        cells[name] = texts
    return pd.DataFrame(cells).rename(columns=HEADS)


def words_below(table: pd.DataFrame) -> str:
    """The caption and the notes of a table from `Comparison.table`, for a terminal."""
    lines = [textwrap.fill(table.attrs["caption"], 100)]
    for note in table.attrs["notes"]:
        lines.append(textwrap.fill(note, 100, initial_indent="- ", subsequent_indent="  "))
    return "\n".join(lines)


def number_format(values: Iterable[float], decimals: int | None = None) -> Callable[[float], str]:
    """One for a whole column, so that all its numbers have the same decimals."""
    if decimals is None:
        sizes = [abs(value) for value in values if math.isfinite(value) and value != 0]
        # The largest number decides, unless it is far beyond the usual ones.
        size = min(max(sizes), 10 * float(np.median(sizes))) if sizes else 1
        digits = math.floor(math.log10(size)) + 1
        decimals = max(4 - digits, 0) if digits > 0 else max(2 - digits, 3)

    def as_number(value: float) -> str:
        if not math.isfinite(value):
            return _text(float(value))
        text = f"{value:z,.{decimals}f}" if abs(value) < 1e9 and decimals < 9 else f"{value:.3g}"
        return text.replace("-", "−")

    return as_number


def _text(value: Any) -> str:
    if type(value) is int and value >= 10_000:
        return f"{value:,}"
    return ABSENT if value is pd.NA else as_text(value)
