"""For each member, the environment's first call that gave a NaN or an infinity."""

import io
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from purejaxppo.config import UsageError
from purejaxppo.config.writing import write_file
from purejaxppo.runs.checkpoints import Arrays, read_arrays, write_arrays
from purejaxppo.runs.files import read_json, write_json


class BadCalls:
    """`MEMBER.json` has its `iteration`, `method` and `field`, and `MEMBER.npz` its arguments.

    The method and the field are None where the environment gave no such number.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, member: int, description: dict[str, Any], arguments: Arrays) -> None:
        content = io.BytesIO()
        write_arrays(content, arguments)
        write_file(self._folder / f"{member}.npz", content.getvalue())
        write_json(self._folder / f"{member}.json", description)

    def description(self, member: int) -> dict[str, Any] | None:
        path = self._folder / f"{member}.json"
        return read_json(path) if path.exists() else None

    def arguments(self, member: int) -> Arrays:
        path = self._folder / f"{member}.npz"
        try:
            return read_arrays(path)
        except (OSError, EOFError, ValueError, BadZipFile) as error:
            raise UsageError(f"{path} is damaged, so that step can't be played again.") from error
