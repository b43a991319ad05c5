"""Folders that one process writes to, and their manifests."""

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

FORMAT = 4  # every earlier one opens too
_LOCK = ".lock"
_RESULTS = ("metrics", "checkpoints", "policies", "trials.jsonl")
# What a process may have written if it was killed before its folder's manifest.
_BEFORE_THE_MANIFEST = re.compile(r"\.lock|\..*\.partial|experiment\.toml|code|given")
# What Hydra, SLURM or a file manager leaves in a folder that was made for the run.
_BYSTANDERS = re.compile(r"\.hydra|\.submitit|\.DS_Store|.*\.(log|out|err)")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LOCK_SECONDS = 0.1


def write_json(path: Path, value: Any) -> None:
    write_file(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Can't read {path}: {getattr(error, 'strerror', error)}.") from None


def read_manifest(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"There is no {path.stem} at {path.parent}: it has no {path.name}.")
    manifest = read_json(path)
    found = manifest.get("format") if isinstance(manifest, dict) else None
    if found not in range(1, FORMAT + 1):
        raise UsageError(
            f"{path} has format {found}, but this purejaxppo reads up to format {FORMAT}. "
            "If a later version wrote it, upgrade."
        )
    return migrate.manifest(manifest)


def how_to_resume(path: Path) -> str:
    """To be pasted into a terminal or a notebook."""
    if "ipykernel" in sys.modules:
        return f"pj.resume({str(path)!r})"
    return f"purejaxppo resume {shlex.quote(str(path))}"


def unused_folder(name: str) -> Path:
    """Make a folder with this name and the time in it, under `runs` or $PUREJAXPPO_RUNS."""
    parent = local_path(os.environ.get("PUREJAXPPO_RUNS", "runs"))
    stem = f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:80]}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, tries = parent / stem, 1
    while not _make_folder(path):
        tries += 1
        path = parent / f"{stem}-{tries}"
    return path


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however it ends."""
    lock = FileLock(folder / _LOCK, fallback_to_soft=False)  # a soft one outlives a kill
    with writing(folder):
        try:
            lock.acquire(timeout=_LOCK_SECONDS)  # a viewer may be looking at it just then
            (folder / _LOCK).touch()
        except Timeout:
            raise UsageError(
                f"Another process is writing to {folder}: it holds {lock.lock_file}. Stop it first."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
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
    """When the process that holds the folder took it. An OSError if the system can't tell."""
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
    """Lock a new or empty folder. If an error leaves it without results, leave no trace."""
    path = unused_folder(name) if out is None else local_path(out)
    is_ours = out is None or _make_folder(path)
    _refuse_unless_empty(path)
    try:
        with locked(path):
            _refuse_unless_empty(path)
            try:
                yield path
            except Exception:
                if not any(each.name in _RESULTS for each in path.iterdir()):
                    for each in _contents(path):
                        shutil.rmtree(each) if each.is_dir() else each.unlink()
                raise
    finally:
        if is_ours:
            with suppress(OSError):
                path.rmdir()


def _make_folder(path: Path) -> bool:
    try:
        path.mkdir(parents=True)
    except OSError as error:
        if not path.exists():
            raise UsageError(f"Can't make {path}: {error.strerror}. Choose another out.") from None
        return False
    return True


def _contents(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if not _BYSTANDERS.fullmatch(each.name)]


def _refuse_unless_empty(path: Path) -> None:
    names = [each.name for each in _contents(path)] if path.is_dir() else [path.name]
    if names and not (_LOCK in names and all(map(_BEFORE_THE_MANIFEST.fullmatch, names))):
        is_run = {"run.json", "study.json"} & set(names)
        how = "resume=True" if "ipykernel" in sys.modules else how_to_resume(path)
        raise UsageError(
            f"{path} already exists, and is never overwritten. Choose another out"
            + (f", or go on with: {how}" if is_run else ".")
        )
