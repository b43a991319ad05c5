"""A product of two arrays, computed for each row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Index, start_of_run
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value, folded, joined
from purejaxppo.kernels.compiler.rules import sparsity
from purejaxppo.kernels.compiler.rules.register_blocks import Factor, Term, multiply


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
