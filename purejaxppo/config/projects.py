"""Running a user's Python file, which imports the modules beside it as a script would.

Those modules, and any in folders below, are the file's *neighbours*.
"""

import ast
import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from purejaxppo.config.errors import UsageError

PREFIX = "purejaxppo_user_"  # of the names under which users' files are in `sys.modules`
LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
)

# These three describe what is in `sys.modules`, so like that, they belong to the whole process.
# The content of each file, when it last ran:
_last_content: dict[Path, bytes] = {}
# For each file given to `run_file`, the contents that it and its neighbours had then:
_contents_at_run: dict[Path, dict[Path, bytes]] = {}
# The neighbours that a function imports when it is called, from whatever then has that name:
_imported_by_functions: set[Path] = set()


def run_file(path: Path) -> ModuleType:
    """Run a Python file, and return it as a module.

    It runs once, and again only after an edit to it or to its neighbours, as a notebook needs.
    """
    name = PREFIX + sha256(bytes(path)).hexdigest()[:12]
    if name in sys.modules and not _is_edited(path):
        return sys.modules[name]

    contents = {file: _read(file) for file in local_files(path)}
    neighbours = {_module_name(file, path.parent): file for file in contents if file != path}
    ran_before = [file for file in contents if file in _last_content]
    is_edited = any(_last_content[file] != contents[file] for file in ran_before)
    _forget_stale_modules(neighbours, is_edited)

    spec = spec_from_file_location(name, path)
    assert spec
    module = module_from_spec(spec)
    sys.modules[name] = module
    try:
        with _importing_from(path.parent):
            exec(compile(contents[path], path, "exec"), vars(module))
            _import_for_functions(path, neighbours)
    except BaseException:
        del sys.modules[name]
        raise
    _last_content.update(contents)
    _contents_at_run[path] = contents
    return module


def local_files(path: Path) -> set[Path]:
    """`path`, and all files at or below its folder that `import` statements lead to from it."""
    found = set()
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if file not in found and file.is_file():
            found.add(file)
            waiting += _imported_by(file, path.parent)
    return found


def model_files(path: Path) -> set[Path]:
    """The XML files, such as robot models, that the Python file `path` names in its strings.

    Only files at or below its folder count.
    """
    found = set()
    for node in _syntax_nodes(path):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = Path(node.value)
            is_below = not name.is_absolute() and ".." not in name.parts
            # Unlike `Path.is_file`, this takes text that is too long to be a path.
            if name.suffix == ".xml" and is_below and os.path.isfile(path.parent / name):  # noqa: PTH113
                found.add(path.parent / name)
    return found


def _is_edited(path: Path) -> bool:
    """Whether `path` or a neighbour has changed since `run_file` last ran it."""
    return any(_read(file) != content for file, content in _contents_at_run[path].items())


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Within this, `import` finds the modules in `folder` too."""
    old_path = list(sys.path)
    old_dont_write_bytecode = sys.dont_write_bytecode
    # The libraries come first, so that a neighbour called random.py hides none of them.
    places = [str(folder), *sys.path]
    libraries = [place for place in places if place.startswith(LIBRARY_FOLDERS)]
    others = [place for place in places if not place.startswith(LIBRARY_FOLDERS)]
    sys.path[:] = libraries + others
    sys.dont_write_bytecode = True  # a .pyc file would miss an edit within the same second
    try:
        yield
    finally:
        sys.path[:] = old_path
        sys.dont_write_bytecode = old_dont_write_bytecode


def _import_for_functions(path: Path, neighbours: dict[str, Path]) -> None:
    """Import now the neighbours that are imported inside functions.

    By the time that such a function is called, the file's folder is no longer in `sys.path`.
    """
    wanted: set[Path] = set()
    for file in [path, *neighbours.values()]:
        wanted.update(_imported_by(file, path.parent, only_in_functions=True))
    for name, file in neighbours.items():
        if file in wanted:
            with suppress(Exception):  # that function will fail instead, if it is ever called
                importlib.import_module(name)
                _imported_by_functions.add(file)


def _forget_stale_modules(neighbours: dict[str, Path], is_edited: bool) -> None:
    """Drop each module with a neighbour's name from `sys.modules`, if it is outdated.

    It is outdated if it came from another file, or if the code `is_edited` since it was loaded.
    """
    for name, file in neighbours.items():
        loaded = Path(getattr(sys.modules.get(name), "__file__", None) or file).resolve()
        is_other_file = loaded != file
        is_still_needed = is_other_file and loaded in _imported_by_functions
        if is_still_needed and _last_content[loaded] != _read(file):
            raise UsageError(
                f"A function imports {loaded}, and would now get {file}, which has its name. "
                "Move that import to the top of its file, or use a new process."
            )
        if (is_edited or is_other_file) and not str(loaded).startswith(LIBRARY_FOLDERS):
            _forget_package(name.partition(".")[0])
    importlib.invalidate_caches()


def _forget_package(package: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]


def _imported_by(file: Path, root: Path, only_in_functions: bool = False) -> list[Path]:
    """The files at or below `root` that the imports in `file` could mean. Not all of them exist."""
    nodes = _syntax_nodes(file)
    if only_in_functions:
        functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
        nodes = []
        for function in functions:
            nodes += ast.walk(function)

    candidates = []
    for node in nodes:
        for folder, name in _imported_names(node, file, root):
            if not folder.is_relative_to(root) or name.partition(".")[0] == "purejaxppo":
                continue
            for part in name.split("."):  # `import a.b` runs both a and a.b
                candidates += [folder / f"{part}.py", folder / part / "__init__.py"]
                folder = folder / part
    return candidates


def _imported_names(node: ast.AST, file: Path, root: Path) -> list[tuple[Path, str]]:
    """If `node` is an import, each dotted name in it, with the folder where its search begins."""
    if isinstance(node, ast.Import):
        return [(root, alias.name) for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    folder = root
    if node.level > 0:  # the number of dots in a relative import
        folder = file.parents[min(node.level, len(file.parents)) - 1]
    prefix = f"{node.module}." if node.module else ""
    return [(folder, prefix + alias.name) for alias in node.names]


def _syntax_nodes(file: Path) -> list[ast.AST]:
    """Every node of the file's syntax tree. If it has a syntax error, running it will say so."""
    try:
        return list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        return []


def _module_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
