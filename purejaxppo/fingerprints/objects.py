"""The fingerprint of a Python object: the user's code that it leads to, and the data that it holds.

Code of an installed library counts by its name alone. Text is stored only as a digest, since it may
be a password.
"""

import dataclasses
import datetime
import enum
import functools
import inspect
import math
import os
import sys
from collections import deque
from collections.abc import Collection, Mapping
from numbers import Number
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from purejaxppo.config.projects import LIBRARY_FOLDERS
from purejaxppo.fingerprints.comparing import Fingerprint, are_equal_entries
from purejaxppo.fingerprints.digests import Digest
from purejaxppo.fingerprints.functions import digest_of, function_digest, names_used

_OUR_FOLDER = str(Path(__file__).parents[1]) + os.sep
# Their objects hold caches, handles and random state, which say nothing about a task.
_OPAQUE_PACKAGES = {"jax", "jaxlib", "flax", "numpy", "warp", "pygame", "matplotlib", "IPython"}
_OPAQUE_PACKAGES |= sys.stdlib_module_names - {"argparse", "types"}
# Methods that change nothing of what is learned.
_FOR_SHOW = ("render", "close", "__repr__", "__str__", "__del__", "__annotate_func__")
_MOST_VALUES, _DEEPEST = 1_000_000, 40


def fingerprint_of(value: Any, own_packages: Collection[str] = ()) -> Fingerprint:
    """The code in `own_packages` counts as the user's, even where it is installed."""
    walk, name = _Walk(own_packages), name_of(value)
    walk.add_entries(name, value)
    return {"name": name, "code": walk.code, "data": walk.data}


def entry_of(value: Any) -> Any:
    """One entry for a whole value, such as an array."""
    return _Walk(()).entry_of(value)


def without_changing_data(first: Fingerprint, second: Fingerprint) -> Fingerprint:
    """`first` without the entries that `second` has otherwise: state, counters and clocks."""
    steady = {}
    for name, entry in first["data"].items():
        if name in second["data"] and are_equal_entries(entry, second["data"][name]):
            steady[name] = entry
    return first | {"data": steady}


def name_of(value: Any) -> str:
    if isinstance(value, functools.partial):
        return name_of(value.func)
    name = getattr(value, "__name__", None) if callable(value) else None
    return name if isinstance(name, str) else type(value).__name__


class _Walk:
    """Visits each object once, and fills `code` and `data`."""

    def __init__(self, own_packages: Collection[str]) -> None:
        self.code: dict[str, str] = {}
        self.data: dict[str, Any] = {}
        self._own_packages = own_packages
        self._visited: dict[int, Any] = {}  # by id. It holds them, so that no id is used again.
        self._values_left = _MOST_VALUES

    def add_entries(self, name: str, value: Any) -> None:
        """An entry for `value`, or one for each attribute, so that a difference can be named."""
        if isinstance(value, list) and value and _is_environment(value[0]):  # a vector's copies
            value = value[0]
        if not self._is_worth_parting(value):
            _put(self.data, name, self.entry_of(value))
        elif self._is_new(value):
            self._add_class(type(value))
            for attribute, own in _attributes(value).items():
                self.add_entries(f"{type(value).__name__}.{attribute}", own)

    def _is_worth_parting(self, value: Any) -> bool:
        if isinstance(value, type | Mapping | tuple | list | enum.Enum):
            return False
        return _is_environment(value) or self._is_users(type(value))

    def entry_of(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in (bool, int):
            return value
        if type(value) is float and math.isfinite(value):
            return float(f"{value:.12g}")
        digest = Digest()
        self._add_value(digest, value, depth=0)
        return digest.entry()

    def _add_value(self, digest: Digest, value: Any, depth: int) -> None:
        self._values_left -= 1
        if self._values_left < 0 or depth > _DEEPEST:
            return
        if isinstance(value, PurePath) or (isinstance(value, str) and _is_absolute_path(value)):
            digest.add_text("a path")  # a folder may move. What was read from it is data.
        elif isinstance(value, float):
            digest.add_text(f"{value:.12g}")
        elif isinstance(value, enum.Enum):
            digest.add_text(str(value.name))
            self._add_value(digest, value.value, depth + 1)
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            self._add_array(digest, value, depth)
        elif isinstance(value, str | bytes | Number | range | slice | datetime.date | None):
            digest.add_text(repr(value))
        elif isinstance(value, set | frozenset):
            digest.add_text(repr(sorted(str(self.entry_of(each)) for each in value)))
        elif isinstance(value, ModuleType):
            digest.add_text("a module")
        elif isinstance(value, type):
            digest.add_text(value.__name__)
            self._add_class(value)
        else:
            digest.add_text(self._kind_of(value))
            for part in self._parts_of(value):
                self._add_value(digest, part, depth + 1)

    def _add_array(self, digest: Digest, array: Any, depth: int) -> None:
        if isinstance(array, jax.core.Tracer):  # one that a cache has kept from a trace
            return
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if array.dtype == object:
            self._add_value(digest, array.tolist(), depth + 1)
        elif isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, np.floating):
            digest.add_rounded_array(np.asarray(array))
        else:
            digest.add_array(np.asarray(array))

    def _kind_of(self, value: Any) -> str:
        """A library may rename the types of its objects, but not its functions."""
        if inspect.isroutine(value) or isinstance(value, np.ufunc):
            return str(getattr(value, "__name__", ""))
        return "" if _package_of(type(value)) in _OPAQUE_PACKAGES else type(value).__name__

    def _parts_of(self, value: Any) -> list[Any]:
        """The values within `value`. Any of the user's code is added on the way."""
        self._add_class(type(value))
        if isinstance(value, tuple):
            return list(value)
        if not self._is_new(value):
            return []
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, list | deque):
            return list(value)
        if isinstance(value, FunctionType):
            return self._parts_of_function(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if wrapped := _wrapped_function(value):  # by jit, a cache, staticmethod and so on
            return [wrapped]
        if _package_of(type(value)) == "pandas" and hasattr(value, "to_numpy"):
            return [value.to_numpy(), list(getattr(value, "columns", ()))]
        package = _package_of(type(value))
        if package == "purejaxppo" and not jax.tree_util.all_leaves([value]):  # a trained policy
            return jax.tree.leaves(value)
        if package in _OPAQUE_PACKAGES and not dataclasses.is_dataclass(value):
            return [leaf for leaf in jax.tree.leaves(value) if leaf is not value]
        return list(_attributes(value).items())

    def _parts_of_function(self, function: FunctionType) -> list[Any]:
        code, captured = function.__code__, _captured_variables(function)
        if not self._is_users_function(function):
            if wrapped := _wrapped_function(function):
                return [wrapped]
            # All else that a library's factory keeps, as for a schedule, may differ by version.
            return [x for x in captured.values() if isinstance(x, Number | FunctionType)]

        name = code.co_qualname.rpartition("<locals>.")[2]
        _put(self.code, name, function_digest(code))
        variables = dict(captured)
        for variable in names_used(code, ("LOAD_GLOBAL", "LOAD_NAME")):
            if variable in function.__globals__:
                variables[variable] = function.__globals__[variable]
        for variable in names_used(code, ("IMPORT_NAME",)):
            variables[variable] = sys.modules.get(variable) if self._is_beside(variable) else None
        attributes = names_used(code, ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"))
        for variable, value in variables.items():
            self._add_variable(variable, value, attributes)
        return [function.__defaults__, function.__kwdefaults__]

    def _add_variable(self, name: str, value: Any, attributes: list[str], depth: int = 0) -> None:
        """Of one of the user's modules, only the `attributes` that a function names count."""
        if isinstance(value, ModuleType):
            if self._is_users_module(value) and depth < _DEEPEST:
                for attribute in attributes:
                    if attribute in vars(value) and vars(value)[attribute] is not value:
                        own = vars(value)[attribute]
                        self._add_variable(f"{name}.{attribute}", own, attributes, depth + 8)
        elif value is not None and not name.startswith("__") and name not in self.data:
            self.add_entries(name, value)

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if not (self._is_users(base) and self._is_new(base)):
                continue
            bases = [each.__name__ for each in base.__bases__]
            _put(self.code, f"class {base.__name__}", digest_of(repr(bases)))
            for name, value in vars(base).items():
                if _is_written_by_the_user(base, name, value):
                    self.add_entries(f"{base.__name__}.{name}", value)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._visited
        self._visited[id(value)] = value
        return is_new

    def _is_users(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        if module is None or kind.__module__ == "__main__":
            return True
        if kind.__module__ == "builtins":  # as for a class that `exec` has made
            return any(isinstance(value, FunctionType) for value in vars(kind).values())
        return self._is_users_module(module)

    def _is_users_module(self, module: ModuleType) -> bool:
        if module.__name__.partition(".")[0] in self._own_packages:
            return True
        places = [getattr(module, "__file__", None), *vars(module).get("__path__", ())]
        return any(place and not _is_in_a_library(str(place)) for place in places)

    def _is_users_function(self, function: FunctionType) -> bool:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        return package in self._own_packages or not _is_in_a_library(function.__code__.co_filename)

    def _is_beside(self, module_name: str) -> bool:
        return module_name in sys.modules and self._is_users_module(sys.modules[module_name])


def _put(entries: dict[str, Any], name: str, entry: Any) -> None:
    """Namesakes, such as two lambdas, are numbered."""
    unique, count = name, 1
    while unique in entries:
        count += 1
        unique = f"{name} #{count}"
    entries[unique] = entry


def _is_environment(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def _is_in_a_library(file: str) -> bool:
    return file.startswith((*LIBRARY_FOLDERS, _OUR_FOLDER, "<frozen "))


def _is_absolute_path(text: str) -> bool:
    return "\n" not in text and PurePath(text).is_absolute()


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def _is_written_by_the_user(kind: type, name: str, value: Any) -> bool:
    """Python, dataclasses and Flax add attributes to a class, and those differ by version."""
    if name in _FOR_SHOW or name in ("_abc_impl", "_is_protocol", "_fields", "_field_defaults"):
        return False
    if not name.startswith("__"):
        return True
    function = inspect.unwrap(value) if callable(value) else value
    if not isinstance(function, FunctionType):
        return False
    return function.__code__.co_qualname.endswith(f"{kind.__name__}.{name}")


def _wrapped_function(value: Any) -> Any:
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return wrapped if callable(wrapped) else None


def _captured_variables(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # it hasn't been assigned yet
            continue
    return variables


def _attributes(value: Any) -> dict[str, Any]:
    """Without calling a property or `__getattr__`, except to read MuJoCo's model."""
    kind = type(value)
    if _package_of(kind) == "mujoco" and kind.__name__ in ("MjModel", "MjOption"):
        arrays = {name: getattr(value, name) for name in dir(value) if not name.startswith("_")}
        return {name: x for name, x in arrays.items() if _is_physics(name, x)}
    attributes = {}
    for base in kind.__mro__:
        for name, slot in vars(base).items():
            if inspect.ismemberdescriptor(slot) and not name.startswith("__"):
                attributes[name] = getattr(value, name, None)
    if kind.__dictoffset__:
        attributes |= object.__getattribute__(value, "__dict__")
    for each in dataclasses.fields(value) if dataclasses.is_dataclass(kind) else ():
        # A newer library may have more fields, which then have their defaults.
        if not each.compare or attributes.get(each.name) is each.default:
            attributes.pop(each.name, None)
    if any(_package_of(base) == "flax" and base.__name__ == "Module" for base in kind.__mro__):
        # Flax keeps its bookkeeping, with a new id for each module, under private names.
        return {name: x for name, x in attributes.items() if not name.startswith("_")}
    return attributes


def _is_physics(name: str, value: Any) -> bool:
    """Names, paths and the sizes of buffers aren't, and nor is how a model looks."""
    if name.startswith(("name", "paths", "tex_", "mat_", "light_")) or name.endswith("rgba"):
        return False
    return name in ("opt", "integrator", "iterations") or isinstance(value, np.ndarray | float)
