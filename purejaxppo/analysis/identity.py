"""Which runs trained on the same environment, and with the same code of the user's own.

A name doesn't tell: `maze.py:Maze` may have been edited between two runs. So each name is split
into *versions* by the fingerprints that the runs recorded.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from purejaxppo.analysis.wording import clean_name, listed
from purejaxppo.config import settings
from purejaxppo.config.references import is_object
from purejaxppo.fingerprints import Fingerprint, differences
from purejaxppo.runs.directory import RunDirectory

# A file with or without a name in it, an object, or a name in a module that may be the user's.
_CODE = re.compile(r".+\.py(:\w+)?|<object: .*>|(?!(jax|flax|optax)[.:])[\w.]+:[^\W\d]\w*")


class Identity(NamedTuple):
    """Of one run."""

    labels: dict[str, dict[int, str]]  # by setting and member. Equal labels mean equal code.
    notes: list[str]  # why a name has several versions


class _Use(NamedTuple):
    """Some members of a run, and the code that one of their settings holds."""

    run: str
    members: list[int]
    setting: str
    name: str
    file: str  # such as "maze.py:Maze", if the setting names a file
    arguments: str  # the settings that the code was given
    fingerprint: Fingerprint | None
    is_unknown: bool  # an older release recorded only the name of the user's code


def identify(runs: Mapping[str, RunDirectory], same_code: bool = False) -> dict[str, Identity]:
    """With `same_code`, the user vouches that an older run's code is that of its namesakes."""
    versions: dict[tuple[str, str], list[list[_Use]]] = {}
    for run in sorted(runs, key=lambda name: (_age(runs[name]), name)):
        for use in _uses(run, runs[run]):
            if same_code:
                use = use._replace(is_unknown=False)
            known = versions.setdefault((use.setting, use.name), [])
            for version in known:
                if not any(_difference(other, use) for other in version):
                    version.append(use)
                    break
            else:
                known.append([use])

    found = {run: Identity({}, []) for run in runs}
    for namesakes in versions.values():
        labels = _labels(namesakes)
        notes = _notes(namesakes, labels)
        for label, version in zip(labels, namesakes, strict=True):
            for use in version:
                own = found[use.run].labels.setdefault(use.setting, {})
                own.update(dict.fromkeys(use.members, label))
                found[use.run].notes.extend(notes)
    return found


def short_name(value: Any) -> Any:
    """Code without its place: `Maze` for `/home/me/maze.py:Maze` and for `<object: Maze>`."""
    if isinstance(value, list):
        return [short_name(entry) for entry in value]
    if isinstance(value, Mapping):
        return {name: short_name(entry) for name, entry in value.items()}
    if not _holds_code(value):
        return value
    if is_object(value):
        return value.removeprefix("<object: ").removesuffix(">")
    return _file_name(value).rpartition(":")[2]


def _file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _holds_code(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list):
        return any(_holds_code(entry) for entry in value)
    return isinstance(value, str) and bool(_CODE.fullmatch(value))


def _has_begun(directory: RunDirectory) -> bool:
    return any(member["steps"] for member in directory.summary["members"])


def _age(directory: RunDirectory) -> tuple[bool, str]:
    """The oldest run comes first, so that a new one renames no version."""
    launches = directory.manifest["launches"]
    return not _has_begun(directory), launches[0]["time"] if launches else ""


def _uses(run: str, directory: RunDirectory) -> Iterator[_Use]:
    sweep = directory.option("sweep", {})
    swept_code = [name for name in sweep if name == "env" or _holds_code(sweep[name])]
    alike: dict[str, list[int]] = {}
    for member in range(directory.size):
        values = [directory.labels[name][member] for name in swept_code]
        algorithm = directory.labels.get("algorithm", {member: ""})[member]
        key = repr((id(directory.fingerprints(member)), algorithm, values))
        alike.setdefault(key, []).append(member)

    for members in alike.values():
        recorded = directory.fingerprints(members[0])
        is_old = recorded is None and _has_begun(directory)
        own = directory.settings_of(members[0])
        flat = settings.dotted({k: x for k, x in own.items() if k not in ("sweep", "algorithms")})
        for setting, value in flat.items():
            # The label of a swept object is its bare name.
            objects = [x for x in sweep.get(setting, ()) if _holds_code(x)]
            is_code = _holds_code(value) or value in short_name(objects)
            fingerprint = _fingerprint_of(setting, recorded or {})
            is_recorded = setting in (recorded or {}) and value != "none"
            if not (is_code or is_recorded or setting == "env"):
                continue
            name = str(short_name(value))
            if fingerprint is not None and is_recorded and isinstance(value, str):
                name = short_name(fingerprint["name"])
            names_file = isinstance(value, str) and (".py:" in value or setting == "opponent")
            file = _file_name(value) if names_file and not is_object(value) else ""
            arguments = _arguments(setting, flat)
            is_unknown = is_old and is_code
            yield _Use(
                run, members, setting, clean_name(name), file, arguments, fingerprint, is_unknown
            )


def _fingerprint_of(setting: str, recorded: Mapping[str, Fingerprint]) -> Fingerprint | None:
    """That of `policies` stands for `policies.sender.network`, too."""
    while setting and setting not in recorded:
        setting = setting.rpartition(".")[0]
    return recorded.get(setting)


def _arguments(setting: str, flat: Mapping[str, Any]) -> str:
    prefixes = [f"{setting}_options.", f"{setting}_params."]
    if setting.startswith("eval_"):  # an evaluation inherits from training
        prefixes += ["env_options.", "env_params."]
    given = {name: x for name, x in flat.items() if name.startswith(tuple(prefixes))}
    return repr(sorted(short_name(given).items()))


def _difference(first: _Use, second: _Use) -> str:
    """Why two namesakes aren't one version, or "" if they are."""
    are_named_alike = first.file == second.file or not (first.file and second.file)
    if first.is_unknown or second.is_unknown:
        if first.run == second.run and are_named_alike:
            return ""
        return (
            "an older release didn't record the code. If it was the same, say so with "
            "same_code=True or --same-code"
        )
    if first.fingerprint is None or second.fingerprint is None:
        return "" if are_named_alike else "they come from different files"
    old, new = first.fingerprint, second.fingerprint
    if first.arguments == second.arguments:
        found = differences(old, new)
    else:  # other arguments explain other data and other spaces, but no edit
        shared = old.get("code", {}).keys() & new.get("code", {}).keys()
        found = differences(_code_alone(old, shared), _code_alone(new, shared))
    return f"they differ in {listed(found)}" if found else ""


def _code_alone(fingerprint: Fingerprint, names: set[str]) -> Fingerprint:
    return {"name": "", "code": {name: fingerprint["code"][name] for name in names}}


def _labels(namesakes: list[list[_Use]]) -> list[str]:
    name, files = namesakes[0][0].name, [version[0].file for version in namesakes]
    is_class_enough = len(files) == 1 and ".py:" in files[0]
    if all(files) and len(set(files)) == len(files) and not is_class_enough:
        return files
    return [name] + [f"{name} (version {number})" for number in range(2, len(files) + 1)]


def _notes(namesakes: list[list[_Use]], labels: list[str]) -> list[str]:
    notes, first = [], namesakes[0]
    for label, version in zip(labels[1:], namesakes[1:], strict=True):
        other = next(use for use in first if _difference(use, version[0]))
        notes.append(
            f"“{label}” in the run “{version[0].run}” is kept apart from “{labels[0]}” in "
            f"“{other.run}”, since {_difference(other, version[0])}."
        )
    return notes
