"""Large arrays, such as a replay buffer's, which pass between device and disk a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class Piece(NamedTuple):
    """A rectangular block of one member's array, which begins at the index `start` and has `shape`.

    `values` may be shorter than `shape` along any axis. Its last entries then repeat to the end of
    the block: [1, 2, 0] with shape [5] stands for [1, 2, 0, 0, 0]. So the unfilled part of a buffer
    takes no room, whatever it was initialised with.
    """

    start: Sequence[int]
    shape: Sequence[int]
    values: np.ndarray

    def without_repeats(self) -> "Piece":
        """The same piece, without the repeats at the end of each axis."""
        values = self.values
        for axis in range(values.ndim):
            # Bits are compared, since as floats −0.0 equals 0.0 and NaN equals nothing.
            bits = np.moveaxis(values.view(f"u{values.itemsize}"), axis, 0)
            if len(bits) == 1 or np.any(bits[-1] != bits[-2]):
                continue
            other_axes = tuple(range(1, bits.ndim))
            differs_from_next = np.any(bits[1:] != bits[:-1], axis=other_axes)
            first_repeat = np.flatnonzero(differs_from_next).max(initial=-1) + 1
            values = np.take(values, np.arange(first_repeat + 1), axis)
        return self._replace(values=values)

    def padded_values(self) -> np.ndarray:
        """`values` with the repeats put back, so that it has the full `shape`."""
        missing = np.subtract(self.shape, self.values.shape)
        return np.pad(self.values, [(0, count) for count in missing], "edge")


# A function that reads one member's array piece by piece, from a device or from a file.
RowReader = Callable[[], Iterator[Piece]]


@dataclass(frozen=True)
class LargeArray:
    """Stands for an array [members, ...] that isn't in the host's memory.

    `array[[0, 2]]` selects members, and reads nothing. `array[0]` and `np.asarray(array)` read the
    values, and return a NumPy array.
    """

    rows: Sequence[RowReader]
    row_shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, members: int | Sequence[int]) -> Any:
        if isinstance(members, int | np.integer):
            return np.asarray(self[[members]])[0]
        return LargeArray([self.rows[member] for member in members], self.row_shape, self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, dtype or self.dtype)
        for member, read_pieces in enumerate(self.rows):
            for piece in read_pieces():
                block: list[Any] = []
                for start, length in zip(piece.start, piece.shape, strict=True):
                    block.append(slice(start, start + length))
                array[member, *block] = piece.padded_values()
        return array


def as_large(array: np.ndarray | LargeArray) -> LargeArray:
    """Wrap a NumPy array [members, ...] as a `LargeArray`, with one piece for each member."""
    if isinstance(array, LargeArray):
        return array

    def one_piece(row: np.ndarray) -> Iterator[Piece]:
        yield Piece([0] * row.ndim, row.shape, row)

    return LargeArray([partial(one_piece, row) for row in array], array.shape[1:], array.dtype)


def concatenate(arrays: Sequence[Any]) -> Any:
    """Join arrays along the axis of members. If any is a `LargeArray`, nothing is read."""
    if not any(isinstance(array, LargeArray) for array in arrays):
        return np.concatenate(arrays)
    rows: list[RowReader] = []
    for array in arrays:
        rows.extend(as_large(array).rows)
    return LargeArray(rows, arrays[0].shape[1:], arrays[0].dtype)
