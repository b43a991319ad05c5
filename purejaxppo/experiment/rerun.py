"""Continuing a run whose whole command is given again, as when a cluster requeues its job.

A *reference* names a user's code in text, as in `file.py:Name`. The *manifest* is the JSON file
that describes a run.
"""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from purejaxppo.config import OPTION_FIELDS, UsageError
from purejaxppo.config.references import code_name
from purejaxppo.config.settings import plain, values_in
from purejaxppo.experiment import definition
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.files import copy_of, source_file, storable, with_text_replaced
from purejaxppo.runs import migrate

_MOST_DIFFERENCES = 5

Difference = tuple[str, Any, Any]  # a setting's name, its stored value, and the one given now


def continued(
    planned: Experiment,
    folder: Path,
    described: Mapping[str, Any],
    use_edits: bool,
    also_fixed: Collection[str] = (),
) -> Experiment:
    """The experiment to go on with, if `planned` differs only in what a resume may change.

    Args:
        planned: The experiment that is given now.
        folder: The run's folder.
        described: The experiment that began there, as its manifest describes it.
        use_edits: Take the user's code as it is now, and not the run's copies of it.
        also_fixed: Settings that a resume may usually change, but not here.
    """
    settings = planned.settings
    if "scaling" in described:  # users can't set it, so the run's own rules stay
        settings = settings | {"scaling": described["scaling"]}
    settings = migrate.with_stored_defaults(settings, described)
    planned = dataclasses.replace(planned, settings=settings)

    now = definition.describe(planned)
    before = with_text_replaced(dict(described), _moved_code(described, now, folder))
    # What an older format doesn't record had its default.
    declarations = planned.declared | OPTION_FIELDS
    defaults = {name: declaration.default for name, declaration in declarations.items()}
    before = plain(storable(defaults)) | before
    refuse_differences(folder, _differences(before, now, also_fixed))

    if use_edits:
        return dataclasses.replace(planned, use_edits=True)
    return definition.without_edits(planned, folder)


def refuse_differences(folder: Path, differences: list[Difference]) -> None:
    """Raise a `UsageError` that lists the first few `differences`, if there are any."""
    if not differences:
        return
    shown = []
    for name, stored, given in differences[:_MOST_DIFFERENCES]:
        shown.append(f"{name} is {stored!r} there, and {given!r} here")
    if len(differences) > _MOST_DIFFERENCES:
        shown.append(f"and {len(differences) - _MOST_DIFFERENCES} more differ")
    raise UsageError(
        f"{folder} holds another experiment: {'; '.join(shown)}. Choose another out, or give "
        "its settings."
    )


def _differences(
    before: Mapping[str, Any], now: Mapping[str, Any], also_fixed: Collection[str]
) -> list[Difference]:
    """The settings that a resume may not change, and that differ between `before` and `now`."""
    old = definition.fixed_settings(before, also_fixed)
    new = definition.fixed_settings(now, also_fixed)
    # These three are listed first, since a change in one of them often explains the others.
    main_names = [name for name in new if name in ("env", "algorithm", "sweep")]
    other_names = [name for name in new if name not in main_names]
    differences = []
    for name in main_names + other_names:
        # The order of a sweep's settings decides the members' numbers.
        is_reordered = name == "sweep" and list(old[name]) != list(new[name])
        if old.get(name) != new[name] or is_reordered:
            differences.append((name, old.get(name), new[name]))
    return differences


def _moved_code(before: Mapping[str, Any], now: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """The new reference for each old one whose file has moved.

    A file of the same name in another folder counts only if it equals the run's copy.
    """
    old_files = _files_by_reference(before)
    new_files = _files_by_reference(now)
    moved = {}
    for old in old_files.keys() - new_files.keys():
        copy = copy_of(old_files[old], folder)
        for new in new_files.keys() - old_files.keys():
            if code_name(old) == code_name(new) and _have_same_content(copy, new_files[new]):
                moved[old] = new
    return moved


def _files_by_reference(table: Mapping[str, Any]) -> dict[str, Path]:
    """The Python file of each reference among the settings in `table`."""
    files = {}
    for value in values_in(table):
        file = source_file(value)
        if file is not None:
            files[value] = file
    return files


def _have_same_content(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and first.read_bytes() == second.read_bytes()
