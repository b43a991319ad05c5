"""Skipping the zeros in a grid, such as a MinAtar game's observation.

A feature is skipped where it is 0 in every row of the tile. That changes no result while the other
factor is finite, which is checked as the kernel runs.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, Strided
from purejaxppo.kernels.compiler.cpu.code import Cell, Index
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT, INT64, Value, where
from purejaxppo.kernels.compiler.program import Operation
from purejaxppo.kernels.compiler.rules.reductions import any_element

_FEWEST_FEATURES = 64
_FEWEST_FLOATS = 256
_WEIGHTS_AT_ONCE = 32


def may_give_zeros(operation: Operation, result: Array) -> bool:
    """Flags and bytes may be mostly zeros, and so may a long sample, as it was stored."""
    if result.dtype != FLOAT:
        return False
    if operation.name == "convert_element_type":
        return operation.inputs[0].dtype.itemsize == 1
    is_of_data = operation.name == "gather" and not operation.inputs[0].row_axis
    return is_of_data and math.prod(result.shape) >= _FEWEST_FLOATS


def is_sparse(tile: Tile, x: Strided) -> bool:
    return not x.in_registers and x.storage in tile.maybe_sparse


def nonzero_terms(
    tile: Tile, x: Strided, weights: Strided, terms: Sequence[int]
) -> Callable[[], Iterator[Sequence[Index]]] | None:
    """A loop over the terms of `x @ weights` that count, if there are any to skip."""
    is_long_vector = list(terms) == [x.size] and x.size >= _FEWEST_FEATURES
    if not (is_sparse(tile, x) and is_long_vector and weights.is_shared):
        return None
    compact = weights.transposed(np.argsort(weights.strides)[::-1].tolist()).reshaped(
        (weights.size,)
    )
    if not compact or compact.strides != (1,) or not isinstance(weights.offset, int):
        return None
    verdict = tile.new_buffer(BOOL, 1, is_lasting=True)
    tile.before_all_tiles.append(lambda: verdict.store(0, _has_nonfinite_weight(tile, compact)))
    features, count = nonzero_features(tile, x, verdict.load(0, 0))

    def loop() -> Iterator[Sequence[Index]]:
        for i in tile.code.loop(count):
            yield [features.load(i, 0)]

    return loop


def nonzero_features(tile: Tile, x: Strided, needs_all: Value) -> tuple[Buffer, Value]:
    """The indices of the features that can't be skipped, and how many there are."""
    code = tile.code

    def find() -> tuple[Buffer, Value]:
        features, count = tile.new_buffer(INT64, x.size), Cell(code.index(0))
        for i in code.loop(x.size):
            # Each is written, and overwritten if it doesn't count. A branch would cost more.
            features.store(count.get(), code.index(i))
            count.set(count.get() + x.read([i]).differs(0).any().to(INT64))
        return features, count.get()

    x = tile.reshape(x, (x.size,))
    features, count = code.once((x.storage, str(x.offset), x.strides, x.size), find)
    chosen = tile.new_buffer(INT64, x.size)
    count = where(needs_all, x.size, count)
    for i in code.loop(count):
        chosen.store(i, where(needs_all, code.index(i), features.load(i, 0)))
    return chosen, count


def has_nonfinite(tile: Tile, x: Strided) -> Value:
    flags = tile.map(lambda number: (number - number).differs(0), [x], x.shape, BOOL)
    return any_element(tile, flags)


def _has_nonfinite_weight(tile: Tile, weights: Strided) -> Value:
    """The lanes take neighbouring weights, in place of rows."""
    found = Cell(tile.code.constant(False, BOOL, _WEIGHTS_AT_ONCE))
    for start in tile.code.runs(weights.size, _WEIGHTS_AT_ONCE):
        numbers = weights.storage.load(start + weights.offset, _WEIGHTS_AT_ONCE)
        found.set(found.get() | (numbers - numbers).differs(0))
    return found.get().any()
