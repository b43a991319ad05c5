"""Users' code named in text, as `path/to/file.py:Name` or `package.module:Name`.

Such text is called a *reference*.
"""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.config.paths import local_path
from purejaxppo.config.projects import run_file

# What a run's files hold in place of a Python object, which TOML can't store.
_OBJECT = re.compile(r"<object: (.*)>")
# A range, such as "log:1e-4..1e-2", has a colon too, but no name has two dots in a row.
_RANGE = re.compile(r"[^:]*:[^:]*\.\.[^:]*")
# The name in `anywhere:Name`, or the file's name in `any/folder/file.py`.
_CODE = re.compile(r".+:(\w+)|.*?([^/\\]+\.py)")


def is_reference(value: object) -> bool:
    """Whether `value` is text of the form `file.py:Name` or `package.module:Name`."""
    return isinstance(value, str) and ":" in value and not _RANGE.fullmatch(value)


def names_code(value: object) -> bool:
    """Whether `value` is a reference, or a Python file's path, as for an algorithm."""
    return is_reference(value) or (isinstance(value, str) and value.endswith(".py"))


def refuse_model_file(name: str) -> None:
    """Refuse a robot's model file where an environment or an experiment should be named."""
    if name.lower().endswith((".xml", ".mjcf", ".urdf")):
        raise UsageError(
            f"{name} is a robot's model, which has no observations or rewards. Write a short "
            'environment around it, as "A robot of your own" does in docs/own_robot.md.'
        )


def is_object_placeholder(value: Any) -> bool:
    """Whether `value` is the text `<object: Name>`, which a run stores for a Python object."""
    return isinstance(value, str) and bool(_OBJECT.fullmatch(value))


def code_name(value: Any) -> Any:
    """The name of code without its folder or module. Any other value comes back as it is."""
    if not isinstance(value, str):
        return value
    if found := _OBJECT.fullmatch(value):
        return found[1]
    if found := _CODE.fullmatch(value):
        return found[1] or found[2]
    return value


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
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        for name in options:
            if name not in signature.parameters and not takes_any:
                raise unknown_name(f"option of {label}:", name, signature.parameters) from None
        raise UsageError(f"Can't build {label}: {error}.") from None
