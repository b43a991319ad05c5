"""Runs in a few lines of HTML, for a notebook."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

from purejaxppo.analysis import sheets
from purejaxppo.analysis.comparison import EVERYTHING, EnvComparison
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.formats import as_cells
from purejaxppo.analysis.ranking import leaders
from purejaxppo.analysis.tables import RunTables, by_environment

_MOST_ROWS = 10  # for each study


def run_as_html(run: RunTables, path: Path) -> str:
    environments = [*map(EnvComparison, by_environment([run]).values())]
    return as_html(str(path), environments, [EVERYTHING], "mean")


def as_html(
    title: str, environments: Sequence[EnvComparison], by: Sequence[str], statistic: str
) -> str:
    found = sheets.rank_all(environments, by, statistic)
    table, caption, verdict, _ = sheets.ranking(found, by, statistic)
    shown = table.groupby([name for name in ("environment", "study") if name in table]).head(
        _MOST_ROWS
    )
    notes = [
        verdict,
        caption,
        f"The best {len(shown)} of {len(table)} rows." * (len(shown) < len(table)),
    ]
    for each in environments:
        for name, best in leaders(each).items():
            status, sentences = best[0].group.choices[0].run.facts["status"], findings(each, best)
            sentences += [f"It is {status}."] * (status != "finished")
            notes += [f"{name}: {sentence}" for sentence in sentences]
    return "".join(
        [
            f"<p><b>{escape(title)}</b></p>",
            as_cells(shown).to_html(index=False, border=0),
            *(f"<p>{escape(sentence)}</p>" for sentence in notes if sentence),
        ]
    )
