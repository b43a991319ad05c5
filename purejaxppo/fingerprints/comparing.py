"""What differs between two fingerprints. A fingerprint may have these keys:

| Key | Holds |
|---|---|
| `name` | An environment's id, or the name of the class, the function or the file |
| `code` | A digest of each of the user's functions and classes |
| `data` | An entry for each attribute and global variable that the code can read |
| `program` | For a JAX environment, a digest of its traced `operations`, and their `constants` |
| `declared` | An entry for each of an environment's spaces, time limit and default parameters |
| `earlier` | A digest of each other version of the code that the run was trained with |

A digest is a short hash, as text. An entry stands for one value, and has one of three forms:

- A number stands for itself.
- Any other value has a digest.
- A value that holds JAX's floats has a dict. Another device may round those floats differently,
  which would change a hash. So the dict has their `count` and a weighted `sum`, which is compared
  with a tolerance, and a `digest` of everything else.
"""

import math
from collections.abc import Mapping
from typing import Any

Fingerprint = dict[str, Any]

# Each float32 may be off by a few roundings. Those errors add up like a random walk, so the
# tolerance for a sum is this number times the square root of the count.
_TOLERANCE_PER_FLOAT = 2e-6


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each difference between two fingerprints, such as "the code of Maze.step"."""
    phrases = _behaviour_differences(old, new)
    phrases += _entry_differences(old.get("declared", {}), new.get("declared", {}))
    if old.get("earlier", []) != new.get("earlier", []):
        phrases.append("the code that earlier steps were trained with")
    return phrases


def are_equal_entries(old: Any, new: Any) -> bool:
    """Whether two entries stand for the same value, apart from the rounding of JAX's floats."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return bool(old == new)
    tolerance = _TOLERANCE_PER_FLOAT * math.sqrt(old["count"])
    return old["digest"] == new["digest"] and abs(old["sum"] - new["sum"]) <= tolerance


def _behaviour_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each change in code or data, or none if the traced programs are equal.

    Equal traced programs behave alike, however their source code differs.

    Unequal ones prove nothing, since another version of JAX may trace the same source differently.
    The source code then decides.
    """
    old_program = old.get("program")
    new_program = new.get("program")
    if not old_program or not new_program:
        return _source_differences(old, new)
    if old_program["operations"] != new_program["operations"]:
        return _source_differences(old, new)
    if are_equal_entries(old_program["constants"], new_program["constants"]):
        return []
    # A constant has changed. The source code may show which one.
    phrases = _source_differences(old, new)
    if not phrases:
        phrases.append("the data that it reads")
    return phrases


def _source_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each function, class or variable that differs, or one for a changed name."""
    old_code = old.get("code", {})
    new_code = new.get("code", {})
    # Another name alone doesn't matter if the same functions can still be compared one by one.
    has_same_functions = len(old_code) > 0 and old_code.keys() == new_code.keys()
    if old["name"] != new["name"] and not has_same_functions:
        return [f"its name ({old['name']}, then {new['name']})"]
    phrases = []
    for name in sorted(old_code.keys() | new_code.keys()):
        if old_code.get(name) != new_code.get(name):
            phrases.append(f"the code of {name}")
    return phrases + _entry_differences(old.get("data", {}), new.get("data", {}))


def _entry_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each name whose entries differ. For numbers, it gives both values.

    An entry that only one side has is ignored: it is a cache, a counter, or new in a library.
    """
    phrases = []
    for name in sorted(old.keys() & new.keys()):
        if are_equal_entries(old[name], new[name]):
            continue
        if isinstance(old[name], int | float) and isinstance(new[name], int | float):
            phrases.append(f"{name} ({old[name]}, then {new[name]})")
        else:
            phrases.append(name)
    return phrases
