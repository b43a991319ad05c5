"""Large arrays, such as a replay buffer's, which pass between device and disk a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Piece(NamedTuple):
    """A box within one member's array, which begins at the index `start` and has `shape`.

    `values` may be shorter along any axis. Its last entries then repeat to the end of the box, so
    the unfilled part of a buffer takes no room, whatever it was initialised with.
    """

    start: Sequence[int]
    shape: Sequence[int]
    values: np.ndarray

    def trimmed(self) -> "Piece":
        """With the fewest `values`."""
        values = self.values
        for axis in range(values.ndim):
            # Bits are compared, since −0.0 equals 0.0 and NaN equals nothing.
            bits = np.moveaxis(values.view(f"u{values.itemsize}"), axis, 0)
            if len(bits) == 1 or np.any(bits[-1] != bits[-2]):
                continue
            changes = np.any(bits[1:] != bits[:-1], axis=tuple(range(1, bits.ndim)))
            last_change = np.flatnonzero(changes).max(initial=-1)
            values = np.take(values, np.arange(last_change + 2), axis)
        return self._replace(values=values)

    def whole(self) -> np.ndarray:
        missing = np.subtract(self.shape, self.values.shape)
        return np.pad(self.values, [(0, count) for count in missing], "edge")


Row = Callable[[], Iterator[Piece]]  # reads one member's array, from a device or from a file


@dataclass(frozen=True)
class LargeArray:
    """Stands for an array [members, ...] that the host doesn't hold.

    Indexing by a list of members reads nothing. One member's number, or `np.asarray`, reads it.
    """

    rows: Sequence[Row]
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.row_shape

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, members: int | Sequence[int]) -> Any:
        if isinstance(members, int | np.integer):
            return np.asarray(self[[members]])[0]
        return LargeArray([self.rows[member] for member in members], self.row_shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, dtype or self.dtype)
        for member, row in enumerate(self.rows):
            for piece in row():
                box: Any = map(slice, piece.start, np.add(piece.start, piece.shape))
                array[member, *box] = piece.whole()
        return array


def as_large(array: np.ndarray | LargeArray) -> LargeArray:
    if isinstance(array, LargeArray):
        return array

    def one_piece(row: np.ndarray) -> Iterator[Piece]:
        yield Piece([0] * row.ndim, row.shape, row)

    return LargeArray([partial(one_piece, row) for row in array], array.shape[1:], array.dtype)


def concatenate(arrays: Sequence[Any]) -> Any:
    """Along the members, without reading large arrays."""
    if not any(isinstance(array, LargeArray) for array in arrays):
        return np.concatenate(arrays)
    rows: list[Row] = []
    for array in arrays:
        rows.extend(as_large(array).rows)
    return LargeArray(rows, arrays[0].shape[1:], arrays[0].dtype)
