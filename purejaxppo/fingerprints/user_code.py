"""Telling the user's code from that of an installed library, by where its file is."""

import os
import sys
from collections.abc import Collection
from pathlib import Path
from types import FunctionType, ModuleType

from purejaxppo.config.projects import LIBRARY_FOLDERS

_OUR_FOLDER = str(Path(__file__).parents[1]) + os.sep


class UserCode:
    """Says whether a class, a module or a function is the user's.

    The code in `own_packages` counts as the user's, even if it is installed like a library.
    """

    def __init__(self, own_packages: Collection[str]) -> None:
        self._own_packages = own_packages

    def owns_class(self, cls: type) -> bool:
        """Whether the user wrote this class."""
        module = sys.modules.get(cls.__module__)
        if module is None or cls.__module__ == "__main__":
            return True
        if cls.__module__ == "builtins":
            # A class that `exec` made claims this module too. Only it has methods in Python.
            return any(isinstance(value, FunctionType) for value in vars(cls).values())
        return self.owns_module(module)

    def owns_module(self, module: ModuleType) -> bool:
        """Whether the user wrote this module."""
        if top_package(module.__name__) in self._own_packages:
            return True
        # A namespace package has no file, but only the folders in its `__path__`.
        paths = [getattr(module, "__file__", None), *vars(module).get("__path__", ())]
        return any(path and not _is_in_a_library(str(path)) for path in paths)

    def owns_function(self, function: FunctionType) -> bool:
        """Whether the user wrote this function."""
        if top_package(function.__globals__.get("__name__")) in self._own_packages:
            return True
        return not _is_in_a_library(function.__code__.co_filename)


def top_package(module_name: str | None) -> str:
    """For "flax.linen.module", it is "flax"."""
    return str(module_name).partition(".")[0]


def _is_in_a_library(path: str) -> bool:
    return path.startswith((*LIBRARY_FOLDERS, _OUR_FOLDER, "<frozen "))
