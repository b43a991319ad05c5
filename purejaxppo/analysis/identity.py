"""Which runs trained on the same environment, and with the same code of the user's own.

A name doesn't tell: `maze.py:Maze` may have been edited between two runs. So each name is split
into *versions* by the fingerprints that the runs recorded. A fingerprint is a set of hashes of the
code and its data. A *use* is one setting of some members of a run that names such code.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from purejaxppo.analysis.wording import clean_name, listed
from purejaxppo.config import settings
from purejaxppo.config.references import is_object_placeholder
from purejaxppo.fingerprints import Fingerprint, differences
from purejaxppo.runs.directory import RunDirectory

_CODE = re.compile(
    r".+\.py(:\w+)?"  # A file, with or without a name in it.
    r"|<object: .*>"  # An object that was passed in Python.
    r"|(?!(jax|flax|optax)[.:])[\w.]+:[^\W\d]\w*"  # A name in a module that may be the user's.
)


class Identity(NamedTuple):
    """The versions of the code that one run used."""

    labels: dict[str, dict[int, str]]  # By setting and member. Equal labels mean equal code.
    notes: list[str]  # Why a name has several versions.


class _Use(NamedTuple):
    """Some members of a run, and the code that one of their settings holds."""

    run: str
    members: list[int]
    setting: str
    name: str
    file: str  # Such as "maze.py:Maze", or "" if the setting names no file.
    arguments: str  # The settings that the code was given.
    fingerprint: Fingerprint | None
    is_unknown: bool  # An older release recorded only the name of the user's code.


_Version = list[_Use]  # All uses of one name that are known to be the same code.


def identify(runs: Mapping[str, RunDirectory], same_code: bool = False) -> dict[str, Identity]:
    """Label the environment and the user's code in each run.

    Args:
        runs: The runs by name.
        same_code: Whether the user vouches that code without a fingerprint is the same as all
            other code of its name.

    Returns:
        Each run's identity, by the run's name.
    """
    versions_by_name: dict[tuple[str, str], list[_Version]] = {}
    # The oldest run comes first, so that a new run changes the label of no version.
    for run in sorted(runs, key=lambda name: (_start_order(runs[name]), name)):
        for use in _uses(run, runs[run]):
            if same_code:
                use = use._replace(is_unknown=False)
            versions = versions_by_name.setdefault((use.setting, use.name), [])
            _add_to_versions(use, versions)

    identities = {run: Identity({}, []) for run in runs}
    for versions in versions_by_name.values():
        labels = _labels(versions)
        notes = _notes(versions, labels)
        for label, version in zip(labels, versions, strict=True):
            for use in version:
                identity = identities[use.run]
                label_by_member = identity.labels.setdefault(use.setting, {})
                label_by_member.update(dict.fromkeys(use.members, label))
                identity.notes.extend(notes)
    return identities


def short_name(value: Any) -> Any:
    """A setting's `value`, with only the name of any code in it.

    Both `/home/me/maze.py:Maze` and `<object: Maze>` become `Maze`, in lists and dicts too.
    """
    if isinstance(value, list):
        return [short_name(entry) for entry in value]
    if isinstance(value, Mapping):
        return {name: short_name(entry) for name, entry in value.items()}
    if not _holds_code(value):
        return value
    if is_object_placeholder(value):
        return value.removeprefix("<object: ").removesuffix(">")
    return _file_name(value).rpartition(":")[2]


def _add_to_versions(use: _Use, versions: list[_Version]) -> None:
    """Add the use to the first version that it matches, or begin a new version with it."""
    for version in versions:
        if not any(_difference(other, use) for other in version):
            version.append(use)
            return
    versions.append([use])


def _file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _holds_code(value: Any) -> bool:
    """Whether a setting's value, or anything nested in it, names the user's own code."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return any(_holds_code(entry) for entry in value)
    return isinstance(value, str) and bool(_CODE.fullmatch(value))


def _has_begun(directory: RunDirectory) -> bool:
    return any(member["steps"] for member in directory.summary["members"])


def _start_order(directory: RunDirectory) -> tuple[bool, str]:
    """A key that sorts runs by their first launch, and puts those that haven't trained last."""
    launches = directory.manifest["launches"]
    first_launch = launches[0]["time"] if launches else ""
    return not _has_begun(directory), first_launch


def _members_by_code(directory: RunDirectory) -> list[list[int]]:
    """A run's members, in lists whose members all use the same code."""
    sweep = directory.option("sweep", {})
    swept_code = [name for name in sweep if name == "env" or _holds_code(sweep[name])]
    if "algorithm" in directory.labels:
        swept_code.append("algorithm")
    members_by_key: dict[str, list[int]] = {}
    for member in range(directory.size):
        values = [directory.labels[name][member] for name in swept_code]
        # Members that were recorded together share one object of fingerprints.
        key = repr((id(directory.fingerprints(member)), values))
        members_by_key.setdefault(key, []).append(member)
    return list(members_by_key.values())


def _uses(run: str, directory: RunDirectory) -> Iterator[_Use]:
    """Each use of an environment, or of the user's code, in one run."""
    sweep = directory.option("sweep", {})
    for members in _members_by_code(directory):
        fingerprints = directory.fingerprints(members[0])
        is_from_old_release = fingerprints is None and _has_begun(directory)
        recorded = fingerprints or {}
        values = _flat_settings(directory, members[0])
        for setting, value in values.items():
            # A member's value of a swept object is only the object's name.
            swept_code = [entry for entry in sweep.get(setting, ()) if _holds_code(entry)]
            is_code = _holds_code(value) or value in short_name(swept_code)
            is_recorded = setting in recorded and value != "none"
            if not (is_code or is_recorded or setting == "env"):
                continue

            fingerprint = _fingerprint_of(setting, recorded)
            if fingerprint is not None and is_recorded and isinstance(value, str):
                name = short_name(fingerprint["name"])
            else:
                name = str(short_name(value))
            yield _Use(
                run=run,
                members=members,
                setting=setting,
                name=clean_name(name),
                file=_file_of(setting, value),
                arguments=_arguments(setting, values),
                fingerprint=fingerprint,
                is_unknown=is_from_old_release and is_code,
            )


def _flat_settings(directory: RunDirectory, member: int) -> dict[str, Any]:
    """One member's settings, by names such as `policies.sender.network`."""
    nested = dict(directory.settings_of(member))
    nested.pop("sweep", None)
    nested.pop("algorithms", None)
    return settings.dotted(nested)


def _file_of(setting: str, value: Any) -> str:
    """The file that a setting names, without its folder, or "" if it names none."""
    if not isinstance(value, str) or is_object_placeholder(value):
        return ""
    if ".py:" in value or setting == "opponent":
        return _file_name(value)
    return ""


def _fingerprint_of(setting: str, recorded: Mapping[str, Fingerprint]) -> Fingerprint | None:
    """The fingerprint recorded for a setting, or else for the nearest setting that contains it.

    For `policies.sender.network`, it tries that name, then `policies.sender`, then `policies`.
    """
    while setting and setting not in recorded:
        setting = setting.rpartition(".")[0]
    return recorded.get(setting)


def _arguments(setting: str, values: Mapping[str, Any]) -> str:
    """The options and parameters of the code in `setting`, as text that can be compared."""
    prefixes = [f"{setting}_options.", f"{setting}_params."]
    if setting.startswith("eval_"):  # An evaluation inherits those of training.
        prefixes += ["env_options.", "env_params."]
    given = {name: value for name, value in values.items() if name.startswith(tuple(prefixes))}
    return repr(sorted(short_name(given).items()))


def _difference(first: _Use, second: _Use) -> str:
    """Why two uses of one name aren't one version, or "" if they are."""
    are_different_files = bool(first.file and second.file) and first.file != second.file
    if first.is_unknown or second.is_unknown:
        if first.run == second.run and not are_different_files:
            return ""
        return (
            "an older release didn't record the code. If it was the same, say so with "
            "same_code=True or --same-code"
        )
    if first.fingerprint is None or second.fingerprint is None:
        return "they come from different files" if are_different_files else ""

    old = first.fingerprint
    new = second.fingerprint
    if first.arguments != second.arguments:
        # Other arguments may give other data and other spaces, so only the code is compared.
        shared_names = old.get("code", {}).keys() & new.get("code", {}).keys()
        old = _code_alone(old, shared_names)
        new = _code_alone(new, shared_names)
    changed = differences(old, new)
    return f"they differ in {listed(changed)}" if changed else ""


def _code_alone(fingerprint: Fingerprint, names: set[str]) -> Fingerprint:
    """A fingerprint with only the hashes of the code in `names`, and none of data or spaces."""
    return {"name": "", "code": {name: fingerprint["code"][name] for name in names}}


def _labels(versions: list[_Version]) -> list[str]:
    """A label for each version of one name: its file if that tells them apart, or a number."""
    files = [version[0].file for version in versions]
    has_own_files = all(files) and len(set(files)) == len(files)
    is_name_enough = len(versions) == 1 and ".py:" in files[0]
    if has_own_files and not is_name_enough:
        return files

    name = versions[0][0].name
    labels = [name]
    for number in range(2, len(versions) + 1):
        labels.append(f"{name} (version {number})")
    return labels


def _notes(versions: list[_Version], labels: list[str]) -> list[str]:
    """For each later version of one name, a sentence on how it differs from the first."""
    notes = []
    for label, version in zip(labels[1:], versions[1:], strict=True):
        later = version[0]
        earlier = next(use for use in versions[0] if _difference(use, later))
        notes.append(
            f"“{label}” in the run “{later.run}” is kept apart from “{labels[0]}” in "
            f"“{earlier.run}”, since {_difference(earlier, later)}."
        )
    return notes
