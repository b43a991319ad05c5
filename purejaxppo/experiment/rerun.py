"""An experiment that is given again for the folder that it began in, as by a requeued job."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from purejaxppo.config import OPTION_FIELDS, UsageError
from purejaxppo.config.references import code_name
from purejaxppo.config.settings import plain, values_in
from purejaxppo.experiment import definition
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.files import (
    copy_of,
    source_file,
    storable,
    with_text_replaced,
)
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
    """`planned`, if it differs from the folder's only in what a resume may change."""
    if "scaling" in described:  # no setting, but the rules that its weights were trained with
        settings = planned.settings | {"scaling": described["scaling"]}
        planned = dataclasses.replace(planned, settings=settings)
    settings = migrate.with_older_defaults(planned.settings, described)
    planned = dataclasses.replace(planned, settings=settings)
    now = definition.describe(planned)
    before = with_text_replaced(dict(described), _moved_code(described, now, folder))
    # What an older format doesn't record had its default.
    declared = (planned.declared | OPTION_FIELDS).items()
    before = plain(storable({name: x.default for name, x in declared})) | before
    refuse_differences(folder, [*_differences(before, now, also_fixed)])
    if use_edits:
        return dataclasses.replace(planned, use_edits=True)
    return definition.without_edits(planned, folder)


def refuse_differences(folder: Path, differences: list[Difference]) -> None:
    if differences:
        shown = [f"{name} is {was!r} there, and {has!r} here" for name, was, has in differences]
        if len(shown) > _MOST_DIFFERENCES:
            shown[_MOST_DIFFERENCES:] = [f"and {len(shown) - _MOST_DIFFERENCES} more differ"]
        raise UsageError(
            f"{folder} holds another experiment: {'; '.join(shown)}. Choose another out, or give "
            "its settings."
        )


def _differences(
    before: Mapping[str, Any], now: Mapping[str, Any], also_fixed: Collection[str]
) -> Iterator[Difference]:
    """Those that explain the others come first."""
    old, new = (definition.fixed_settings(x, also_fixed) for x in (before, now))
    for name in sorted(new, key=lambda name: name not in ("env", "algorithm", "sweep")):
        # The order of a sweep numbers the members.
        is_reordered = name == "sweep" and [*old[name]] != [*new[name]]
        if old.get(name) != new[name] or is_reordered:
            yield name, old.get(name), new[name]


def _moved_code(before: Mapping[str, Any], now: Mapping[str, Any], folder: Path) -> dict[str, str]:
    """Each new place by the old one. A namesake elsewhere is the same code only if it reads so."""

    def files_in(table: Mapping[str, Any]) -> dict[str, Path]:
        return {name: file for name in values_in(table) if (file := source_file(name))}

    def are_equal(copy: Path, file: Path) -> bool:
        return copy.is_file() and file.is_file() and copy.read_bytes() == file.read_bytes()

    old, new = files_in(before), files_in(now)
    return {
        was: has
        for was in old.keys() - new.keys()
        for has in new.keys() - old.keys()
        if code_name(was) == code_name(has) and are_equal(copy_of(old[was], folder), new[has])
    }
