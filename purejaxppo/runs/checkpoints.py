"""Checkpoints: named host arrays with a row for each member, so they fit any devices."""

import json
import math
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote
from zipfile import BadZipFile

import numpy as np

from purejaxppo.config import UsageError
from purejaxppo.runs import migrate
from purejaxppo.runs.files import InUse, read_json, rename, write_json, writing

Arrays = dict[str, np.ndarray]
Wanted = Callable[[str], bool]  # says by its name whether an array is to be read
_KEPT = 2
_ARRAYS, _CHECKSUMS, _MEMBERS = "arrays.npz", "crc32.json", "members.json"


class Checkpoint(NamedTuple):
    iteration: int
    arrays: Arrays


class Checkpoints:
    """`BATCH/members.json` lists members that train together, and `BATCH/ITERATION` holds them.

    A batch that is split to fit a smaller machine becomes new batches with higher numbers.
    """

    def __init__(self, folder: Path, size: int = 0) -> None:
        """With the run's `size`, it can do without one of the lists of members."""
        self._folder, self._has_read_back = folder, False
        batches = _numbered(folder) if folder.is_dir() else []
        lists = {batch: _read_members(batch) for batch in batches}
        self._batches: dict[Path, list[int]] = {batch: own for batch, own in lists.items() if own}
        for batch in (batch for batch, own in lists.items() if not own and _numbered(batch)):
            self._batches[batch] = self._unclaimed(batch, size)
        self._damaged: set[Path] = set()

    def together(self, members: Sequence[int]) -> list[list[int]]:
        """`members`, parted into those last saved together, and those never saved."""
        home = {m: batch for batch, own in self._batches.items() if _numbered(batch) for m in own}
        parts: dict[Path | None, list[int]] = {}
        for member in members:
            parts.setdefault(home.get(member), []).append(member)
        return list(parts.values())

    def stored(self, members: Sequence[int]) -> list[Path]:
        """The checkpoints that hold all of `members`, newest first."""
        holding = [batch for batch, own in self._batches.items() if set(members) <= set(own)]
        paths = [path for batch in holding for path in _numbered(batch)]
        return sorted(paths, key=lambda path: int(path.name), reverse=True)

    def load(
        self, members: Sequence[int], latest: float = math.inf, wanted: Wanted | None = None
    ) -> Checkpoint | None:
        """The newest up to iteration `latest` that isn't damaged, if any is."""
        for path in self.stored(members):
            if path in self._damaged or int(path.name) > latest:
                continue
            if cause := _find_damage(path):
                self._damaged.add(path)
                warnings.warn(
                    f"The checkpoint {path} is damaged ({cause}). Going back to the one before.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                continue
            row_of = {member: row for row, member in enumerate(self._batches[path.parent])}
            rows, arrays = [row_of[member] for member in members], _read(path)
            arrays = {name: x for name, x in arrays.items() if wanted is None or wanted(name)}
            return Checkpoint(int(path.name), {name: x[rows] for name, x in arrays.items()})
        return None

    def require(self, members: Sequence[int], wanted: Wanted | None = None) -> Checkpoint:
        found = self.load(members, wanted=wanted)
        if found is None:
            state = "only damaged checkpoints" if self.stored(members) else "no checkpoint"
            raise UsageError(f"Member {members[0]} has {state} in {self._folder}.")
        return found

    def save(self, members: Sequence[int], checkpoint: Checkpoint) -> None:
        batch = next((path for path, own in self._batches.items() if own == list(members)), None)
        if batch is None:
            batch = self._folder / str(1 + max((int(p.name) for p in self._batches), default=-1))
            self._batches[batch] = list(members)
        if _read_list(batch / _MEMBERS) is None or not _numbered(batch):
            write_json(batch / _MEMBERS, list(members))
        path = batch / str(checkpoint.iteration)
        with writing(path):
            if not path.exists():
                _write(path, checkpoint.arrays, members, read_back=not self._has_read_back)
                self._has_read_back = True
            for old in _numbered(batch)[:-_KEPT]:
                # Renamed first, it can't be found half deleted. One that is being read can wait.
                with suppress(InUse):
                    rename(old, old.with_suffix(".old-tmp"))
            _sweep_up(batch)

    def set_damaged_aside(self) -> None:
        for path in self._damaged:
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))
        self._damaged.clear()

    def _unclaimed(self, batch: Path, size: int) -> list[int]:
        """The members of a batch whose list is lost, if they can only be the remaining ones."""
        rest = sorted(set(range(size)).difference(*self._batches.values()))
        sound = (path for path in _numbered(batch) if not _find_damage(path))
        if not any(len(_read(path)["state.key"]) == len(rest) for path in sound):
            raise UsageError(
                f"{batch / _MEMBERS} is damaged. Write into it the numbers of the members that "
                "trained there together, as in [0, 1, 2]."
            )
        return rest


def write_arrays(file: IO[bytes], arrays: Arrays) -> None:
    # NumPy's files have no type for bfloat16 and its kin, which float32 holds without loss.
    stored: Any = {
        quote(name, safe=""): x if x.dtype.isbuiltin != 2 else x.astype(np.float32)
        for name, x in arrays.items()
    }
    np.savez(file, **stored)


def read_arrays(path: Path) -> Arrays:
    with path.open("rb") as file, np.load(file) as stored:
        return {unquote(name): stored[name] for name in stored}


def _read_members(batch: Path) -> list[int] | None:
    """Each checkpoint holds a copy of the list."""
    lists = (_read_list(folder / _MEMBERS) for folder in (batch, *_numbered(batch)))
    return next(filter(None, lists), None)


def _read_list(path: Path) -> list[int] | None:
    with suppress(UsageError):
        found = read_json(path)
        return found if isinstance(found, list) and found and {*map(type, found)} == {int} else None
    return None


def _numbered(folder: Path) -> list[Path]:
    """Without such copies as a sync tool's `0 (1)`."""
    return sorted((p for p in folder.iterdir() if p.name.isdecimal()), key=lambda p: int(p.name))


def _sweep_up(batch: Path) -> None:
    for leftover in batch.glob("*-tmp*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _write(path: Path, arrays: Arrays, members: Sequence[int], read_back: bool) -> None:
    unfinished = path.with_suffix(".new-tmp")
    _sweep_up(path.parent)
    unfinished.mkdir()
    try:
        with (unfinished / _ARRAYS).open("wb") as file:
            write_arrays(file, arrays)
            file.flush()
            os.fsync(file.fileno())
        write_json(unfinished / _MEMBERS, list(members))
        write_json(unfinished / _CHECKSUMS, {_ARRAYS: _checksum(unfinished / _ARRAYS)})
        if read_back:
            _read(unfinished)
        rename(unfinished, path)
    except BadZipFile as error:
        raise OSError("it reads back unlike what was written") from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _find_damage(path: Path) -> str | None:
    try:
        sums = json.loads((path / _CHECKSUMS).read_bytes())
        changed = (name for name, expected in sums.items() if _checksum(path / name) != expected)
        return next((f"{name} has changed" for name in changed), None)
    except (OSError, ValueError, AttributeError) as error:
        return str(error)


def _read(path: Path) -> Arrays:
    if not (path / _ARRAYS).exists():
        return migrate.arrays(migrate.read_orbax(path))
    return migrate.arrays(read_arrays(path / _ARRAYS))


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total
