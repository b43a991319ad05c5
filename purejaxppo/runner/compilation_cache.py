"""The command's cache of compiled programs: JAX's own, kept small and free of damaged entries."""

import os
import re
from contextlib import suppress
from pathlib import Path

import jax
import platformdirs

_MOST_BYTES = 2**30
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")


def turn_on() -> None:
    """A folder that the user names is theirs to keep small."""
    if _folder() is None:
        folder = platformdirs.user_cache_path("purejaxppo") / "compiled"
        with suppress(OSError):  # a home may be read-only, or another command may be pruning too
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", str(folder))
                _prune(folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # XLA would keep a GPU's autotuning there too, and ends the run if it can't write.
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def mends(warning: str) -> bool:
    """JAX warns of a damaged entry each time, and never replaces it. It will once it is gone.

    The warning names only the program, so all entries of that name go.
    """
    found, folder = _UNREADABLE.match(warning), _folder()
    entries = list(Path(folder).glob(f"{found[1]}-*-cache")) if found and folder else []
    with suppress(OSError):
        for entry in entries:
            entry.unlink(missing_ok=True)
        return bool(entries)
    return False


def _folder() -> str | None:
    return jax.config.values["jax_compilation_cache_dir"]


def _prune(folder: Path) -> None:
    """JAX's own limit takes a lock for every read, and lists the folder for every write."""
    entries = {path: path.stat() for path in folder.glob("*-cache")}
    total = 0
    for path in sorted(
        entries, key=lambda path: -max(entries[path].st_atime, entries[path].st_mtime)
    ):
        total += entries[path].st_size
        if total > _MOST_BYTES:
            path.unlink()
