"""A product of two arrays within each row, such as a dense layer's `x @ weights`.

The functions here write machine code, and compute nothing now. The code takes a *tile* of a few
*rows* (environments or samples) at once, with each in one *lane* of a vector.

The two arrays are the *factors*. As in `Product`, i is the left one's own (*free*) axes, j is the
right one's, and the *term* axes are summed over. A *uniform* factor is the same for all rows, as
weights are. *Unrolled* code has every multiplication written out, with no loop.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Shape, Strided, row_major
from purejaxppo.kernels.compiler.cpu.code import Index, chunk_start
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value, join_vectors, reduce_lanes
from purejaxppo.kernels.compiler.rules import sparsity
from purejaxppo.kernels.compiler.rules.register_blocks import Factor, Term, multiply

# A product isn't unrolled if a factor has more elements than this in memory.
_MAX_UNROLLED_FACTOR = 128
# An unrolled product may have this many multiplications for each element that the tile may unroll.
_MULTIPLICATIONS_PER_ELEMENT = 8
# This outweighs the length of any axis.
_BONUS_FOR_VECTOR_AXIS = 1e9


@dataclass
class Product:
    """result[batch, i, j] = Σ over term of left[batch, i, term] · right[batch, j, term].

    Each of batch, i, j and term stands for any number of axes. i and j are the free axes.

    Attributes:
        batch_rank: The number of batch axes, with which both factors begin.
        term_rank: The number of contracted axes, with which both factors end.
        permutation: The transposition that is applied to the result at the end.
    """

    left: Strided
    right: Strided
    batch_rank: int
    term_rank: int
    permutation: Sequence[int]

    @property
    def batch_shape(self) -> Shape:
        return self.left.shape[: self.batch_rank]

    @property
    def term_shape(self) -> Shape:
        return self.left.shape[len(self.left.shape) - self.term_rank :]

    def free_shape(self, factor: Strided) -> Shape:
        """The shape of i if `factor` is the left one, and of j if it is the right one."""
        return factor.shape[self.batch_rank : len(factor.shape) - self.term_rank]

    @property
    def shape(self) -> Shape:
        """The result's shape [batch, i, j], before the permutation."""
        return self.batch_shape + self.free_shape(self.left) + self.free_shape(self.right)

    def swapped(self) -> "Product":
        """A product with the same result, whose factors are the other way round."""
        # The swapped product computes [batch, j, i], so the permutation must follow those axes.
        end_of_j = self.batch_rank + len(self.free_shape(self.right))
        batch_axes = range(self.batch_rank)
        j_axes = range(self.batch_rank, end_of_j)
        i_axes = range(end_of_j, len(self.shape))
        new_axes = [*batch_axes, *i_axes, *j_axes]
        permutation = [new_axes[axis] for axis in self.permutation]
        return replace(self, left=self.right, right=self.left, permutation=permutation)


def evaluate(tile: Tile, product: Product, add_to: Strided | None = None) -> Strided:
    """Write the code that computes the product for each row, and return the result.

    Args:
        add_to: An array [batch, i, j] to add the result to, in place of making a new one.
    """
    if add_to is None and _should_unroll(tile, product):
        return _evaluate_unrolled(tile, product)

    # With one row in a tile, the lanes are free, so a vector takes several neighbours along j.
    # The factor that suits this better must then be the right one.
    vectors_run_along_j = tile.lanes == 1 and add_to is None
    i_scores = _axis_scores(tile, product, product.left)
    j_scores = _axis_scores(tile, product, product.right)
    if vectors_run_along_j and max(i_scores, default=0) > max(j_scores, default=0):
        return evaluate(tile, product.swapped())

    # Sort each factor's free axes, so that the best one comes last. That one is cut into blocks.
    i_order = np.argsort(i_scores).tolist()
    j_order = np.argsort(j_scores).tolist()
    left = _sort_free_axes(tile.in_memory(product.left), product, i_order)
    right = _sort_free_axes(tile.in_memory(product.right), product, j_order)
    result_order = list(range(product.batch_rank))
    result_order += [product.batch_rank + axis for axis in i_order]
    result_order += [product.batch_rank + len(i_order) + axis for axis in j_order]
    if add_to is None:
        result = tile.empty(tuple(product.shape[axis] for axis in result_order), left.dtype)
    else:
        result = add_to.transpose(result_order)

    width = 1
    if vectors_run_along_j:
        width = tile.chunk_width(right.shape[-1], vectors=1)
    if width > 1:
        right = _make_contiguous(tile, right)
    _multiply_in_blocks(tile, product, left, right, result, width, accumulate=add_to is not None)
    unsorted = result.transpose(np.argsort(result_order).tolist())
    return unsorted.transpose(product.permutation)


def _multiply_in_blocks(
    tile: Tile,
    product: Product,
    left: Strided,
    right: Strided,
    result: Strided,
    width: int,
    accumulate: bool,
) -> None:
    """Write one matrix product over the last i and the last j, inside loops over the other axes.

    Args:
        left: The left factor as [batch, outer i, term, last i].
        right: The right factor as [batch, outer j, term, last j].
        result: [batch, i, j].
        width: How many neighbours along the last j one vector holds.
        accumulate: Whether to add to `result`, and not overwrite it.
    """
    code = tile.code
    outer_i_shape = left.shape[product.batch_rank : -product.term_rank - 1]
    outer_j_shape = right.shape[product.batch_rank : -product.term_rank - 1]
    i_length = left.shape[-1]
    j_length = right.shape[-1]
    shape = (*product.batch_shape, *outer_i_shape, i_length, *outer_j_shape, j_length)
    result = tile.reshape(result, shape)
    zero = code.constant(0, left.dtype, tile.lanes * width)

    def all_terms() -> Iterator[Term]:
        return code.indices(product.term_shape)

    loop_over_terms = sparsity.nonzero_terms(tile, product.left, product.right, product.term_shape)
    if loop_over_terms is None:
        loop_over_terms = all_terms

    def multiply_matrices(
        batch: Sequence[Index], outer_i: Sequence[Index], outer_j: Sequence[Index]
    ) -> None:
        """Write the matrix product for one index along each of the outer axes."""

        def read_left(i: Index, term: Term) -> Value:
            return join_vectors([left.read([*batch, *outer_i, *term, i])] * width)

        def read_right(chunk: Index, term: Term) -> Value:
            j = chunk_start(chunk, j_length, width)
            return right.read([*batch, *outer_j, *term, j], width)

        def write_result(i: Index, chunk: Index, total: Value) -> None:
            index = [*batch, *outer_i, i, *outer_j, chunk_start(chunk, j_length, width)]
            if accumulate:
                total = reduce_lanes(total, result.lanes, operator.add) + result.read(index)
            result.write(index, total)

        left_factor = Factor(i_length, read_left, left.is_uniform)
        right_factor = Factor(math.ceil(j_length / width), read_right, right.is_uniform)
        multiply(tile, left_factor, right_factor, loop_over_terms, write_result, zero)

    for batch in code.indices(product.batch_shape):
        for outer_j in code.indices(outer_j_shape):
            for outer_i in code.indices(outer_i_shape):
                multiply_matrices(batch, outer_i, outer_j)


def _axis_scores(tile: Tile, product: Product, factor: Strided) -> list[float]:
    """How well each free axis of a factor suits the inner loops. A longer axis is better.

    With one row in a tile, the best is an axis that can fill a vector without a copy for each row.
    """
    scores = []
    for axis, size in enumerate(product.free_shape(factor), start=product.batch_rank):
        score = float(size)
        fills_vector = tile.lanes == 1 and size >= tile.processor.floats
        is_contiguous = not factor.in_registers and factor.strides[axis] == 1
        if fills_vector and (is_contiguous or factor.is_uniform):
            score += _BONUS_FOR_VECTOR_AXIS
        scores.append(score)
    return scores


def _sort_free_axes(factor: Strided, product: Product, order: Sequence[int]) -> Strided:
    """The factor as [batch, all free axes in `order` but the last, term, the last free axis].

    A factor without free axes gets one of size 1.
    """
    if not order:
        return factor.broadcast((*factor.shape, 1))
    batch_axes = range(product.batch_rank)
    free_axes = [product.batch_rank + axis for axis in order]
    term_axes = range(product.batch_rank + len(free_axes), len(factor.shape))
    return factor.transpose([*batch_axes, *free_axes[:-1], *term_axes, free_axes[-1]])


def _make_contiguous(tile: Tile, factor: Strided) -> Strided:
    """The factor, copied if its last axis isn't contiguous. This is for tiles of one row."""
    if factor.is_contiguous:
        return factor
    never_changes = factor.is_uniform and isinstance(factor.offset, int)
    if not never_changes:
        return tile.clone(factor)
    # It is a weight, so one copy serves all tiles and all steps of a loop.
    buffer = tile.new_buffer(factor.dtype, factor.size, is_persistent=True)
    copy = Strided(factor.shape, factor.dtype, buffer, row_major(factor.shape), lanes=1)
    tile.before_all_tiles.append(lambda: tile.copy(factor, copy))
    return copy


def _should_unroll(tile: Tile, product: Product) -> bool:
    """Whether the product is small enough to write out every multiplication."""
    factors = [product.left, product.right]
    for factor in factors:
        if not factor.in_registers and factor.distinct_elements > _MAX_UNROLLED_FACTOR:
            return False
    results = math.prod(product.shape)
    terms = math.prod(product.term_shape)
    size = max(results, terms, results * terms // _MULTIPLICATIONS_PER_ELEMENT)
    return tile.should_unroll(size, factors)


def _evaluate_unrolled(tile: Tile, product: Product) -> Strided:
    """Write every multiplication out, as for the small matrices of a simulator."""
    dtype = product.left.dtype
    end_of_i = product.batch_rank + len(product.free_shape(product.left))
    result = tile.empty(product.shape, dtype, in_registers=True)
    for index in np.ndindex(product.shape):
        batch = index[: product.batch_rank]
        i = index[product.batch_rank : end_of_i]
        j = index[end_of_i:]
        left = product.left.at(*batch, *i)
        right = product.right.at(*batch, *j)
        terms = [left.read(term) * right.read(term) for term in np.ndindex(product.term_shape)]
        total = functools.reduce(operator.add, terms) if terms else tile.constant(0, dtype)
        result.write(index, total)
    return result.transpose(product.permutation)
