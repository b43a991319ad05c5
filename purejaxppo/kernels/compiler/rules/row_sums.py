"""Sums over the rows, such as a loss or a weight's gradient.

These are the only operations that may combine different rows. Each task adds up the rows of its
own tiles, and `call.py` adds the tasks' sums together after the kernel.

A *row* is one environment or sample. The *kernel*, the machine code that is written here, takes a
*tile* of a few rows at once, with each in one *lane* of a vector. A *task* is a range of tiles that
one thread runs. An array is *sparse* if it is probably mostly zeros.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from purejaxppo.kernels.compiler.cpu.arrays import Array, Shape, Strided, row_major
from purejaxppo.kernels.compiler.cpu.memory import Buffer
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import FLOAT, Value, reduce_lanes, where
from purejaxppo.kernels.compiler.rules import products, sparsity
from purejaxppo.kernels.compiler.rules.products import Product
from purejaxppo.kernels.compiler.rules.transposed_product import TransposedProduct

# A product is only worth transposing if its result has this many columns and features.
_MIN_COLUMNS = 9
_MIN_FEATURES = 3
# Nor is a dense product worth it if it has few results, each with many terms, as a convolution has.
_FEW_RESULTS = 1024
_MANY_TERMS = 8
# With fewer features than this, a transposed product doesn't look for zeros.
_MIN_SPARSE_FEATURES = 32


@dataclass
class RowSum:
    """One task's share of a sum over the rows.

    Attributes:
        buffer: The kernel's result that holds it.
        shape: The shape in which it is stored.
        permutation: The transposition that turns that into what JAX expects.
    """

    buffer: Buffer
    shape: Shape
    permutation: Sequence[int]


def sum_over_rows(tile: Tile, x: Array) -> RowSum:
    """Add each row's `x` to the sum."""
    totals, buffer = _lane_totals(tile, x.shape)
    x = tile.indexable(_mask_duplicate_rows(tile, x))
    for index in tile.code.indices(x.shape):
        total = totals.read(index)
        total += reduce_lanes(x.read(index), totals.lanes, operator.add)
        totals.write(index, total)
    return RowSum(buffer, x.shape, permutation=range(len(x.shape)))


def sum_product_over_rows(tile: Tile, product: Product) -> RowSum:
    """Add each row's product to the sum.

    The usual case is the gradient of a dense layer's weights. The right factor is then the layer's
    input, which has `features`. The left factor is its output's gradient, which has `columns`. The
    sum is stored as [batch, features, columns], which is how the layer stores its weights.
    """
    # Zeros can only be skipped in the right factor.
    if sparsity.is_sparse(tile, product.left):
        product = product.swapped()
    left = tile.materialise(_mask_duplicate_rows(tile, product.left))
    right = tile.materialise(_mask_duplicate_rows(tile, product.right))
    is_sparse = sparsity.is_sparse(tile, product.right) and tile.lanes > 1
    product = replace(product, left=left, right=right)

    as_stored = product.swapped()
    if _should_transpose(tile, product, is_sparse):
        features = math.prod(product.free_shape(right))
        transposed = TransposedProduct(tile, product)
        if is_sparse and features >= _MIN_SPARSE_FEATURES:
            transposed.add_sparse_rows()
        else:
            transposed.add_dense_rows()
        buffer = transposed.totals
    else:
        totals, buffer = _lane_totals(tile, as_stored.shape)
        products.evaluate(tile, as_stored, add_to=totals)
    return RowSum(buffer, as_stored.shape, as_stored.permutation)


def _should_transpose(tile: Tile, product: Product, is_sparse: bool) -> bool:
    """Whether a `TransposedProduct` is faster than keeping a total for each lane."""
    columns = math.prod(product.free_shape(product.left))
    features = math.prod(product.free_shape(product.right))
    if columns < _MIN_COLUMNS or features < _MIN_FEATURES:
        return False
    if is_sparse or tile.lanes == 1:
        return True
    return columns * features > _FEW_RESULTS or math.prod(product.term_shape) < _MANY_TERMS


def _mask_duplicate_rows(tile: Tile, x: Array) -> Array:
    """`x`, with zeros in the lanes whose row another lane or another tile has already counted."""
    if tile.rows % tile.lanes == 0:
        return x

    def mask(is_duplicate: Value, element: Value) -> Value:
        return where(is_duplicate, 0, element)

    return tile.map(mask, [tile.full((), tile.is_duplicate), x], x.shape, FLOAT)


def _lane_totals(tile: Tile, shape: Shape) -> tuple[Strided, Buffer]:
    """Totals that each lane adds its own rows to. Adding across lanes is slow, so it is done once.

    Returns:
        The totals, which start at 0, and the buffer that gets their sums after the last tile.
    """
    size = math.prod(shape)
    lanes = min(tile.lanes, tile.processor.floats)
    totals = tile.new_buffer(FLOAT, size * lanes, is_persistent=True)
    result = Buffer(tile.code, FLOAT, size)

    def add_across_lanes() -> None:
        for i in tile.code.loop(size):
            result.store(i, reduce_lanes(totals.load(i * lanes, lanes), 1, operator.add))

    tile.before_all_tiles.append(lambda: totals.clear(lanes))
    tile.after_all_tiles.append(add_across_lanes)
    return Strided(shape, FLOAT, totals, row_major(shape, lanes), lanes=lanes), result
