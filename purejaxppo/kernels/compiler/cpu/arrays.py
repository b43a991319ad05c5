"""Arrays as one row sees them. Each element is a `Value`, with a lane for each row of the tile.

A small array lives in registers, and operations on it are unrolled, so that constants fold and
moving its elements costs nothing. A large one lives in memory, and is worked on in loops. Both are
`Strided`, so a slice, a transposition or a broadcast only changes strides.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.code import Index
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.values import Value, joined, pieces

Shape = tuple[int, ...]


@dataclass(eq=False)
class Strided:
    """The element at `index` is `storage[offset + index · strides]`.

    Attributes:
        storage: A list of values in registers, or a buffer.
        lanes: How many numbers an element has side by side in a buffer. With 0, as for a weight,
            it has one for all rows.
        is_private: Nothing else refers to the buffer, so its next reader may overwrite it.
    """

    shape: Shape
    dtype: np.dtype
    storage: Any
    strides: Shape
    offset: Index = 0
    lanes: int = 0
    is_private: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_registers(self) -> bool:
        return not isinstance(self.storage, Buffer)

    @property
    def is_shared(self) -> bool:
        return not self.in_registers and not self.lanes

    @property
    def distinct_elements(self) -> int:
        """Without the repeats of a broadcast."""
        return math.prod(n for n, stride in zip(self.shape, self.strides, strict=True) if stride)

    @property
    def is_contiguous(self) -> bool:
        """Whether one load can take several elements along the last axis."""
        if self.in_registers or (self.is_shared and self.storage.code.lanes > 1):
            return False
        return self.strides[-1] == max(self.lanes, 1)

    def place(self, index: Sequence[Index]) -> Index:
        place: Any = 0
        for i, size, stride in zip(index, self.shape, self.strides, strict=True):
            if stride and size > 1:
                place = place + i * stride
        return place + self.offset

    def read(self, index: Sequence[Index], count: int = 1) -> Value:
        """`count` elements along the last axis, joined in one vector."""
        if count > 1 and not self.is_contiguous:
            if self.strides[-1] == 0:
                return joined([self.read(index)] * count)
            return joined([self.read([*index[:-1], index[-1] + i]) for i in range(count)])
        if self.in_registers:
            return self.storage[self.place(index)]
        if self.lanes or count > 1:
            return self.storage.load(self.place(index), max(self.lanes, 1) * count)
        return self.storage.load(self.place(index), 0).splat(self.storage.code.lanes)

    def write(self, index: Sequence[Index], value: Value) -> None:
        if self.in_registers:
            self.storage[self.place(index)] = value
        elif value.lanes == self.lanes or self.is_contiguous:
            self.storage.store(self.place(index), value)
        else:
            for i, piece in enumerate(pieces(value, self.lanes)):
                self.write([*index[:-1], index[-1] + i], piece)

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: Index = 0) -> "Strided":
        offset = self.offset + shift
        return Strided(tuple(shape), self.dtype, self.storage, tuple(strides), offset, self.lanes)

    def at(self, *leading: Index) -> "Strided":
        """`self[leading]`."""
        rank = len(leading)
        place = self.place([*leading, *[0] * (len(self.shape) - rank)])
        return replace(self.view(self.shape[rank:], self.strides[rank:]), offset=place)

    def window(self, starts: Sequence[int], shape: Shape, steps: Any = None) -> "Strided":
        steps = steps or [1] * len(shape)
        strides = [int(step) * stride for step, stride in zip(steps, self.strides, strict=True)]
        shift = sum(int(start) * stride for start, stride in zip(starts, self.strides, strict=True))
        return self.view(shape, strides, shift)

    def transposed(self, axes: Sequence[int]) -> "Strided":
        return self.view([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> "Strided":
        """Its own axes become `axes` of `shape`, or the first ones."""
        strides = [0] * len(shape)
        for own, axis in enumerate(range(len(self.shape)) if axes is None else axes):
            if self.shape[own] > 1:
                strides[axis] = self.strides[own]
        return self.view(shape, strides)

    def reshaped(self, shape: Shape) -> "Strided | None":
        """None if its elements would have to move."""
        if self.size == 0:
            return self.view(shape, [0] * len(shape))
        # Runs of evenly spaced elements, innermost last, each as its length and its stride.
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size > 1:
                runs.append((size, stride))
        strides = []
        for size in reversed(shape):
            length, stride = runs.pop() if size > 1 else (1, 0)
            if length % size:
                return None
            strides.append(stride)
            if length > size:
                runs.append((length // size, stride * size))
        return self.view(shape, strides[::-1])


@dataclass(eq=False)
class Lazy:
    """An elementwise result that is computed where it is read, and so fuses with its reader."""

    shape: Shape
    dtype: np.dtype
    function: Callable[..., Value]
    operands: list["Array"]

    def read(self, index: Sequence[Index], count: int = 1) -> Value:
        return self.function(*(x.read(index, count) for x in self.operands))


Array = Strided | Lazy


def row_major(shape: Sequence[int], element: int = 1) -> Shape:
    """The strides of a compact array."""
    return tuple(element * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
