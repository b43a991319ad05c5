"""Runs in a few lines of HTML, for a notebook."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from purejaxppo.analysis import sheets
from purejaxppo.analysis.comparison import EnvComparison
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.formats import as_cells
from purejaxppo.analysis.tables import RunTables, by_environment

_MOST_ROWS = 10  # of each ranking


def run_as_html(run: RunTables, path: Path) -> str:
    environments = [*map(EnvComparison, by_environment([run]).values())]
    return as_html(str(path), environments, [], "mean")


def as_html(
    title: str, environments: Sequence[EnvComparison], by: Sequence[str], statistic: str
) -> str:
    found = sheets.rank_all(environments, by, statistic)
    sheet = sheets.ranking(found, by, statistic)
    keys = [name for name in ("environment", "study") if name in sheet.table]
    shown = sheet.table.groupby(keys).head(_MOST_ROWS)
    sentences = [*sheet.verdicts, sheet.caption]
    if len(shown) < len(sheet.table):
        sentences.append(f"These are the best {len(shown)} of {len(sheet.table)} rows.")
    signs = []
    for each in environments:
        for run in each.runs:
            if run.facts["status"] != "finished" and not run.is_outside:
                sentences.append(f"The run “{run.name}” is {run.facts['status']}.")
            signs += [f"{run.name}: {sentence}" for sentence in findings(each, run)]
    if signs:
        sentences += [*signs, sheets.MEMBER]

    parts = [f"<p><b>{escape(title)}</b></p>", as_cells(shown).to_html(index=False, border=0)]
    parts += [f"<p>{escape(sentence)}</p>" for sentence in sentences]
    if sheet.notes:
        items = "".join(f"<li>{escape(note)}</li>" for note in sheet.notes)
        parts.append(f"<details><summary>Notes</summary><ul>{items}</ul></details>")
    return "".join(parts)
