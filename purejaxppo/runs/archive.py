"""A checkpoint's `arrays.npz`: a zip file of NumPy arrays, each of which is read and checked alone.

An array is the entry `NAME.npy`, and a large one is the entries `NAME/ROW/PIECE.npy`. The entry
`index.json` names them all, and says where each piece of a large array belongs.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any
from urllib.parse import quote, unquote
from zipfile import BadZipFile, ZipFile

import numpy as np

from purejaxppo.config import UsageError
from purejaxppo.runs.large_arrays import LargeArray, Piece

_INDEX = "index.json"
# What zipfile and NumPy raise, by where the changed byte is. They parse before the checksum ends.
_SIGNS_OF_DAMAGE = (
    BadZipFile,
    EOFError,
    KeyError,
    MemoryError,
    OSError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
)


class Damaged(UsageError):
    """A file isn't as it was written."""


def write(file: IO[bytes], arrays: Mapping[str, np.ndarray | LargeArray]) -> None:
    index: dict[str, Any] = {}
    with ZipFile(file, "w") as zipped:
        for name, array in arrays.items():
            if isinstance(array, LargeArray):
                index[name] = _write_large(zipped, name, array)
            else:
                index[name] = None
                _write_entry(zipped, _entry(name), array)
        zipped.writestr(_INDEX, json.dumps(index))


def storable(dtype: np.dtype) -> np.dtype:
    """NumPy's files have no type for bfloat16 and its kin, which float32 holds without loss."""
    return np.dtype(np.float32) if dtype.isbuiltin == 2 else dtype


class Archive:
    """The file stays open while this, or a large array from it, is in use."""

    def __init__(self, path: Path, has_index: bool = True) -> None:
        self._path = path
        with self._reading():
            self._zipped = ZipFile(path)
            if has_index:
                self._index = json.loads(self._zipped.read(_INDEX))
            else:
                self._index = {}
                for entry in self._zipped.namelist():
                    self._zipped.open(entry).close()  # checks the name against its second copy
                    self._index[unquote(entry.removesuffix(".npy"))] = None

    @property
    def names(self) -> list[str]:
        return list(self._index)

    def read(self, name: str) -> Any:
        """An array, or a `LargeArray`, whose pieces are read when they are asked for."""
        layout = self._index[name]
        if layout is None:
            return self._read_entry(_entry(name))
        rows = []
        for row, boxes in enumerate(layout["pieces"]):
            rows.append(partial(self._read_pieces, name, row, boxes))
        return LargeArray(rows, tuple(layout["shape"][1:]), np.dtype(layout["dtype"]))

    def _read_pieces(self, name: str, row: int, boxes: Sequence[Any]) -> Iterator[Piece]:
        for number, box in enumerate(boxes):
            yield Piece(box["start"], box["shape"], self._read_entry(_entry(name, row, number)))

    def _read_entry(self, entry: str) -> np.ndarray:
        with self._reading(), self._zipped.open(entry) as file:
            array = np.lib.format.read_array(file)
            file.read()  # the checksum is compared at the entry's end
        return array

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _SIGNS_OF_DAMAGE as error:
            raise Damaged(f"Can't read {self._path}: {error}") from error


def _write_large(zipped: ZipFile, name: str, array: LargeArray) -> dict[str, Any]:
    """Gives its part of the index."""
    pieces = []
    for row, read_pieces in enumerate(array.rows):
        boxes = []
        for number, piece in enumerate(read_pieces()):
            _write_entry(zipped, _entry(name, row, number), piece.trimmed().values)
            boxes.append({"start": piece.start, "shape": piece.shape})
        pieces.append(boxes)
    return {"shape": array.shape, "dtype": storable(array.dtype).name, "pieces": pieces}


def _write_entry(zipped: ZipFile, entry: str, array: np.ndarray) -> None:
    with zipped.open(entry, "w", force_zip64=True) as file:
        stored = array.astype(storable(array.dtype), copy=False)
        np.lib.format.write_array(file, stored, allow_pickle=False)


def _entry(name: str, *numbers: int) -> str:
    return "/".join([quote(name, safe=""), *map(str, numbers)]) + ".npy"
