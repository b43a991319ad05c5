"""Checkpoints: NumPy arrays by name, each with a row for each member.

They say nothing about devices, so a run can be resumed on any. A batch is the members that train at
once, and are saved together. A large array, such as a replay buffer, is stored in pieces.
"""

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
StateArrays = dict[str, Any]  # Each value is a NumPy array or a `LargeArray`.
NameFilter = Callable[[str], bool]  # It takes an array's name, and says whether to read it.

_CHECKPOINTS_KEPT = 2
_ARRAYS_FILE = "arrays.npz"
_MEMBERS_FILE = "members.json"
_OLD_CHECKSUMS_FILE = "crc32.json"  # Only formats 1 to 3 have it.


class Checkpoint(NamedTuple):
    """The `arrays` [members, ...] of some members, after `iteration` iterations."""

    iteration: int
    arrays: StateArrays


class Checkpoints:
    """The checkpoints of one run, with a numbered folder for each batch of members.

    `BATCH/members.json` lists the members that train together, and `BATCH/ITERATION` is one of
    their checkpoints. A batch that is split to fit a smaller machine becomes new batches with
    higher numbers.

    Args:
        folder: The folder that holds the batches' folders. It need not exist yet.
        size: The number of members in the run. With it, one lost list of members can be inferred.
    """

    def __init__(self, folder: Path, size: int = 0) -> None:
        """Find the batches' folders in `folder`, and which members each one holds."""
        self._folder = folder
        self._has_verified_a_save = False  # `save` reads its first checkpoint back, as a test.
        self._damaged: set[Path] = set()
        # The rows of large arrays that passed their check, as (checkpoint, name, member).
        self._checked: set[tuple[Path, str, int]] = set()

        self._members_by_batch: dict[Path, list[int]] = {}
        without_list = []
        if folder.is_dir():
            for batch in _numbered_folders(folder):
                members = _read_members(batch)
                if members:
                    self._members_by_batch[batch] = members
                else:
                    without_list.append(batch)
        for batch in without_list:
            if _numbered_folders(batch):
                self._members_by_batch[batch] = self._infer_members(batch, size)

    def together(self, members: Sequence[int]) -> list[list[int]]:
        """Split `members` into lists by the batch in which each was last saved.

        The members that were never saved form one more list.
        """
        last_batch: dict[int, Path] = {}
        for batch, batch_members in self._members_by_batch.items():
            if _numbered_folders(batch):
                for member in batch_members:
                    last_batch[member] = batch

        by_batch: dict[Path | None, list[int]] = {}
        for member in members:
            by_batch.setdefault(last_batch.get(member), []).append(member)
        return list(by_batch.values())

    def stored(self, members: Sequence[int]) -> list[Path]:
        """The folders of the checkpoints that hold all of `members`, newest first."""
        paths = []
        for batch, batch_members in self._members_by_batch.items():
            if set(members) <= set(batch_members):
                paths += _numbered_folders(batch)
        return sorted(paths, key=_folder_number, reverse=True)

    def load(
        self, members: Sequence[int], latest: float = math.inf, wanted: NameFilter | None = None
    ) -> Checkpoint | None:
        """Read the newest checkpoint of `members`. A damaged one is skipped, with a warning.

        Args:
            members: Members that were saved together. The arrays get a row for each.
            latest: Checkpoints after this iteration are ignored.
            wanted: Which arrays to read, if not all. Damage to the others isn't noticed.

        Returns:
            The checkpoint, or None if there is no undamaged one.
        """
        for path in self.stored(members):
            iteration = _folder_number(path)
            if path in self._damaged or iteration > latest:
                continue
            try:
                return Checkpoint(iteration, self._read_checked(path, members, wanted))
            except Damaged as error:
                self._damaged.add(path)
                warnings.warn(
                    f"The checkpoint {path} is damaged. Going back to the one before. {error}",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return None

    def require(self, members: Sequence[int], wanted: NameFilter | None = None) -> Checkpoint:
        """Like `load`, but raise a `UsageError` if there is no checkpoint."""
        checkpoint = self.load(members, wanted=wanted)
        if checkpoint is None:
            problem = "only damaged checkpoints" if self.stored(members) else "no checkpoint"
            raise UsageError(f"Member {members[0]} has {problem} in {self._folder}.")
        return checkpoint

    def save(self, members: Sequence[int], checkpoint: Checkpoint) -> None:
        """Write a checkpoint of `members`, and then delete all but their two newest."""
        batch = self._batch_for(members)
        if _read_member_list(batch / _MEMBERS_FILE) is None or not _numbered_folders(batch):
            write_json(batch / _MEMBERS_FILE, list(members))
        path = batch / str(checkpoint.iteration)
        with writing(path):
            if not path.exists():
                # The first one is read back, to find out early if the disk doesn't keep data.
                _write(path, checkpoint.arrays, members, read_back=not self._has_verified_a_save)
                self._has_verified_a_save = True
            for old in _numbered_folders(batch)[:-_CHECKPOINTS_KEPT]:
                # It is renamed before it is deleted, so that nobody finds it half deleted. If
                # another program is reading it, the next save deletes it.
                with suppress(InUse):
                    rename(old, old.with_suffix(".old-tmp"))
            _delete_temporary_folders(batch)

    def set_damaged_aside(self) -> None:
        """Rename each checkpoint that `load` found damaged to `ITERATION.damaged`."""
        for path in self._damaged:
            shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
            path.rename(path.with_suffix(".damaged"))
        self._damaged.clear()

    def _batch_for(self, members: Sequence[int]) -> Path:
        """The folder of the batch with exactly these members. A new batch gets the next number."""
        last_number = -1
        for batch, batch_members in self._members_by_batch.items():
            if batch_members == list(members):
                return batch
            last_number = max(last_number, _folder_number(batch))
        batch = self._folder / str(last_number + 1)
        self._members_by_batch[batch] = list(members)
        return batch

    def _read_checked(
        self, path: Path, members: Sequence[int], wanted: NameFilter | None
    ) -> StateArrays:
        """Read the rows of `members` from one checkpoint, or raise `Damaged`."""
        batch_members = self._members_by_batch[path.parent]
        row_of = {member: row for row, member in enumerate(batch_members)}
        arrays = _read(path, wanted, [row_of[member] for member in members])
        # A large array is read only when it is used, which is too late to choose an older
        # checkpoint. So its pieces are checked now.
        for name, array in arrays.items():
            if not isinstance(array, LargeArray):
                continue
            for row, member in enumerate(members):
                if (path, name, member) not in self._checked:
                    _check_pieces(array[[row]])
                    self._checked.add((path, name, member))
        return arrays

    def _infer_members(self, batch: Path, size: int) -> list[int]:
        """The members of a batch whose `members.json` is lost: those that are in no other batch.

        It raises a `UsageError` unless one of the batch's checkpoints has exactly that many rows.
        """
        unlisted = set(range(size))
        for members in self._members_by_batch.values():
            unlisted -= set(members)
        for path in _numbered_folders(batch):
            with suppress(Damaged):
                keys = _read(path, lambda name: name == "state.key")["state.key"]
                if len(keys) == len(unlisted):
                    return sorted(unlisted)
        raise UsageError(
            f"{batch / _MEMBERS_FILE} is damaged. Write into it the numbers of the members that "
            "trained there together, as in [0, 1, 2]."
        )


def stack_members(members: Sequence[Arrays]) -> Arrays:
    """Stack the named arrays of single members into arrays [members, ...]."""
    stacked = {}
    for name in members[0]:
        stacked[name] = np.stack([arrays[name] for arrays in members])
    return stacked


def write_arrays(file: IO[bytes], arrays: Arrays) -> None:
    """Write a plain `.npz` file. Names are percent-encoded, since they may hold any character."""
    stored: dict[str, Any] = {}
    for name, array in arrays.items():
        stored[quote(name, safe="")] = array.astype(archive.storable(array.dtype), copy=False)
    np.savez(file, **stored)


def read_arrays(path: Path) -> Arrays:
    """Read what `write_arrays` wrote."""
    with path.open("rb") as file, np.load(file) as stored:
        return {unquote(name): stored[name] for name in stored}


def _read_members(batch: Path) -> list[int] | None:
    """A batch's list of members. If that is damaged, use the copy in one of its checkpoints."""
    for folder in [batch, *_numbered_folders(batch)]:
        members = _read_member_list(folder / _MEMBERS_FILE)
        if members is not None:
            return members
    return None


def _read_member_list(path: Path) -> list[int] | None:
    """The members' numbers in a `members.json`, or None if it is missing, empty or damaged."""
    try:
        members = read_json(path)
    except UsageError:
        return None
    if isinstance(members, list) and members and all(type(member) is int for member in members):
        return members
    return None


def _numbered_folders(folder: Path) -> list[Path]:
    """The subfolders whose names are numbers, in ascending order. A copy like `0 (1)` isn't one."""
    paths = [path for path in folder.iterdir() if path.name.isdecimal()]
    return sorted(paths, key=_folder_number)


def _folder_number(path: Path) -> int:
    return int(path.name)


def _delete_temporary_folders(batch: Path) -> None:
    for leftover in batch.glob("*-tmp*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _write(path: Path, arrays: StateArrays, members: Sequence[int], read_back: bool) -> None:
    """Write a checkpoint to a temporary folder and rename that, so `path` is complete or absent.

    With `read_back`, the arrays are read again before the renaming, to check the disk.
    """
    unfinished = path.with_suffix(".new-tmp")
    _delete_temporary_folders(path.parent)
    unfinished.mkdir()
    try:
        with (unfinished / _ARRAYS_FILE).open("wb") as file:
            archive.write(file, arrays)
            file.flush()
            os.fsync(file.fileno())
        write_json(unfinished / _MEMBERS_FILE, list(members))
        if read_back:
            written = Archive(unfinished / _ARRAYS_FILE)
            for name in written.names:
                _check_pieces(written.read(name))
            del written  # This closes the file. Windows can't rename a folder with an open one.
        rename(unfinished, path)
    except Damaged as error:
        raise OSError("it reads back unlike what was written") from error
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _read(path: Path, wanted: NameFilter | None, rows: list[int] | None = None) -> StateArrays:
    """The `wanted` arrays of one checkpoint, under the names that the current format gives them.

    Without `rows`, they hold all of the checkpoint's members.
    """
    is_old_format = (path / _OLD_CHECKSUMS_FILE).exists()
    read_array: Callable[[str], Any]
    if is_old_format and not (path / _ARRAYS_FILE).exists():
        # Format 1 is orbax's folder. It is no zip file, so it needs the separate checksums.
        _compare_checksums(path)
        all_arrays = migrate.read_orbax(path)
        stored_names = list(all_arrays)
        read_array = all_arrays.__getitem__
    else:
        opened = Archive(path / _ARRAYS_FILE, has_index=not is_old_format)
        stored_names = opened.names
        read_array = opened.read

    arrays = {}
    for name, stored_name in migrate.names(stored_names).items():
        if wanted is None or wanted(name):
            array = read_array(stored_name)
            arrays[name] = array if rows is None else array[rows]
    return arrays


def _check_pieces(array: np.ndarray | LargeArray) -> None:
    """Read each piece of a large array, which raises `Damaged` if its checksum is wrong."""
    if isinstance(array, LargeArray):
        for read_pieces in array.rows:
            for _ in read_pieces():
                pass


def _compare_checksums(path: Path) -> None:
    """Raise `Damaged` if a file in a checkpoint of format 1 has changed."""
    try:
        checksums = json.loads((path / _OLD_CHECKSUMS_FILE).read_bytes())
        changed = []
        for name, expected in checksums.items():
            if _checksum(path / name) != expected:
                changed.append(name)
    except (OSError, ValueError, AttributeError) as error:
        raise Damaged(str(error)) from error
    if changed:
        raise Damaged(f"{changed[0]} has changed.")


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum = zlib.crc32(block, checksum)
    return checksum
