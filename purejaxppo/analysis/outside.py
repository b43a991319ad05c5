"""Scores and curves from other libraries or from papers, as if they were runs."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from purejaxppo.analysis.curves import RETURN
from purejaxppo.analysis.scores import EVAL_RETURN, curve_names
from purejaxppo.analysis.spreadsheets import read_table
from purejaxppo.analysis.tables import RunTables, env_name
from purejaxppo.analysis.wording import listed
from purejaxppo.config import UsageError

OutsideTable: TypeAlias = pd.DataFrame | Path
_MARKED = "{} (outside)"
_KEYS = ["method", "task", "seed", "step"]


def read_outside(tables: Sequence[OutsideTable]) -> pd.DataFrame:
    """A row for each score. Its `step` is NaN where the table gives none."""
    parts = [*map(_read, tables)] or [pd.DataFrame(columns=[*_KEYS, "score", "where"])]
    rows = pd.concat(parts, ignore_index=True)
    for row in rows[rows.duplicated(_KEYS)].itertuples():
        raise UsageError(
            f"{row.where} gives {row.method} a second score on {row.task}, for seed {row.seed}. "
            "Give each seed one row, or for a curve, one for each value of a column named step."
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
        facts = {"status": "from outside", "env_sources": [env] * len(labels), "variant": variant}
        settings = {"env": env, "sweep": {}}
        runs.append(RunTables(_MARKED.format(method), settings, summary, metrics, facts))
    return runs


def names_of(rows: pd.DataFrame, envs: Collection[str]) -> list[tuple[str, str]]:
    """The environment and the name of each of those runs."""
    pairs = rows[["task", "method"]].drop_duplicates().to_numpy()
    return [(_split(task, envs)[0], _MARKED.format(method)) for task, method in pairs]


def unmatched(rows: pd.DataFrame, envs: Collection[str]) -> list[str]:
    """A sentence about the tasks that no run has, which are most often spelled another way."""
    names = [task for task in sorted({*rows.task}) if envs and _split(task, envs)[0] not in envs]
    sentence = (
        f"No run has these tasks of the outside scores: {listed(names, len(names))}. The runs "
        f"have {listed(sorted(envs), 12)}."
    )
    return [sentence] * bool(names)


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
    for row in rows[(rows.step < 0) | (rows.step % 1 > 0)].itertuples():
        raise UsageError(f"{row.where} has the step {row.step:g}. Count whole environment steps.")
    return rows


def _split(task: str, envs: Collection[str]) -> tuple[str, str]:
    """The environment, and what follows in a name such as "Ant, env_params.gravity = 5"."""
    name, _, variant = task.partition(", ")
    return next(((env, variant) for env in (name, env_name(name)) if env in envs), (task, ""))
