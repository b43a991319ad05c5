"""Buffers, every load and store, and the sharing of scratch memory among short-lived buffers."""

import numpy as np

from purejaxppo.kernels.compiler.cpu.code import Code, Index, Span
from purejaxppo.kernels.compiler.cpu.values import BOOL, INT64, Value, type_name

_CACHE_LINE = 64
_BYTE = np.dtype(np.uint8)


class Buffer:
    """`size` numbers at the address `name`. Offsets count numbers, and a flag takes a byte."""

    def __init__(self, code: Code, dtype: np.dtype, size: int) -> None:
        self.code, self.dtype, self.size, self.name = code, dtype, size, code.new_name()
        self.first_line = self._last_line = len(code.lines)
        self._depth = len(code.open_loops)
        self._last_loop = Span()
        self._stored = _BYTE if dtype == BOOL else dtype

    @property
    def last_line(self) -> int:
        return max(self._last_line, self._last_loop.end)

    def load(self, offset: Index, lanes: int) -> Value:
        """`lanes` consecutive numbers."""
        vector = type_name(self._stored, lanes)
        text = f"load {vector}, ptr {self._address(offset, lanes)}, align 1"
        return self.code.effect(text, self._stored, lanes).to(self.dtype)

    def store(self, offset: Index, value: Value) -> None:
        assert value.dtype == self.dtype
        address = self._address(offset, value.lanes)
        self.code.lines.append(f"store {value.to(self._stored)}, ptr {address}, align 1")

    def gather(self, offsets: Value) -> Value:
        """A number from its own offset for each lane."""
        vector, result = type_name(self._stored, offsets.lanes), "poison"
        for lane in range(offsets.lanes):
            number = self.load(offsets.lane(lane), 0).to(self._stored)
            text = f"insertelement {vector} {result}, {number}, i32 {lane}"
            result = self.code.emit(text, self._stored, offsets.lanes).name
        return Value(self.code, result, self._stored, offsets.lanes).to(self.dtype)

    def scatter(self, offsets: Value, value: Value) -> None:
        for lane in range(offsets.lanes):
            self.store(offsets.lane(lane), value.lane(lane))

    def _address(self, offset: Index, lanes: int) -> str:
        code = self.code
        self._last_line = len(code.lines) + 2
        if len(code.open_loops) > self._depth:
            self._last_loop = code.open_loops[self._depth]
        if isinstance(offset, int):
            assert 0 <= offset <= self.size - max(lanes, 1)
        text = f"getelementptr {type_name(self._stored)}, ptr {self.name}, {code.index(offset)}"
        return code.emit(text, INT64, 0).name


def lay_out(buffers: list[Buffer], start: int = 0) -> tuple[list[int], int]:
    """An offset in bytes for each buffer, and the end of them all.

    The buffers come in the order of their first lines. Each takes the first gap that it fits in,
    so that a tile's work stays in the cache.
    """
    offsets, end = [], start
    live: list[tuple[int, int, Buffer]] = []
    for buffer in buffers:
        live = [entry for entry in live if entry[2].last_line >= buffer.first_line]
        live.sort(key=lambda entry: entry[0])
        size, offset = size_in_bytes(buffer), start
        for low, high, _ in live:
            if offset + size <= low:
                break
            offset = max(offset, high)
        live.append((offset, offset + size, buffer))
        offsets.append(offset)
        end = max(end, offset + size)
    return offsets, end


def size_in_bytes(buffer: Buffer) -> int:
    """In whole cache lines."""
    return -(-buffer.size * buffer.dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
