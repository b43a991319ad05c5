"""A table as LaTeX that fits a paper's page."""

import math
import re

import pandas as pd

from purejaxppo.analysis.formats import HEADS, Lines, Sheet, as_cells
from purejaxppo.analysis.latex_text import escape
from purejaxppo.analysis.outside import OUTSIDE
from purejaxppo.config.algorithms import BUILT_IN

# The size of an article's page, in the table's small type.
_LINES_PER_PAGE = 38
_CHARACTERS_PER_LINE = 70
_FEWEST_CHARACTERS = 18  # A column that is wrapped is at least this wide.
_COLUMN_GAP = 2  # In characters.
_LINES_PER_HEADING = 1.5


def as_latex(sheet: Sheet) -> Lines:
    """The `sheet` as a LaTeX table, or as several if it is longer than a page."""
    table = _table_for_a_paper(sheet)
    # These columns become headings above their rows, which takes less room.
    heading_columns = [name for name in ("study", "environment", "task") if name in table]
    headings = [", ".join(row) for row in table[heading_columns].to_numpy().tolist()]
    texts = as_cells(table).drop(columns=[HEADS[name] for name in heading_columns])

    numeric = {HEADS.get(name, name) for name in table.select_dtypes("number")}
    with_interval = [HEADS.get(name, name) for name in table if f"{name}_low" in table]
    # Several intervals side by side would be too wide, so each then goes below its value.
    stacked = with_interval if len(with_interval) > 1 else []
    cells, width, row_height = _fit_to_page(texts, numeric, stacked)

    caption = sheet.caption
    if sheet.bold:
        caption = caption.removesuffix(".") + "; bold marks an interval that overlaps no other."
    for row in sheet.bold:
        score_column = with_interval[0]
        cells.loc[row, score_column] = rf"\textbf{{{cells.loc[row, score_column]}}}"

    frame = _Frame(list(cells), numeric, width)
    rows = [" & ".join(row) + " \\\\\n" for row in cells.to_numpy().tolist()]
    return Lines(rows, _text_between_rows(frame, caption, headings, row_height))


class _Frame:
    """The LaTeX around a table's rows. `width` is the table's, in characters."""

    def __init__(self, columns: list[str], numeric: set[str], width: int) -> None:
        self._columns = columns
        self._alignments = "".join("r" if name in numeric else "l" for name in columns)
        # In a paper of two columns, a starred table spans both.
        self._environment = "table*" if width > _CHARACTERS_PER_LINE * 2 / 3 else "table"

    def begin(self, title: str) -> str:
        """The LaTeX that opens the table, down to its columns' names. `title` is LaTeX too."""
        column_names = " & ".join(escape(name) for name in self._columns)
        lines = [
            rf"\begin{{{self._environment}}}",
            r"\centering\small",
            rf"{title}\medskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{self._alignments}}}",
            r"\toprule",
            rf"{column_names} \\",
        ]
        return "\n".join(lines) + "\n"

    def heading(self, text: str) -> str:
        """A row that spans all columns, with `text` in italics."""
        return rf"\multicolumn{{{len(self._columns)}}}{{l}}{{\itshape {escape(text)}}} \\" + "\n"

    def end(self) -> str:
        return f"\\bottomrule\n\\end{{tabular}}}}\n\\end{{{self._environment}}}\n"


def _text_between_rows(
    frame: _Frame, caption: str, headings: list[str], row_height: int
) -> dict[int, str]:
    """The LaTeX to put before each row, by its number: the start, headings, breaks and end."""
    shows_headings = len(set(headings)) > 1
    start = frame.begin(rf"\caption{{{escape(caption)}}}")
    between = {0: "% Needs \\usepackage{booktabs,graphicx}\n" + start}
    lines_used = 0.0
    for row, heading in enumerate(headings):
        if lines_used + row_height > _LINES_PER_PAGE:
            between[row] = frame.end() + frame.begin(r"\textit{Continued}\par")
            lines_used = 0
        begins_page = row in between
        if begins_page or heading != headings[row - 1]:
            between[row] = between.get(row, "") + "\\midrule\n"
            if shows_headings:
                between[row] += frame.heading(heading)
                lines_used += _LINES_PER_HEADING
        lines_used += row_height
    row_count = len(headings)
    between[row_count] = between.get(row_count, "") + frame.end()
    return between


def _table_for_a_paper(sheet: Sheet) -> pd.DataFrame:
    """The sheet's narrow table, with shorter labels, and `diverged` only if any seed did."""
    table = sheet.table if sheet.brief is None else sheet.brief
    table = table.reset_index(drop=True)
    if "diverged" in table and not table.diverged.any():
        table = table.drop(columns="diverged")
    for name in ("method", "other", "group"):
        if name in table:
            table[name] = table[name].map(_label_for_a_paper)
    return table


def _label_for_a_paper(label: str) -> str:
    """Write "PPO" for "algorithm = ppo", and "mine" for "algorithm = mine.py"."""

    def algorithm_name(match: re.Match[str]) -> str:
        algorithm = match[1]
        if algorithm in BUILT_IN:
            return algorithm.upper()
        return algorithm.replace(".py", "")

    return re.sub(r"\balgorithm = ([^,]+)", algorithm_name, label).removesuffix(OUTSIDE)


def _fit_to_page(
    texts: pd.DataFrame, numeric: set[str], stacked: list[str]
) -> tuple[pd.DataFrame, int, int]:
    """Escape the cells, and wrap the columns of text that are too wide.

    Args:
        texts: The cells as plain text.
        numeric: The columns of numbers, which are never wrapped.
        stacked: The columns whose intervals go below their values.

    Returns:
        The cells as LaTeX, the table's width in characters, and a row's height in lines.
    """
    widths = {name: _column_width(name, texts[name], name in stacked) for name in texts}
    text_columns = [name for name in texts if name not in numeric]
    width_of_numbers = sum(widths[name] + _COLUMN_GAP for name in texts if name in numeric)
    room_for_each = (_CHARACTERS_PER_LINE - width_of_numbers) // max(len(text_columns), 1)
    max_width = max(room_for_each, _FEWEST_CHARACTERS)

    cells = texts.map(escape)
    row_height = 2 if stacked else 1
    for name in stacked:
        cells[name] = texts[name].map(_stacked)
    for name in text_columns:
        if widths[name] > max_width:
            cells[name] = _wrapped(cells[name], max_width)
            # Lines break between words, so they need about a fifth more room than their text.
            row_height = max(row_height, math.ceil(1.2 * widths[name] / max_width))
    table_width = sum(min(width, max_width) + _COLUMN_GAP for width in widths.values())
    return cells, table_width, row_height


def _column_width(name: str, texts: pd.Series, is_stacked: bool) -> int:
    """The length of a column's longest line, in characters."""
    lines = [name]
    for text in texts:
        if is_stacked:
            lines += text.split(" ", 1)
        else:
            lines.append(text)
    return max(len(line) for line in lines)


def _wrapped(cells: pd.Series, width: int) -> pd.Series:
    """Each cell as a paragraph of `width` characters, which may also break after _ and /."""
    breakable = cells.str.replace(r"(\\_|/)", r"\1\\allowbreak{}", regex=True)
    ems = width / 2  # A character is about half an em wide.
    return rf"\parbox[t]{{{ems:g}em}}{{\raggedright " + breakable + r"\strut}"


def _stacked(text: str) -> str:
    """A value with its interval below it."""
    value, _, interval = text.partition(" ")
    lines = rf"{escape(value)}\\\scriptsize {escape(interval)}"
    return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{lines}\end{{tabular}}"
