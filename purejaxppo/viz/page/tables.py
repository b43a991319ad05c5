"""A table as the page gets it: its cells, its files and its verdicts, all written out.

A viewer may untick runs. That changes no number, so the page only has to leave out rows. A
verdict is the sentence that says which method won.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from purejaxppo.analysis.formats import Sheet, as_cells, csv_line, csv_lines
from purejaxppo.analysis.latex import as_latex
from purejaxppo.analysis.ranking import Standing, verdict

# In a ranking's CSV file, these stand for the two cells that depend on which rows are shown.
# Unicode reserves the characters, so no text has them.
RANK = "\ufdd0"
BEATS = "\ufdd1"
_MOST_VERDICTS = 300


def table_content(sheet: Sheet, columns: Sequence[str] = ()) -> dict[str, Any]:
    """A table's files, and the text of its cells. Given `columns`, only those are shown."""
    cells = as_cells(sheet.table[columns] if columns else sheet.table)
    return files_content(sheet) | {"heads": list(cells), "cells": cells.to_numpy().tolist()}


def csv_cell(text: str) -> str:
    """One CSV cell with its comma, so that the page can put a chart's numbers after it."""
    return csv_line([text, 0]).removesuffix("0\r\n")


def files_content(sheet: Sheet, has_latex: bool = True) -> dict[str, Any]:
    """A table's caption, and its CSV and LaTeX files with a separate text for each row."""
    content = {"caption": sheet.caption, "csv": csv_lines(sheet.table)._asdict()}
    if has_latex:
        content["latex"] = as_latex(sheet)._asdict()
    return content


def verdicts_content(rows: Sequence[Standing], scope: str = "") -> list[dict[str, Any]]:
    """The verdict of all rows, and the verdicts that take its place when runs are unticked.

    Each holds while the runs in `hidden` are unticked, and the runs in `shown`, which its sentence
    is about, are ticked. Unticking one of those leads to another verdict. A breadth-first search
    finds them all, up to a limit.
    """
    verdicts: list[dict[str, Any]] = []
    queue: deque[frozenset[str]] = deque([frozenset()])
    seen = set(queue)
    while queue and len(verdicts) < _MOST_VERDICTS:
        hidden = queue.popleft()
        remaining = [row for row in rows if hidden.isdisjoint(row.runs)]
        result = verdict(remaining, scope)
        runs: set[str] = set()
        for row in result.rows:
            runs.update(row.runs)
        shown = sorted(runs)
        verdicts.append({"hidden": sorted(hidden), "shown": shown, "sentence": result.sentence})
        for run in shown:
            next_hidden = hidden | {run}
            if next_hidden not in seen:
                seen.add(next_hidden)
                queue.append(next_hidden)
    return verdicts
