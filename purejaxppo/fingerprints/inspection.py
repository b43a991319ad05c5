"""Reading what a Python object, class or function holds, without running any of the user's code."""

import dataclasses
import inspect
from types import FunctionType
from typing import Any

import numpy as np

from purejaxppo.fingerprints.user_code import top_package

# These methods change nothing of what is learned.
_IGNORED_METHODS = ("render", "close", "__repr__", "__str__", "__del__", "__annotate_func__")
# Python adds these to abstract classes, protocols and named tuples.
_GENERATED_ATTRIBUTES = ("_abc_impl", "_is_protocol", "_fields", "_field_defaults")


def package_of(cls: type) -> str:
    """The name of the top-level package that defines the class."""
    return top_package(cls.__module__)


def instance_attributes(value: Any) -> dict[str, Any]:
    """The attributes that an object stores, read without calling a property or `__getattr__`."""
    cls = type(value)
    if package_of(cls) == "mujoco" and cls.__name__ in ("MjModel", "MjOption"):
        return _mujoco_attributes(value)

    # An object stores its attributes in slots, or in a `__dict__`, or both.
    attributes = {}
    for base in cls.__mro__:
        for name, descriptor in vars(base).items():
            if inspect.ismemberdescriptor(descriptor) and not name.startswith("__"):
                attributes[name] = getattr(value, name, None)
    has_dict = cls.__dictoffset__ != 0
    if has_dict:
        attributes |= object.__getattribute__(value, "__dict__")

    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(value):
            # Defaults are left out, so that a field which a newer library adds changes nothing.
            if not field.compare or attributes.get(field.name) is field.default:
                attributes.pop(field.name, None)
    if _is_flax_module(cls):
        # Flax keeps its bookkeeping under private names, and that has a new id for each module.
        return {name: item for name, item in attributes.items() if not name.startswith("_")}
    return attributes


def class_attributes(cls: type) -> dict[str, Any]:
    """The methods and attributes that the user wrote in a class's body, and that affect learning.

    Python, dataclasses and Flax add others, which differ from one version to the next.
    """
    attributes = {}
    for name, value in vars(cls).items():
        if name in _IGNORED_METHODS or name in _GENERATED_ATTRIBUTES:
            continue
        if not name.startswith("__") or _is_method_from_source(cls, name, value):
            attributes[name] = value
    return attributes


def wrapped_function(value: Any) -> Any:
    """The function inside a decorator such as `jax.jit`, `cache` or `staticmethod`, or None."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return wrapped if callable(wrapped) else None


def captured_variables(function: FunctionType) -> dict[str, Any]:
    """The variables in a function's closure, by name."""
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # The variable hasn't been assigned yet.
            continue
    return variables


def _is_method_from_source(cls: type, name: str, value: Any) -> bool:
    """Whether a special method such as `__init__` was written in the class, and not generated."""
    function = inspect.unwrap(value) if callable(value) else value
    if not isinstance(function, FunctionType):
        return False
    return function.__code__.co_qualname.endswith(f"{cls.__name__}.{name}")


def _is_flax_module(cls: type) -> bool:
    return any(package_of(base) == "flax" and base.__name__ == "Module" for base in cls.__mro__)


def _mujoco_attributes(model: Any) -> dict[str, Any]:
    """The attributes of a MuJoCo model that change the simulation, by name.

    MuJoCo's model is a C struct, so its fields can only be read through properties.
    """
    attributes = {}
    for name in dir(model):
        if name.startswith("_"):
            continue
        value = getattr(model, name)
        if _affects_physics(name, value):
            attributes[name] = value
    return attributes


def _affects_physics(name: str, value: Any) -> bool:
    """Whether an attribute of a MuJoCo model changes the simulation.

    A model's names, paths and appearance don't. Nor do most integers, which size its buffers.
    """
    if name.startswith(("name", "paths", "tex_", "mat_", "light_")) or name.endswith("rgba"):
        return False
    return name in ("opt", "integrator", "iterations") or isinstance(value, np.ndarray | float)
