"""Sums over the rows, such as a weight's gradient. Each thread adds up those of its own tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from operator import add

from purejaxppo.kernels.compiler.cpu.arrays import Array, Shape, Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Index, start_of_run
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.tile import Sum, Tile
from purejaxppo.kernels.compiler.cpu.transposition import row_segments
from purejaxppo.kernels.compiler.cpu.values import FLOAT, INT32, INT64, Value, folded, where
from purejaxppo.kernels.compiler.rules import products, sparsity
from purejaxppo.kernels.compiler.rules.products import Product
from purejaxppo.kernels.compiler.rules.register_blocks import Factor, multiply

_THIN = 8  # a product with a side this short isn't worth transposing
_FEWEST_FEATURES = 3
_FEWEST_SPARSE = 32
_SMALL = 1024  # nor is one with so few results, if each has many terms
_WAITING_ROWS = 64
_SEGMENT = 4


def sum_of_rows(tile: Tile, x: Array) -> Sum:
    totals, buffer = _totals_by_lane(tile, x.shape)
    x = tile.for_loops(_without_repeats(tile, x))
    for index in tile.code.indices(x.shape):
        totals.write(index, totals.read(index) + folded(x.read(index), totals.lanes, add))
    return Sum(buffer, x.shape, range(len(x.shape)))


def product_of_rows(tile: Tile, product: Product) -> Sum:
    """It is stored as [batch, right, left], which is how a dense layer has its weights."""
    if sparsity.is_sparse(tile, product.left):
        product = product.swapped()
    left, right = (tile.computed(_without_repeats(tile, x)) for x in (product.left, product.right))
    is_sparse = sparsity.is_sparse(tile, product.right) and tile.lanes > 1
    product = replace(product, left=left, right=right)
    stored = product.swapped()
    columns, features = (math.prod(product.own_shape(x)) for x in (left, right))
    is_small = columns * features <= _SMALL and math.prod(product.terms) >= _THIN and tile.lanes > 1
    if columns > _THIN and features >= _FEWEST_FEATURES and (is_sparse or not is_small):
        buffer = _TransposedProduct(tile, product, is_sparse and features >= _FEWEST_SPARSE).totals
    else:
        totals, buffer = _totals_by_lane(tile, stored.shape)
        products.evaluate(tile, stored, add_to=totals)
    return Sum(buffer, stored.shape, stored.order)


def _without_repeats(tile: Tile, x: Array) -> Array:
    """Zeros in the lanes whose row another lane or tile has counted."""
    if tile.rows % tile.lanes == 0:
        return x
    is_repeat = tile.filled((), tile.is_repeat)
    return tile.map(lambda flag, x: where(flag, 0, x), [is_repeat, x], x.shape, FLOAT)


def _totals_by_lane(tile: Tile, shape: Shape) -> tuple[Strided, Buffer]:
    """A vector of totals for each result, whose lanes are added up at the very end."""
    code, size, lanes = tile.code, math.prod(shape), min(tile.lanes, tile.processor.floats)
    by_lane, result = (
        tile.new_buffer(FLOAT, size * lanes, is_lasting=True),
        Buffer(code, FLOAT, size),
    )

    def add_lanes() -> None:
        for i in code.loop(size):
            result.store(i, folded(by_lane.load(i * lanes, lanes), 1, add))

    tile.before_all_tiles.append(lambda: _clear(tile, by_lane, lanes))
    tile.after_all_tiles.append(add_lanes)
    return Strided(shape, FLOAT, by_lane, row_major(shape, lanes), lanes=lanes), result


def _clear(tile: Tile, buffer: Buffer, lanes: int) -> None:
    for start in tile.code.runs(buffer.size, lanes):
        buffer.store(start, tile.code.constant(0, FLOAT, lanes))


def _by_term(tile: Tile, product: Product, x: Strided, shape: Shape) -> Strided:
    """A factor as [batch, terms, its own elements]."""
    rank, first_term = product.batch_rank, len(x.shape) - product.term_rank
    axes = [*range(rank), *range(first_term, len(x.shape)), *range(rank, first_term)]
    return tile.in_memory(tile.reshape(x.transposed(axes), shape))


class _TransposedProduct:
    """Σ over rows of right[feature] · left[column], with vectors that run along the columns.

    Rows wait in two buffers until there are enough of them, so that the totals are seldom read.
    """

    def __init__(self, tile: Tile, product: Product, is_sparse: bool) -> None:
        batch, terms = math.prod(product.batch), math.prod(product.terms)
        columns, features = (math.prod(product.own_shape(x)) for x in (product.left, product.right))
        left = _by_term(tile, product, product.left, (batch, terms, columns))
        right = _by_term(tile, product, product.right, (batch, terms, features))
        self._tile, self._columns, self._features = tile, columns, features
        self._width = min(max(2 * tile.processor.floats, 16), 1 << (columns.bit_length() - 1))
        self._panels = math.ceil(columns / self._width)
        self.totals = Buffer(tile.code, FLOAT, batch * features * columns)
        tile.before_all_tiles.append(lambda: _clear(tile, self.totals, self._width))

        self._depth = tile.lanes if is_sparse else _WAITING_ROWS
        size = batch * self._panels * self._depth * self._width
        self._left = tile.new_buffer(FLOAT, size, is_lasting=not is_sparse)
        if is_sparse:
            self._add_sparse(left, right)
        else:
            self._add_dense(left, right)

    def _add_dense(self, left: Strided, right: Strided) -> None:
        tile, code, (batches, terms, features) = self._tile, self._tile.code, right.shape
        waiting = tile.new_buffer(INT64, 1, is_lasting=True)
        buffer = tile.new_buffer(FLOAT, batches * features * self._depth, is_lasting=True)
        shape = batches, features
        kept = Strided(shape, FLOAT, buffer, row_major(shape, self._depth), lanes=tile.lanes)

        def add_waiting_rows() -> None:
            for batch in code.loop(batches):
                self._multiply(batch, kept.at(batch), features, None, waiting.load(0, 0))
            waiting.store(0, code.index(0))

        tile.before_all_tiles.append(lambda: waiting.store(0, code.index(0)))
        tile.after_all_tiles.append(add_waiting_rows)
        for term in code.loop(terms):
            count = waiting.load(0, 0)
            for batch in code.loop(batches):
                self._transpose(left.at(batch, term), batch, count)
            tile.copy(right.transposed([1, 0, 2]).at(term), replace(kept, offset=count))
            waiting.store(0, count + tile.lanes)
            with code.when((count + tile.lanes).equals(self._depth)):
                add_waiting_rows()

    def _add_sparse(self, left: Strided, right: Strided) -> None:
        tile = self._tile
        needs_all = sparsity.has_nonfinite(tile, left)
        for batch, term in tile.code.indices(right.shape[:2]):
            self._transpose(left.at(batch, term), batch, 0)
            features, count = sparsity.nonzero_features(tile, right.at(batch, term), needs_all)
            self._multiply(batch, right.at(batch, term), count, features, tile.lanes)

    def _transpose(self, left: Strided, batch: Index, first_row: Index) -> None:
        """Into `_left`, which is [batch, panels, depth, width]."""
        tile, width = self._tile, self._width
        group = min(_SEGMENT, tile.lanes)
        for panel in tile.code.loop(self._panels):
            first = start_of_run(panel, self._columns, width)
            start = ((batch * self._panels + panel) * self._depth + first_row) * width
            if tile.lanes == 1:
                self._left.store(start, left.read([first], width))
                continue
            for i in range(0, width, group):
                columns = [left.read([first + i + j]) for j in range(group)]
                for row, segment in enumerate(row_segments(columns)):
                    self._left.store(start + (row * width + i), segment)

    def _multiply(
        self, batch: Index, right: Strided, count: Index, chosen: Buffer | None, rows: Index
    ) -> None:
        """The rows of a feature of `right` are side by side. `chosen` lists those to take."""
        code, width = self._tile.code, self._width

        def feature(j: Index) -> Index:
            return chosen.load(j, 0) if chosen else j

        def read_right(j: Index, term: Sequence[Index]) -> Value:
            return right.storage.load(right.place([feature(j)]) + term[0], 0).splat(width)

        def read_left(panel: Index, term: Sequence[Index]) -> Value:
            row = (batch * self._panels + panel) * self._depth + term[0]
            return self._left.load(row * width, width)

        def finish(j: Index, panel: Index, total: Value) -> None:
            first = start_of_run(panel, self._columns, width)
            if self._columns % width:  # the last panel repeats some columns of the one before it
                repeats = code.index(panel * width - first).to(INT32).splat(width)
                total = where(code.lane_numbers(INT32, width) < repeats, 0, total)
            place = (batch * self._features + feature(j)) * self._columns + first
            self.totals.store(place, self.totals.load(place, width) + total)

        multiply(
            self._tile,
            Factor(count, read_right, is_broadcast=True),
            Factor(self._panels, read_left, is_broadcast=False),
            terms=lambda: ([row] for row in code.loop(rows)),
            finish=finish,
            zero=code.constant(0, FLOAT, width),
        )
