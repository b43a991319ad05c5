"""Scores and curves from other libraries or from papers, as if they were runs.

These are called outside scores. A method is what such a table compares, such as an algorithm, and a
task is an environment with its options.
A variant is the settings that set a task apart from its plain environment, as text such as
"env_params.gravity = 5".
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from purejaxppo.analysis.curves import RETURN
from purejaxppo.analysis.identity import short_name
from purejaxppo.analysis.scores import EVAL_RETURN, curve_names
from purejaxppo.analysis.spreadsheets import read_spreadsheet
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import listed, quoted
from purejaxppo.config import UsageError

OutsideTable: TypeAlias = pd.DataFrame | Path
OUTSIDE = " (outside)"  # The name of each outside method ends with this.
_KEYS = ["method", "task", "seed", "step"]
_NEAR = 0.98  # A curve that ends within 2% of a step counts as reaching it.


def read_outside(tables: Sequence[OutsideTable]) -> pd.DataFrame:
    """Read and check the user's `tables` of scores.

    Returns:
        A row for each score, with its `method`, `task`, `seed`, `step` and `score`. The `step` is
        NaN where the table gives none. `where` names the row for messages.
    """
    parts = [_read_table(table) for table in tables]
    if not parts:
        parts = [pd.DataFrame(columns=[*_KEYS, "score", "where"])]
    rows = pd.concat(parts, ignore_index=True)

    repeated = rows[rows.duplicated(_KEYS)]
    if len(repeated) > 0:
        row = next(repeated.itertuples())
        raise UsageError(
            f"{row.where} gives {row.method} a second score on {row.task}, for seed {row.seed}. "
            "Give each seed one row, or for a curve, one for each value of a column named step."
        )
    has_curve = rows.groupby(["method", "task"]).step.transform("count") > 0
    without_step = rows[has_curve & rows.step.isna()]
    if len(without_step) > 0:
        row = next(without_step.itertuples())
        raise UsageError(
            f"{row.where} has no step, though other rows of {row.method} on {row.task} have one. "
            "Fill it in, or remove the row."
        )
    return rows.sort_values("step", kind="stable")


def as_runs(rows: pd.DataFrame, envs: Collection[str], rank_by: str | None) -> list[RunTables]:
    """A run for each method and task of the outside scores.

    Args:
        rows: The table that `read_outside` returns.
        envs: The environments of the runs that they are compared with.
        rank_by: The metric that the scores are taken to be. By default, the return.
    """
    runs = []
    for (method, task), method_rows in rows.groupby(["method", "task"]):
        env, variant = _split_task(task, envs)
        summary, metrics = _summary_and_metrics(method_rows, rank_by)
        run = RunTables(
            name=method + OUTSIDE,
            settings={"env": env, "sweep": {}},
            summary=summary,
            metrics=metrics,
            facts={"status": "from outside", "variant": variant},
        )
        runs.append(run)
    return runs


def names_of(rows: pd.DataFrame, envs: Collection[str]) -> list[tuple[str, str]]:
    """The environment and the name of each run that `as_runs` makes of these arguments."""
    names = []
    for task, method in rows[["task", "method"]].drop_duplicates().to_numpy():
        env, _ = _split_task(task, envs)
        names.append((env, method + OUTSIDE))
    return names


def notes_on_unknown_tasks(rows: pd.DataFrame, envs: Collection[str]) -> list[str]:
    """A note on the tasks in `rows` that are none of `envs`. Most often they are misspelled."""
    tasks = []
    for task in sorted(set(rows.task)):
        env, _ = _split_task(task, envs)
        if env not in envs:
            tasks.append(task)
    if not envs or not tasks:
        return []
    return [
        f"No run has these tasks of the outside scores: {quoted(tasks, len(tasks))}. The runs "
        f"have {quoted(sorted(envs), 12)}."
    ]


def last_step(run: RunTables) -> int | None:
    """The last step that all seeds of an outside `run` reach, or None if it has no steps."""
    if run.metrics.empty:
        return None
    return int(run.metrics.groupby("member").step.max().min())


def read_at(run: RunTables, step: int | None) -> tuple[np.ndarray, str]:
    """Read an outside `run` at `step`, which is None if its table gives no steps.

    Returns:
        The scores [seeds], which are NaN where a seed's curve doesn't cover the step. Then a
        remark for the reader, which may be "".
    """
    if step is None:
        remark = f"The table of “{run.name}” doesn't say after how many steps it was scored."
        return run.summary[EVAL_RETURN].to_numpy(), remark

    scores = np.full(len(run.summary), np.nan)
    missing = []
    neighbours = []
    for member, curve in run.metrics.groupby("member"):
        steps = curve.step.to_numpy()
        values = curve.iloc[:, -1].to_numpy()  # The last column holds the scores.
        seed = run.summary.seed[member]
        if steps[-1] < _NEAR * step:
            missing.append(f"seed {seed} stops at {steps[-1]:,.0f}")
        elif _NEAR * steps[0] > step:
            missing.append(f"seed {seed} begins at {steps[0]:,.0f}")
        else:
            scores[member] = np.interp(step, steps, values)
            if step not in steps:
                last_before = steps[steps < step][-1:]
                first_after = steps[steps > step][:1]
                neighbours = [*last_before, *first_after]
    return scores, _remark_at(run, step, missing, neighbours)


def notes_on_short_curves(run: RunTables) -> list[str]:
    """A note on the seeds of an outside `run` whose curves end before the others', if any do."""
    ends = run.metrics.groupby("member").step.max()
    early_ends = ends[ends < _NEAR * ends.max()]
    if early_ends.empty:
        return []
    seeds = []
    for member, end in early_ends.items():
        seeds.append(f"seed {run.summary.seed[member]} stops at {end:,.0f}")
    return [
        f"“{run.name}” has no score after {early_ends.min():,.0f} steps: its {listed(seeds)}, "
        f"while others go on to {ends.max():,.0f}."
    ]


def _remark_at(run: RunTables, step: int, missing: list[str], neighbours: list[float]) -> str:
    """A sentence on how an outside run was read at `step`, or "" if it has that very step.

    `missing` describes the seeds without a score. `neighbours` are the nearest steps that it has.
    """
    if len(missing) == len(run.summary):
        span = f"{run.metrics.step.min():,.0f} to {run.metrics.step.max():,.0f}"
        return f"“{run.name}” has no score at {step:,} steps: its curves go from {span}."
    if missing:
        return f"“{run.name}” has no score at {step:,} steps: its {listed(missing)}."
    if len(neighbours) == 2:
        points = f"its scores at {neighbours[0]:,.0f} and {neighbours[1]:,.0f}"
        return f"At {step:,} steps, “{run.name}” is interpolated between {points}."
    if len(neighbours) == 1:
        return f"“{run.name}” is read at its nearest point, {neighbours[0]:,.0f} steps."
    return ""


def _read_table(source: OutsideTable) -> pd.DataFrame:
    """Read and check one table of outside scores, with the columns that `read_outside` lists."""
    table = read_spreadsheet(source, ("method", "task", "seed", "score"), optional=("step",))
    rows = pd.DataFrame({name: table.names(name) for name in ("method", "task", "seed")})
    # Leaving out a seed that failed would favour its method, so every row needs a score.
    table.check_filled("score")
    rows = rows.assign(
        # A spreadsheet may write the seed 7 as "007" or "7.0".
        seed=rows.seed.str.replace(r"^0*(\d+)([.,]0*)?$", r"\1", regex=True),
        step=table.numbers("step", are_whole=True) if "step" in table.cells else np.nan,
        score=table.numbers("score"),
        where=rows.index.map(table.where),
    )
    wrong = rows[(rows.step < 0) | (rows.step % 1 > 0)]
    if len(wrong) > 0:
        row = next(wrong.itertuples())
        raise UsageError(f"{row.where} has the step {row.step:g}. Count whole environment steps.")
    return rows


def _summary_and_metrics(
    rows: pd.DataFrame, rank_by: str | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One method's scores on one task, as the tables of a run with a member for each seed."""
    # Seeds are text here, so sorting by length first puts "9" before "10".
    seeds = sorted(set(rows.seed), key=lambda seed: (len(seed), seed))
    rows = rows.assign(member=rows.seed.map(seeds.index)).sort_values("member", kind="stable")
    are_numbers = all(seed.isdecimal() for seed in seeds)
    summary = pd.DataFrame(
        {
            "member": range(len(seeds)),
            "seed": [int(seed) for seed in seeds] if are_numbers else seeds,
            "diverged": False,
            EVAL_RETURN: rows.groupby("member").score.last().to_numpy(),
        }
    )

    curves = rows.dropna(subset="step")
    metrics = curves[["member", "step"]].assign(seconds=np.nan)
    for name in curve_names(rank_by or RETURN):
        metrics[name] = curves.score
    return summary, metrics


def _split_task(task: str, envs: Collection[str]) -> tuple[str, str]:
    """Split a name such as "Ant, env_params.gravity = 5" into one of `envs` and its variant.

    A task that begins with none of `envs` is an environment of its own, without a variant.
    """
    name, _, variant = task.partition(", ")
    if name in envs:
        return name, variant
    if short_name(name) in envs:
        return short_name(name), variant
    return task, ""
