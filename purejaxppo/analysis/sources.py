"""Runs, folders of runs and outside scores, as a comparison for each environment."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from purejaxppo.analysis import outside
from purejaxppo.analysis.baselines import Baselines, read_baselines
from purejaxppo.analysis.comparison import EnvComparison
from purejaxppo.analysis.statistics import INTERVALS, STUDENT
from purejaxppo.analysis.tables import RunTables, by_environment, name_environments
from purejaxppo.config import UsageError, local_path, settings
from purejaxppo.runs.directory import RunDirectory, find_runs

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame


@dataclass(frozen=True)
class Rules:
    """The user's choices, which the page, the command and Python take alike."""

    rank_by: str | None = None
    baselines: Baselines | None = None
    intervals: str = STUDENT


def read_rules(rank_by: Any = None, baselines: Any = None, intervals: Any = STUDENT) -> Rules:
    if not isinstance(rank_by, str | None):
        raise settings.invalid("rank_by", rank_by, "a metric's name, as in -episode_length")
    intervals = settings.choice(INTERVALS)("intervals", intervals)
    return Rules(rank_by, read_baselines(baselines), intervals)


def sort_sources(sources: Iterable[Source]) -> tuple[list[Path], list[outside.OutsideTable]]:
    """The folders of runs, and the tables of outside scores."""
    folders, tables = list[Path](), list[outside.OutsideTable]()
    for source in sources:
        if isinstance(source, pd.DataFrame):
            tables.append(source)
        elif (path := local_path(source)).is_file():
            tables.append(path)
        elif path.suffix.lower() == ".csv" and not path.exists():
            raise UsageError(f"There is no file {path}.")
        else:
            folders.append(path)
    if not folders and not tables:
        raise UsageError("There are no runs to compare. Name a run, or a folder of runs.")
    return folders, tables


def find_directories(folders: Sequence[Path]) -> dict[str, RunDirectory]:
    """The runs at or below each folder, by name."""
    found = [run.resolve() for folder in folders for run in [*find_runs(folder)] or [folder]]
    return {name: RunDirectory(path) for name, path in name_runs(folders, found).items()}


def name_runs(folders: Sequence[Path], runs: Sequence[Path]) -> dict[str, Path]:
    """By their paths below what the folders have in common, so that no new run renames them."""
    roots = [path.parent if path in runs else path for path in map(Path.resolve, folders)]
    return {run.relative_to(os.path.commonpath(roots)).as_posix(): run for run in runs}


def environments(
    runs: Sequence[RunTables],
    scores: pd.DataFrame,
    rules: Rules,
    names: Mapping[str, str] | None = None,
) -> list[EnvComparison]:
    """`scores` are those from outside, and `names` what `name_environments` gave."""
    names = names or name_environments(x for run in runs for x in run.facts["env_sources"])
    parts, envs = by_environment(runs, names), {*names.values()}
    for run in outside.as_runs(scores, envs, rules.rank_by):
        parts.setdefault(run.env, []).append(run)
    notes = outside.unmatched(scores, envs)
    return [EnvComparison(parts[x], rules.rank_by, rules.intervals, notes) for x in sorted(parts)]
