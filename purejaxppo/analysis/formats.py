"""A table as CSV and as short text. A spreadsheet never takes a user's text for a formula."""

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

# Excel reads a file as UTF-8 only if it begins with this character.
BYTE_ORDER_MARK = "\ufeff"
# The headings of columns, as people read them.
HEADS = {
    "rank": "Rank",
    "environment": "Environment",
    "run": "Run",
    "runs": "Runs",
    "folder": "Folder",
    "mean": "Mean",
    "iqm": "IQM",
    "median": "Median",
    "optimality_gap": "Optimality gap",
    "seeds": "Seeds",
    "diverged": "Diverged",
    "beats_first": "Beats the first",
    "task": "Task",
    "method": "Method",
    "other": "Other",
    "probability": "Probability",
    "score": "Score",
    "status": "Status",
    "members": "Members",
    "steps": "Steps",
    "steps_planned": "Steps planned",
    "steps_per_second": "Steps a second",
    "devices": "Devices",
    "normalised": "Normalised",
    "score_of_0": "Counts as 0",
    "score_of_1": "Counts as 1",
    "group": "Method",
    "study": "Study",
    "settings": "Settings",
    "seed": "Seed",
}
_FORMULA = re.compile(r"\s*[=+\-@]")
_PROBABILITIES = ("beats_first", "probability")
_LINE_WIDTH = 100


class Sheet(NamedTuple):
    """A table with its caption and notes. A column X may have an interval, in X_low and X_high."""

    table: pd.DataFrame
    caption: str  # At most two sentences.
    verdicts: Sequence[str] = ()  # For each ranking in the table, a sentence on who won.
    notes: Sequence[str] = ()  # What was left out, and whatever else a reader should know.
    brief: pd.DataFrame | None = None  # A narrower table for a paper, if the whole is too wide.
    bold: Sequence[int] = ()  # The rows of clear winners.


class Lines(NamedTuple):
    """A file with a line for each row of its table, so that the page can leave some rows out."""

    rows: list[str]
    between: dict[int, str]  # The text before a row, by its number. At len(rows), the file's end.

    def text(self) -> str:
        """The whole file."""
        parts = []
        for number, row in enumerate(self.rows):
            parts.append(self.between.get(number, ""))
            parts.append(row)
        parts.append(self.between.get(len(self.rows), ""))
        return "".join(parts)


def as_csv(table: pd.DataFrame) -> str:
    """The `table` as the text of a CSV file."""
    return csv_lines(table).text()


def csv_lines(table: pd.DataFrame) -> Lines:
    """The `table` as a CSV file, row by row."""
    rows = [csv_line(row) for row in table.astype(object).to_numpy().tolist()]
    return Lines(rows, between={0: csv_line(table.columns)})


def csv_line(values: Iterable[Any]) -> str:
    """The `values` as one line of a CSV file. A missing value gives an empty cell."""
    cells: list[Any] = []
    for value in values:
        if value is pd.NA or (isinstance(value, float) and math.isnan(value)):
            cells.append(None)
        elif isinstance(value, str) and _FORMULA.match(value):
            cells.append(f"'{value}")  # Without the quote, a spreadsheet would run it.
        else:
            cells.append(value)
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue()


def as_cells(table: pd.DataFrame) -> pd.DataFrame:
    """The `table` as text for people: numbers are rounded, and an interval joins its value."""
    table = table.reset_index(drop=True)
    blocks = _rows_by_task(table)
    cells = {}
    for name, values in table.items():
        is_end_of_interval = name.endswith(("_low", "_high")) and name.rpartition("_")[0] in table
        if is_end_of_interval:
            continue
        if name in ("steps", "steps_planned"):
            cells[name] = [ABSENT if pd.isna(value) else f"{int(value):,}" for value in values]
        elif values.dtype == float:
            cells[name] = _rounded_texts(table, name, blocks)
        else:
            # A setting's column has the dtype `object`, so its numbers keep all their digits.
            cells[name] = [_text(value) for value in values]
    return pd.DataFrame(cells).rename(columns=HEADS)


def words_below(table: pd.DataFrame) -> str:
    """The caption and the notes of a `table` from `Comparison.table`, for a terminal."""
    lines = [textwrap.fill(table.attrs["caption"], _LINE_WIDTH)]
    for note in table.attrs["notes"]:
        lines.append(textwrap.fill(note, _LINE_WIDTH, initial_indent="- ", subsequent_indent="  "))
    return "\n".join(lines)


def number_format(values: Iterable[float], decimals: int | None = None) -> Callable[[float], str]:
    """A function that writes all numbers of a column with the same number of decimals.

    Args:
        values: The column's numbers.
        decimals: How many decimals to write. By default, that follows from the size of `values`.
    """
    if decimals is None:
        decimals = _decimals_for(values)

    def as_number(value: float) -> str:
        if not math.isfinite(value):
            return _text(float(value))
        is_short = abs(value) < 1e9 and decimals < 9
        text = f"{value:z,.{decimals}f}" if is_short else f"{value:.3g}"
        return text.replace("-", "−")

    return as_number


def _decimals_for(values: Iterable[float]) -> int:
    """How many decimals to show: about 4 significant digits, or at least 2 for numbers below 1."""
    sizes = [abs(value) for value in values if math.isfinite(value) and value != 0]
    # The largest number decides, unless it is far beyond the usual ones.
    size = min(max(sizes), 10 * float(np.median(sizes))) if sizes else 1
    digits_before_point = math.floor(math.log10(size)) + 1
    if digits_before_point > 0:
        return max(4 - digits_before_point, 0)
    return max(2 - digits_before_point, 3)


def _rows_by_task(table: pd.DataFrame) -> list[Any]:
    """The numbers of each task's rows. Tasks are rounded apart, since each has its own scale."""
    keys = [name for name in ("environment", "study", "task") if name in table]
    if not keys:
        return [table.index]
    return list(table.groupby(keys, sort=False).indices.values())


def _rounded_texts(table: pd.DataFrame, name: str, blocks: list[Any]) -> list[str]:
    """A column of floats as texts such as "12.5 [11.0, 14.0]".

    Each of `blocks` is a list of row numbers, whose texts get the same number of decimals.
    """
    unknown = pd.Series(np.nan, table.index)
    values = table[name].to_numpy()
    lows = table.get(f"{name}_low", unknown).to_numpy()
    highs = table.get(f"{name}_high", unknown).to_numpy()
    decimals = 2 if name in _PROBABILITIES else None

    texts = [""] * len(table)
    for rows in blocks:
        as_number = number_format(values[rows], decimals)
        for row in rows:
            texts[row] = as_number(values[row])
            if lows[row] <= highs[row]:  # This is false for NaN, which means no interval.
                texts[row] += f" [{as_number(lows[row])}, {as_number(highs[row])}]"
    return texts


def _text(value: Any) -> str:
    """One cell as text: a dash if it is missing, and a large whole number with commas."""
    if value is pd.NA:
        return ABSENT
    if type(value) is int and value >= 10_000:
        return f"{value:,}"
    return as_text(value)
