"""A user's table, from a DataFrame or from a CSV file as spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.analysis.wording import clean_name, listed
from purejaxppo.config import UsageError

_DELIMITERS = ",;\t"


class Table(NamedTuple):
    """`cells` has the columns that were asked for, by the number of their line or row."""

    cells: pd.DataFrame
    place: str  # such as "Line {} of scores.csv"
    delimiter: str = ","

    def where(self, row: Any) -> str:
        return self.place.replace("{}", str(row), 1)

    def names(self, column: str) -> pd.Series:
        texts = self.cells[column].map(_text)
        empty = texts.index[texts == ""]
        if len(empty) > 0:
            where = self.where(empty[0])
            raise UsageError(f"{where} has no {column}. Fill it in, or remove the row.")
        return texts

    def numbers(self, column: str, are_whole: bool = False) -> pd.Series:
        """An empty cell gives NaN."""
        cells = self.cells[column].map(_text)
        # One number that can be read in only one way shows how its column is written.
        marks = {*map(_decimal_mark, cells)} - {""}
        mark = self._usual_mark if are_whole else ""
        if len(marks) == 1:
            mark = marks.pop()
        numbers = [self._number(row, cell, column, mark) for row, cell in cells.items()]
        return pd.Series(numbers, cells.index)

    @property
    def _usual_mark(self) -> str:
        """Where semicolons part the cells, a comma marks decimals."""
        return "," if self.delimiter == ";" else "."

    def _number(self, row: Any, cell: str, column: str, mark: str) -> float:
        text = re.sub(r"(?<=\d)[ '’](?=\d{3})", "", cell.replace("−", "-"))
        decimal = _decimal_mark(text) or mark or self._usual_mark
        thousands = "," if decimal == "." else "."
        grouped = re.match(rf"-?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+(?!\d)", text)
        if grouped and not mark and len(re.sub(r"[^.,]", "", text)) == 1:
            raise UsageError(
                f"{self.where(row)} has {cell}, whose mark may part thousands or decimals. Write "
                f"it as {re.sub('[.,]', '', text)}, or with another number of decimals."
            )
        if grouped:
            text = grouped[0].replace(thousands, "") + text[grouped.end() :]
        try:
            number = float(text.replace(",", ".") or "nan")
        except ValueError:
            number = math.inf
        if text and not math.isfinite(number):
            raise UsageError(
                f"{self.where(row)} has {cell!r} as its {column}. Write a number, as in -1200.5."
            )
        return number


def read_table(
    source: pd.DataFrame | Path, needed: Sequence[str], optional: Sequence[str] = ()
) -> Table:
    """Columns are found by their names, in any order and any case. Others are passed over."""
    if isinstance(source, Path):
        table = _read_file(source, needed)
    else:
        frame = source.reset_index(drop=not any(source.index.names))
        table = Table(frame, "Row {} of the table")
        _check_heads("The table", [*frame], needed)
    name = source if isinstance(source, Path) else "The table"
    cells = table.cells.rename(columns=_head)
    for head in (*needed, *optional):
        if [*cells].count(head) > 1:
            raise UsageError(f"{name} has several columns named {head}. Keep one.")
    if cells.empty:
        raise UsageError(f"{name} has no rows below its columns' names.")
    return table._replace(cells=cells[[x for x in (*needed, *optional) if x in cells]])


def _check_heads(name: object, heads: Sequence[Any], needed: Sequence[str]) -> None:
    present = {_head(head) for head in heads}
    missing = [head for head in needed if head not in present]
    if missing:
        raise UsageError(
            f"{name} has no column named {listed(missing, last='or')}. Its first line must name "
            f"the columns {listed(needed)}, as in docs/comparing.md."
        )


def _read_file(path: Path, needed: Sequence[str]) -> Table:
    if path.suffix.lower() == ".npz":  # such as Stable-Baselines3's evaluations.npz
        raise UsageError(
            f"{path} holds arrays, and not the columns {listed(needed)}. docs/comparing.md has a "
            "few lines that turn it into a CSV file."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        readings = {
            mark: [*csv.reader(io.StringIO(text), delimiter=mark, skipinitialspace=True)]
            for mark in _DELIMITERS
        }
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    except (UnicodeDecodeError, csv.Error):
        raise UsageError(f"{path} isn't UTF-8 text. Save it as CSV UTF-8.") from None
    # A title may stand above the names.
    delimiter, first = max(
        ((mark, i) for mark, rows in readings.items() for i in range(len(rows))),
        key=lambda at: len({*needed} & {*map(_head, readings[at[0]][at[1]])}),
        default=(",", 0),
    )
    heads, *rows = readings[delimiter][first:] or [[]]
    _check_heads(path, heads, needed)
    filled = {line: row for line, row in enumerate(rows, first + 2) if "".join(row).strip()}
    for line, row in filled.items():
        if "".join(row[len(heads) :]).strip():
            raise UsageError(
                f"Line {line} of {path} has too many cells. Quote a cell that has a {delimiter!r}."
            )
    cells = [(row + [""] * len(heads))[: len(heads)] for row in filled.values()]
    return Table(pd.DataFrame(cells, [*filled], heads), f"Line {{}} of {path}", delimiter)


def _decimal_mark(cell: str) -> str:
    """The last point or comma, unless it may part thousands."""
    if re.fullmatch(r"[-−]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", cell):
        return ""
    return re.sub(r"[^.,]", "", cell)[-1:]


def _head(name: Any) -> str:
    return clean_name(str(name)).lower()


def _text(cell: Any) -> str:
    return "" if pd.isna(cell) else clean_name(str(cell))
