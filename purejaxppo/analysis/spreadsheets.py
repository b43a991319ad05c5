"""A user's table, from a DataFrame or from a CSV file as spreadsheets save them.

A number's decimal mark is the point or the comma before its decimals.
"""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.analysis.wording import clean_name, listed
from purejaxppo.config import UsageError

_DELIMITERS = (",", ";", "\t")
_Rows = list[list[str]]


class Spreadsheet(NamedTuple):
    """A user's table. Its methods read a column, and name the row of any cell that is wrong."""

    cells: pd.DataFrame  # Its index has the number of each line or row, as the user sees it.
    place: str  # Such as "Line {} of scores.csv".
    delimiter: str = ","

    def where(self, row: Any) -> str:
        """The words by which a message names the row with the index `row`."""
        return self.place.replace("{}", str(row), 1)

    def check_filled(self, column: str) -> None:
        """Raise a `UsageError` if `column` has an empty cell."""
        for row, cell in self.cells[column].items():
            if _text(cell) == "":
                where = self.where(row)
                raise UsageError(f"{where} has no {column}. Fill it in, or remove the row.")

    def names(self, column: str) -> pd.Series:
        """The cells of `column` as text. An empty cell raises a `UsageError`."""
        self.check_filled(column)
        return self.cells[column].map(_text)

    def numbers(self, column: str, are_whole: bool = False) -> pd.Series:
        """The cells of `column` as floats, with either a point or a comma before the decimals.

        Args:
            column: The column's name. An empty cell in it gives NaN.
            are_whole: Whether whole numbers are expected. If they aren't, "1,000" is refused as
                ambiguous, unless another cell shows what the comma means.
        """
        cells = self.cells[column].map(_text)
        marks = {_decimal_mark(cell) for cell in cells} - {""}
        if len(marks) == 1:
            # A number that can be read in only one way shows how its column is written.
            column_mark = marks.pop()
        elif are_whole:
            column_mark = self._usual_mark
        else:
            column_mark = ""
        numbers = [self._number(row, cell, column, column_mark) for row, cell in cells.items()]
        return pd.Series(numbers, cells.index)

    @property
    def _usual_mark(self) -> str:
        """The decimal mark to assume: a comma if semicolons separate cells, or else a point."""
        return "," if self.delimiter == ";" else "."

    def _number(self, row: Any, cell: str, column: str, column_mark: str) -> float:
        """Read one cell. `column_mark` is the column's decimal mark, or "" if that is unknown."""
        if cell == "":
            return math.nan
        text = cell.replace("−", "-")
        # Some countries separate thousands by a space or an apostrophe.
        text = re.sub(r"(?<=\d)[ '’](?=\d{3})", "", text)

        decimal_mark = _decimal_mark(text) or column_mark or self._usual_mark
        thousands_mark = "," if decimal_mark == "." else "."
        whole_part = re.match(rf"-?[1-9]\d{{0,2}}(\{thousands_mark}\d{{3}})+(?!\d)", text)
        if whole_part:
            if not column_mark and text.count(".") + text.count(",") == 1:
                raise UsageError(
                    f"{self.where(row)} has {cell}, whose mark may part thousands or decimals. "
                    f"Write it as {text.replace(thousands_mark, '')}, or with another number of "
                    "decimals."
                )
            text = whole_part[0].replace(thousands_mark, "") + text[whole_part.end() :]

        try:
            number = float(text.replace(",", "."))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise UsageError(
                f"{self.where(row)} has {cell!r} as its {column}. Write a number, as in -1200.5."
            )
        return number


def read_spreadsheet(
    source: pd.DataFrame | Path, needed: Sequence[str], optional: Sequence[str] = ()
) -> Spreadsheet:
    """Read some columns of a table. They are found by name, in any order and any case.

    Args:
        source: A DataFrame, or the path of a CSV file.
        needed: The columns that it must have, in lower case.
        optional: Further columns to keep, if it has them.
    """
    if isinstance(source, Path):
        table_name = str(source)
        table = _read_file(source, needed)
    else:
        table_name = "The table"
        # An index with a name, such as `seed`, counts as a column.
        frame = source.reset_index(drop=not any(source.index.names))
        _check_header(table_name, frame.columns, needed)
        table = Spreadsheet(frame, "Row {} of the table")

    cells = table.cells.rename(columns=_column_name)
    wanted = [name for name in (*needed, *optional) if name in cells]
    for name in wanted:
        if list(cells.columns).count(name) > 1:
            raise UsageError(f"{table_name} has several columns named {name}. Keep one.")
    if cells.empty:
        raise UsageError(f"{table_name} has no rows below its columns' names.")
    return table._replace(cells=cells[wanted])


def _missing_columns(header: Iterable[Any], needed: Sequence[str]) -> list[str]:
    present = {_column_name(cell) for cell in header}
    return [name for name in needed if name not in present]


def _check_header(table_name: str, header: Iterable[Any], needed: Sequence[str]) -> None:
    missing = _missing_columns(header, needed)
    if missing:
        raise UsageError(
            f"{table_name} has no column named {listed(missing, last='or')}. Its first line must "
            f"name the columns {listed(needed)}, as in docs/comparing.md."
        )


def _read_file(path: Path, needed: Sequence[str]) -> Spreadsheet:
    """Read a CSV file, whatever its delimiter, from the line that names the `needed` columns."""
    if path.suffix.lower() == ".npz":  # Stable-Baselines3 writes evaluations.npz.
        raise UsageError(
            f"{path} holds arrays, and not the columns {listed(needed)}. docs/comparing.md has a "
            "few lines that turn it into a CSV file."
        )
    rows_by_delimiter = _parse_with_each_delimiter(path)
    delimiter, header_index = _find_header(rows_by_delimiter, needed)
    rows = rows_by_delimiter[delimiter]
    header = rows[header_index] if rows else []
    _check_header(str(path), header, needed)

    cells = []
    line_numbers = []
    for index in range(header_index + 1, len(rows)):
        row = rows[index]
        line = index + 1
        if _is_blank(row):
            continue
        if not _is_blank(row[len(header) :]):
            raise UsageError(
                f"Line {line} of {path} has too many cells. Quote a cell that has a {delimiter!r}."
            )
        padded = row + [""] * len(header)
        cells.append(padded[: len(header)])
        line_numbers.append(line)
    frame = pd.DataFrame(cells, index=line_numbers, columns=header)
    return Spreadsheet(frame, f"Line {{}} of {path}", delimiter)


def _parse_with_each_delimiter(path: Path) -> dict[str, _Rows]:
    """The file's rows of cells, as they come out with each of the possible delimiters."""
    rows_by_delimiter = {}
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows_by_delimiter[delimiter] = list(reader)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    except (UnicodeDecodeError, csv.Error):
        raise UsageError(f"{path} isn't UTF-8 text. Save it as CSV UTF-8.") from None
    return rows_by_delimiter


def _find_header(rows_by_delimiter: dict[str, _Rows], needed: Sequence[str]) -> tuple[str, int]:
    """The delimiter and the index of the row that name the most `needed` columns.

    It need not be the first row, since a title may stand above the columns' names.
    """
    best = (",", 0)
    fewest_missing = len(needed)
    for delimiter, rows in rows_by_delimiter.items():
        for index, row in enumerate(rows):
            missing = len(_missing_columns(row, needed))
            if missing < fewest_missing:
                best = (delimiter, index)
                fewest_missing = missing
    return best


def _is_blank(cells: Sequence[str]) -> bool:
    return "".join(cells).strip() == ""


def _decimal_mark(cell: str) -> str:
    """A number's last point or comma, or "" if it has none or that may separate thousands."""
    if re.fullmatch(r"[-−]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*", cell):
        return ""
    marks = re.findall(r"[.,]", cell)
    return marks[-1] if marks else ""


def _column_name(cell: Any) -> str:
    return clean_name(str(cell)).lower()


def _text(cell: Any) -> str:
    return "" if pd.isna(cell) else clean_name(str(cell))
