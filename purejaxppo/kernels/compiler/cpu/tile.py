"""The rows that a kernel works on at once, and the memory that it has for them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import (
    Array,
    Lazy,
    Shape,
    Strided,
    row_major,
)
from purejaxppo.kernels.compiler.cpu.code import Code, Index, start_of_run
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.processor import Processor
from purejaxppo.kernels.compiler.cpu.values import INT64, Value, where

_ALWAYS_UNROLLED = 8
_MOST_LOADS = 40  # from one operand in memory, for an operation to be unrolled
_VECTORS_AT_ONCE = 4  # in a loop, so that a long chain such as tanh's overlaps with others


@dataclass
class Sum:
    """A task's share of a sum over rows. The buffer holds `shape`, to be transposed by `order`."""

    buffer: Buffer
    shape: Shape
    order: Sequence[int]


class Tile:
    """What every rule gets first."""

    def __init__(self, code: Code, processor: Processor, rows: int, largest_unrolled: int) -> None:
        self.code, self.processor, self.rows, self.lanes = code, processor, rows, code.lanes
        self._largest_unrolled = largest_unrolled
        self.temporaries: list[Buffer] = []
        self.lasting: list[Buffer] = []  # these keep their contents from one tile to the next
        self.maybe_sparse: set[Buffer] = set()  # products look for zeros to skip in these
        self.before_all_tiles: list[Callable[[], None]] = []
        self.after_all_tiles: list[Callable[[], None]] = []

    def begin(self, number: Index) -> None:
        """Take a tile's rows. Every lane holds a real row, though some may be repeats."""
        start, lane = (
            self.code.index(number * self.lanes),
            self.code.lane_numbers(INT64, self.lanes),
        )
        if self.rows >= self.lanes:
            self.first_row = self.code.index(start_of_run(number, self.rows, self.lanes))
            self.row = self.first_row.splat(self.lanes) + lane
            self.is_repeat = self.row < start.splat(self.lanes)
        else:
            self.is_repeat = lane >= self.rows
            self.row = where(self.is_repeat, self.rows - 1, lane)

    def unrolls(self, work: int, operands: Sequence[Array]) -> bool:
        """Whether to write an operation out element by element. Physics is, and a layer isn't."""
        if work <= _ALWAYS_UNROLLED:
            return True
        follows_unrolled = False
        for x in operands:
            if isinstance(x, Lazy) or (not x.in_registers and x.distinct_elements > _MOST_LOADS):
                return False
            follows_unrolled |= x.in_registers and x.distinct_elements > 1
        return follows_unrolled and work <= self._largest_unrolled

    def constant(self, number: Any, dtype: Any) -> Value:
        return self.code.constant(number, np.dtype(dtype), self.lanes)

    def filled(self, shape: Shape, value: Value) -> Strided:
        return Strided(shape, value.dtype, [value], (0,) * len(shape))

    def new_buffer(self, dtype: np.dtype, size: int, is_lasting: bool = False) -> Buffer:
        buffer = Buffer(self.code, dtype, size)
        (self.lasting if is_lasting else self.temporaries).append(buffer)
        return buffer

    def empty(self, shape: Shape, dtype: np.dtype, in_registers: bool = False) -> Strided:
        if in_registers:
            return Strided(shape, dtype, [None] * math.prod(shape), row_major(shape))
        buffer = self.new_buffer(dtype, math.prod(shape) * self.lanes)
        return Strided(shape, dtype, buffer, row_major(shape, self.lanes), lanes=self.lanes)

    def for_loops(self, x: Array) -> Array:
        """Registers can't be indexed by a loop's counter, so several of them move to memory."""
        if isinstance(x, Strided) and x.in_registers and x.distinct_elements > 1:
            return self.in_memory(x)
        return x

    def in_memory(self, x: Array) -> Strided:
        if isinstance(x, Lazy):
            return self.duplicate(x)
        if not x.in_registers:
            return x
        shape = [size if stride else 1 for size, stride in zip(x.shape, x.strides, strict=True)]
        return self.duplicate(x.view(shape, x.strides)).broadcast(x.shape)

    def computed(self, x: Array) -> Strided:
        return self.duplicate(x) if isinstance(x, Lazy) else x

    def duplicate(self, x: Array, in_registers: bool = False) -> Strided:
        result = self.empty(x.shape, x.dtype, in_registers)
        self.copy(x, result)
        return result

    def copy(self, source: Array, target: Strided) -> None:
        unrolled = target.in_registers
        if isinstance(source, Strided):
            is_short = source.in_registers and source.distinct_elements == source.size
            unrolled |= is_short or source.size <= _ALWAYS_UNROLLED
            flat_source, flat_target = (x.reshaped((x.size,)) for x in (source, target))
            if flat_source and flat_target:
                source, target = flat_source, flat_target
        if unrolled:
            for index in np.ndindex(target.shape):
                target.write(index, source.read(index))
            return
        source, count = self.for_loops(source), self.elements_at_once(target.shape[-1])
        for outer in self.code.indices(target.shape[:-1]):
            for first in self.code.runs(target.shape[-1], count):
                target.write([*outer, first], source.read([*outer, first], count))

    def elements_at_once(self, length: int, vectors: int = _VECTORS_AT_ONCE) -> int:
        """How many neighbours along an axis fill so many vectors. It is a power of 2."""
        wanted = min(vectors * self.processor.floats // self.lanes, length)
        return 1 << max(wanted.bit_length() - 1, 0)

    def reshape(self, x: Array, shape: Shape) -> Strided:
        x = self.computed(x)
        result = x.reshaped(shape) or self.duplicate(x, self.unrolls(x.size, [x])).reshaped(shape)
        assert result
        return result

    def map(
        self, function: Callable[..., Value], operands: Sequence[Array], shape: Shape, dtype: Any
    ) -> Array:
        """`function` of each element. As in lax, an operand may be a scalar, or have axes of 1."""
        spread = [x if x.shape == shape else self.computed(x).broadcast(shape) for x in operands]
        strided = [x for x in spread if isinstance(x, Strided)]
        if len(strided) == len(spread) and 0 not in shape:
            # Along an axis where every operand repeats itself, one result serves for all.
            varies = [any(x.strides[axis] for x in strided) for axis in range(len(shape))]
            small: Shape = tuple(
                size if own else 1 for size, own in zip(shape, varies, strict=True)
            )
            if small != shape:
                parts = [x.view(small, x.strides) for x in strided]
                return self.computed(self.map(function, parts, small, dtype)).broadcast(shape)
        if self.unrolls(math.prod(shape), spread):
            return self.duplicate(Lazy(shape, dtype, function, spread), in_registers=True)
        return Lazy(shape, dtype, function, [self.for_loops(x) for x in spread])
