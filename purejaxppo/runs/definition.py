"""An experiment as its folder keeps it, and the check that a later use hasn't changed it."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from purejaxppo.config import settings
from purejaxppo.config.errors import UsageError
from purejaxppo.config.options import ADJUSTABLE
from purejaxppo.config.projects import local_files
from purejaxppo.experiment import files as experiment_file
from purejaxppo.experiment.files import code_name, copy_of, map_values, source_file
from purejaxppo.experiment.plan import Experiment, plan_table
from purejaxppo.runs.files import write_file

# What a run of format 1 means by the settings that it lacks, where that isn't their default.
_FORMAT_1_SETTINGS = {"scaling": "by_type"}
_FILE = "experiment.toml"
_COMMENT = "Every setting, resolved. To change some, train a copy of this file, or add flags."


def describe(experiment: Experiment) -> dict[str, Any]:
    """For the folder's manifest."""
    return settings.plain(experiment_file.storable(experiment.table()))


def keep(experiment: Experiment, folder: Path) -> None:
    table = experiment_file.storable(experiment.table())
    for source in _sources(table):
        home = copy_of(source, folder).parent
        for file in local_files(source):
            if not (copy := home / file.relative_to(source.parent)).exists():
                write_file(copy, file.read_bytes())
    write_file(folder / _FILE, experiment_file.as_toml(table, _COMMENT))


def reopen(folder: Path, described: Mapping[str, Any], changes: Mapping[str, Any]) -> Experiment:
    """`changes` may extend the run, and give again the objects and code that it names."""
    stored = experiment_file.read_file(folder / _FILE)
    described = with_defaults_of_its_day(described)
    stored = {name: x for name, x in described.items() if name in _FORMAT_1_SETTINGS} | stored
    experiment = plan_table(stored, changes)
    now = describe(experiment)
    for name, before in described.items():
        was, has = (map_values(x, code_name) for x in (before, now.get(name)))
        if name == "sweep":
            was, has = [*was.items()], [*has.items()]  # its order numbers the members
        # An environment may come back inside one of its library's wrappers, or outside it.
        is_free = name in ("total_steps", "kernels", "physics", *ADJUSTABLE) or (
            name == "env" and experiment_file.is_object(before)
        )
        if was != has and not is_free:
            raise UsageError(
                f"{folder} was trained with {name} = {before!r}, which can't become "
                f"{now.get(name)!r}. To go on with other settings, train with init_from."
            )
    for source in _sources(now):
        copy = copy_of(source, folder)
        for kept in sorted(local_files(copy)):
            file = source.parent / kept.relative_to(copy.parent)
            if not file.is_file() or file.read_bytes() != kept.read_bytes():
                warnings.warn(
                    f"{file} has changed since this run began, and is used as it is now. For the "
                    f"same results as before, name the run's copy of {source.name}: {copy}",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return experiment


def with_defaults_of_its_day(described: Mapping[str, Any]) -> dict[str, Any]:
    lacking = {n: x for n, x in _FORMAT_1_SETTINGS.items() if n not in described["sweep"]}
    return lacking | dict(described)


def short_name(source: Any) -> str:
    """For a new folder: the preset, file or environment."""
    if not isinstance(source, str | Path):
        source = getattr(source, "env_source", source)
    text = str(source) if isinstance(source, str | Path) else type(source).__name__
    return Path(text.rpartition(":")[2]).stem


def _sources(table: Mapping[str, Any]) -> set[Path]:
    named = map(source_file, experiment_file.values_in(table))
    return {source for source in named if source and source.is_file()}
