"""Files that are written whole, or not at all."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from purejaxppo.config.errors import UsageError

_PAUSES = (0.02, 0.1, 0.5)  # the seconds to wait after each failed attempt to replace a file


class InUse(UsageError):
    """On Windows, a file can't be replaced while a reader has it open."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write a run's file, as on a full disk, into a `UsageError`."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Can't write {path}: {error.strerror or error}. What was saved before is intact: "
            "mend the cause, and resume."
        ) from error


def write_file(path: Path, content: str | bytes) -> None:
    """Write one of a run's files."""
    with writing(path):
        _replace(path, content)


def write_output(path: Path, content: str | bytes) -> None:
    """Write a file that the user has asked for, such as a table or a policy."""
    if path.is_dir():
        raise UsageError(f"{path.absolute()} is a folder. Name a file.")
    try:
        _replace(path, content)
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}. Name another file.") from error


def rename(source: Path, target: Path) -> None:
    """Replace `target` by `source`. It waits a moment if a reader or a virus scanner holds it."""
    for pause in _PAUSES:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    raise InUse(f"Can't replace {target}: another program has it open, or it is read-only.")


def _replace(path: Path, content: str | bytes) -> None:
    """Write a hidden file, and then rename it, so that a crash never leaves half of `path`."""
    partial = path.with_name(f".{path.name[:50]}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)
