"""The fingerprint of a Python object: the user's code that it leads to, and the data that it holds.

It is made by a walk from the object, through its class, its attributes, and the variables that its
functions read. An installed library's code counts by its name alone, so that an upgrade changes
nothing. Text is stored only as a digest, since it may be a password.

A fingerprint is a dict by which a run tells whether that code or data has changed. A *digest* is a
short hash. An *entry* stands for one value: a number is its own entry, and anything else is hashed.
"""

import dataclasses
import datetime
import enum
import functools
import inspect
import math
import sys
from collections import deque
from collections.abc import Collection, Mapping
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from purejaxppo.fingerprints.comparing import Fingerprint, are_equal_entries
from purejaxppo.fingerprints.digests import Digest
from purejaxppo.fingerprints.functions import digest_of, function_digest, names_used
from purejaxppo.fingerprints.inspection import (
    captured_variables,
    class_attributes,
    instance_attributes,
    package_of,
    wrapped_function,
)
from purejaxppo.fingerprints.user_code import UserCode

# The walk doesn't read the attributes of these packages' objects. Those hold caches, handles and
# random state, which say nothing about a task.
_OPAQUE_PACKAGES = {"jax", "jaxlib", "flax", "numpy", "warp", "pygame", "matplotlib", "IPython"}
_OPAQUE_PACKAGES |= sys.stdlib_module_names - {"argparse", "types"}

# These limits end the walk in a huge or a cyclic structure.
_MAX_VALUES = 1_000_000
_MAX_DEPTH = 40
_MAX_MODULE_DEPTH = 5


def fingerprint_of(value: Any, own_packages: Collection[str] = ()) -> Fingerprint:
    """The `name`, `code` and `data` of any object. `comparing.py` describes those keys.

    Args:
        value: An environment, a function, a Flax module, or anything else.
        own_packages: Packages whose code counts as the user's, even if they are installed.
    """
    name = name_of(value)
    walk = _Walk(own_packages)
    walk.add_entries(name, value)
    return {"name": name, "code": walk.code, "data": walk.data}


def entry_of(value: Any) -> Any:
    """One entry that stands for a whole value, such as an array."""
    return _Walk(own_packages=()).entry_of(value)


def without_changing_data(first: Fingerprint, second: Fingerprint) -> Fingerprint:
    """`first`, with only the data on which two fingerprints of the same thing agree.

    What differs between them is state, such as a counter or the time, and not part of the task.
    """
    stable_data = {}
    for name, entry in first["data"].items():
        if name in second["data"] and are_equal_entries(entry, second["data"][name]):
            stable_data[name] = entry
    return first | {"data": stable_data}


def name_of(value: Any) -> str:
    """The name of a function or a class. For any other object, it is the name of its class."""
    if isinstance(value, functools.partial):
        return name_of(value.func)
    if callable(value):
        name = getattr(value, "__name__", None)
        if isinstance(name, str):
            return name
    return type(value).__name__


class _Walk:
    """Visits each object once, and fills a fingerprint's `code` and `data`."""

    def __init__(self, own_packages: Collection[str]) -> None:
        self.code: dict[str, str] = {}
        self.data: dict[str, Any] = {}
        self._user_code = UserCode(own_packages)
        # The objects are kept by their ids, so that Python can't give an id to another object.
        self._visited: dict[int, Any] = {}
        self._values_left = _MAX_VALUES

    def add_entries(self, name: str, value: Any) -> None:
        """Add `value` to `data`.

        An environment, or an object of the user's class, gets an entry for each attribute. A later
        difference can then be named, as in "Maze.size".
        """
        if isinstance(value, list) and len(value) > 0 and _is_environment(value[0]):
            value = value[0]  # A vectorised environment holds many copies of the same one.
        if not self._has_entry_per_attribute(value):
            _add_with_unique_name(self.data, name, self.entry_of(value))
        elif self._visit(value):
            self._add_class(type(value))
            for attribute_name, attribute in instance_attributes(value).items():
                self.add_entries(f"{type(value).__name__}.{attribute_name}", attribute)

    def entry_of(self, value: Any) -> Any:
        """The entry that stands for `value`: a number as it is, and a hash of anything else."""
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) in (bool, int):
            return value
        if type(value) is float and math.isfinite(value):
            return float(f"{value:.12g}")  # The last digits may differ between machines.
        digest = Digest()
        self._hash_value(digest, value, depth=0)
        return digest.entry()

    def _has_entry_per_attribute(self, value: Any) -> bool:
        if isinstance(value, type | Mapping | tuple | list | enum.Enum):
            return False
        return _is_environment(value) or self._user_code.owns_class(type(value))

    def _visit(self, value: Any) -> bool:
        """Mark the object as visited, and return whether this is its first visit."""
        is_first_visit = id(value) not in self._visited
        self._visited[id(value)] = value
        return is_first_visit

    def _hash_value(self, digest: Digest, value: Any, depth: int) -> None:
        """Add the value to the digest, with all the values inside it."""
        self._values_left -= 1
        if self._values_left < 0 or depth > _MAX_DEPTH:
            return
        if _is_path(value):
            # A project's folder may move. What was read from the path counts as data of its own.
            digest.add_text("a path")
        elif isinstance(value, float):
            digest.add_text(f"{value:.12g}")
        elif isinstance(value, enum.Enum):
            digest.add_text(str(value.name))
            self._hash_value(digest, value.value, depth + 1)
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            self._hash_array(digest, value, depth)
        elif isinstance(value, str | bytes | Number | range | slice | datetime.date | None):
            digest.add_text(repr(value))
        elif isinstance(value, set | frozenset):
            entries = [str(self.entry_of(element)) for element in value]
            digest.add_text(repr(sorted(entries)))  # A set's own order differs between processes.
        elif isinstance(value, ModuleType):
            digest.add_text("a module")
        elif isinstance(value, type):
            digest.add_text(value.__name__)
            self._add_class(value)
        else:
            digest.add_text(_stable_name(value))
            self._add_class(type(value))
            for child in self._children(value):
                self._hash_value(digest, child, depth + 1)

    def _hash_array(self, digest: Digest, array: Any, depth: int) -> None:
        """Add an array to the digest. JAX's floats are added in a way that tolerates rounding."""
        if isinstance(array, jax.core.Tracer):
            return  # A cache has kept it from an old trace, and it has no value.
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if array.dtype == object:
            self._hash_value(digest, array.tolist(), depth + 1)
        elif isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, np.floating):
            digest.add_rounded_array(np.asarray(array))
        else:
            digest.add_array(np.asarray(array))

    def _children(self, value: Any) -> list[Any]:
        """The values inside `value`, or none if it has been visited before."""
        # Python may or may not share one object between equal tuples, so they count every time.
        if isinstance(value, tuple):
            return list(value)
        if not self._visit(value):
            return []
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, list | deque):
            return list(value)
        if isinstance(value, FunctionType):
            if not self._user_code.owns_function(value):
                return _children_of_library_function(value)
            self._add_function(value)
            return [value.__defaults__, value.__kwdefaults__]
        return _children_of_object(value)

    def _add_class(self, cls: type) -> None:
        """Add the class and its bases to the fingerprint, as far as they are the user's."""
        for base in cls.__mro__:
            if not self._user_code.owns_class(base):
                continue
            if not self._visit(base):
                continue
            parents = [parent.__name__ for parent in base.__bases__]
            _add_with_unique_name(self.code, f"class {base.__name__}", digest_of(repr(parents)))
            for name, value in class_attributes(base).items():
                self.add_entries(f"{base.__name__}.{name}", value)

    def _add_function(self, function: FunctionType) -> None:
        """Add one of the user's functions to `code`, and each variable that it reads to `data`."""
        code = function.__code__
        name = code.co_qualname.rpartition("<locals>.")[2]
        _add_with_unique_name(self.code, name, function_digest(code))

        variables = captured_variables(function)
        for global_name in names_used(code, ("LOAD_GLOBAL", "LOAD_NAME")):
            if global_name in function.__globals__:
                variables[global_name] = function.__globals__[global_name]
        for module_name in names_used(code, ("IMPORT_NAME",)):
            module = sys.modules.get(module_name)
            is_users_module = module is not None and self._user_code.owns_module(module)
            variables[module_name] = module if is_users_module else None

        attribute_names = names_used(code, ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"))
        for variable_name, value in variables.items():
            self._add_variable(variable_name, value, attribute_names, module_depth=0)

    def _add_variable(
        self, name: str, value: Any, attribute_names: list[str], module_depth: int
    ) -> None:
        """Add a variable that a function reads.

        If it is one of the user's modules, only those of its attributes count that are among the
        `attribute_names` in the function's code.
        """
        if not isinstance(value, ModuleType):
            if value is not None and not name.startswith("__") and name not in self.data:
                self.add_entries(name, value)
            return
        if not self._user_code.owns_module(value) or module_depth >= _MAX_MODULE_DEPTH:
            return
        members = vars(value)
        for attribute in attribute_names:
            if attribute in members and members[attribute] is not value:
                full_name = f"{name}.{attribute}"
                self._add_variable(full_name, members[attribute], attribute_names, module_depth + 1)


def _children_of_library_function(function: FunctionType) -> list[Any]:
    """The values to hash for a library's function.

    They are the function that it wraps, or else the numbers and functions in its closure.

    A library's factory keeps its arguments in a closure, as for a schedule of learning rates.
    Whatever else is there may differ from one version of the library to the next.
    """
    wrapped = wrapped_function(function)
    if wrapped:
        return [wrapped]
    captured = captured_variables(function).values()
    return [value for value in captured if isinstance(value, Number | FunctionType)]


def _children_of_object(value: Any) -> list[Any]:
    """The values inside an object that is neither a container nor a plain function."""
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    wrapped = wrapped_function(value)
    if wrapped:
        return [wrapped]

    package = package_of(type(value))
    if package == "pandas" and hasattr(value, "to_numpy"):
        return [value.to_numpy(), list(getattr(value, "columns", ()))]
    if package == "purejaxppo" and not jax.tree_util.all_leaves([value]):
        return jax.tree.leaves(value)  # It is one of our pytrees, such as a trained policy.
    if package in _OPAQUE_PACKAGES and not dataclasses.is_dataclass(value):
        return [leaf for leaf in jax.tree.leaves(value) if leaf is not value]
    return list(instance_attributes(value).items())


def _stable_name(value: Any) -> str:
    """A function's name, or else its type's name, which is left out if a library may change it."""
    if inspect.isroutine(value) or isinstance(value, np.ufunc):
        return str(getattr(value, "__name__", ""))
    if package_of(type(value)) in _OPAQUE_PACKAGES:
        return ""
    return type(value).__name__


def _add_with_unique_name(entries: dict[str, Any], name: str, entry: Any) -> None:
    """Put `entry` in `entries`. If `name` is taken, use "name #2" and so on."""
    unique_name = name
    number = 1
    while unique_name in entries:
        number += 1
        unique_name = f"{name} #{number}"
    entries[unique_name] = entry


def _is_environment(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def _is_path(value: Any) -> bool:
    """Whether it is a `Path`, or text that looks like an absolute path."""
    if isinstance(value, str):
        return "\n" not in value and PurePath(value).is_absolute()
    return isinstance(value, PurePath)
