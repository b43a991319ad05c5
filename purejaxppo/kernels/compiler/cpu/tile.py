"""A tile: the rows that a kernel works on at once, and the arrays that it makes for them.

A *row* is one environment or sample, and the *kernel* is the machine code that is being written.
Each row of a tile is in one *lane* of a vector, and a `Value` stands for such a vector.

An array of `Value`s is `Strided` if its elements are stored, in registers or in a buffer of memory.
It is `Lazy` if each is computed only when it is read. To *unroll* an operation is to write it out
element by element, with no loop. A *rule* writes the code for one kind of JAX operation.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, Lazy, Shape, Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Code, Index, chunk_start
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.processor import Processor
from purejaxppo.kernels.compiler.cpu.values import INT64, Value, where

# An operation on this many elements or fewer is always unrolled.
_ALWAYS_UNROLLED = 8
# An operation isn't unrolled if it must load more elements than this from one operand.
_MAX_UNROLLED_LOADS = 40
# A loop takes several vectors in each iteration, so that the processor can overlap their work.
_VECTORS_PER_ITERATION = 4


class Tile:
    """The first argument of every rule. With it a rule allocates, copies and maps arrays.

    Attributes:
        code: The function that is being written.
        rows: The number of rows in all tiles together.
        lanes: The number of rows in one tile.
        temporary_buffers: Scratch buffers that one tile uses, and that can share memory.
        persistent_buffers: Scratch buffers that keep their contents from one tile to the next.
        sparse_buffers: Buffers that may hold mostly zeros, which a product will try to skip.
        before_all_tiles: Functions that write code to run once, ahead of the loop over tiles.
        after_all_tiles: Functions that write code to run once, after that loop.
    """

    def __init__(self, code: Code, processor: Processor, rows: int, unroll_limit: int) -> None:
        self.code = code
        self.processor = processor
        self.rows = rows
        self.lanes = code.lanes
        self._unroll_limit = unroll_limit
        self.temporary_buffers: list[Buffer] = []
        self.persistent_buffers: list[Buffer] = []
        self.sparse_buffers: set[Buffer] = set()
        self.before_all_tiles: list[Callable[[], None]] = []
        self.after_all_tiles: list[Callable[[], None]] = []

    def begin(self, tile_number: Index) -> None:
        """Start a tile: set `row`, the row that each lane works on, and `is_duplicate`.

        Every lane gets a real row, so that no load needs a mask. The last tile therefore overlaps
        the one before it, and if the rows can't fill even one tile, the last row is repeated.
        `is_duplicate` marks those lanes, which a sum over the rows must leave out.
        """
        first_new_row = self.code.index(tile_number * self.lanes)
        lane = self.code.lane_numbers(INT64, self.lanes)
        if self.rows >= self.lanes:
            self.first_row = self.code.index(chunk_start(tile_number, self.rows, self.lanes))
            self.row = self.first_row.splat(self.lanes) + lane
            self.is_duplicate = self.row < first_new_row.splat(self.lanes)
        else:
            self.is_duplicate = lane >= self.rows
            self.row = where(self.is_duplicate, self.rows - 1, lane)

    def should_unroll(self, size: int, operands: Sequence[Array]) -> bool:
        """Whether to write an operation on `size` elements out one by one, and not as a loop.

        Beyond the smallest sizes, an operation is unrolled only if one of its operands was. So a
        simulator's many small arrays stay in registers, and a network's layers stay in loops.
        """
        if size <= _ALWAYS_UNROLLED:
            return True
        has_unrolled_operand = False
        for operand in operands:
            if isinstance(operand, Lazy):
                return False
            if not operand.in_registers and operand.distinct_elements > _MAX_UNROLLED_LOADS:
                return False
            if operand.in_registers and operand.distinct_elements > 1:
                has_unrolled_operand = True
        return has_unrolled_operand and size <= self._unroll_limit

    def constant(self, number: Any, dtype: Any) -> Value:
        """An element that is `number` in every row."""
        return self.code.constant(number, np.dtype(dtype), self.lanes)

    def full(self, shape: Shape, value: Value) -> Strided:
        """An array whose every element is `value`."""
        return Strided(shape, value.dtype, [value], strides=(0,) * len(shape))

    def new_buffer(self, dtype: np.dtype, size: int, is_persistent: bool = False) -> Buffer:
        """A buffer in scratch memory. A persistent one keeps its contents between tiles."""
        buffer = Buffer(self.code, dtype, size)
        if is_persistent:
            self.persistent_buffers.append(buffer)
        else:
            self.temporary_buffers.append(buffer)
        return buffer

    def empty(self, shape: Shape, dtype: np.dtype, in_registers: bool = False) -> Strided:
        """A new array, whose elements must be written before they are read."""
        if in_registers:
            return Strided(shape, dtype, [None] * math.prod(shape), row_major(shape))
        buffer = self.new_buffer(dtype, math.prod(shape) * self.lanes)
        return Strided(shape, dtype, buffer, row_major(shape, self.lanes), lanes=self.lanes)

    def materialise(self, array: Array) -> Strided:
        """The array with its elements computed and stored, if it was `Lazy`."""
        return self.clone(array) if isinstance(array, Lazy) else array

    def in_memory(self, array: Array) -> Strided:
        """The array in a buffer. It is copied only if it isn't in one already."""
        if isinstance(array, Lazy):
            return self.clone(array)
        if not array.in_registers:
            return array
        # A broadcast axis repeats its elements, so they are stored once and broadcast again.
        sizes_and_strides = zip(array.shape, array.strides, strict=True)
        distinct_shape = [size if stride != 0 else 1 for size, stride in sizes_and_strides]
        distinct = array.view(distinct_shape, array.strides)
        return self.clone(distinct).broadcast(array.shape)

    def indexable(self, array: Array) -> Array:
        """The array in a form that a loop's counter can index, which registers are not."""
        if isinstance(array, Strided) and array.in_registers and array.distinct_elements > 1:
            return self.in_memory(array)
        return array

    def clone(self, array: Array, in_registers: bool = False) -> Strided:
        """A new array with the same elements."""
        result = self.empty(array.shape, array.dtype, in_registers)
        self.copy(array, result)
        return result

    def copy(self, source: Array, target: Strided) -> None:
        """`target[...] = source`."""
        unrolled = target.in_registers
        if isinstance(source, Strided):
            if source.size <= _ALWAYS_UNROLLED:
                unrolled = True
            elif source.in_registers and source.distinct_elements == source.size:
                unrolled = True  # A loop would first have to store each of these registers anyway.
            # If both can be flattened, one long loop replaces a loop for each axis.
            flat_source = source.try_reshape((source.size,))
            flat_target = target.try_reshape((target.size,))
            if flat_source is not None and flat_target is not None:
                source = flat_source
                target = flat_target

        if unrolled:
            for index in np.ndindex(target.shape):
                target.write(index, source.read(index))
            return
        source = self.indexable(source)
        width = self.chunk_width(target.shape[-1])
        for outer in self.code.indices(target.shape[:-1]):
            for start in self.code.chunks(target.shape[-1], width):
                target.write([*outer, start], source.read([*outer, start], width))

    def chunk_width(self, length: int, vectors: int = _VECTORS_PER_ITERATION) -> int:
        """How many elements of an axis of `length` a loop takes at once, to fill `vectors`."""
        elements = vectors * self.processor.floats // self.lanes
        return round_down_to_power_of_2(min(elements, length))

    def reshape(self, array: Array, shape: Shape) -> Strided:
        """As in NumPy, this gives a view where it can, and otherwise a copy."""
        array = self.materialise(array)
        result = array.try_reshape(shape)
        if result is None:
            compact = self.clone(array, in_registers=self.should_unroll(array.size, [array]))
            result = compact.try_reshape(shape)
        assert result is not None
        return result

    def map(
        self, function: Callable[..., Value], operands: Sequence[Array], shape: Shape, dtype: Any
    ) -> Array:
        """Apply `function` to each element of the operands. The result has `shape` and `dtype`.

        As in `jax.lax`, an operand may be a scalar, or have axes of size 1 that are broadcast.
        A small result is computed at once, in registers. A large one is `Lazy`.
        """
        arrays = []
        for operand in operands:
            if operand.shape != shape:
                operand = self.materialise(operand).broadcast(shape)
            arrays.append(operand)

        strided = [array for array in arrays if isinstance(array, Strided)]
        if len(strided) == len(arrays) and 0 not in shape:
            # Along an axis where every operand repeats itself, the result is computed only once.
            distinct_shape = _without_repeated_axes(shape, strided)
            if distinct_shape != shape:
                distinct = [array.view(distinct_shape, array.strides) for array in strided]
                result = self.map(function, distinct, distinct_shape, dtype)
                return self.materialise(result).broadcast(shape)

        if self.should_unroll(math.prod(shape), arrays):
            return self.clone(Lazy(shape, dtype, function, arrays), in_registers=True)
        return Lazy(shape, dtype, function, [self.indexable(array) for array in arrays])


def round_down_to_power_of_2(number: int) -> int:
    """The largest power of 2 that is at most `number`, or 1 if `number` is 0."""
    return 2 ** max(number.bit_length() - 1, 0)


def _without_repeated_axes(shape: Shape, arrays: Sequence[Strided]) -> Shape:
    """`shape`, with a size of 1 for each axis along which all the arrays are broadcast."""
    sizes = []
    for axis, size in enumerate(shape):
        varies = any(array.strides[axis] != 0 for array in arrays)
        sizes.append(size if varies else 1)
    return tuple(sizes)
