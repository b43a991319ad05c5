"""Storing an experiment and copies of its code in a run's folder, and reading it from there.

A *table* is a dict of settings, as a TOML file holds them. The *manifest* is the JSON file that
describes a run. A *source* is a user's Python file that a setting names, as in `file.py:Name`.
"""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from purejaxppo.config import OPTION_FIELDS, SETTINGS, UsageError, settings
from purejaxppo.config.projects import local_files, model_files
from purejaxppo.config.references import code_name, is_object_placeholder, names_code
from purejaxppo.config.settings import values_in
from purejaxppo.config.writing import write_file
from purejaxppo.experiment import files as experiment_file
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.files import copy_of, map_values, source_file
from purejaxppo.experiment.plan import plan_table
from purejaxppo.experiment.sweeps import Axis, Choice
from purejaxppo.fingerprints.functions import is_same_code
from purejaxppo.runs import migrate

_FILE = "experiment.toml"
_COMMENT = "Every setting, resolved. To change some, train a copy of this file, or add flags."


def describe(experiment: Experiment) -> dict[str, Any]:
    """Every setting of the experiment in JSON's types, for the run's manifest."""
    return settings.plain(experiment_file.storable(experiment.table()))


def keep(experiment: Experiment, folder: Path) -> None:
    """Write `experiment.toml` into `folder`, with copies of the code that it names."""
    table = experiment_file.storable(experiment.table())
    _copy_code(_sources_in_use(experiment), folder)
    write_file(folder / _FILE, experiment_file.as_toml(table, _COMMENT))


def keep_code(table: Mapping[str, Any], folder: Path) -> None:
    """Copy the Python files that `table` names into `folder`."""
    _copy_code(_sources(table), folder)


def has_edits(experiment: Experiment, folder: Path) -> bool:
    """Whether any of the experiment's code differs from the copy in `folder`."""
    copies = _places_of_copies(_sources_in_use(experiment), folder)
    return any(_is_outdated(copy, file) for copy, file in copies)


def untrusted_code() -> UsageError:
    """The error for a run whose own code would have to be executed, where that isn't allowed."""
    return UsageError(
        "This run names code of its own, which a replay would execute. If you trust it, "
        "add --run-code, or first write a GIF with purejaxppo video."
    )


def reopen(
    folder: Path, described: Mapping[str, Any], changes: Mapping[str, Any], run_code: bool = True
) -> Experiment:
    """The experiment of a stored run.

    Args:
        folder: The run's folder.
        described: The experiment, as the run's manifest describes it.
        changes: Settings that may extend the run, or give again the objects and code that it names.
            An object that isn't given again stays the text `<object: Name>`, since a policy may
            not need it. With `use_edits`, code is taken as it is now, and not from the run's copy.
        run_code: Without this, a run that names code of the user's own is refused.
    """
    stored = experiment_file.read_file(folder / _FILE)
    # Playing a stored run doesn't execute the code that `init_from` names.
    values = values_in({name: value for name, value in stored.items() if name != "init_from"})
    if not run_code and any(names_code(value) for value in values):
        raise untrusted_code()

    changes = dict(changes)
    use_edits = settings.switch("use_edits", changes.pop("use_edits", False))
    if "scaling" in described:
        stored = {"scaling": described["scaling"]} | stored
    stored = migrate.with_stored_defaults(stored, described)

    edited = set()
    if not use_edits:
        given_again = _sources(experiment_file.storable(changes))
        for source in _sources(stored) - given_again:
            if _has_changed(source, folder):
                edited.add(source)
    experiment = _with_own_copies(stored, changes, edited, folder)
    _refuse_changes(described, describe(experiment), folder)
    return dataclasses.replace(experiment, use_edits=use_edits)


def without_edits(experiment: Experiment, folder: Path) -> Experiment:
    """`experiment`, with the folder's copies in place of the files that were edited since."""
    table = map_values(
        experiment.table(), lambda value: experiment_file.with_absolute_path(value, Path())
    )
    edited = set()
    for source in _sources(table):
        if copy_of(source, folder).exists() and _has_changed(source, folder):
            edited.add(source)
    if not edited:
        return experiment
    return _with_own_copies(table, {}, edited, folder)


def objects_of(experiment: Experiment) -> dict[str, Any]:
    """The settings whose values are Python objects, which `reopen` must be given again."""
    objects = {}
    for name, described in describe(experiment).items():
        if any(is_object_placeholder(value) for value in values_in(described)):
            objects[name] = experiment.table()[name]
    return objects


def fixed_settings(described: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """The settings in `described` that a resume may not change, and those named in `also`."""
    declarations = SETTINGS | OPTION_FIELDS
    fixed = {}
    for name, value in described.items():
        may_change = name in declarations and declarations[name].may_change
        if name in also or not may_change:
            fixed[name] = value
    by_algorithm = described.get("algorithms", {})
    fixed["algorithms"] = {key: fixed_settings(table, also) for key, table in by_algorithm.items()}
    # The file of an opponent or a teacher may have moved, so only its name is compared here.
    for name in ("opponent", "extensions"):
        if name in fixed:
            fixed[name] = map_values(fixed[name], _without_its_folder)
    return fixed


def short_name(source: Any) -> str:
    """A name for a new run's folder, from its preset, file, environment or trainer."""
    if not isinstance(source, str | Path):
        source = getattr(source, "env_source", source)
    text = str(source) if isinstance(source, str | Path) else type(source).__name__
    return Path(text.rpartition(":")[2]).stem


def _refuse_changes(before: Mapping[str, Any], now: Mapping[str, Any], folder: Path) -> None:
    """Refuse a change in any of the `fixed_settings`. Code may move, if it keeps its name."""
    fixed_now = fixed_settings(now)
    for name, stored in fixed_settings(before).items():
        # An environment may come back inside one of its library's wrappers, or outside it.
        if name == "env" and is_object_placeholder(stored):
            continue
        old = map_values(stored, code_name)
        new = map_values(fixed_now.get(name), code_name)
        if name == "sweep":  # the order of its settings decides the members' numbers
            old = list(old.items())
            new = list(new.items())
        if old != new:
            raise UsageError(
                f"{folder} was trained with {name} = {stored!r}, which can't become "
                f"{fixed_now.get(name)!r}. To go on with other settings, train with init_from."
            )


def _without_its_folder(value: Any) -> Any:
    is_path = isinstance(value, str) and Path(value).is_absolute() and not names_code(value)
    return Path(value).name if is_path else value


def _sources(table: Mapping[str, Any]) -> set[Path]:
    """The Python files that `table` names, if they exist."""
    sources = set()
    for value in values_in(table):
        source = source_file(value)
        if source is not None and source.is_file():
            sources.add(source)
    return sources


def _sources_in_use(experiment: Experiment) -> set[Path]:
    """The experiment's Python files, except those that the run's own copies have replaced."""
    replaced = {source_file(original) for original in experiment.copies.values()}
    return _sources(experiment_file.storable(experiment.table())) - replaced


def _places_of_copies(sources: set[Path], folder: Path) -> list[tuple[Path, Path]]:
    """Pairs of a copy's path and its original's, for `sources` and for all that they import."""
    pairs = []
    for source in sources:
        files = local_files(source)
        # A copy of a robot's environment looks for its model beside itself.
        for python_file in list(files):
            files |= model_files(python_file)
        copies_folder = copy_of(source, folder).parent
        for file in files:
            pairs.append((copies_folder / file.relative_to(source.parent), file))
    return pairs


def _is_outdated(copy: Path, file: Path) -> bool:
    return not copy.exists() or copy.read_bytes() != file.read_bytes()


def _copy_code(sources: set[Path], folder: Path) -> None:
    for copy, file in _places_of_copies(sources, folder):
        if not _is_outdated(copy, file):
            continue
        if copy.exists():  # earlier steps were trained with it, so it is kept as NAME.py.1 or so
            write_file(_next_backup(copy), copy.read_bytes())
        write_file(copy, file.read_bytes())


def _next_backup(file: Path) -> Path:
    """The first of the paths FILE.1, FILE.2 and so on that doesn't exist yet."""
    number = 1
    while file.with_name(f"{file.name}.{number}").exists():
        number += 1
    return file.with_name(f"{file.name}.{number}")


def _has_changed(source: Path, folder: Path) -> bool:
    """Whether `source`, or a file that it imported, is no longer the code that `folder` keeps."""
    copy = copy_of(source, folder)
    for kept in local_files(copy):
        original = source.parent / kept.relative_to(copy.parent)
        if not (original.is_file() and is_same_code(original, kept)):
            return True
    return False


def _with_own_copies(
    stored: dict[str, Any], changes: Mapping[str, Any], edited: set[Path], folder: Path
) -> Experiment:
    """Plan an experiment that uses the run's copies of the `edited` files, and warn of that.

    A job that is requeued mustn't go on with code that was edited for the next experiment.
    """
    copies = {}  # the reference to the copy, by the reference to the original
    for value in values_in(stored):
        source = source_file(value)
        if source in edited:
            copies[value] = experiment_file.with_file_replaced(value, copy_of(source, folder))
    experiment = plan_table(experiment_file.with_text_replaced(stored, copies), changes)

    in_use = values_in(experiment.table())  # `changes` may have replaced some
    originals = {copy: original for original, copy in copies.items() if copy in in_use}
    if originals:
        files = sorted({str(source_file(original)) for original in originals.values()})
        warnings.warn(
            f"{', '.join(files)} or what it imports has "
            "changed since this run began, so the run uses its own copy. To take the edit, add "
            "--use-edits or use_edits=True.",
            RuntimeWarning,
            stacklevel=3,
        )
    # The members keep their labels, which name the originals.
    sweep = {name: _relabelled(axis, originals) for name, axis in experiment.sweep.items()}
    return dataclasses.replace(experiment, sweep=sweep, copies=originals)


def _relabelled(axis: Axis, new_labels: Mapping[str, str]) -> Axis:
    """A swept setting's values, with each label that is a key of `new_labels` replaced."""
    if not isinstance(axis, list):
        return axis
    return [Choice(value, new_labels.get(label, label)) for value, label in axis]
