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
    """The overview of one run, with its folder `path` as the title."""
    environments = [EnvComparison(parts) for parts in by_environment([run]).values()]
    return as_html(str(path), environments, by=[], statistic="mean")


def as_html(
    title: str, environments: Sequence[EnvComparison], by: Sequence[str], statistic: str
) -> str:
    """HTML with the best rows of each ranking, who won, and any signs of trouble in training.

    Args:
        title: The heading.
        environments: The runs in each environment.
        by: The settings whose values each get a row. Without any, all that were varied do.
        statistic: How a row combines its seeds: "mean" or "iqm".
    """
    rankings = sheets.rank_all(environments, by, statistic)
    sheet = sheets.ranking(rankings, by, statistic)
    keys = [name for name in ("environment", "study") if name in sheet.table]
    shown = sheet.table.groupby(keys).head(_MOST_ROWS)
    sentences = [*sheet.verdicts, sheet.caption]
    if len(shown) < len(sheet.table):
        sentences.append(f"These are the best {len(shown)} of {len(sheet.table)} rows.")
    sentences += _warnings(environments)

    parts = [f"<p><b>{escape(title)}</b></p>", as_cells(shown).to_html(index=False, border=0)]
    parts += [f"<p>{escape(sentence)}</p>" for sentence in sentences]
    if sheet.notes:
        items = "".join(f"<li>{escape(note)}</li>" for note in sheet.notes)
        parts.append(f"<details><summary>Notes</summary><ul>{items}</ul></details>")
    return "".join(parts)


def _warnings(environments: Sequence[EnvComparison]) -> list[str]:
    """A sentence for each run that hasn't finished, and then one for each sign of trouble."""
    unfinished = []
    signs = []
    for comparison in environments:
        for run in comparison.runs:
            if run.facts["status"] != "finished" and not run.is_outside:
                unfinished.append(f"The run “{run.name}” is {run.facts['status']}.")
            for sentence in findings(comparison, run):
                signs.append(f"{run.name}: {sentence}")
    if signs:
        signs.append(sheets.MEMBER)
    return unfinished + signs
