"""Users' code named in text, as `path/to/file.py:Name` or `package.module:Name`."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.config.paths import local_path
from purejaxppo.config.projects import run_file

# What stands in a file for a value that TOML can't hold.
_OBJECT = re.compile(r"<object: (.*)>")
# A range, such as "log:1e-4..1e-2", has a colon too, but no name has two dots in a row.
_RANGE = re.compile(r"[^:]*:[^:]*\.\.[^:]*")


def is_reference(value: object) -> bool:
    return isinstance(value, str) and ":" in value and not _RANGE.fullmatch(value)


def names_code(value: object) -> bool:
    """An algorithm is named by its file alone."""
    return is_reference(value) or (isinstance(value, str) and value.endswith(".py"))


def refuse_model_file(name: str) -> None:
    """For a name that is given as an environment or an experiment."""
    if name.lower().endswith((".xml", ".mjcf", ".urdf")):
        raise UsageError(
            f"{name} is a robot's model, which has no observations or rewards. Write a short "
            'environment around it, as "A robot of your own" does in docs/own_robot.md.'
        )


def is_object(value: Any) -> bool:
    return isinstance(value, str) and bool(_OBJECT.fullmatch(value))


def code_name(value: Any) -> Any:
    """Code by its name alone, wherever it now lives. Any other value comes back as it is."""
    if not isinstance(value, str):
        return value
    found = _OBJECT.fullmatch(value) or re.fullmatch(r".+:(\w+)|.*?([^/\\]+\.py)", value)
    return found[found.lastindex or 0] if found else value


def resolve(value: Any) -> Any:
    """The object that a reference names. Any other value comes back as it is."""
    if not is_reference(value):
        return value
    source, name = value.rsplit(":", 1)
    if source.endswith(".py"):
        path = local_path(source).resolve()
        if not path.is_file():
            raise UsageError(f"{value!r} names a file that doesn't exist: {path}")
        module = run_file(path)
    else:
        try:
            module = importlib.import_module(source)
        except (ModuleNotFoundError, ValueError, TypeError) as error:
            raise UsageError(
                f"Can't import {value!r}: {error}. "
                "Install the package, or name a file, as in path/to/file.py:Name."
            ) from error
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise unknown_name(f"name in {source}:", name, public)
    return getattr(module, name)


def check_options(factory: Callable[..., Any], options: Mapping[str, Any], label: str) -> None:
    """Refuse keyword arguments that `factory` can't be called with."""
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        for name in options:
            if name not in signature.parameters and not takes_any:
                raise unknown_name(f"option of {label}:", name, signature.parameters) from None
        raise UsageError(f"Can't build {label}: {error}.") from None
