"""The fingerprint of a setting's value, which may name the user's code or hold their objects.

A fingerprint is a dict of hashes of code and data, by which a run tells whether they have changed.
"""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from purejaxppo.config import local_path, resolve
from purejaxppo.config.references import is_object_placeholder, is_reference, names_code
from purejaxppo.config.settings import is_sequence, values_in
from purejaxppo.fingerprints.comparing import Fingerprint
from purejaxppo.fingerprints.objects import fingerprint_of, name_of

# The functions of an algorithm's file that a trained policy needs, and those that training needs.
FOR_ACTING = ("heads", "interpret")
FOR_TRAINING = (*FOR_ACTING, "init", "act", "learn")


def holds_code(value: Any) -> bool:
    """Whether a setting's value holds or names code, and not only numbers and plain text."""
    return any(_is_code(item) for item in values_in(value))


def setting_fingerprint(value: Any) -> Fingerprint:
    """The fingerprint of a setting's value. Its name lists the functions and objects in it."""
    loaded = _load_references(value)
    names = [name_of(item) for item in values_in(loaded) if _is_code(item)]
    return fingerprint_of(loaded) | {"name": ", ".join(names)}


def algorithm_fingerprint(file: str, module: ModuleType, functions: Collection[str]) -> Fingerprint:
    """The fingerprint of an algorithm in a user's file.

    Only what the `functions` lead to counts, so the file's charts and help texts may change.

    Args:
        file: The file's path.
        module: The file, once it is imported.
        functions: The names of its functions that count: `FOR_ACTING` or `FOR_TRAINING`.
    """
    fingerprint = fingerprint_of(tuple(getattr(module, name) for name in functions))
    return fingerprint | {"name": Path(file).name}


def _is_code(value: Any) -> bool:
    """Whether `value` names code, as "losses.py:huber" does, or isn't plain text or a number."""
    return names_code(value) or not isinstance(value, str | int | float | None)


def _load_references(value: Any) -> Any:
    """The value, with each reference such as "losses.py:huber" replaced by what it names."""
    if isinstance(value, Mapping):
        return {name: _load_references(item) for name, item in value.items()}
    if is_sequence(value):
        return tuple(_load_references(item) for item in value)
    if is_object_placeholder(value) or not is_reference(value):
        return value
    # Other text may have a colon too. A real reference names a file that exists, or a module that
    # has been imported by now.
    source = value.rpartition(":")[0]
    exists = local_path(source).is_file() if source.endswith(".py") else source in sys.modules
    return resolve(value) if exists else value
