"""Runs, folders of runs and outside scores, as a comparison for each environment.

Outside scores are a user's table of results from another library or a paper.
"""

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
    """The user's choices, which the page, the command and Python take alike.

    The docstring of `pj.compare` describes each of them.
    """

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
    """Check the user's choices. The arguments are those of `pj.compare` with these names."""
    if not isinstance(rank_by, str | None):
        raise settings.invalid("rank_by", rank_by, "a metric's name, as in -episode_length")
    return Rules(
        rank_by=rank_by,
        names=_parse_names(names),
        baselines=read_baselines(baselines),
        intervals=settings.choice(INTERVALS)("intervals", intervals),
        same_code=settings.switch("same_code", same_code),
    )


def _parse_names(given: Any) -> dict[str, str]:
    """Check the user's dict of old and new names, in which each new name must be distinct."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise settings.invalid("names", given, 'a dict, as in {"mine.py": "Ours"}')
    names = {clean_name(str(old)): clean_name(str(new)) for old, new in given.items()}
    new_names = set(names.values())
    if len(new_names) < len(names) or "" in new_names:
        raise UsageError("names must give each method a name of its own.")
    return names


def sort_sources(sources: Iterable[Source]) -> tuple[list[Path], list[outside.OutsideTable]]:
    """Divide the user's `sources` into folders of runs and tables of outside scores."""
    folders: list[Path] = []
    tables: list[outside.OutsideTable] = []
    for source in sources:
        if isinstance(source, pd.DataFrame):
            tables.append(source)
            continue
        path = local_path(source)
        if path.is_file():
            tables.append(path)
        elif path.suffix.lower() == ".csv" and not path.exists():
            raise UsageError(f"There is no file {path}.")
        else:
            folders.append(path)
    if not folders and not tables:
        raise UsageError("There are no runs to compare. Name a run, or a folder of runs.")
    return folders, tables


def find_directories(folders: Sequence[Path]) -> dict[str, RunDirectory]:
    """The runs at or below each of the `folders`, by name."""
    paths = []
    for folder in folders:
        # A folder without runs is opened as a run, so that `RunDirectory` says what is wrong.
        runs = list(find_runs(folder)) or [folder]
        paths += [run.resolve() for run in runs]
    return {name: RunDirectory(path) for name, path in name_runs(folders, paths).items()}


def name_runs(folders: Sequence[Path], runs: Sequence[Path]) -> dict[str, Path]:
    """Name each run by its path below the folder that all `folders` have in common.

    So a run keeps its name when further runs appear.

    Args:
        folders: The folders that the user named. Each may be a run itself.
        runs: The resolved paths of the runs at or below them.
    """
    if not runs:
        return {}
    roots = []
    for folder in folders:
        path = folder.resolve()
        roots.append(path.parent if path in runs else path)
    common_root = os.path.commonpath(roots)
    return {run.relative_to(common_root).as_posix(): run for run in runs}


def read_runs(directories: Mapping[str, RunDirectory], rules: Rules) -> list[RunTables]:
    """Read the runs that `directories` has by name, and check `rules.rank_by` against them."""
    identities = identify(directories, rules.same_code)
    runs = []
    for name, directory in directories.items():
        runs.append(read_tables(directory, name, identities[name]))
    check_rank_by(runs, rules.rank_by)
    return runs


def environments(
    runs: Sequence[RunTables], scores: pd.DataFrame, rules: Rules, others: Collection[str] = ()
) -> list[EnvComparison]:
    """A comparison for each environment, in the order of their names.

    Args:
        runs: The runs.
        scores: The outside scores, as `outside.read_outside` returns them.
        rules: The user's choices.
        others: The environments of further runs, which haven't been read.
    """
    runs_by_env = by_environment(runs)
    envs = {*runs_by_env, *others}
    for run in outside.as_runs(scores, envs, rules.rank_by):
        runs_by_env.setdefault(run.env, []).append(run)
    notes = outside.notes_on_unknown_tasks(scores, envs)
    return [
        EnvComparison(runs_by_env[env], rules.rank_by, rules.intervals, rules.names, notes)
        for env in sorted(runs_by_env)
    ]


def check_names(compared: Sequence[EnvComparison], names: Mapping[str, str]) -> None:
    """Raise a `UsageError` if one of the user's `names` would rename nothing in `compared`."""
    if not names:
        return
    known = set()
    for comparison in compared:
        for row in comparison.rows:
            for setting, text in row.texts.items():
                known.add(clean_name(text))
                known.add(clean_name(f"{setting} = {text}"))
    for name in names:
        is_whole_label = all(part in known for part in name.split(", "))
        if name not in known and not is_whole_label:
            raise unknown_name("method in names:", name, sorted(known))
