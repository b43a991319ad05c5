"""Matrix products and convolutions. All of them are `multiply`, which fills the registers."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Cell, Index, start_of_run
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT, Value, folded, joined
from purejaxppo.kernels.compiler.program import DeclinedError, Variable
from purejaxppo.kernels.compiler.rules import sparsity
from purejaxppo.kernels.compiler.rules.moves import padded

Term = Sequence[Index]

_USUAL_COUNT = 48  # of features, where only the running kernel knows it


class Factor(NamedTuple):
    """One side of a product: `read(i, term)` for each i below `count`."""

    count: Index
    read: Callable[[Index, Term], Value]
    is_broadcast: bool  # it is one number for all lanes, and so takes one register


@dataclass
class Product:
    """result[batch, i, j] = Σ left[batch, i, term] · right[batch, j, term].

    Each of the four stands for any number of axes. The result's axes are then put in `order`.
    """

    left: Strided
    right: Strided
    batch_rank: int
    term_rank: int
    order: Sequence[int]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.left.shape[: self.batch_rank]

    @property
    def terms(self) -> tuple[int, ...]:
        return self.left.shape[len(self.left.shape) - self.term_rank :]

    def own_shape(self, side: Strided) -> tuple[int, ...]:
        return side.shape[self.batch_rank : len(side.shape) - self.term_rank]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch + self.own_shape(self.left) + self.own_shape(self.right)

    def swapped(self) -> "Product":
        """The same result, with the factors the other way round."""
        rank, middle = self.batch_rank, self.batch_rank + len(self.own_shape(self.right))
        axes = [*range(rank), *range(middle, len(self.shape)), *range(rank, middle)]
        return replace(self, left=self.right, right=self.left, order=[axes[i] for i in self.order])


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
    for js in _blocks(tile, right.count, width):
        for rows in _blocks(tile, left.count, height):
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
            pairs = itertools.product(blocks(left.count, height), blocks(right.count, width))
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


def evaluate(tile: Tile, product: Product, add_to: Strided | None = None) -> Strided:
    """The product for each row. `add_to` has its axes before they are put in order."""
    left, right, code, rank = product.left, product.right, tile.code, product.batch_rank
    size, length = math.prod(product.shape), math.prod(product.terms)
    is_small = all(x.in_registers or x.distinct_elements <= 128 for x in (left, right))
    if (
        not add_to
        and is_small
        and tile.unrolls(max(size, length, size * length // 8), [left, right])
    ):
        return _unrolled(tile, product)

    # Each side's best axis is cut into blocks, and there is a loop over each of its others.
    i_merits, j_merits = (_merits(tile, product, x) for x in (left, right))
    if tile.lanes == 1 and not add_to and max(i_merits, default=0) > max(j_merits, default=0):
        return evaluate(tile, product.swapped())
    i_axes, j_axes = np.argsort(i_merits).tolist(), np.argsort(j_merits).tolist()
    i_shape = [product.own_shape(left)[axis] for axis in i_axes] or [1]
    j_shape = [product.own_shape(right)[axis] for axis in j_axes] or [1]
    left = _with_own_axis_last(tile.in_memory(left), product, i_axes)
    right = _with_own_axis_last(tile.in_memory(right), product, j_axes)
    order = [*range(rank), *(rank + a for a in i_axes), *(rank + len(i_axes) + a for a in j_axes)]
    result = add_to.transposed(order) if add_to else None
    result = result or tile.empty(tuple(product.shape[axis] for axis in order), left.dtype)
    by_block = tile.reshape(result, (*product.batch, *i_shape, *j_shape))

    # With one row in a tile, the vectors run along j.
    count = tile.elements_at_once(j_shape[-1], vectors=1) if tile.lanes == 1 and not add_to else 1
    right = _contiguous(tile, right) if count > 1 else right
    zero = code.constant(0, left.dtype, tile.lanes * count)
    terms = sparsity.nonzero_terms(tile, product.left, product.right, product.terms)
    terms = terms or (lambda: code.indices(product.terms))

    def multiply_block(batch: Term, outer_i: Term, outer_j: Term) -> None:
        def read_left(i: Index, term: Term) -> Value:
            return joined([left.read([*batch, *outer_i, *term, i])] * count)

        def read_right(j: Index, term: Term) -> Value:
            return right.read([*batch, *outer_j, *term, start_of_run(j, j_shape[-1], count)], count)

        def finish(i: Index, j: Index, total: Value) -> None:
            index = [*batch, *outer_i, i, *outer_j, start_of_run(j, j_shape[-1], count)]
            if add_to:
                total = folded(total, add_to.lanes, add) + by_block.read(index)
            by_block.write(index, total)

        rows = Factor(i_shape[-1], read_left, left.is_shared)
        columns = Factor(math.ceil(j_shape[-1] / count), read_right, right.is_shared)
        multiply(tile, rows, columns, terms, finish, zero)

    for batch in code.indices(product.batch):
        for outer_j in code.indices(j_shape[:-1]):
            for outer_i in code.indices(i_shape[:-1]):
                multiply_block(batch, outer_i, outer_j)
    return result.transposed(np.argsort(order).tolist()).transposed(product.order)


def _merits(tile: Tile, product: Product, x: Strided) -> list[float]:
    """For each own axis, its length, and far more if vectors can run along it without a copy."""
    merits = []
    for axis, size in enumerate(product.own_shape(x), start=product.batch_rank):
        is_ready = x.is_shared or (not x.in_registers and x.strides[axis] == 1)
        is_long = tile.lanes == 1 and size >= tile.processor.floats
        merits.append(size + 1e9 * (is_ready and is_long))
    return merits


def _with_own_axis_last(x: Strided, product: Product, own_order: Sequence[int]) -> Strided:
    """As [batch, its other own axes, terms, its last own axis]. It gets one if it has none."""
    own = [product.batch_rank + axis for axis in own_order]
    terms = range(product.batch_rank + len(own), len(x.shape))
    x = x.transposed([*range(product.batch_rank), *own[:-1], *terms, *own[-1:]])
    return x if own else x.broadcast((*x.shape, 1))


def _contiguous(tile: Tile, x: Strided) -> Strided:
    """A weight is copied once for all tiles and steps."""
    if x.is_contiguous:
        return x
    if not (x.is_shared and isinstance(x.offset, int)):
        return tile.duplicate(x)
    buffer = tile.new_buffer(x.dtype, x.size, is_lasting=True)
    copy = Strided(x.shape, x.dtype, buffer, row_major(x.shape), lanes=1)
    tile.before_all_tiles.append(lambda: tile.copy(x, copy))
    return copy


def _unrolled(tile: Tile, product: Product) -> Strided:
    left, right, rank = product.left, product.right, product.batch_rank
    split = rank + len(product.own_shape(left))
    result = tile.empty(product.shape, left.dtype, in_registers=True)
    for index in np.ndindex(product.shape):
        a, b = left.at(*index[:split]), right.at(*index[:rank], *index[split:])
        parts = [a.read(term) * b.read(term) for term in np.ndindex(product.terms)]
        result.write(index, reduce(add, parts) if parts else tile.constant(0, left.dtype))
    return result.transposed(product.order)


def dot_general(
    tile: Tile,
    out: Variable,
    x: Array,
    y: Array,
    *,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Product:
    x, y = _in_result_type(tile, out, x, y, precision)
    contracted, batch = dimension_numbers
    sides = []
    for side, operand in enumerate((x, y)):
        named = [*batch[side], *contracted[side]]
        own = [axis for axis in range(len(operand.shape)) if axis not in named]
        sides.append(tile.computed(operand).transposed([*batch[side], *own, *contracted[side]]))
    return Product(*sides, len(batch[0]), len(contracted[0]), range(len(out.shape)))


def convolution(
    tile: Tile,
    out: Variable,
    x: Array,
    filters: Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Product:
    """A product of the filters with the image's patches, which are only a view of it."""
    x, filters = _in_result_type(tile, out, x, filters, precision)
    if feature_group_count != 1 or batch_group_count != 1:
        raise DeclinedError("a grouped convolution has no rule")
    image_axes, filter_axes, out_axes = dimension_numbers
    config = [(0, 0, 0)] * len(x.shape)
    for axis, (before, after), dilation in zip(image_axes[2:], padding, lhs_dilation, strict=True):
        config[axis] = before, after, dilation - 1
    zero = tile.filled((), tile.constant(0, x.dtype))
    image = padded(tile, x, zero, config).transposed(image_axes)
    # Both get the axes of a window, and then the input's channels, as their terms.
    filters = tile.computed(filters).transposed([filter_axes[0], *filter_axes[2:], filter_axes[1]])
    places = [out.shape[axis] for axis in out_axes[2:]]
    moves = np.multiply(image.strides[2:], window_strides).tolist()
    within = np.multiply(image.strides[2:], rhs_dilation).tolist()
    patches = image.view(
        (image.shape[0], *places, *filters.shape[1:]),
        (image.strides[0], *moves, *within, image.strides[1]),
    )
    order = np.argsort([out_axes[0], *out_axes[2:], out_axes[1]]).tolist()
    return Product(patches, filters, 0, len(filters.shape) - 1, order)


def _in_result_type(tile: Tile, out: Variable, x: Array, y: Array, precision: Any) -> list[Array]:
    if not isinstance(precision, tuple | None):  # a pair of precisions changes nothing on a CPU
        raise DeclinedError(f"a product by the algorithm {precision} has no rule")
    if (
        out.dtype not in (x.dtype, y.dtype)
        or out.dtype == BOOL
        or FLOAT in {x.dtype, y.dtype} - {out.dtype}
    ):
        raise DeclinedError(f"a product of {x.dtype} and {y.dtype} as {out.dtype} has no rule")
    return [
        each
        if each.dtype == out.dtype
        else tile.map(lambda v: v.to(out.dtype), [each], each.shape, out.dtype)
        for each in (x, y)
    ]
