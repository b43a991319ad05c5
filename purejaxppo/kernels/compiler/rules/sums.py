"""Sums over the rows, such as a weight's gradient. Each thread adds up those of its own tiles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from purejaxppo.kernels.compiler.cpu.arrays import Array, Shape, Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Index
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.tile import Sum, Tile
from purejaxppo.kernels.compiler.cpu.transposition import row_segments
from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT, INT64, Value, shuffle, where
from purejaxppo.kernels.compiler.rules import products, reductions, sparsity
from purejaxppo.kernels.compiler.rules.products import Factor, Product

_THIN = 8  # a product with a side this short isn't worth transposing
_SMALL = 1024  # nor is one with so few results, if each has many terms
_WAITING_ROWS = 64
_SEGMENT = 4


def sum_of_rows(tile: Tile, x: Array) -> Sum:
    totals, result = _totals_by_lane(tile, x.shape, lambda array: array)
    x = tile.for_loops(_without_repeats(tile, x))
    for index in tile.code.indices(x.shape):
        totals.write(index, totals.read(index) + x.read(index))
    return result


def product_of_rows(tile: Tile, product: Product) -> Sum:
    sizes = [math.prod(product.own_shape(side)) for side in (product.left, product.right)]
    is_small = math.prod(sizes) <= _SMALL and math.prod(product.terms) >= _THIN
    left, right = (tile.computed(_without_repeats(tile, x)) for x in (product.left, product.right))
    if sparsity.is_sparse(tile, product.right) and not right.in_registers:
        tile.made_of_bytes.add(right.storage)
    product = replace(product, left=left, right=right)
    if min(sizes) > _THIN and not is_small:
        return _TransposedProduct(tile, product).result
    totals, result = _totals_by_lane(tile, product.shape, lambda x: x.transpose(product.order))
    products.evaluate(tile, product, adding_to=totals)
    return result


def _without_repeats(tile: Tile, x: Array) -> Array:
    """Zeros in the lanes whose row another lane or tile has counted."""
    if tile.rows % tile.lanes == 0:
        return x
    is_repeat = tile.filled((), tile.is_repeat)
    return tile.map(lambda flag, x: where(flag, 0, x), [is_repeat, x], x.shape, FLOAT)


def _totals_by_lane(tile: Tile, shape: Shape, unpack: Callable[[Any], Any]) -> tuple[Strided, Sum]:
    """Each lane keeps totals of its own, and the lanes are added up at the very end."""
    code, size = tile.code, math.prod(shape)
    by_lane = tile.new_buffer(FLOAT, size * tile.lanes, is_lasting=True)
    result = Buffer(code, FLOAT, size)

    def add_lanes() -> None:
        for i in code.loop(size):
            total = by_lane.load(i * tile.lanes, tile.lanes)
            while half := total.lanes // 2:
                low, high = range(half), range(half, total.lanes)
                total = shuffle(total, total, low) + shuffle(total, total, high)
            result.store(i, total)

    tile.before_all_tiles.append(lambda: _clear(tile, by_lane, tile.lanes))
    tile.after_all_tiles.append(add_lanes)
    totals = Strided(shape, FLOAT, by_lane, row_major(shape, tile.lanes), lanes=tile.lanes)
    return totals, Sum(result, lambda flat: unpack(flat.reshape(shape)))


def _clear(tile: Tile, buffer: Buffer, lanes: int) -> None:
    for start in tile.code.loop(buffer.size, step=lanes):
        buffer.store(start, tile.code.constant(0, FLOAT, lanes))


class _TransposedProduct:
    """Σ over rows of left[i] · right[j], with vectors that run along i, and not along the rows.

    Rows wait in two buffers until there are enough of them, so that the totals are seldom read.
    """

    def __init__(self, tile: Tile, product: Product) -> None:
        self._tile, code = tile, tile.code
        batch, terms = math.prod(product.batch), math.prod(product.terms)
        left, right = (tile.in_memory(x) for x in (product.left, product.right))
        self._columns, self._features = left.size // batch // terms, right.size // batch // terms
        left = tile.reshape(left, (batch, self._columns, terms))
        right = tile.reshape(right, (batch, self._features, terms))

        floats = tile.processor.floats
        self._width = min(max(2 * floats, 16), -(-self._columns // floats) * floats)
        self._batch, self._panels = batch, -(-self._columns // self._width)
        padded = self._panels * self._width
        self._totals = Buffer(code, FLOAT, batch * self._features * padded)
        tile.before_all_tiles.append(lambda: _clear(tile, self._totals, self._width))

        def unpack(flat: Any) -> Any:
            by_feature = flat.reshape(batch, self._features, padded)[..., : self._columns]
            return by_feature.mT.reshape(product.shape).transpose(product.order)

        self.result = Sum(self._totals, unpack)
        is_sparse = batch == terms == 1 and sparsity.is_sparse(tile, right)
        self._depth = tile.lanes if is_sparse else _WAITING_ROWS
        self._left = tile.new_buffer(FLOAT, batch * padded * self._depth, is_lasting=not is_sparse)
        if is_sparse:
            self._add_sparse(left.at(0), right)
        else:
            self._add_dense(left, right)

    def _add_dense(self, left: Strided, right: Strided) -> None:
        tile, code, depth = self._tile, self._tile.code, self._depth
        waiting = tile.new_buffer(INT64, 1, is_lasting=True)
        shape = self._batch, self._features
        buffer = tile.new_buffer(FLOAT, math.prod(shape) * depth, is_lasting=True)
        kept = Strided(shape, FLOAT, buffer, row_major(shape, depth))

        def add_waiting_rows() -> None:
            for batch in code.loop(self._batch):
                self._multiply(batch, kept.at(batch), self._features, None, waiting.load(0, 0))
            waiting.store(0, code.index(0))

        tile.before_all_tiles.append(lambda: waiting.store(0, code.index(0)))
        tile.after_all_tiles.append(add_waiting_rows)
        for term in code.loop(left.shape[2]):
            count = waiting.load(0, 0)
            for batch in code.loop(self._batch):
                self._transpose(left.at(batch), term, batch, count)
                for j in code.loop(self._features):
                    buffer.store(kept.place([batch, j]) + count, right.read([batch, j, term]))
            waiting.store(0, count + tile.lanes)
            with code.when((count + tile.lanes).equals(depth)):
                add_waiting_rows()

    def _add_sparse(self, left: Strided, right: Strided) -> None:
        tile = self._tile
        self._transpose(left, 0, 0, 0)
        flags = tile.map(sparsity.is_nonfinite, [left], left.shape, BOOL)
        needs_all = reductions.any_row(tile, None, flags).read(()).lane(0)
        features, count = sparsity.nonzero_features(tile, right, needs_all)
        self._multiply(0, tile.reshape(right, (right.size,)), count, features, tile.lanes)

    def _transpose(self, left: Strided, term: Index, batch: Index, first_row: Index) -> None:
        """`_left` is [batch, panels, depth, width]. Columns past the last hold zeros."""
        tile, width = self._tile, self._width
        whole, zero = self._columns // width, tile.constant(0, FLOAT)

        def fill(panel: Index, columns: int) -> None:
            start = ((batch * self._panels + panel) * self._depth + first_row) * width
            for first in range(0, width, _SEGMENT):
                group = range(first, first + _SEGMENT)
                values = [left.read([panel * width + i, term]) if i < columns else zero for i in group]
                for row, segment in enumerate(row_segments(values)):
                    self._left.store(start + (row * width + first), segment)

        for panel in tile.code.loop(whole):
            fill(panel, width)
        if whole < self._panels:
            fill(whole, self._columns % width)

    def _multiply(
        self, batch: Index, right: Strided, count: Index, chosen: Buffer | None, rows: Index
    ) -> None:
        """The rows of a feature of `right` are side by side. `chosen` lists the features to take."""
        tile, width = self._tile, self._width

        def feature(j: Index) -> Index:
            return chosen.load(j, 0) if chosen else j

        def read_right(j: Index, term: Sequence[Index]) -> Value:
            return right.storage.load(right.place([feature(j)]) + term[0], 0).splat(width)

        def read_left(panel: Index, term: Sequence[Index]) -> Value:
            row = (batch * self._panels + panel) * self._depth + term[0]
            return self._left.load(row * width, width)

        def place(j: Index, panel: Index) -> Index:
            return ((batch * self._features + feature(j)) * self._panels + panel) * width

        products.multiply(
            tile,
            Factor(count, read_right, is_broadcast=True),
            Factor(self._panels, read_left, is_broadcast=False),
            terms=lambda: ([row] for row in tile.code.loop(rows)),
            start=lambda j, panel: self._totals.load(place(j, panel), width),
            finish=lambda j, panel, total: self._totals.store(place(j, panel), total),
            lanes=width,
        )
