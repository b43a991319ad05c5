"""The cache of compiled programs: JAX's own, kept small and free of damaged entries."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

_MOST_BYTES = 2**30
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")
_FOLDER = "jax_compilation_cache_dir"
# By setting: JAX's default, and our value.
_SETTINGS = {
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.1),
    # XLA would keep a GPU's autotuning there too, and ends the run if it can't write.
    "jax_persistent_cache_enable_xla_caches": ("xla_gpu_per_fusion_autotune_cache_dir", "none"),
}


def turn_on() -> dict[str, Any]:
    """Change those of JAX's settings that the user hasn't, and return their former values.

    A folder that the user names is theirs to keep small.
    """
    former: dict[str, Any] = {}
    if not jax.config.values["jax_enable_compilation_cache"]:
        return former
    for name, (default, ours) in _SETTINGS.items():
        if jax.config.values[name] == default and name.upper() not in os.environ:
            former[name] = default
            jax.config.update(name, ours)
    if _folder() is None:
        folder = platformdirs.user_cache_path("purejaxppo") / "compiled"
        with suppress(OSError):  # a home may be read-only, or another command may be pruning too
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                former[_FOLDER] = None
                jax.config.update(_FOLDER, str(folder))
                reset_cache()  # JAX decides once whether it has a cache, and may have already
                _prune(folder)
    return former


@contextmanager
def in_use() -> Iterator[None]:
    """The command's cache, for one call in a user's program. Afterwards JAX is as it was."""
    show = warnings.showwarning

    def evict_or_show(message: Warning | str, *details: Any) -> None:
        if not evict_corrupt_entry(str(message)):
            show(message, *details)

    former = turn_on()
    try:
        with warnings.catch_warnings():
            # A user who ignores warnings would otherwise keep a damaged entry for ever.
            warnings.filterwarnings("always", _UNREADABLE.pattern)
            warnings.showwarning = evict_or_show  # type: ignore[assignment]
            yield
    finally:
        for name, value in former.items():
            jax.config.update(name, value)
        if _FOLDER in former:
            reset_cache()  # or JAX would keep our folder, and ignore one that the user names later


def evict_corrupt_entry(warning: str) -> bool:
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
    return jax.config.values[_FOLDER]


def _prune(folder: Path) -> None:
    """JAX's own limit takes a lock for every read, and lists the folder for every write."""
    entries = {path: path.stat() for path in [*folder.glob("*-cache"), *folder.glob("*-kernel")]}
    total = 0
    for path in sorted(
        entries, key=lambda path: -max(entries[path].st_atime, entries[path].st_mtime)
    ):
        total += entries[path].st_size
        if total > _MOST_BYTES:
            path.unlink()
