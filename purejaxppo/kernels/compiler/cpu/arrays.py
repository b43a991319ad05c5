"""Arrays as one row sees them. Each element is a `Value`, with a lane for each row of the tile.

For example, 1,000 observations of 4 features have the shape [1000, 4] in JAX, and [1, 4] here. With
8 rows in a tile, each of those 4 elements is a vector of 8 numbers.

A small array lives in registers, and operations on it are unrolled, so that constants fold and
moving its elements costs nothing. A large array lives in memory, and is worked on in loops. Both
are `Strided`, so that a slice, a transposition or a broadcast is only a view, as in NumPy.

A *row* is one environment or sample. The machine code takes a *tile* of a few rows at a time, with
each in one *lane* of a vector. A `Value` stands for such a vector, so reading or writing an element
here writes an instruction. *Unrolled* means written out element by element, with no loop. An axis's
*stride* is the distance in storage from one element to the next.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.code import Index
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.values import Value, join_vectors, split_vector

Shape = tuple[int, ...]


@dataclass(eq=False)
class Strided:
    """An array whose element at `index` is `storage[offset + index · strides]`.

    Attributes:
        storage: A list of `Value`s if the array is in registers, and otherwise a `Buffer`.
        strides: For each axis, the distance to the next element. It is 0 along a broadcast axis.
        lanes: How many numbers each element has, side by side in the buffer. With 0, as for a
            weight, an element is one number for all rows.
        may_overwrite: Nothing else refers to the buffer, so its next reader may update it in place.
    """

    shape: Shape
    dtype: np.dtype
    storage: Any
    strides: Shape
    offset: Index = 0
    lanes: int = 0
    may_overwrite: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_registers(self) -> bool:
        return not isinstance(self.storage, Buffer)

    @property
    def is_uniform(self) -> bool:
        """Whether it is in memory with one number for all rows, as a weight is."""
        return not self.in_registers and self.lanes == 0

    @property
    def distinct_elements(self) -> int:
        """Its size, without the repeats that broadcasting made."""
        count = 1
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride != 0:
                count *= size
        return count

    @property
    def is_contiguous(self) -> bool:
        """Whether one load can read several neighbours along the last axis."""
        if self.in_registers:
            return False
        if self.is_uniform and self.storage.code.lanes > 1:
            return False  # Each number must be copied into all lanes after it is loaded.
        return self.strides[-1] == max(self.lanes, 1)

    def offset_of(self, index: Sequence[Index]) -> Index:
        """Where in the storage the element at `index` is."""
        distance: Any = 0
        for position, size, stride in zip(index, self.shape, self.strides, strict=True):
            if stride != 0 and size > 1:
                distance = distance + position * stride
        return distance + self.offset

    def read(self, index: Sequence[Index], count: int = 1) -> Value:
        """The element at `index`, or `count` neighbours along the last axis as one long vector."""
        if count > 1 and not self.is_contiguous:
            if self.strides[-1] == 0:
                return join_vectors([self.read(index)] * count)
            neighbours = [self.read([*index[:-1], index[-1] + i]) for i in range(count)]
            return join_vectors(neighbours)
        offset = self.offset_of(index)
        if self.in_registers:
            return self.storage[offset]
        if self.lanes > 0 or count > 1:
            return self.storage.load(offset, max(self.lanes, 1) * count)
        return self.storage.load(offset, 0).splat(self.storage.code.lanes)

    def write(self, index: Sequence[Index], value: Value) -> None:
        """Set the element at `index`. A long vector sets its neighbours too, as in `read`."""
        if self.in_registers:
            self.storage[self.offset_of(index)] = value
        elif value.lanes == self.lanes or self.is_contiguous:
            self.storage.store(self.offset_of(index), value)
        else:
            for i, element in enumerate(split_vector(value, self.lanes)):
                self.write([*index[:-1], index[-1] + i], element)

    def view(self, shape: Sequence[int], strides: Sequence[int], shift: Index = 0) -> "Strided":
        """The same storage with another shape and strides, starting `shift` further on."""
        offset = self.offset + shift
        return Strided(tuple(shape), self.dtype, self.storage, tuple(strides), offset, self.lanes)

    def at(self, *leading: Index) -> "Strided":
        """The view `self[leading]`, which indexes the first axes and keeps the others."""
        shape = self.shape[len(leading) :]
        strides = self.strides[len(leading) :]
        offset = self.offset_of(leading + (0,) * len(shape))
        return Strided(shape, self.dtype, self.storage, strides, offset, self.lanes)

    def window(
        self, starts: Sequence[int], shape: Shape, steps: Sequence[int] | None = None
    ) -> "Strided":
        """The slice of `shape` that begins at `starts`, and moves by `steps` along each axis."""
        if not steps:
            steps = [1] * len(shape)
        strides = []
        shift = 0
        for start, step, stride in zip(starts, steps, self.strides, strict=True):
            strides.append(int(step) * stride)
            shift += int(start) * stride
        return self.view(shape, strides, shift)

    def transpose(self, axes: Sequence[int]) -> "Strided":
        shape = [self.shape[axis] for axis in axes]
        strides = [self.strides[axis] for axis in axes]
        return self.view(shape, strides)

    def broadcast(self, shape: Shape, axes: Sequence[int] | None = None) -> "Strided":
        """As `lax.broadcast_in_dim`: its axes become `axes` of `shape`, by default the first."""
        if axes is None:
            axes = range(len(self.shape))
        strides = [0] * len(shape)
        for old_axis, new_axis in enumerate(axes):
            if self.shape[old_axis] > 1:
                strides[new_axis] = self.strides[old_axis]
        return self.view(shape, strides)

    def try_reshape(self, shape: Shape) -> "Strided | None":
        """A view of another shape, or None if the elements would have to be copied."""
        if self.size == 0:
            return self.view(shape, [0] * len(shape))

        # Merge neighbouring axes wherever their elements are evenly spaced in the storage.
        merged: list[tuple[int, int]] = []  # the size and the stride of each merged axis
        for size, stride in zip(self.shape, self.strides, strict=True):
            if merged and merged[-1][1] == size * stride:
                outer_size, _ = merged.pop()
                merged.append((outer_size * size, stride))
            elif size > 1:
                merged.append((size, stride))

        # Then cut the new axes out of the merged ones, from the last to the first.
        strides = [0] * len(shape)
        for axis in reversed(range(len(shape))):
            size = shape[axis]
            if size == 1:
                continue
            merged_size, stride = merged.pop()
            if merged_size % size != 0:
                return None
            strides[axis] = stride
            if merged_size > size:
                merged.append((merged_size // size, stride * size))
        return self.view(shape, strides)


@dataclass(eq=False)
class Lazy:
    """The result of an elementwise `function` of `operands`, computed only when it is read.

    This is how operations fuse: a chain of them becomes one loop, with no array in between.
    """

    shape: Shape
    dtype: np.dtype
    function: Callable[..., Value]
    operands: list["Array"]

    def read(self, index: Sequence[Index], count: int = 1) -> Value:
        elements = [operand.read(index, count) for operand in self.operands]
        return self.function(*elements)


Array = Strided | Lazy


def row_major(shape: Sequence[int], element_size: int = 1) -> Shape:
    """The strides of an array in C's order, whose elements each take `element_size` numbers."""
    return tuple(element_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
