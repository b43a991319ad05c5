"""The C++ libraries: built on first use, and kept in the user's cache folder."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import jax
import jaxlib
import platformdirs

_SOURCES = Path(__file__).parent
_FOR_THIS_PROCESSOR = (
    "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native"
)
_FLAGS = ("-std=c++17", "-ffp-contract=fast", "-fno-math-errno", "-w", "-shared", "-fPIC")
_REGISTERED: dict[str | None, ctypes.CDLL] = {}
_FAILURES = OSError, subprocess.CalledProcessError


@cache
def registered() -> str | None:
    """What the names of the library's calls begin with, or None if it can't be had here."""
    try:
        return register(_compiler())
    except _FAILURES:
        return None


def register(compiler: list[str]) -> str:
    name, library = _library(compiler, "dense", '#include "calls.cc"', "-O3")
    _REGISTERED.setdefault(name, library)
    for call in "Forward", "Backward", "Step":
        capsule = jax.ffi.pycapsule(getattr(library, call))
        jax.ffi.register_ffi_target(f"{name}_{call}", capsule, platform="cpu")
    return name


@cache
def step(source: str) -> str | None:
    """The name by which the call `Step` finds this source's function, or None as above."""
    try:
        name, library = _library(_compiler(), "step", source, "-O2")
    except _FAILURES:
        return None
    _REGISTERED[registered()].remember(name.encode(), library.step)
    return name


def _compiler() -> list[str]:
    return [*shlex.split(os.environ.get("CXX") or "c++"), _FOR_THIS_PROCESSOR]


def _library(compiler: list[str], kind: str, source: str, *flags: str) -> tuple[str, ctypes.CDLL]:
    # The compiler's macros name its version and each instruction set that it would use.
    macros = _run(*compiler, "-E", "-dM", "-x", "c++", os.devnull)
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]*"))]
    own = f"{jaxlib.__version__} {_FLAGS} {flags} {source}".encode()
    name = f"{kind}_{hashlib.sha256(b''.join([macros, own, *sources])).hexdigest()[:16]}"
    path = platformdirs.user_cache_path("purejaxppo") / "native" / f"{name}.so"
    try:
        return name, ctypes.CDLL(str(path))
    except OSError:
        _build([*compiler, *_FLAGS, *flags], source, path)
        return name, ctypes.CDLL(str(path))


def _build(line: list[str], source: str, path: Path) -> None:
    """It appears whole or not at all, so many processes may build it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built, includes = Path(folder, path.name), ("-I", jax.ffi.include_dir(), "-I", _SOURCES)
        _run(*line, *includes, "-x", "c++", "-", "-o", built, given=source.encode())
        built.replace(path)


def _run(*line: str | Path, given: bytes | None = None) -> bytes:
    return subprocess.run(line, input=given, capture_output=True, check=True).stdout
