"""What differs between two fingerprints.

| Key | Holds |
|---|---|
| `name` | An environment's id, or the name of the class, the function or the file |
| `code` | A digest for each of the user's functions and classes |
| `data` | An entry for each attribute and global variable that the code can read |
| `program` | For a JAX environment, a digest of its traced `operations`, and their `constants` |
| `declared` | An environment's spaces, time limit and default parameters |
| `earlier` | A digest of each other version that the run trained with before an edit |

An entry is a number, a digest as text, or for data that holds JAX's floats, a dict. That dict has
a `digest` of all else, and a weighted `sum` of the `count` floats, since rounding may change those.
"""

import math
from collections.abc import Mapping
from typing import Any

Fingerprint = dict[str, Any]

# Each float32 may be off by a few roundings, and those errors add up like a random walk.
_ROUNDING = 2e-6


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each difference, such as "the code of Maze.step". Equal ones give none."""
    found = _in_behaviour(old, new)
    found += _in_entries(old.get("declared", {}), new.get("declared", {}))
    if old.get("earlier", []) != new.get("earlier", []):
        found.append("the code that earlier steps were trained with")
    return found


def are_equal_entries(old: Any, new: Any) -> bool:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return bool(old == new)
    tolerance = _ROUNDING * math.sqrt(old["count"])
    return old["digest"] == new["digest"] and abs(old["sum"] - new["sum"]) <= tolerance


def _in_behaviour(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A traced program is the better witness, but only the version of JAX that traced it agrees."""
    old_program, new_program = old.get("program"), new.get("program")
    if not (old_program and new_program and old_program["operations"] == new_program["operations"]):
        return _in_source(old, new)
    if are_equal_entries(old_program["constants"], new_program["constants"]):
        return []
    return _in_source(old, new) or ["the data that it reads"]


def _in_source(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    old_code, new_code = old.get("code", {}), new.get("code", {})
    is_renamed = not old_code or old_code.keys() != new_code.keys()
    if old["name"] != new["name"] and is_renamed:
        return [f"its name ({old['name']}, then {new['name']})"]
    found = []
    for name in sorted(old_code.keys() | new_code.keys()):
        if old_code.get(name) != new_code.get(name):
            found.append(f"the code of {name}")
    return found + _in_entries(old.get("data", {}), new.get("data", {}))


def _in_entries(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """An entry that only one has is a cache, a counter, or something that a library has added."""
    found = []
    for name in sorted(old.keys() & new.keys()):
        if are_equal_entries(old[name], new[name]):
            continue
        are_numbers = isinstance(old[name], int | float) and isinstance(new[name], int | float)
        found.append(f"{name} ({old[name]}, then {new[name]})" if are_numbers else name)
    return found
