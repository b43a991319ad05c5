"""Scores and curves from other libraries or from papers, as if they were runs."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from purejaxppo.analysis.curves import RETURN
from purejaxppo.analysis.identity import short_name
from purejaxppo.analysis.scores import EVAL_RETURN, curve_names
from purejaxppo.analysis.spreadsheets import read_table
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import listed, quoted
from purejaxppo.config import UsageError

OutsideTable: TypeAlias = pd.DataFrame | Path
OUTSIDE = " (outside)"  # ends the name of each such method
_KEYS = ["method", "task", "seed", "step"]
_NEAR = 0.98  # a curve that ends within 2% of a step counts as reaching it


def read_outside(tables: Sequence[OutsideTable]) -> pd.DataFrame:
    """A row for each score. Its `step` is NaN where the table gives none."""
    parts = [*map(_read, tables)] or [pd.DataFrame(columns=[*_KEYS, "score", "where"])]
    rows = pd.concat(parts, ignore_index=True)
    repeated = rows[rows.duplicated(_KEYS)]
    if len(repeated) > 0:
        row = next(repeated.itertuples())
        raise UsageError(
            f"{row.where} gives {row.method} a second score on {row.task}, for seed {row.seed}. "
            "Give each seed one row, or for a curve, one for each value of a column named step."
        )
    has_curve = rows.groupby(["method", "task"]).step.transform("count") > 0
    stepless = rows[has_curve & rows.step.isna()]
    if len(stepless) > 0:
        row = next(stepless.itertuples())
        raise UsageError(
            f"{row.where} has no step, though other rows of {row.method} on {row.task} have one. "
            "Fill it in, or remove the row."
        )
    return rows.sort_values("step", kind="stable")


def as_runs(rows: pd.DataFrame, envs: Collection[str], rank_by: str | None) -> list[RunTables]:
    """One for each method and task. `envs` are the environments of the runs beside them."""
    runs = []
    for (method, task), own in rows.groupby(["method", "task"]):
        env, variant = _split(task, envs)
        labels = sorted({*own.seed}, key=lambda seed: (len(seed), seed))
        own = own.assign(member=own.seed.map(labels.index)).sort_values("member", kind="stable")
        by_member, curves = own.groupby("member"), own.dropna(subset="step")
        summary = pd.DataFrame(
            {
                "member": range(len(labels)),
                "seed": [*map(int, labels)] if all(map(str.isdecimal, labels)) else labels,
                "diverged": False,
                EVAL_RETURN: by_member.score.last().to_numpy(),
            }
        )
        metrics = curves[["member", "step"]].assign(
            seconds=np.nan, **dict.fromkeys(curve_names(rank_by or RETURN), curves.score)
        )
        facts = {"status": "from outside", "variant": variant}
        settings = {"env": env, "sweep": {}}
        runs.append(RunTables(method + OUTSIDE, settings, summary, metrics, facts))
    return runs


def names_of(rows: pd.DataFrame, envs: Collection[str]) -> list[tuple[str, str]]:
    """The environment and the name of each of those runs."""
    pairs = rows[["task", "method"]].drop_duplicates().to_numpy()
    return [(_split(task, envs)[0], method + OUTSIDE) for task, method in pairs]


def unmatched(rows: pd.DataFrame, envs: Collection[str]) -> list[str]:
    """A sentence about the tasks that no run has, which are most often spelled another way."""
    names = [task for task in sorted(set(rows.task)) if _split(task, envs)[0] not in envs]
    if not envs or not names:
        return []
    return [
        f"No run has these tasks of the outside scores: {quoted(names, len(names))}. The runs "
        f"have {quoted(sorted(envs), 12)}."
    ]


def last_step(run: RunTables) -> int | None:
    """The last that all its seeds reach, or None if its table gives no steps."""
    return None if run.metrics.empty else int(run.metrics.groupby("member").step.max().min())


def read_at(run: RunTables, step: int | None) -> tuple[np.ndarray, str]:
    """Each seed's score at a step, and a sentence if there is more to say.

    A score is NaN where the seed's curve doesn't reach that step.
    """
    if step is None:
        remark = f"The table of “{run.name}” doesn't say after how many steps it was scored."
        return run.summary[EVAL_RETURN].to_numpy(), remark
    scores, short, nearest = np.full(len(run.summary), np.nan), [], []
    for member, own in run.metrics.groupby("member"):
        steps, values = own.step.to_numpy(), own.iloc[:, -1].to_numpy()
        seed = run.summary.seed[member]
        if steps[-1] < _NEAR * step:
            short.append(f"seed {seed} stops at {steps[-1]:,.0f}")
        elif _NEAR * steps[0] > step:
            short.append(f"seed {seed} begins at {steps[0]:,.0f}")
        else:
            scores[member] = np.interp(step, steps, values)
            if step not in steps:
                nearest = [*steps[steps < step][-1:], *steps[steps > step][:1]]
    if len(short) == len(scores):
        ends = f"{run.metrics.step.min():,.0f} to {run.metrics.step.max():,.0f}"
        return scores, f"“{run.name}” has no score at {step:,} steps: its curves go from {ends}."
    if short:
        return scores, f"“{run.name}” has no score at {step:,} steps: its {listed(short)}."
    if len(nearest) == 2:
        points = f"its scores at {nearest[0]:,.0f} and {nearest[1]:,.0f}"
        return scores, f"At {step:,} steps, “{run.name}” is interpolated between {points}."
    if nearest:
        return scores, f"“{run.name}” is read at its nearest point, {nearest[0]:,.0f} steps."
    return scores, ""


def short_seeds(run: RunTables) -> list[str]:
    """A sentence about the seeds whose curves end before the others'."""
    ends = run.metrics.groupby("member").step.max()
    short = ends[ends < _NEAR * ends.max()]
    if short.empty:
        return []
    seeds = [
        f"seed {run.summary.seed[member]} stops at {end:,.0f}" for member, end in short.items()
    ]
    return [
        f"“{run.name}” has no score after {short.min():,.0f} steps: its {listed(seeds)}, "
        f"while others go on to {ends.max():,.0f}."
    ]


def _read(source: OutsideTable) -> pd.DataFrame:
    table = read_table(source, ("method", "task", "seed", "score"), ("step",))
    rows = pd.DataFrame({name: table.names(name) for name in _KEYS[:3]})
    table.names("score")  # leaving out a seed that failed would flatter its method
    rows = rows.assign(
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


def _split(task: str, envs: Collection[str]) -> tuple[str, str]:
    """The environment, and what follows in a name such as "Ant, env_params.gravity = 5"."""
    name, _, variant = task.partition(", ")
    return next(((env, variant) for env in (name, short_name(name)) if env in envs), (task, ""))
