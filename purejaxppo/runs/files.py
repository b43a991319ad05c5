"""Making and locking a folder that only one process writes to, and reading its manifest.

The manifest is the `run.json` of a run, or the `study.json` of a study, which is a search by
`purejaxppo tune`. Its `format` is the version of the folder's file format.
"""

import errno
import json
import os
import re
import shlex
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from purejaxppo.config import UsageError, local_path
from purejaxppo.config.writing import write_file, writing
from purejaxppo.runs import migrate

Folder = str | os.PathLike[str]

FORMAT = 4  # The format that is written. Every earlier one can be read too.
_LOCK = ".lock"
_RESULTS = ("metrics", "checkpoints", "policies", "trials.jsonl")
# A process that was killed before it wrote its manifest may have left these.
_BEFORE_THE_MANIFEST = re.compile(r"\.lock|\..*\.partial|experiment\.toml|code|given")
# Hydra, SLURM and file managers put these into a folder that was made for the run.
_FILES_OF_OTHER_TOOLS = re.compile(r"\.hydra|\.submitit|\.DS_Store|.*\.(log|out|err)")
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# `locked_since` holds the lock for an instant, so a writer waits this long before it gives up.
_LOCK_SECONDS = 0.1


def write_json(path: Path, value: Any) -> None:
    """Write `value` as strict JSON, either completely or not at all."""
    write_file(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Read a JSON file, and raise a `UsageError` if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"Can't read {path}: {reason}.") from None


def read_manifest(path: Path) -> dict[str, Any]:
    """Read a `run.json` or a `study.json`, and convert it to the current format in memory."""
    if not path.is_file():
        raise UsageError(f"There is no {path.stem} at {path.parent}: it has no {path.name}.")
    manifest = read_json(path)
    stored_format = manifest.get("format") if isinstance(manifest, dict) else None
    if stored_format not in range(1, FORMAT + 1):
        raise UsageError(
            f"{path} has format {stored_format}, but this purejaxppo reads up to format {FORMAT}. "
            "If a later version wrote it, upgrade."
        )
    return migrate.manifest(manifest)


def how_to_resume(path: Path) -> str:
    """The command that resumes the run at `path`: Python in a notebook, or else for the shell."""
    if "ipykernel" in sys.modules:
        return f"pj.resume({str(path)!r})"
    return f"purejaxppo resume {shlex.quote(str(path))}"


def unused_folder(name: str) -> Path:
    """Make a new folder `NAME-DATE-TIME`, under `runs` or under $PUREJAXPPO_RUNS."""
    parent = local_path(os.environ.get("PUREJAXPPO_RUNS", "runs"))
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80]
    stem = f"{safe_name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = parent / stem
    attempt = 1
    while not _make_folder(path):
        attempt += 1
        path = parent / f"{stem}-{attempt}"
    return path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other processes from writing to `folder`, or raise a `UsageError` if one is.

    The operating system frees the lock when the process ends, even if it is killed.
    """
    # A "soft" lock is a plain file, which would stay behind after a kill.
    lock = FileLock(folder / _LOCK, fallback_to_soft=False)
    with writing(folder):
        try:
            lock.acquire(timeout=_LOCK_SECONDS)
            (folder / _LOCK).touch()  # `locked_since` reads this time.
        except Timeout:
            raise UsageError(
                f"Another process is writing to {folder}: it holds {lock.lock_file}. Stop it first."
            ) from None
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise
            warnings.warn(
                f"This file system can't lock {lock.lock_file}, so nothing keeps a second process "
                "from writing to the run. Start only one.",
                RuntimeWarning,
                stacklevel=2,
            )
    try:
        yield
    finally:
        lock.release()


def locked_since(folder: Path) -> float | None:
    """When the folder's writer locked it, as a Unix time, or None if it isn't locked.

    Raises:
        OSError: If this system can't tell.
    """
    if sys.platform == "win32":
        raise OSError("A lock can't be seen without writing to it.")
    import fcntl

    with suppress(FileNotFoundError), (folder / _LOCK).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return os.fstat(file.fileno()).st_mtime
    return None


@contextmanager
def claimed(out: Folder | None, name: str) -> Iterator[Path]:
    """Lock a new or empty folder for a run or a study, and yield its path.

    If an error comes before there are any results, what was written is removed again.

    Args:
        out: The folder. Without one, `unused_folder` makes it.
        name: The start of that new folder's name.
    """
    if out is None:
        path = unused_folder(name)
        is_new = True
    else:
        path = local_path(out)
        is_new = _make_folder(path)
    # The first check keeps the lock's file out of a folder that is refused. The second catches
    # another process that wrote there in between.
    _refuse_unless_empty(path)
    try:
        with locked(path):
            _refuse_unless_empty(path)
            try:
                yield path
            except Exception:
                if not any(entry.name in _RESULTS for entry in path.iterdir()):
                    _delete_contents(path)
                raise
    finally:
        if is_new:
            with suppress(OSError):
                path.rmdir()  # This succeeds only if the folder is empty.


def _make_folder(path: Path) -> bool:
    """Make the folder and return True, or return False if the path already exists."""
    try:
        path.mkdir(parents=True)
    except OSError as error:
        if not path.exists():
            raise UsageError(f"Can't make {path}: {error.strerror}. Choose another out.") from None
        return False
    return True


def _contents(folder: Path) -> list[Path]:
    """What the folder holds, apart from the files of other tools."""
    return [entry for entry in folder.iterdir() if not _FILES_OF_OTHER_TOOLS.fullmatch(entry.name)]


def _delete_contents(folder: Path) -> None:
    for entry in _contents(folder):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _refuse_unless_empty(path: Path) -> None:
    """Raise a `UsageError` unless `path` is an empty folder.

    It also counts as empty if it holds only what a process left that never wrote its manifest.
    """
    names = [entry.name for entry in _contents(path)] if path.is_dir() else [path.name]
    if not names:
        return
    if _LOCK in names and all(_BEFORE_THE_MANIFEST.fullmatch(name) for name in names):
        return
    problem = f"{path} already exists, and is never overwritten."
    if "run.json" in names or "study.json" in names:
        command = "resume=True" if "ipykernel" in sys.modules else how_to_resume(path)
        raise UsageError(f"{problem} Choose another out, or go on with: {command}")
    raise UsageError(f"{problem} Choose another out.")
