"""The fingerprint of a setting's value, which may name the user's code or hold their objects."""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from purejaxppo.config import local_path, resolve
from purejaxppo.config.references import is_object, is_reference, names_code
from purejaxppo.config.settings import is_sequence, values_in
from purejaxppo.fingerprints.comparing import Fingerprint
from purejaxppo.fingerprints.objects import fingerprint_of, name_of

FOR_ACTING = ("heads", "interpret")
FOR_TRAINING = (*FOR_ACTING, "init", "act", "learn")


def holds_code(value: Any) -> bool:
    """Whether it is more than numbers and words, in lists and tables."""
    return any(map(_is_code, values_in(value)))


def setting_fingerprint(value: Any) -> Fingerprint:
    loaded = _loaded(value)
    names = [name_of(each) for each in values_in(loaded) if _is_code(each)]
    return fingerprint_of(loaded) | {"name": ", ".join(names)}


def algorithm_fingerprint(file: str, module: ModuleType, functions: Collection[str]) -> Fingerprint:
    """Of a user's file. Its charts and its help texts don't count."""
    found = fingerprint_of(tuple(getattr(module, name) for name in functions))
    return found | {"name": Path(file).name}


def _is_code(value: Any) -> bool:
    return names_code(value) or not isinstance(value, str | int | float | None)


def _loaded(value: Any) -> Any:
    """With the objects in place of the text that names them."""
    if isinstance(value, Mapping):
        return {name: _loaded(entry) for name, entry in value.items()}
    if is_sequence(value):
        return tuple(map(_loaded, value))
    if is_object(value) or not is_reference(value):
        return value
    # An argument of the user's own may be any text with a colon. Code in use is loaded by now.
    source = value.rpartition(":")[0]
    exists = local_path(source).is_file() if source.endswith(".py") else source in sys.modules
    return resolve(value) if exists else value
