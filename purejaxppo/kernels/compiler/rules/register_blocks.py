"""The inner loops of every product, in which a block of results stays in registers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from purejaxppo.kernels.compiler.cpu.code import Cell, Index
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value

Term = Sequence[Index]

_USUAL_COUNT = 48  # of features, where only the running kernel knows it


class Factor(NamedTuple):
    """One side of a product: `read(i, term)` for each i below `length`."""

    length: Index
    read: Callable[[Index, Term], Value]
    is_broadcast: bool  # it is one number for all lanes, and so takes one register


def multiply(
    tile: Tile,
    left: Factor,
    right: Factor,
    terms: Callable[[], Iterator[Term]],
    finish: Callable[[Index, Index, Value], None],
    zero: Value,
) -> None:
    """`finish(i, j, zero + Σ left(i, term) · right(j, term))` for each i and j.

    A block of results stays in registers through all terms, so that each load serves several.
    """
    height, width = _block_shape(tile, left, right, zero.lanes)
    for js in _blocks(tile, right.length, width):
        for rows in _blocks(tile, left.length, height):
            totals = [[Cell(zero) for _ in js] for _ in rows]
            for term in terms():
                # The shorter side waits in registers, while the longer one passes by.
                if len(rows) <= len(js):
                    waiting = [left.read(i, term) for i in rows]
                    for j, column in zip(js, zip(*totals, strict=True), strict=True):
                        _add_products(column, waiting, right.read(j, term))
                else:
                    waiting = [right.read(j, term) for j in js]
                    for i, row in zip(rows, totals, strict=True):
                        _add_products(row, waiting, left.read(i, term))
            for i, row in zip(rows, totals, strict=True):
                for j, total in zip(js, row, strict=True):
                    finish(i, j, total.get())


def _add_products(totals: Sequence[Cell], factors: Sequence[Value], other: Value) -> None:
    for total, factor in zip(totals, factors, strict=True):
        total.set(total.get() + factor * other)


def _block_shape(tile: Tile, left: Factor, right: Factor, lanes: int) -> tuple[int, int]:
    """The quickest of those that fit in the registers."""
    each = max(lanes // tile.processor.floats, 1)
    loads = [1 if side.is_broadcast else each for side in (left, right)]

    def cycles(height: int, width: int) -> float:
        """A core does two multiplications and two loads a cycle, and a sum waits four cycles."""
        loading = height * loads[0] + width * loads[1]
        return max(height * width * each / 2, loading / 2, 4) + loading / 8

    def blocks(count: Index, size: int) -> list[tuple[float, int]]:
        """How many there are of each size."""
        if isinstance(count, Value):
            return [(_USUAL_COUNT / size, size), ((size - 1) / 2, 1)]
        return [(count // size, size), (count % size > 0, count % size)]

    costs = {}
    for height, width in itertools.product(range(1, 13), repeat=2):
        waiting = height * loads[0] + loads[1] if height <= width else width * loads[1] + loads[0]
        if height * width * each + waiting <= tile.processor.registers:
            pairs = itertools.product(blocks(left.length, height), blocks(right.length, width))
            costs[height, width] = sum(m * n * cycles(h, w) for (m, h), (n, w) in pairs)
    return min(costs, key=lambda shape: costs[shape])


def _blocks(tile: Tile, count: Index, size: int) -> Iterator[list[Index]]:
    """Runs of `size` indices below `count`, and then those that are left."""
    whole = count - count % size
    for first in tile.code.loop(whole, step=size):
        yield [first + i for i in range(size)]
    if isinstance(count, Value):
        yield from ([i] for i in tile.code.loop(count, start=whole))
    elif count % size:
        yield list(range(count - count % size, count))
