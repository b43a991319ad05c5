"""Matrix products and convolutions. All of them are `multiply`, which fills the registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, Strided, is_unrolled
from purejaxppo.kernels.compiler.cpu.code import Cell, Index
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT, Value
from purejaxppo.kernels.compiler.program import DeclinedError, Variable
from purejaxppo.kernels.compiler.rules import sparsity
from purejaxppo.kernels.compiler.rules.moves import padded

Term = Sequence[Index]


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


def multiply(
    tile: Tile,
    left: Factor,
    right: Factor,
    terms: Callable[[], Iterator[Term]],
    start: Callable[[Index, Index], Value],
    finish: Callable[[Index, Index, Value], None],
    lanes: int,
) -> None:
    """`finish(i, j, start(i, j) + Σ left(i, term) · right(j, term))` for each i and j.

    A block of results stays in registers through all terms, so that each load serves several.
    """
    height, width = _block_shape(tile, left, right, lanes)
    for js in _blocks(tile, right.count, width):
        for rows in _blocks(tile, left.count, height):
            totals = [[Cell(start(i, j)) for j in js] for i in rows]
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
    """The one with the fewest loads for each multiplication, of those that fit in the registers."""
    each = max(lanes // tile.processor.floats, 1)
    costs = [1 if side.is_broadcast else each for side in (left, right)]
    limits = [side.count if isinstance(side.count, int) else 12 for side in (left, right)]
    loads = {}
    for height, width in np.ndindex(min(limits[0], 12) + 1, min(limits[1], 12) + 1):
        waiting = height * costs[0] + costs[1] if height <= width else width * costs[1] + costs[0]
        if height and width and height * width * each + waiting <= tile.processor.registers:
            loads[height, width] = costs[0] / width + costs[1] / height
    return min(loads, key=lambda shape: loads[shape])


def _blocks(tile: Tile, count: Index, size: int) -> Iterator[list[Index]]:
    """Runs of `size` indices below `count`, and then those that are left."""
    whole = count - count % size
    for first in tile.code.loop(whole, step=size):
        yield [first + i for i in range(size)]
    if isinstance(count, Value):
        yield from ([i] for i in tile.code.loop(count, start=whole))
    elif count % size:
        yield list(range(count - count % size, count))


def evaluate(tile: Tile, product: Product, adding_to: Strided | None = None) -> Strided:
    """The product for each row. `adding_to` has its axes before they are put in order."""
    left, right, code, rank = product.left, product.right, tile.code, product.batch_rank
    own_left, own_right = product.own_shape(left), product.own_shape(right)
    size, length = math.prod(product.shape), math.prod(product.terms)
    if not adding_to and size * length <= 4096 and is_unrolled(max(size, length), [left, right]):
        if all(x.in_registers or x.distinct_elements <= 128 for x in (left, right)):
            return _unrolled(tile, product)

    result = adding_to or tile.empty(product.shape, left.dtype)
    zero = tile.constant(0, left.dtype)
    terms = sparsity.nonzero_terms(tile, left, right, product.terms)
    terms = terms or (lambda: code.indices(product.terms))
    left, right = tile.in_memory(left), tile.in_memory(right)

    # Each side's longest axis is cut into blocks, and there is a loop over each other axis.
    left, right = _with_longest_last(left, rank, own_left), _with_longest_last(right, rank, own_right)
    i_axes, j_axes = _by_length(own_left), _by_length(own_right)
    ordered = result.transposed(
        [*range(rank), *(rank + a for a in i_axes), *(rank + len(i_axes) + a for a in j_axes)]
    )
    i_shape, j_shape = sorted(own_left) or [1], sorted(own_right) or [1]
    by_block = ordered.reshaped((*product.batch, *i_shape, *j_shape))
    assert by_block

    def block(batch: Term, outer_i: Term, outer_j: Term) -> None:
        a, b = left.at(*batch, *outer_i), right.at(*batch, *outer_j)

        def start(i: Index, j: Index) -> Value:
            return by_block.read([*batch, *outer_i, i, *outer_j, j]) if adding_to else zero

        def finish(i: Index, j: Index, total: Value) -> None:
            by_block.write([*batch, *outer_i, i, *outer_j, j], total)

        multiply(tile, _factor(a), _factor(b), terms, start, finish, tile.lanes)

    for batch in code.indices(product.batch):
        for outer_i in code.indices(i_shape[:-1]):
            for outer_j in code.indices(j_shape[:-1]):
                block(batch, outer_i, outer_j)
    return result.transposed(product.order)


def _factor(x: Strided) -> Factor:
    return Factor(x.shape[0], lambda i, term: x.read([i, *term]), x.is_shared)


def _by_length(shape: Sequence[int]) -> list[int]:
    return sorted(range(len(shape)), key=lambda axis: shape[axis])


def _with_longest_last(x: Strided, batch_rank: int, own: Sequence[int]) -> Strided:
    """Its own axes in order of length. It gets one if it has none."""
    if not own:
        shape = (*x.shape[:batch_rank], 1, *x.shape[batch_rank:])
        return x.view(shape, (*x.strides[:batch_rank], 0, *x.strides[batch_rank:]))
    middle = [batch_rank + axis for axis in _by_length(own)]
    return x.transposed([*range(batch_rank), *middle, *range(batch_rank + len(own), len(x.shape))])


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
    if out.dtype not in (x.dtype, y.dtype) or out.dtype == BOOL or FLOAT in {x.dtype, y.dtype} - {out.dtype}:
        raise DeclinedError(f"a product of {x.dtype} and {y.dtype} as {out.dtype} has no rule")
    return [
        each if each.dtype == out.dtype else tile.map(lambda v: v.to(out.dtype), [each], each.shape, out.dtype)
        for each in (x, y)
    ]
