"""A checkpoint's `arrays.npz`: a zip file of NumPy arrays, each of which is read and checked alone.

An array is the entry `NAME.npy`, and a large one is the entries `NAME/ROW/PIECE.npy`. The entry
`index.json` names them all, and says where each piece of a large array belongs. The checksums are
the zip format's own.

A row is one member's part of a large array, and a piece is a block of a row.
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
# zipfile and NumPy parse an entry before its checksum is compared. So a changed byte can raise
# any of these, depending on where it is.
_ERRORS_FROM_DAMAGE = (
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
    """A file has changed since it was written."""


def write(file: IO[bytes], arrays: Mapping[str, np.ndarray | LargeArray]) -> None:
    """Write the named `arrays` to an open file. A large array is written a piece at a time."""
    index: dict[str, Any] = {}
    with ZipFile(file, "w") as zipped:
        for name, array in arrays.items():
            if isinstance(array, LargeArray):
                index[name] = _write_large(zipped, name, array)
            else:
                index[name] = None
                _write_entry(zipped, _entry_name(name), array)
        zipped.writestr(_INDEX, json.dumps(index))


def storable(dtype: np.dtype) -> np.dtype:
    """The dtype in which an array of `dtype` is stored.

    NumPy's files can't hold the types that JAX adds, such as bfloat16. They become float32, which
    loses nothing.
    """
    is_added_type = dtype.isbuiltin == 2  # NumPy's code for a type that another library defines
    return np.dtype(np.float32) if is_added_type else dtype


class Archive:
    """Reads what `write` wrote, and raises `Damaged` if it has changed since.

    The file stays open while this object, or a large array from it, is in use.

    Args:
        path: The zip file.
        has_index: False for the formats before 4, which have no `index.json`.
    """

    def __init__(self, path: Path, has_index: bool = True) -> None:
        self._path = path
        with self._reporting_damage():
            self._zipped = ZipFile(path)
            if has_index:
                self._index = json.loads(self._zipped.read(_INDEX))
            else:
                self._index = {}
                for entry in self._zipped.namelist():
                    # A zip file stores each name twice, and opening the entry compares the two.
                    self._zipped.open(entry).close()
                    self._index[unquote(entry.removesuffix(".npy"))] = None

    @property
    def names(self) -> list[str]:
        """The names of all arrays in the file."""
        return list(self._index)

    def read(self, name: str) -> Any:
        """Return a NumPy array, or a `LargeArray` whose pieces are read when they are asked for."""
        layout = self._index[name]
        if layout is None:
            return self._read_entry(_entry_name(name))
        rows = []
        for row, positions in enumerate(layout["pieces"]):
            rows.append(partial(self._read_pieces, name, row, positions))
        return LargeArray(rows, tuple(layout["shape"][1:]), np.dtype(layout["dtype"]))

    def _read_pieces(self, name: str, row: int, positions: Sequence[Any]) -> Iterator[Piece]:
        """Yield the pieces of one row of a large array, whose places `positions` gives."""
        for number, position in enumerate(positions):
            entry = _entry_name(name, row, number)
            yield Piece(position["start"], position["shape"], self._read_entry(entry))

    def _read_entry(self, entry: str) -> np.ndarray:
        with self._reporting_damage(), self._zipped.open(entry) as file:
            array = np.lib.format.read_array(file)
            file.read()  # zipfile compares the checksum only when it reaches the entry's end.
        return array

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except _ERRORS_FROM_DAMAGE as error:
            raise Damaged(f"Can't read {self._path}: {error}") from error


def _write_large(zipped: ZipFile, name: str, array: LargeArray) -> dict[str, Any]:
    """Write each piece as an entry of its own, and return the array's part of the index."""
    positions_by_row = []
    for row, read_pieces in enumerate(array.rows):
        positions = []
        for number, piece in enumerate(read_pieces()):
            # The unfilled end of a buffer repeats one value. Reading puts those repeats back.
            values = piece.without_repeats().values
            _write_entry(zipped, _entry_name(name, row, number), values)
            positions.append({"start": piece.start, "shape": piece.shape})
        positions_by_row.append(positions)
    return {"shape": array.shape, "dtype": storable(array.dtype).name, "pieces": positions_by_row}


def _write_entry(zipped: ZipFile, entry: str, array: np.ndarray) -> None:
    with zipped.open(entry, "w", force_zip64=True) as file:
        stored = array.astype(storable(array.dtype), copy=False)
        np.lib.format.write_array(file, stored, allow_pickle=False)


def _entry_name(name: str, *numbers: int) -> str:
    """`NAME.npy`, or with the numbers of a row and a piece, `NAME/ROW/PIECE.npy`."""
    entry = quote(name, safe="")
    for number in numbers:
        entry += f"/{number}"
    return f"{entry}.npy"
