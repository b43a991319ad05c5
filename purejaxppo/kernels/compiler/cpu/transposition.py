"""Moving arrays between XLA's layout and a tile's.

In XLA's memory, the numbers of one row are side by side. In a tile, one vector holds the same
column of every row. So loading a tile's rows is a transposition, and so is storing them.

Both are done in segments. A segment is a few neighbouring numbers of one row, which one instruction
can load or store. Shuffles then turn a segment of each row into a vector for each column.

XLA runs JAX's programs, and owns their arrays. A *row* is one environment or sample. Our machine
code takes a *tile* of a few rows at a time, with each in one *lane* of a vector. A *shuffle* is an
instruction that rearranges lanes. The functions here write such code, and don't run it.
"""

from collections.abc import Sequence

from purejaxppo.kernels.compiler.cpu.arrays import Array, Strided
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value, join_vectors, shuffle, split_vector

# Processors shuffle fastest within each 16 bytes of a vector.
_SEGMENT_BYTES = 16


def load_rows(tile: Tile, buffer: Buffer, starts: Value, target: Strided) -> None:
    """Fill `target` [n], so that lane i gets `buffer[starts[i] : starts[i] + n]`."""
    [length] = target.shape
    width = _segment_width(tile, buffer)
    if tile.lanes == 1:
        row = Strided((length,), buffer.dtype, buffer, (1,), offset=starts.lane(0), lanes=1)
        tile.copy(row, target)
        return
    if length < width:
        for column in range(length):
            target.write([column], buffer.gather(starts + column))
        return
    row_starts = [starts.lane(lane) for lane in range(tile.lanes)]
    for first_column in tile.code.chunks(length, width):
        segments = [buffer.load(row_start + first_column, width) for row_start in row_starts]
        vectors = [join_vectors(segments[i::width]) for i in range(width)]
        for i, column_vector in enumerate(_transpose_squares(vectors)):
            target.write([first_column + i], column_vector)


def store_rows(tile: Tile, source: Array, buffer: Buffer, starts: Value) -> None:
    """Write lane i of `source` [n] to `buffer[starts[i] : starts[i] + n]`."""
    [length] = source.shape
    width = _segment_width(tile, buffer)
    if length < width:
        for column in range(length):
            buffer.scatter(starts + column, source.read([column]))
        return
    row_starts = [starts.lane(lane) for lane in range(tile.lanes)]
    source = tile.indexable(source)
    for first_column in tile.code.chunks(length, width):
        columns = [source.read([first_column + i]) for i in range(width)]
        for row_start, segment in zip(row_starts, row_segments(columns), strict=True):
            buffer.store(row_start + first_column, segment)


def row_segments(columns: Sequence[Value]) -> list[Value]:
    """Turn n columns, each with a lane for each row, into one vector of n lanes for each row."""
    width = len(columns)
    # Row r ends up in vector r % width, as its segment number r // width.
    segments = [split_vector(vector, width) for vector in _transpose_squares(columns)]
    rows = columns[0].lanes
    return [segments[row % width][row // width] for row in range(rows)]


def _segment_width(tile: Tile, buffer: Buffer) -> int:
    """How many of the buffer's numbers one segment holds."""
    return min(_SEGMENT_BYTES // buffer.dtype.itemsize, tile.lanes)


def _transpose_squares(vectors: Sequence[Value]) -> list[Value]:
    """See n vectors as a matrix [n, lanes], and transpose each of its n × n squares.

    One round interleaves each vector of the first half with its partner in the second half, as in
    a riffle of cards. After log₂ n rounds, every square is transposed.
    """
    size = len(vectors)
    half = size // 2
    lanes = vectors[0].lanes
    # These pick the first or the second half of each square's lanes, from two vectors in turn.
    low_lanes: list[int] = []
    for square_start in range(0, lanes, size):
        for i in range(half):
            low_lanes += [square_start + i, lanes + square_start + i]
    high_lanes = [lane + half for lane in low_lanes]

    rounds = size.bit_length() - 1
    for _ in range(rounds):
        interleaved = []
        for first, second in zip(vectors[:half], vectors[half:], strict=True):
            interleaved.append(shuffle(first, second, low_lanes))
            interleaved.append(shuffle(first, second, high_lanes))
        vectors = interleaved
    return list(vectors)
