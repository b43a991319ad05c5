"""JAX's cache of compiled programs, turned on, kept small, and cleared of damaged entries."""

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
_UNREADABLE_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '(\w+)'")
_FOLDER_SETTING = "jax_compilation_cache_dir"
# For each of JAX's settings that is changed: JAX's default, and the value that replaces it.
_SETTINGS = {
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.1),
    # XLA would keep a GPU's autotuning results there too, and ends the run if it can't write them.
    "jax_persistent_cache_enable_xla_caches": ("xla_gpu_per_fusion_autotune_cache_dir", "none"),
}


def turn_on() -> dict[str, Any]:
    """Turn the cache on, but leave alone each of JAX's settings that the user has changed.

    The size is limited only in the default folder, and not in one that the user names.

    Returns:
        The previous value of each setting that was changed.
    """
    previous: dict[str, Any] = {}
    if not jax.config.values["jax_enable_compilation_cache"]:
        return previous
    for name, (default, replacement) in _SETTINGS.items():
        if jax.config.values[name] == default and name.upper() not in os.environ:
            previous[name] = default
            jax.config.update(name, replacement)
    if _cache_folder() is None:
        folder = platformdirs.user_cache_path("purejaxppo") / "compiled"
        # The home folder may be read-only, or another process may be pruning at the same time.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                previous[_FOLDER_SETTING] = None
                jax.config.update(_FOLDER_SETTING, str(folder))
                reset_cache()  # JAX may already have decided that it has no cache.
                _prune(folder)
    return previous


@contextmanager
def in_use() -> Iterator[None]:
    """Turn the cache on for one call from a user's program, and then restore JAX's settings."""
    show_warning = warnings.showwarning

    def evict_or_show(message: Warning | str, *details: Any) -> None:
        if not evict_corrupt_entry(str(message)):
            show_warning(message, *details)

    previous = turn_on()
    try:
        with warnings.catch_warnings():
            # A user who ignores warnings would otherwise keep a damaged entry for ever.
            warnings.filterwarnings("always", _UNREADABLE_ENTRY.pattern)
            warnings.showwarning = evict_or_show  # type: ignore[assignment]
            yield
    finally:
        for name, value in previous.items():
            jax.config.update(name, value)
        if _FOLDER_SETTING in previous:
            reset_cache()  # Otherwise JAX would keep this folder, even if the user names another.


def evict_corrupt_entry(warning: str) -> bool:
    """If `warning` is JAX's about a damaged entry, delete that entry and return True.

    JAX never replaces a damaged entry, and warns of it each time. The warning names only the
    program, so all entries with that name are deleted.
    """
    match = _UNREADABLE_ENTRY.match(warning)
    folder = _cache_folder()
    if not match or not folder:
        return False
    program_name = match[1]
    entries = list(Path(folder).glob(f"{program_name}-*-cache"))
    try:
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return len(entries) > 0


def _cache_folder() -> str | None:
    return jax.config.values[_FOLDER_SETTING]


def _prune(folder: Path) -> None:
    """Keep the most recently used entries that fit in `_MOST_BYTES`, and delete the others.

    JAX has a limit of its own, `jax_compilation_cache_max_size`, but it doesn't count the CPU
    kernels that are stored here too. It also locks the folder for every read, and lists the whole
    folder for every write.
    """
    entries = [*folder.glob("*-cache"), *folder.glob("*-kernel")]
    stats = {path: path.stat() for path in entries}

    def last_use(path: Path) -> float:
        return max(stats[path].st_atime, stats[path].st_mtime)

    total_bytes = 0
    for path in sorted(entries, key=last_use, reverse=True):
        total_bytes += stats[path].st_size
        if total_bytes > _MOST_BYTES:
            path.unlink()
