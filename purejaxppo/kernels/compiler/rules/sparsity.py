"""Skipping the zeros of an input that is mostly zeros, such as the grid of a MinAtar game.

A product skips a feature that is 0 in every row of the tile. That changes no result, unless the
other factor holds an infinity or a NaN, since 0 times those is NaN. The kernel checks for that as
it runs, and then skips nothing.

The *kernel* is the machine code that is being written. It takes a *tile* of a few *rows*
(environments or samples) at once, with each in one *lane* of a vector. A *feature* is one element
of a row's input, and gives one *term* of the product's sum.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, Strided
from purejaxppo.kernels.compiler.cpu.code import Index, MutableValue
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT, INT64, Value, where
from purejaxppo.kernels.compiler.program import Operation
from purejaxppo.kernels.compiler.rules.reductions import any_element

# With fewer features than this, a product doesn't look for zeros.
_MIN_FEATURES = 64
# A stored sample of floats is taken to be dense if it is shorter than this.
_MIN_SAMPLE_SIZE = 256
_WEIGHTS_PER_VECTOR = 32


def may_be_sparse(operation: Operation, result: Array) -> bool:
    """A guess at whether the operation's result is mostly zeros. A wrong guess only costs time.

    It is true for floats that were booleans or bytes, and for a long sample read from a table.
    """
    if result.dtype != FLOAT:
        return False
    if operation.name == "convert_element_type":
        return operation.inputs[0].dtype.itemsize == 1
    reads_table = operation.name == "gather" and operation.inputs[0].row_axis is None
    return reads_table and math.prod(result.shape) >= _MIN_SAMPLE_SIZE


def is_sparse(tile: Tile, x: Strided) -> bool:
    """Whether `x` is a view of a buffer for which `may_be_sparse` was true."""
    return not x.in_registers and x.storage in tile.sparse_buffers


def nonzero_terms(
    tile: Tile, x: Strided, weights: Strided, term_shape: Sequence[int]
) -> Callable[[], Iterator[Sequence[Index]]] | None:
    """A function that writes a loop over the terms of `x @ weights` that can't be skipped.

    It is None unless `x` is a long, sparse vector, and `weights` is one matrix for all rows.
    """
    is_long_vector = list(term_shape) == [x.size] and x.size >= _MIN_FEATURES
    if not (is_sparse(tile, x) and is_long_vector and weights.is_uniform):
        return None
    # The weights are checked once for all tiles, so they must be one fixed stretch of memory.
    memory_order = np.argsort(weights.strides)[::-1].tolist()
    flat = weights.transpose(memory_order).try_reshape((weights.size,))
    if flat is None or flat.strides != (1,) or not isinstance(weights.offset, int):
        return None
    nonfinite_flag = tile.new_buffer(BOOL, 1, is_persistent=True)
    tile.before_all_tiles.append(lambda: nonfinite_flag.store(0, _has_nonfinite_weight(tile, flat)))
    features, count = nonzero_features(tile, x, keep_all=nonfinite_flag.load(0, 0))

    def loop_over_terms() -> Iterator[Sequence[Index]]:
        for i in tile.code.loop(count):
            yield [features.load(i, 0)]

    return loop_over_terms


def nonzero_features(tile: Tile, x: Strided, keep_all: Value) -> tuple[Buffer, Value]:
    """List the features of `x` that aren't 0 in every row of the tile.

    Args:
        keep_all: A scalar boolean. If it is true when the kernel runs, every feature is listed.

    Returns:
        A buffer that begins with the features' indices, and how many there are.
    """
    code = tile.code
    x = tile.reshape(x, (x.size,))

    def list_nonzero() -> tuple[Buffer, Value]:
        indices = tile.new_buffer(INT64, x.size)
        count = MutableValue(code.index(0))
        for i in code.loop(x.size):
            # Every index is stored, but the count only moves past those of nonzero features. The
            # others are overwritten, which is faster than a branch.
            indices.store(count.get(), code.index(i))
            count.set(count.get() + x.read([i]).differs(0).any().astype(INT64))
        return indices, count.get()

    # Several products may read the same array, and they share one list.
    nonzero, nonzero_count = code.once((x.storage, str(x.offset), x.strides, x.size), list_nonzero)
    features = tile.new_buffer(INT64, x.size)
    count = where(keep_all, x.size, nonzero_count)
    for i in code.loop(count):
        features.store(i, where(keep_all, code.index(i), nonzero.load(i, 0)))
    return features, count


def has_nonfinite(tile: Tile, x: Strided) -> Value:
    """A scalar that says whether `x` holds an infinity or a NaN in any row of the tile."""
    return any_element(tile, tile.map(_is_nonfinite, [x], x.shape, BOOL))


def _has_nonfinite_weight(tile: Tile, weights: Strided) -> Value:
    """As `has_nonfinite`, for flat weights. The lanes take neighbouring weights, and not rows."""
    found = MutableValue(tile.code.constant(False, BOOL, _WEIGHTS_PER_VECTOR))
    for start in tile.code.chunks(weights.size, _WEIGHTS_PER_VECTOR):
        numbers = weights.storage.load(start + weights.offset, _WEIGHTS_PER_VECTOR)
        found.set(found.get() | _is_nonfinite(numbers))
    return found.get().any()


def _is_nonfinite(x: Value) -> Value:
    """Whether `x` is an infinity or a NaN. Only for a finite number is x − x equal to 0."""
    return (x - x).differs(0)
