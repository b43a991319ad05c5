"""Runs in a few lines of HTML, for a notebook."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from purejaxppo.analysis import sheets
from purejaxppo.analysis.comparison import EVERYTHING, EnvComparison
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.formats import as_cells
from purejaxppo.analysis.tables import RunTables, by_environment

_MOST_ROWS = 10  # for each environment


def run_as_html(run: RunTables, path: Path) -> str:
    environments = [*map(EnvComparison, by_environment([run]).values())]
    return as_html(str(path), environments, [EVERYTHING], "mean")


def as_html(
    title: str, environments: Sequence[EnvComparison], by: Sequence[str], statistic: str
) -> str:
    table, caption = sheets.ranking(environments, by, statistic)
    shown = table.groupby("environment").head(_MOST_ROWS)
    notes = [caption, *[f"The best {len(shown)} of {len(table)} rows."] * (len(shown) < len(table))]
    for each in environments:
        for run, sentences in zip(each.runs, findings(each), strict=True):
            status = run.facts["status"]
            sentences += [f"It is {status}."] * (status != "finished")
            notes += [f"{run.name}: {sentence}" for sentence in sentences]
    return "".join(
        [
            f"<p><b>{escape(title)}</b></p>",
            as_cells(shown).to_html(index=False, border=0),
            *(f"<p>{escape(sentence)}</p>" for sentence in notes),
        ]
    )
