"""A table as the page gets it: its cells, its files and its verdicts, all written out.

A viewer may untick runs. That changes no number, so the page only has to leave out rows.
"""

from collections.abc import Sequence
from typing import Any

from purejaxppo.analysis.formats import Sheet, as_cells, csv_line, csv_lines
from purejaxppo.analysis.latex import as_latex
from purejaxppo.analysis.ranking import Standing, verdict

# In a ranking's CSV file, these stand for the two cells that depend on which rows are shown.
RANK, BEATS = "\ufdd0", "\ufdd1"  # no text has these characters
_MOST_VERDICTS = 300


def table_content(sheet: Sheet, columns: Sequence[str] = ()) -> dict[str, Any]:
    cells = as_cells(sheet.table[columns] if columns else sheet.table)
    return files_content(sheet) | {"heads": list(cells), "cells": cells.to_numpy().tolist()}


def csv_cell(text: str) -> str:
    """With its comma, so that the page can put a chart's numbers after it."""
    return csv_line([text, 0]).removesuffix("0\r\n")


def files_content(sheet: Sheet, has_latex: bool = True) -> dict[str, Any]:
    content = {"caption": sheet.caption, "csv": csv_lines(sheet.table)._asdict()}
    if has_latex:
        content["latex"] = as_latex(sheet)._asdict()
    return content


def verdicts_content(rows: Sequence[Standing], scope: str = "") -> list[dict[str, Any]]:
    """The verdict of all rows, and the verdicts that take its place when runs are unticked.

    One holds while the runs in `hidden` are unticked, and those in `shown`, which it names, are
    not. So it has a successor for each of those.
    """
    found: list[dict[str, Any]] = []
    waiting = [frozenset[str]()]
    seen = set(waiting)
    while waiting and len(found) < _MOST_VERDICTS:
        hidden = waiting.pop(0)
        said = verdict([row for row in rows if hidden.isdisjoint(row.runs)], scope)
        shown = sorted({run for row in said.rows for run in row.runs})
        found.append({"hidden": sorted(hidden), "shown": shown, "sentence": said.sentence})
        for run in shown:
            if hidden | {run} not in seen:
                seen.add(hidden | {run})
                waiting.append(hidden | {run})
    return found
