"""The tables that list what is compared: the runs, and each seed's score.

A method is one of the things compared, and a task is an environment with its options. An outside
run is a user's table of scores from another library or a paper.
A variant is the settings that set a task apart from its plain environment, as text such as
"env_params.gravity = 5".
"""

import math
from typing import Any

import pandas as pd

from purejaxppo.analysis.comparison import TOTAL_STEPS, is_number
from purejaxppo.analysis.formats import Sheet
from purejaxppo.analysis.leaderboards import split
from purejaxppo.analysis.methods import Environments, name_of_all, task_name
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import ABSENT, as_text, listed

MEMBER = "A member is one seed with one choice of settings."
_MOST_VALUES_LISTED = 4


def runs(environments: Environments) -> Sheet:
    """A row for each run in each of the `environments`, with the settings that were varied."""
    rows = []
    settings_texts = []
    for comparison in environments:
        names = [name for name in comparison.varied if name != TOTAL_STEPS]
        for run in comparison.runs:
            values = comparison.values_of(run)
            varied = {name: _summarise(values[name]) for name in names}
            rows.append(_facts(run) | varied)
            settings_texts.append(_as_one_text(varied))

    table = pd.DataFrame(rows, dtype=object).astype({"steps_per_second": float})
    brief = table[["environment", "run", "members", "steps"]].convert_dtypes()
    where = name_of_all(environments)
    caption = f"The runs in {where}, and the settings that were varied. {MEMBER}"
    return Sheet(table, caption, brief=brief.assign(settings=settings_texts))


def seeds(environments: Environments) -> Sheet:
    """A row for each method, task, seed and step in the `environments`, with its score."""
    rows = []
    for comparison in environments:
        for board in split(comparison, by=[]).boards:
            task = task_name(comparison.env, board.variant)
            for group in board.groups:
                for row in group.rows:
                    score = math.nan if row.diverged else row.score
                    rows.append((group.label, task, row.seed, row.steps, score, row.run.name))
    table = pd.DataFrame(rows, columns=["method", "task", "seed", "step", "score", "run"])
    # An outside score without a step may be on several leaderboards.
    table = table.drop_duplicates().astype({"step": "Int64"}).reset_index(drop=True)
    return Sheet(table, f"Each seed's score in {name_of_all(environments)}.")


def _facts(run: RunTables) -> dict[str, Any]:
    """A run's row of the table, without its settings: its status, size, steps and speed."""
    if len(run.metrics) > 0:
        steps = int(run.metrics.step.max())
    elif run.is_outside:
        steps = None
    else:
        steps = 0
    return {
        "run": run.name,
        "environment": run.env,
        "status": run.facts["status"],
        "members": len(run.summary),
        "steps": steps,
        "steps_planned": run.settings.get(TOTAL_STEPS),
        "steps_per_second": run.facts.get("steps_per_second"),
        "devices": run.facts.get("devices"),
    }


def _summarise(values: pd.Series) -> Any:
    """A run's one value of a setting, or a few words for all of its values."""
    by_text = {as_text(value): value for value in values}
    by_text.pop(ABSENT, None)
    distinct = list(by_text.values())
    if not distinct:
        return None
    if len(distinct) == 1:
        return distinct[0]
    if len(distinct) > _MOST_VALUES_LISTED and all(is_number(value) for value in distinct):
        return f"{len(distinct)} values from {as_text(min(distinct))} to {as_text(max(distinct))}"
    return listed(by_text, _MOST_VALUES_LISTED)


def _as_one_text(values: dict[str, Any]) -> str:
    """Settings and their values as one text, such as "lr = 0.001; clip = 0.1 and 0.2"."""
    parts = []
    for name, value in values.items():
        if as_text(value) != ABSENT:
            parts.append(f"{name} = {as_text(value)}")
    return "; ".join(parts)
