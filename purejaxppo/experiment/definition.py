"""An experiment as its folder keeps it, and the check that a later use hasn't changed it."""

import dataclasses
import itertools
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from purejaxppo.config import OPTION_FIELDS, SETTINGS, UsageError, settings
from purejaxppo.config.projects import local_files, model_files
from purejaxppo.config.references import code_name, is_object, names_code
from purejaxppo.config.settings import values_in
from purejaxppo.config.writing import write_file
from purejaxppo.experiment import files as experiment_file
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.files import copy_of, map_values, source_file
from purejaxppo.experiment.plan import plan_table
from purejaxppo.fingerprints.functions import is_same_code
from purejaxppo.runs import migrate

_FILE = "experiment.toml"
_COMMENT = "Every setting, resolved. To change some, train a copy of this file, or add flags."


def describe(experiment: Experiment) -> dict[str, Any]:
    """For the folder's manifest."""
    return settings.plain(experiment_file.storable(experiment.table()))


def keep(experiment: Experiment, folder: Path) -> None:
    table = experiment_file.storable(experiment.table())
    _copy(_to_copy(_sources_in_use(experiment), folder))
    write_file(folder / _FILE, experiment_file.as_toml(table, _COMMENT))


def keep_code(table: Mapping[str, Any], folder: Path) -> None:
    """Copies of the files that `table` names."""
    _copy(_to_copy(_sources(table), folder))


def has_edits(experiment: Experiment, folder: Path) -> bool:
    return any(_to_copy(_sources_in_use(experiment), folder))


def untrusted_code() -> UsageError:
    return UsageError(
        "This run names code of its own, which a replay would execute. If you trust it, "
        "add --run-code, or first write a GIF with purejaxppo video."
    )


def _sources_in_use(experiment: Experiment) -> set[Path]:
    unused = {source_file(original) for original in experiment.copies.values()}
    return _sources(experiment_file.storable(experiment.table())) - unused


def _to_copy(sources: set[Path], folder: Path) -> Iterator[tuple[Path, Path]]:
    """The files that the folder has no equal copy of, each after its copy's place."""
    for source in sources:
        code = local_files(source)
        # A copy of a robot's environment looks for its model beside itself.
        for file in code.union(*map(model_files, code)):
            copy = copy_of(source, folder).parent / file.relative_to(source.parent)
            if not copy.exists() or copy.read_bytes() != file.read_bytes():
                yield copy, file


def _copy(pairs: Iterator[tuple[Path, Path]]) -> None:
    for copy, file in pairs:
        if copy.exists():  # the code that earlier steps were trained with
            earlier = (copy.with_name(f"{copy.name}.{n}") for n in itertools.count(1))
            write_file(next(path for path in earlier if not path.exists()), copy.read_bytes())
        write_file(copy, file.read_bytes())


def reopen(
    folder: Path, described: Mapping[str, Any], changes: Mapping[str, Any], run_code: bool = True
) -> Experiment:
    """`changes` may extend the run, and give again the objects and code that it names.

    An object that isn't given again stays the text `<object: Name>`, as a policy may not need it.
    """
    stored, changes = experiment_file.read_file(folder / _FILE), dict(changes)
    if not run_code and any(map(names_code, values_in(stored | {"init_from": 0}))):
        raise untrusted_code()
    uses_edits = settings.switch("use_edits", changes.pop("use_edits", False))
    stored = {name: x for name, x in described.items() if name == "scaling"} | stored
    stored = migrate.with_older_defaults(stored, described)
    edited = set() if uses_edits else _sources(stored) - _sources(experiment_file.storable(changes))
    experiment = _with_own_copies(
        stored, changes, {x for x in edited if _has_changed(x, folder)}, folder
    )
    now = fixed_settings(describe(experiment))
    for name, before in fixed_settings(described).items():
        was, has = (map_values(x, code_name) for x in (before, now.get(name)))
        if name == "sweep":
            was, has = [*was.items()], [*has.items()]  # its order numbers the members
        # An environment may come back inside one of its library's wrappers, or outside it.
        if was != has and not (name == "env" and is_object(before)):
            raise UsageError(
                f"{folder} was trained with {name} = {before!r}, which can't become "
                f"{now.get(name)!r}. To go on with other settings, train with init_from."
            )
    return dataclasses.replace(experiment, use_edits=uses_edits)


def without_edits(experiment: Experiment, folder: Path) -> Experiment:
    """With the folder's copies in place of the files that have been edited since."""
    table = map_values(experiment.table(), lambda x: experiment_file.anchored(x, Path()))
    edited = {x for x in _sources(table) if copy_of(x, folder).exists() and _has_changed(x, folder)}
    return _with_own_copies(table, {}, edited, folder) if edited else experiment


def objects_of(experiment: Experiment) -> dict[str, Any]:
    """The settings that `reopen` must be given again, since no file can hold them."""
    described = describe(experiment).items()
    names = (name for name, x in described if any(map(is_object, values_in(x))))
    return {name: experiment.table()[name] for name in names}


def fixed_settings(described: Mapping[str, Any], also: Collection[str] = ()) -> dict[str, Any]:
    """Those that a run keeps for good."""
    free = {name for name, each in (SETTINGS | OPTION_FIELDS).items() if each.may_change} - {*also}
    own = {key: fixed_settings(x, also) for key, x in described.get("algorithms", {}).items()}
    fixed = {n: x for n, x in described.items() if n not in free} | {"algorithms": own}
    # An opponent or a teacher may have moved. The run's record tells whether it is the same one.
    for name in fixed.keys() & {"opponent", "extensions"}:
        fixed[name] = map_values(fixed[name], _without_its_folder)
    return fixed


def _without_its_folder(value: Any) -> Any:
    is_path = isinstance(value, str) and Path(value).is_absolute() and not names_code(value)
    return Path(value).name if is_path else value


def _has_changed(source: Path, folder: Path) -> bool:
    copy = copy_of(source, folder)
    pairs = ((source.parent / kept.relative_to(copy.parent), kept) for kept in local_files(copy))
    return any(not (file.is_file() and is_same_code(file, kept)) for file, kept in pairs)


def _with_own_copies(
    stored: dict[str, Any], changes: Mapping[str, Any], edited: set[Path], folder: Path
) -> Experiment:
    """A job that is requeued mustn't go on with code that was edited for the next experiment."""
    copies = {
        name: experiment_file.at_place(name, copy_of(source, folder))
        for name in values_in(stored)
        if (source := source_file(name)) in edited
    }
    experiment = plan_table(experiment_file.with_text_replaced(stored, copies), changes)
    in_use = values_in(experiment.table())
    copies = {name: copy for name, copy in copies.items() if copy in in_use}
    if copies:
        warnings.warn(
            f"{', '.join(sorted({str(source_file(x)) for x in copies}))} or what it imports has "
            "changed since this run began, so the run uses its own copy. To take the edit, add "
            "--use-edits or use_edits=True.",
            RuntimeWarning,
            stacklevel=3,
        )
    originals = {copy: name for name, copy in copies.items()}
    sweep = {  # the members keep their labels, which name the originals
        name: [x._replace(label=originals.get(x.label, x.label)) for x in axis]
        if isinstance(axis, list)
        else axis
        for name, axis in experiment.sweep.items()
    }
    return dataclasses.replace(experiment, sweep=sweep, copies=originals)


def short_name(source: Any) -> str:
    """For a new folder: the preset, file or environment."""
    if not isinstance(source, str | Path):
        source = getattr(source, "env_source", source)
    text = str(source) if isinstance(source, str | Path) else type(source).__name__
    return Path(text.rpartition(":")[2]).stem


def _sources(table: Mapping[str, Any]) -> set[Path]:
    named = map(source_file, values_in(table))
    return {source for source in named if source and source.is_file()}
