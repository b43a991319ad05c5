"""Runs, folders of runs and outside scores, as a comparison for each environment."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from purejaxppo.analysis import outside
from purejaxppo.analysis.baselines import Baselines, read_baselines
from purejaxppo.analysis.comparison import EnvComparison
from purejaxppo.analysis.identity import identify
from purejaxppo.analysis.scores import check_rank_by
from purejaxppo.analysis.statistics import INTERVALS, STUDENT
from purejaxppo.analysis.tables import RunTables, by_environment, read_tables
from purejaxppo.analysis.wording import clean_name
from purejaxppo.config import UsageError, local_path, settings, unknown_name
from purejaxppo.runs.directory import RunDirectory, find_runs

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame


@dataclass(frozen=True)
class Rules:
    """The user's choices, which the page, the command and Python take alike."""

    rank_by: str | None = None
    baselines: Baselines | None = None
    intervals: str = STUDENT
    names: Mapping[str, str] = field(default_factory=dict)
    same_code: bool = False


def read_rules(
    rank_by: Any = None,
    baselines: Any = None,
    intervals: Any = STUDENT,
    names: Any = None,
    same_code: Any = False,
) -> Rules:
    if not isinstance(rank_by, str | None):
        raise settings.invalid("rank_by", rank_by, "a metric's name, as in -episode_length")
    if not isinstance(names, Mapping | None):
        raise settings.invalid("names", names, 'a dict, as in {"mine.py": "Ours"}')
    names = {clean_name(str(old)): clean_name(str(new)) for old, new in (names or {}).items()}
    if len(set(names.values())) < len(names) or not all(names.values()):
        raise UsageError("names must give each method a name of its own.")
    return Rules(
        rank_by,
        read_baselines(baselines),
        settings.choice(INTERVALS)("intervals", intervals),
        names,
        settings.switch("same_code", same_code),
    )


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


def read_runs(directories: Mapping[str, RunDirectory], rules: Rules) -> list[RunTables]:
    identities = identify(directories, rules.same_code)
    runs = [read_tables(each, name, identities[name]) for name, each in directories.items()]
    check_rank_by(runs, rules.rank_by)
    return runs


def environments(
    runs: Sequence[RunTables], scores: pd.DataFrame, rules: Rules, others: Collection[str] = ()
) -> list[EnvComparison]:
    """`scores` are those from outside, and `others` the environments of runs that aren't read."""
    parts = by_environment(runs)
    envs = {*parts, *others}
    for run in outside.as_runs(scores, envs, rules.rank_by):
        parts.setdefault(run.env, []).append(run)
    notes = outside.unmatched(scores, envs)
    return [
        EnvComparison(parts[env], rules.rank_by, rules.intervals, rules.names, notes)
        for env in sorted(parts)
    ]


def check_names(compared: Sequence[EnvComparison], names: Mapping[str, str]) -> None:
    """Refuse a name that would rename nothing."""
    if not names:
        return
    known = set()
    for each in compared:
        for row in each.rows:
            for setting, text in row.texts.items():
                known.update([clean_name(text), clean_name(f"{setting} = {text}")])
    for name in names:
        if name not in known and not known.issuperset(name.split(", ")):
            raise unknown_name("method in names:", name, sorted(known))
