"""Buffers, their loads and stores, and the allocation of scratch memory to temporary buffers.

These methods touch no memory now. They write instructions into the *kernel*, the function that we
are compiling. A `Value` stands for one of its vectors, which has `lanes` numbers. *Scratch* memory
is the working space of one thread.
"""

import math
from typing import NamedTuple

import numpy as np

from purejaxppo.kernels.compiler.cpu.code import Code, Index, Loop
from purejaxppo.kernels.compiler.cpu.values import BOOL, INT64, Value, type_name

_CACHE_LINE_BYTES = 64
_BYTE = np.dtype(np.uint8)


class Buffer:
    """A piece of memory that holds `size` numbers. Offsets into it count numbers, and not bytes.

    A buffer notes the lines of the kernel at which it is created and last used. That is its live
    range, and two buffers whose live ranges don't overlap can share memory.

    Attributes:
        name: What the IR calls its address. `write_kernel` defines that name at the very end.
    """

    def __init__(self, code: Code, dtype: np.dtype, size: int) -> None:
        self.code = code
        self.dtype = dtype
        self.size = size
        self.name = code.new_name()
        self.first_line = len(code.lines)
        self._last_access = len(code.lines)
        self._loop_depth = len(code.open_loops)
        self._last_loop = Loop()
        # A boolean is one bit in a register, and one byte in memory.
        self._stored_dtype = _BYTE if dtype == BOOL else dtype

    @property
    def last_line(self) -> int:
        """The line at which its live range ends."""
        return max(self._last_access, self._last_loop.end)

    def load(self, offset: Index, lanes: int) -> Value:
        """A vector of the `lanes` numbers that start at `offset`, or a scalar if `lanes` is 0."""
        address = self._address(offset, lanes)
        text = f"load {type_name(self._stored_dtype, lanes)}, ptr {address}, align 1"
        return self.code.emit_always(text, self._stored_dtype, lanes).astype(self.dtype)

    def store(self, offset: Index, value: Value) -> None:
        """Write the lanes of `value` one after another, starting at `offset`."""
        assert value.dtype == self.dtype
        address = self._address(offset, value.lanes)
        self.code.lines.append(f"store {value.astype(self._stored_dtype)}, ptr {address}, align 1")

    def clear(self, lanes: int) -> None:
        """Fill the buffer with zeros, `lanes` at a time."""
        for start in self.code.chunks(self.size, lanes):
            self.store(start, self.code.constant(0, self.dtype, lanes))

    def gather(self, offsets: Value) -> Value:
        """A vector whose lane i holds the number at `offsets[i]`."""
        vector_type = type_name(self._stored_dtype, offsets.lanes)
        vector = "poison"  # LLVM's name for a value whose lanes aren't set yet
        for lane in range(offsets.lanes):
            number = self.load(offsets.lane(lane), 0).astype(self._stored_dtype)
            text = f"insertelement {vector_type} {vector}, {number}, i32 {lane}"
            vector = self.code.emit(text, self._stored_dtype, offsets.lanes).name
        return Value(self.code, vector, self._stored_dtype, offsets.lanes).astype(self.dtype)

    def scatter(self, offsets: Value, value: Value) -> None:
        """Write lane i of `value` at `offsets[i]`."""
        for lane in range(offsets.lanes):
            self.store(offsets.lane(lane), value.lane(lane))

    def _address(self, offset: Index, lanes: int) -> str:
        """The name of a pointer to `offset`. This also extends the buffer's live range to here."""
        code = self.code
        self._last_access = len(code.lines) + 2  # The access follows within two lines.
        if len(code.open_loops) > self._loop_depth:
            # The buffer is older than this loop, whose next iteration will need it again.
            self._last_loop = code.open_loops[self._loop_depth]
        if isinstance(offset, int):
            assert 0 <= offset <= self.size - max(lanes, 1)
        element_type = type_name(self._stored_dtype)
        text = f"getelementptr {element_type}, ptr {self.name}, {code.index(offset)}"
        return code.emit(text, INT64, 0).name


class _Allocation(NamedTuple):
    """The bytes from `start` to `end` are taken until the kernel's line `last_line`."""

    start: int
    end: int
    last_line: int


def allocate(buffers: list[Buffer], start: int = 0) -> tuple[list[int], int]:
    """Give each temporary buffer a place in scratch memory, by first fit.

    A buffer takes the first gap that the live buffers leave for it. Reusing memory in this way
    keeps a tile's work small enough for the cache.

    Args:
        buffers: In the order in which they were created.
        start: The first byte that is free.

    Returns:
        Each buffer's offset in bytes, and the offset at which the last one ends.
    """
    offsets = []
    end = start
    live: list[_Allocation] = []
    for buffer in buffers:
        live = sorted(taken for taken in live if taken.last_line >= buffer.first_line)
        size = size_in_bytes(buffer)
        offset = start
        for taken in live:
            if offset + size <= taken.start:
                break
            offset = max(offset, taken.end)
        live.append(_Allocation(offset, offset + size, buffer.last_line))
        offsets.append(offset)
        end = max(end, offset + size)
    return offsets, end


def size_in_bytes(buffer: Buffer) -> int:
    """The buffer's size, rounded up to whole cache lines."""
    cache_lines = math.ceil(buffer.size * buffer.dtype.itemsize / _CACHE_LINE_BYTES)
    return cache_lines * _CACHE_LINE_BYTES
