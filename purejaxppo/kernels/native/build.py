"""The C++ library: built on first use, and kept in the user's cache folder."""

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
_FLAGS = ("-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-w", "-shared", "-fPIC")


@cache
def registered() -> str | None:
    """What the names of the library's calls begin with, or None if it can't be had here."""
    try:
        return register([*shlex.split(os.environ.get("CXX") or "c++"), _FOR_THIS_PROCESSOR])
    except (OSError, subprocess.CalledProcessError):
        return None


def register(compiler: list[str]) -> str:
    # The compiler's macros name its version and each instruction set that it would use.
    macros = _run(*compiler, "-E", "-dM", "-x", "c++", os.devnull)
    sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]*"))]
    versions = f"{jaxlib.__version__} {_FLAGS}".encode()
    name = f"dense_{hashlib.sha256(b''.join([macros, versions, *sources])).hexdigest()[:16]}"
    path = platformdirs.user_cache_path("purejaxppo") / "native" / f"{name}.so"
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        _build(compiler, path)
        library = ctypes.CDLL(str(path))
    for call in "Forward", "Backward":
        capsule = jax.ffi.pycapsule(getattr(library, call))
        jax.ffi.register_ffi_target(f"{name}_{call}", capsule, platform="cpu")
    return name


def _build(compiler: list[str], path: Path) -> None:
    """It appears whole or not at all, so many processes may build it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        _run(*compiler, *_FLAGS, "-I", jax.ffi.include_dir(), _SOURCES / "calls.cc", "-o", built)
        built.replace(path)


def _run(*line: str | Path) -> bytes:
    return subprocess.run(line, capture_output=True, check=True).stdout
