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

import numpy as np

from purejaxppo.config import UsageError
from purejaxppo.config.writing import InUse, rename, writing
from purejaxppo.runs import archive, migrate
from purejaxppo.runs.archive import Archive, Damaged
from purejaxppo.runs.files import read_json, write_json
from purejaxppo.runs.large_arrays import LargeArray

Arrays = dict[str, np.ndarray]
StateArrays = dict[str, Any]  # each is a NumPy array or a `LargeArray`
Wanted = Callable[[str], bool]  # says by its name whether an array is to be read
_KEPT = 2
_ARRAYS, _CHECKSUMS, _MEMBERS = "arrays.npz", "crc32.json", "members.json"


class Checkpoint(NamedTuple):
    iteration: int
    arrays: StateArrays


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
        self._checked: set[tuple[Path, str, int]] = set()  # large arrays, by name and member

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
        """The newest up to iteration `latest` whose `wanted` arrays aren't damaged, if any is."""
        for path in self.stored(members):
            if path in self._damaged or int(path.name) > latest:
                continue
            try:
                return Checkpoint(int(path.name), self._read_checked(path, members, wanted))
            except Damaged as error:
                self._damaged.add(path)
                warnings.warn(
                    f"The checkpoint {path} is damaged. Going back to the one before. {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )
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

    def _read_checked(
        self, path: Path, members: Sequence[int], wanted: Wanted | None
    ) -> StateArrays:
        """Large arrays are read when they are used, so they are checked now, but only once."""
        row_of = {member: row for row, member in enumerate(self._batches[path.parent])}
        arrays = _read(path, wanted, [row_of[member] for member in members])
        for name, array in arrays.items():
            for row, member in enumerate(members):
                if isinstance(array, LargeArray) and (path, name, member) not in self._checked:
                    _check(array[[row]])
                    self._checked.add((path, name, member))
        return arrays

    def _unclaimed(self, batch: Path, size: int) -> list[int]:
        """The members of a batch whose list is lost, if they can only be the remaining ones."""
        rest = sorted(set(range(size)).difference(*self._batches.values()))
        for path in _numbered(batch):
            with suppress(Damaged):
                if len(_read(path, lambda name: name == "state.key")["state.key"]) == len(rest):
                    return rest
        raise UsageError(
            f"{batch / _MEMBERS} is damaged. Write into it the numbers of the members that "
            "trained there together, as in [0, 1, 2]."
        )


def write_arrays(file: IO[bytes], arrays: Arrays) -> None:
    stored: Any = {
        quote(name, safe=""): x.astype(archive.storable(x.dtype), copy=False)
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


def _write(path: Path, arrays: StateArrays, members: Sequence[int], read_back: bool) -> None:
    unfinished = path.with_suffix(".new-tmp")
    _sweep_up(path.parent)
    unfinished.mkdir()
    try:
        with (unfinished / _ARRAYS).open("wb") as file:
            archive.write(file, arrays)
            file.flush()
            os.fsync(file.fileno())
        write_json(unfinished / _MEMBERS, list(members))
        if read_back:
            written = Archive(unfinished / _ARRAYS)
            for name in written.names:
                _check(written.read(name))
            del written  # closes it, since Windows can't rename a folder with an open file
        rename(unfinished, path)
    except Damaged as error:
        raise OSError("it reads back unlike what was written") from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _read(path: Path, wanted: Wanted | None, rows: Any = None) -> StateArrays:
    """The `wanted` arrays, by today's names. Without `rows`, those of all members."""
    # Formats 1 to 3 have a file of checksums, which only orbax's folders of format 1 need.
    is_older = (path / _CHECKSUMS).exists()
    read: Callable[[str], Any]
    if is_older and not (path / _ARRAYS).exists():
        _compare_checksums(path)
        everything = migrate.read_orbax(path)
        names, read = list(everything), everything.__getitem__
    else:
        opened = Archive(path / _ARRAYS, has_index=not is_older)
        names, read = opened.names, opened.read
    arrays = {}
    for name, stored_name in migrate.names(names).items():
        if wanted is None or wanted(name):
            array = read(stored_name)
            arrays[name] = array if rows is None else array[rows]
    return arrays


def _check(array: np.ndarray | LargeArray) -> None:
    """Reading a piece raises `Damaged` unless its checksum is right."""
    if isinstance(array, LargeArray):
        for read_pieces in array.rows:
            for _ in read_pieces():
                pass


def _compare_checksums(path: Path) -> None:
    try:
        sums = json.loads((path / _CHECKSUMS).read_bytes())
        changed = [name for name, expected in sums.items() if _checksum(path / name) != expected]
    except (OSError, ValueError, AttributeError) as error:
        raise Damaged(str(error)) from error
    if changed:
        raise Damaged(f"{changed[0]} has changed.")


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            total = zlib.crc32(block, total)
    return total
