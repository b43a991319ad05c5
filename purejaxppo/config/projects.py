"""Running a user's Python file, which imports the modules beside it as a script would."""

import ast
import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from purejaxppo.config.errors import UsageError

PREFIX = "purejaxppo_user_"
LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_sources: dict[Path, bytes] = {}  # each file, as it was when it last ran
_files_of: dict[Path, dict[Path, bytes]] = {}  # the same, for each file that was named
_imported_late: set[Path] = set()  # by a function, which goes by whatever has the name then


def run_file(path: Path) -> ModuleType:
    """It runs once, and again after an edit to it or its neighbours, as a notebook needs."""
    name = PREFIX + sha256(bytes(path)).hexdigest()[:12]
    if name in sys.modules and all(_read(file) == seen for file, seen in _files_of[path].items()):
        return sys.modules[name]
    files = {file: _read(file) for file in local_files(path)}
    neighbours = {_module_name(file, path.parent): file for file in files if file != path}
    _make_room(neighbours, any(_sources.get(file, x) != x for file, x in files.items()))
    spec = spec_from_file_location(name, path)
    assert spec
    module, before = module_from_spec(spec), (list(sys.path), sys.dont_write_bytecode)
    # A neighbour hides no library. Nor is it cached: a .pyc misses an edit within a second.
    sys.path[:] = sorted(
        [str(path.parent), *sys.path], key=lambda x: not x.startswith(LIBRARY_FOLDERS)
    )
    sys.modules[name], sys.dont_write_bytecode = module, True
    try:
        exec(compile(files[path], path, "exec"), vars(module))
        late = {x for file in files for x in _imported_by(file, path.parent, in_functions=True)}
        for own in (own for own, file in neighbours.items() if file in late):
            with suppress(Exception):  # it is for that function to fail, if it is ever called
                importlib.import_module(own)
                _imported_late.add(neighbours[own])
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path[:], sys.dont_write_bytecode = before
    _sources.update(files)
    _files_of[path] = files
    return module


def local_files(path: Path) -> set[Path]:
    """`path`, and all files at or below its folder that `import` statements lead to from it."""
    found, waiting = set(), [path]
    while waiting:
        if (file := waiting.pop()) not in found and file.is_file():
            found.add(file)
            waiting += _imported_by(file, path.parent)
    return found


def model_files(path: Path) -> set[Path]:
    """The XML files at or below the folder of `path`, whose names it holds as strings."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # running it will say so
        return set()
    found = set()
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = Path(node.value)
            is_below = not name.is_absolute() and ".." not in name.parts
            # Unlike `Path`, this takes text that is too long to be a path.
            if name.suffix == ".xml" and is_below and os.path.isfile(path.parent / name):  # noqa: PTH113
                found.add(path.parent / name)
    return found


def _make_room(neighbours: dict[str, Path], is_edited: bool) -> None:
    """Forget the modules that have their names: another folder's, or these before an edit."""
    for name, file in neighbours.items():
        holder = Path(getattr(sys.modules.get(name), "__file__", None) or file).resolve()
        if holder != file and holder in _imported_late and _sources[holder] != _read(file):
            raise UsageError(
                f"A function imports {holder}, and would now get {file}, which has its name. "
                "Move that import to the top of its file, or use a new process."
            )
        if (is_edited or holder != file) and not str(holder).startswith(LIBRARY_FOLDERS):
            package = name.partition(".")[0]
            for own in [own for own in sys.modules if own.partition(".")[0] == package]:
                del sys.modules[own]
    importlib.invalidate_caches()


def _imported_by(file: Path, root: Path, in_functions: bool = False) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # running it will say so
        return
    if in_functions:
        nodes = [x for node in nodes if isinstance(node, ast.FunctionDef) for x in ast.walk(node)]
    modules = [(root, x.name) for n in nodes if isinstance(n, ast.Import) for x in n.names]
    for node in (n for n in nodes if isinstance(n, ast.ImportFrom)):
        base = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
        modules += [(base, f"{node.module or ''}.{x.name}".lstrip(".")) for x in node.names]
    for place, name in modules:
        if place.is_relative_to(root) and name.partition(".")[0] != "purejaxppo":
            for part in name.split("."):
                yield from (place / f"{part}.py", place / part / "__init__.py")
                place /= part


def _module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
