"""A large product that is summed over the rows, such as the gradient of a layer's weights.

    totals[feature, column] = Σ over rows of right[row, feature] · left[row, column]

Elsewhere in a kernel, a vector's lanes are rows. Here that would need a vector of totals for each
weight, which is too much for the cache. So the left factor is transposed, and a vector's lanes are
neighbouring columns. The columns that one vector holds are called a panel.

A *row* is one sample. The *kernel*, the machine code that is written here, takes a *tile* of a few
rows at once. A *lane* is one position in a vector. For a layer, the features are its inputs, and
the columns are its outputs.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from purejaxppo.kernels.compiler.cpu.arrays import Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Index, chunk_start
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.tile import Tile, round_down_to_power_of_2
from purejaxppo.kernels.compiler.cpu.transposition import row_segments
from purejaxppo.kernels.compiler.cpu.values import FLOAT, INT32, INT64, Value, where
from purejaxppo.kernels.compiler.rules import sparsity
from purejaxppo.kernels.compiler.rules.products import Product
from purejaxppo.kernels.compiler.rules.register_blocks import Factor, Term, multiply

_BUFFERED_ROWS = 64
_FLOATS_PER_SEGMENT = 4


class _Panels(NamedTuple):
    """The transposed left factor, which `buffer` holds as [batch, panels, rows, width]."""

    buffer: Buffer
    panels: int
    rows: int
    width: int

    def offset_of(self, batch: Index, panel: Index, row: Index) -> Index:
        """Where in the buffer one row's vector of this panel starts."""
        return ((batch * self.panels + panel) * self.rows + row) * self.width


class TransposedProduct:
    """Writes the code that adds a tile's rows to `totals` [batch, features, columns].

    Call either `add_dense_rows` or `add_sparse_rows`, once. If the product also has terms within a
    row, as a convolution has, each term is added like a further row.
    """

    def __init__(self, tile: Tile, product: Product) -> None:
        self._tile = tile
        self._left = _as_batch_term_free(tile, product, product.left)
        self._right = _as_batch_term_free(tile, product, product.right)
        self._batches, self._terms, self._columns = self._left.shape
        self._features = self._right.shape[2]
        widest_panel = max(2 * tile.processor.floats, 16)
        self._panel_width = min(widest_panel, round_down_to_power_of_2(self._columns))
        self._panels = math.ceil(self._columns / self._panel_width)
        self.totals = Buffer(tile.code, FLOAT, self._batches * self._features * self._columns)
        tile.before_all_tiles.append(lambda: self.totals.clear(self._panel_width))

    def add_dense_rows(self) -> None:
        """Write the code that adds a tile's rows to the totals, without looking for zeros.

        It collects the rows of several tiles, so that the totals are loaded and stored less often.
        """
        tile = self._tile
        code = tile.code
        panels = self._new_panels(_BUFFERED_ROWS, is_persistent=True)
        row_count = tile.new_buffer(INT64, 1, is_persistent=True)
        # The right factor's buffer is [batch, features, rows]. This view shows one tile's rows.
        shape = (self._batches, self._features)
        storage = tile.new_buffer(FLOAT, math.prod(shape) * _BUFFERED_ROWS, is_persistent=True)
        right = Strided(shape, FLOAT, storage, row_major(shape, _BUFFERED_ROWS), lanes=tile.lanes)

        def flush() -> None:
            """Add the collected rows to the totals, and start collecting anew."""
            for batch in code.loop(self._batches):
                self._multiply(batch, panels, right.at(batch), rows=row_count.load(0, 0))
            row_count.store(0, code.index(0))

        tile.before_all_tiles.append(lambda: row_count.store(0, code.index(0)))
        tile.after_all_tiles.append(flush)
        right_by_term = self._right.transpose([1, 0, 2])
        for term in code.loop(self._terms):
            first_row = row_count.load(0, 0)
            for batch in code.loop(self._batches):
                self._transpose_into(panels, self._left.at(batch, term), batch, first_row)
            tile.copy(right_by_term.at(term), replace(right, offset=first_row))
            new_count = first_row + tile.lanes
            row_count.store(0, new_count)
            with code.when(new_count.equals(_BUFFERED_ROWS)):
                flush()

    def add_sparse_rows(self) -> None:
        """Multiply one tile at a time, and skip the features that are 0 in all its rows."""
        tile = self._tile
        panels = self._new_panels(tile.lanes, is_persistent=False)
        keep_all = sparsity.has_nonfinite(tile, self._left)
        for batch, term in tile.code.indices((self._batches, self._terms)):
            self._transpose_into(panels, self._left.at(batch, term), batch, first_row=0)
            right = self._right.at(batch, term)
            nonzero = sparsity.nonzero_features(tile, right, keep_all)
            self._multiply(batch, panels, right, rows=tile.lanes, only_features=nonzero)

    def _new_panels(self, rows: int, is_persistent: bool) -> _Panels:
        """Memory for `rows` rows of the left factor. If persistent, it lasts between tiles."""
        size = self._batches * self._panels * rows * self._panel_width
        buffer = self._tile.new_buffer(FLOAT, size, is_persistent)
        return _Panels(buffer, self._panels, rows, self._panel_width)

    def _transpose_into(
        self, panels: _Panels, left: Strided, batch: Index, first_row: Index
    ) -> None:
        """Store `left` [columns] in `panels`, with its lanes as the rows from `first_row` on."""
        tile = self._tile
        width = self._panel_width
        segment_width = min(_FLOATS_PER_SEGMENT, tile.lanes)
        for panel in tile.code.loop(self._panels):
            first_column = chunk_start(panel, self._columns, width)
            start = panels.offset_of(batch, panel, first_row)
            if tile.lanes == 1:
                panels.buffer.store(start, left.read([first_column], width))
                continue
            for column in range(0, width, segment_width):
                vectors = [left.read([first_column + column + i]) for i in range(segment_width)]
                for row, segment in enumerate(row_segments(vectors)):
                    panels.buffer.store(start + (row * width + column), segment)

    def _multiply(
        self,
        batch: Index,
        panels: _Panels,
        right: Strided,
        rows: Index,
        only_features: tuple[Buffer, Value] | None = None,
    ) -> None:
        """Add the products of the first `rows` rows to the totals.

        Args:
            panels: The transposed left factor.
            right: The right factor [features]. Each feature's rows are side by side in its buffer.
            only_features: What `sparsity.nonzero_features` returned. By default, all are taken.
        """
        code = self._tile.code
        width = self._panel_width
        feature_count = self._features if only_features is None else only_features[1]

        def feature(position: Index) -> Index:
            """The feature at this position among those that are multiplied."""
            return position if only_features is None else only_features[0].load(position, 0)

        def read_feature(position: Index, term: Term) -> Value:
            [row] = term
            return right.storage.load(right.offset_of([feature(position)]) + row, 0).splat(width)

        def read_panel(panel: Index, term: Term) -> Value:
            [row] = term
            return panels.buffer.load(panels.offset_of(batch, panel, row), width)

        def add_to_totals(position: Index, panel: Index, total: Value) -> None:
            first_column = chunk_start(panel, self._columns, width)
            if self._columns % width != 0:
                # The last panel overlaps the one before it. Those columns must not count twice.
                overlap = code.index(panel * width - first_column).astype(INT32).splat(width)
                total = where(code.lane_numbers(INT32, width) < overlap, 0, total)
            offset = (batch * self._features + feature(position)) * self._columns + first_column
            self.totals.store(offset, self.totals.load(offset, width) + total)

        def loop_over_rows() -> Iterator[Term]:
            for row in code.loop(rows):
                yield [row]

        multiply(
            self._tile,
            Factor(feature_count, read_feature, is_uniform=True),
            Factor(self._panels, read_panel, is_uniform=False),
            loop_over_terms=loop_over_rows,
            write_result=add_to_totals,
            zero=code.constant(0, FLOAT, width),
        )


def _as_batch_term_free(tile: Tile, product: Product, factor: Strided) -> Strided:
    """A factor in memory, with exactly three axes: [batch, terms, free]."""
    first_term_axis = len(factor.shape) - product.term_rank
    batch_axes = range(product.batch_rank)
    free_axes = range(product.batch_rank, first_term_axis)
    term_axes = range(first_term_axis, len(factor.shape))
    transposed = factor.transpose([*batch_axes, *term_axes, *free_axes])
    shape = (
        math.prod(product.batch_shape),
        math.prod(product.term_shape),
        math.prod(product.free_shape(factor)),
    )
    return tile.in_memory(tile.reshape(transposed, shape))
