"""Stores each member's first call of the environment that returned a NaN or an infinity."""

import io
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from purejaxppo.config import UsageError
from purejaxppo.config.writing import write_file
from purejaxppo.runs.checkpoints import Arrays, read_arrays, write_arrays
from purejaxppo.runs.files import read_json, write_json


class BadCalls:
    """A folder with two files for each member that met a NaN, which `purejaxppo debug` reads.

    `MEMBER.json` describes the call: its `iteration`, its `method` (reset or step), and the
    `field` of the result that wasn't finite. The last two are None if the number didn't come from
    the environment. `MEMBER.npz` holds the call's arguments.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, member: int, description: dict[str, Any], arguments: Arrays) -> None:
        """Write one member's call. The arguments go first, so a description never lacks them."""
        content = io.BytesIO()
        write_arrays(content, arguments)
        write_file(self._folder / f"{member}.npz", content.getvalue())
        write_json(self._folder / f"{member}.json", description)

    def description(self, member: int) -> dict[str, Any] | None:
        """The content of `MEMBER.json`, or None if no call is stored for this member."""
        path = self._folder / f"{member}.json"
        return read_json(path) if path.exists() else None

    def arguments(self, member: int) -> Arrays:
        """The call's arguments, by their dotted names."""
        path = self._folder / f"{member}.npz"
        try:
            return read_arrays(path)
        except (OSError, EOFError, ValueError, BadZipFile) as error:
            raise UsageError(f"{path} is damaged, so that step can't be played again.") from error
