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
from purejaxppo.kernels.compiler.cpu.values import FLOAT, INT64, Value, folded, where
from purejaxppo.kernels.compiler.rules import products, sparsity
from purejaxppo.kernels.compiler.rules.products import Factor, Product

_THIN = 8  # a product with a side this short isn't worth transposing
_FEWEST_FEATURES = 3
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
    own_left, own_right = product.own_shape(product.left), product.own_shape(product.right)
    shape, rank = (*product.batch, *own_right, *own_left), product.batch_rank
    middle = rank + len(own_right)
    axes = [*range(rank), *range(middle, len(shape)), *range(rank, middle)]

    left, right = (tile.computed(_without_repeats(tile, x)) for x in (product.left, product.right))
    if sparsity.is_sparse(tile, product.right) and not right.in_registers:
        tile.made_of_bytes.add(right.storage)
    product = replace(product, left=left, right=right)
    columns, features = math.prod(own_left), math.prod(own_right)
    is_small = columns * features <= _SMALL and math.prod(product.terms) >= _THIN and tile.lanes > 1
    if columns > _THIN and features >= _FEWEST_FEATURES and not is_small:
        buffer = _TransposedProduct(tile, product).totals
    else:
        totals, buffer = _totals_by_lane(tile, shape)
        products.evaluate(tile, product, add_to=totals.transposed(axes))
    return Sum(buffer, shape, [axes[i] for i in product.order])


def _without_repeats(tile: Tile, x: Array) -> Array:
    """Zeros in the lanes whose row another lane or tile has counted."""
    if tile.rows % tile.lanes == 0:
        return x
    is_repeat = tile.filled((), tile.is_repeat)
    return tile.map(lambda flag, x: where(flag, 0, x), [is_repeat, x], x.shape, FLOAT)


def _totals_by_lane(tile: Tile, shape: Shape) -> tuple[Strided, Buffer]:
    """A vector of totals for each result, whose lanes are added up at the very end."""
    code, size, lanes = tile.code, math.prod(shape), min(tile.lanes, tile.processor.floats)
    by_lane, result = tile.new_buffer(FLOAT, size * lanes, is_lasting=True), Buffer(code, FLOAT, size)

    def add_lanes() -> None:
        for i in code.loop(size):
            result.store(i, folded(by_lane.load(i * lanes, lanes), 1, add))

    tile.before_all_tiles.append(lambda: _clear(tile, by_lane, lanes))
    tile.after_all_tiles.append(add_lanes)
    return Strided(shape, FLOAT, by_lane, row_major(shape, lanes), lanes=lanes), result


def _clear(tile: Tile, buffer: Buffer, lanes: int) -> None:
    for start in tile.code.runs(buffer.size, lanes):
        buffer.store(start, tile.code.constant(0, FLOAT, lanes))


class _TransposedProduct:
    """Σ over rows of right[feature] · left[column], with vectors that run along the columns.

    Rows wait in two buffers until there are enough of them, so that the totals are seldom read.
    """

    def __init__(self, tile: Tile, product: Product) -> None:
        batch, terms = math.prod(product.batch), math.prod(product.terms)
        columns, features = (math.prod(product.own_shape(x)) for x in (product.left, product.right))
        left = tile.reshape(tile.in_memory(product.left), (batch, columns, terms))
        right = tile.reshape(tile.in_memory(product.right), (batch, features, terms))
        self._tile, self._columns, self._features = tile, columns, features
        self._width = min(max(2 * tile.processor.floats, 16), 1 << (columns.bit_length() - 1))
        self._panels = math.ceil(columns / self._width)
        self.totals = Buffer(tile.code, FLOAT, batch * features * columns)
        tile.before_all_tiles.append(lambda: _clear(tile, self.totals, self._width))

        is_sparse = batch == terms == 1 and sparsity.is_sparse(tile, right) and right.lanes > 0
        self._depth = tile.lanes if is_sparse else _WAITING_ROWS
        size = batch * self._panels * self._depth * self._width
        self._left = tile.new_buffer(FLOAT, size, is_lasting=not is_sparse)
        if is_sparse:
            self._add_sparse(left.at(0), right)
        else:
            self._add_dense(left, right)

    def _add_dense(self, left: Strided, right: Strided) -> None:
        tile, code, (batches, features, terms) = self._tile, self._tile.code, right.shape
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
                self._transpose(left.at(batch).transposed([1, 0]).at(term), batch, count)
            tile.copy(right.transposed([2, 0, 1]).at(term), replace(kept, offset=count))
            waiting.store(0, count + tile.lanes)
            with code.when((count + tile.lanes).equals(self._depth)):
                add_waiting_rows()

    def _add_sparse(self, left: Strided, right: Strided) -> None:
        tile = self._tile
        self._transpose(tile.reshape(left, (left.size,)), 0, 0)
        features, count = sparsity.nonzero_features(tile, right, sparsity.has_nonfinite(tile, left))
        self._multiply(0, tile.reshape(right, (right.size,)), count, features, tile.lanes)

    def _transpose(self, left: Strided, batch: Index, first_row: Index) -> None:
        """Into `_left`, which is [batch, panels, depth, width].

        A last, short panel reaches back into the one before it, and holds zeros there.
        """
        tile, width, columns = self._tile, self._width, self._columns
        group, zero = min(_SEGMENT, tile.lanes), tile.constant(0, FLOAT)

        def fill(panel: Index, first: Index, repeats: int) -> None:
            start = ((batch * self._panels + panel) * self._depth + first_row) * width
            if tile.lanes == 1 and not repeats:
                self._left.store(start, left.read([first], width))
                return
            values = [zero if i < repeats else left.read([first + i]) for i in range(width)]
            for i in range(0, width, group):
                for row, segment in enumerate(row_segments(values[i : i + group])):
                    self._left.store(start + (row * width + i), segment)

        for panel in tile.code.loop(columns // width):
            fill(panel, panel * width, 0)
        if columns % width:
            fill(columns // width, columns - width, -columns % width)

    def _multiply(
        self, batch: Index, right: Strided, count: Index, chosen: Buffer | None, rows: Index
    ) -> None:
        """The rows of a feature of `right` are side by side. `chosen` lists the features to take."""
        code, width = self._tile.code, self._width

        def feature(j: Index) -> Index:
            return chosen.load(j, 0) if chosen else j

        def read_right(j: Index, term: Sequence[Index]) -> Value:
            return right.storage.load(right.place([feature(j)]) + term[0], 0).splat(width)

        def read_left(panel: Index, term: Sequence[Index]) -> Value:
            row = (batch * self._panels + panel) * self._depth + term[0]
            return self._left.load(row * width, width)

        def finish(j: Index, panel: Index, total: Value) -> None:
            row = (batch * self._features + feature(j)) * self._columns
            place = row + start_of_run(panel, self._columns, width)
            self.totals.store(place, self.totals.load(place, width) + total)

        products.multiply(
            self._tile,
            Factor(count, read_right, is_broadcast=True),
            Factor(self._panels, read_left, is_broadcast=False),
            terms=lambda: ([row] for row in code.loop(rows)),
            finish=finish,
            zero=code.constant(0, FLOAT, width),
        )
