"""A path as a user gives it: a place on this machine, and never a pattern or an address."""

import os
import re
from pathlib import Path

from purejaxppo.config.errors import UsageError

# An address such as gs://bucket. It needs only one slash, since `Path` merges the two, and at least
# two letters, since one letter is a Windows drive.
_ADDRESS = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")
_LONGEST_NAME = 255  # bytes
_LONGEST_PATH = 4000  # bytes


def local_path(given: str | os.PathLike[str]) -> Path:
    """`given` as a `Path`, with any `~` expanded. It need not exist, but it must be possible."""
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"{given!r} is not a path. Give text, or a pathlib.Path.")
    text = os.fspath(given)
    if _ADDRESS.match(text):
        raise UsageError(
            f"{text} is an address, but a local path is needed. Mount the bucket as a folder, or "
            "use a local one and copy it afterwards."
        )
    try:
        path = Path(text).expanduser()
    except RuntimeError:
        raise UsageError(f"{text} begins with the home of a user who isn't known here.") from None
    longest = max((len(os.fsencode(name)) for name in path.parts), default=0)
    if "\0" in text or longest > _LONGEST_NAME or len(os.fsencode(path)) > _LONGEST_PATH:
        raise UsageError(
            f"{text[:60]!r}… can't be a path: a name has up to {_LONGEST_NAME} bytes, and no NUL."
        )
    return path
