"""Moving between XLA's layout, where a row's numbers are side by side, and lanes of rows."""

from collections.abc import Sequence

from purejaxppo.kernels.compiler.cpu.arrays import Array, Strided
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value, joined, pieces, shuffle

# Processors shuffle fastest within each 16 bytes of a vector.
_SEGMENT_BYTES = 16


def load_rows(tile: Tile, buffer: Buffer, starts: Value, target: Strided) -> None:
    """Fill `target` [n] with the n numbers from each lane's own start."""
    [count], width = target.shape, segment_width(tile, buffer)
    if tile.lanes == 1:
        tile.copy(Strided((count,), buffer.dtype, buffer, (1,), starts.lane(0), lanes=1), target)
        return
    if count < width:
        for column in range(count):
            target.write([column], buffer.gather(starts + column))
        return
    offsets = [starts.lane(lane) for lane in range(tile.lanes)]
    for first in tile.code.runs(count, width):
        segments = [buffer.load(offset + first, width) for offset in offsets]
        columns = _transposed([joined(segments[i::width]) for i in range(width)])
        for i in range(width):
            target.write([first + i], columns[i])


def store_rows(tile: Tile, source: Array, buffer: Buffer, starts: Value) -> None:
    """The reverse of `load_rows`."""
    [count], width = source.shape, segment_width(tile, buffer)
    if count < width:
        for column in range(count):
            buffer.scatter(starts + column, source.read([column]))
        return
    offsets = [starts.lane(lane) for lane in range(tile.lanes)]
    source = tile.for_loops(source)
    for first in tile.code.runs(count, width):
        segments = row_segments([source.read([first + i]) for i in range(width)])
        for offset, segment in zip(offsets, segments, strict=True):
            buffer.store(offset + first, segment)


def segment_width(tile: Tile, buffer: Buffer) -> int:
    return min(_SEGMENT_BYTES // buffer.dtype.itemsize, tile.lanes)


def row_segments(columns: Sequence[Value]) -> list[Value]:
    """From a segment's width of columns, a short vector for each row."""
    segments: list[Value] = []
    for square in zip(*(pieces(x, len(columns)) for x in _transposed(columns)), strict=True):
        segments += square
    return segments


def _transposed(vectors: Sequence[Value]) -> list[Value]:
    """Transposes each square of n lanes of the n vectors, by interleaving them log₂ n times."""
    width, lanes, half = len(vectors), vectors[0].lanes, len(vectors) // 2
    low: list[int] = []
    for square in range(0, lanes, width):
        for i in range(half):
            low += [square + i, lanes + square + i]
    high = [lane + half for lane in low]
    for _ in range(width.bit_length() - 1):
        pairs, vectors = zip(vectors[:half], vectors[half:], strict=True), []
        for first, second in pairs:
            vectors += [shuffle(first, second, low), shuffle(first, second, high)]
    return list(vectors)
