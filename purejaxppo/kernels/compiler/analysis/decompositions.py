"""Decompositions: primitives that are rewritten in JAX as simpler ones, and so need no rule.

Each function takes the primitive's arrays and parameters. It returns None for a case that it
doesn't cover, and the primitive then stays as it is. The table of them is at the end of the file.

A *primitive* is one of JAX's basic operations. A *rule* would write machine code for it directly.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.random import threefry2x32_p

# The work of a sort grows with the square of its length.
_LONGEST_SORT = 128
# The code for a factorisation or a solve grows with the square of the number of columns.
_LARGEST_MATRIX = 32


def decompose(name: str, avals: Sequence[Any], params: dict[str, Any]) -> Any:
    """A `ClosedJaxpr` that computes the primitive `name` from simpler ones, or None.

    Args:
        avals: The shapes and dtypes of the primitive's inputs.
        params: The primitive's parameters.
    """
    if name not in DECOMPOSITIONS:
        return None
    if name.startswith("random_"):
        # These decompositions give the bits of JAX's default generator, and of no other.
        if str(avals[0].dtype) != "key<fry>" or not jax.config.values["jax_threefry_partitionable"]:
            return None
    elif any(jax.dtypes.issubdtype(aval.dtype, jnp.complexfloating) for aval in avals):
        return None
    try:
        inspect.signature(DECOMPOSITIONS[name]).bind(*avals, **params)
    except TypeError:  # The primitive has a parameter that the decomposition doesn't know.
        return None
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        closed_jaxpr = _jitted(name, tuple(params)).trace(*types, **params).jaxpr
    returned_none = len(closed_jaxpr.out_avals) == 0
    return None if returned_none else closed_jaxpr


@cache
def _jitted(name: str, param_names: tuple[str, ...]) -> Any:
    """The decomposition of the primitive `name` under `jit`, with its parameters static.

    `jit` caches its traces, so each decomposition is traced only once for each shape.
    """
    return jax.jit(DECOMPOSITIONS[name], static_argnames=param_names)


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    """`jnp.split`, as one slice for each piece."""
    pieces = []
    start = 0
    for size in sizes:
        pieces.append(lax.slice_in_dim(x, start, start + size, axis=axis))
        start += size
    return pieces


def _unstack(x: Array, *, axis: int) -> list[Array]:
    """`jnp.unstack`, as one slice for each index along the axis."""
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _stack(*xs: Array, axis: int) -> Array:
    """`jnp.stack`: give each array a new axis, and concatenate them along it."""
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis)


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    """`jnp.tile`: for each axis, broadcast to a new axis of copies, and merge the two."""
    shape = list(x.shape)
    for axis, count in enumerate(reps):
        shape[axis] *= count
        x = jnp.expand_dims(x, axis)
        x = jnp.broadcast_to(x, (*x.shape[:axis], count, *x.shape[axis + 1 :])).reshape(shape)
    return x


def _transposing_reshape(x: Array, *, new_sizes: Sequence[int], dimensions: Sequence[int]) -> Array:
    """A reshape with `dimensions` transposes first. One without has a rule of its own."""
    return x.transpose(dimensions).reshape(new_sizes)


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: tuple[int, ...]) -> Array:
    """`lax.dynamic_slice`, as a gather (a read by index) of one slice.

    Along an axis that is taken whole, the start doesn't matter.
    """
    axes = tuple(axis for axis in range(x.ndim) if slice_sizes[axis] < x.shape[axis])
    if not axes:
        return x
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(x.ndim)), collapsed_slice_dims=(), start_index_map=axes
    )
    indices = jnp.stack([starts[axis] for axis in axes])
    return lax.gather(x, indices, numbers, slice_sizes, mode="clip")


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    """`lax.dynamic_update_slice`, as a scatter (a write by index) of one slice."""
    axes = tuple(axis for axis in range(x.ndim) if update.shape[axis] < x.shape[axis])
    if not axes:
        return update
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(x.ndim)),
        inserted_window_dims=(),
        scatter_dims_to_operand_dims=axes,
    )
    indices = jnp.stack([starts[axis] for axis in axes])
    return lax.scatter(x, indices, update, numbers, mode="clip")


def _arg_extreme(extreme: Any, x: Array, *, axes: tuple[int], index_dtype: Any) -> Array:
    """`argmax` or `argmin`: the first index of a NaN, or else of the extreme value."""
    [axis] = axes
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    index = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.where(is_extreme, index, x.shape[axis] - 1).min(axis)


def _cumulative(combine: Any, x: Array, *, axis: int, reverse: bool) -> Array:
    """`cumsum` and its relatives, as a scan along the axis."""

    def step(total: Array, term: Array) -> tuple[Array, Array]:
        return combine(total, term), combine(total, term)

    if x.shape[axis] < 2:
        return x
    if reverse:
        x = jnp.flip(x, axis)
    terms = jnp.moveaxis(x, axis, 0)
    first_total = terms[:1]
    _, later_totals = lax.scan(step, terms[0], terms[1:])
    totals = jnp.moveaxis(jnp.concatenate([first_total, later_totals]), 0, axis)
    return jnp.flip(totals, axis) if reverse else totals


def _in_total_order(x: Array) -> Array:
    """Floats as integers whose order is −NaN < −inf < −0 < +0 < inf < NaN. Other types stay."""
    if x.dtype != jnp.float32:
        return x
    bits = lax.bitcast_convert_type(x, jnp.int32)
    # A negative float grows in magnitude with its bits, so all bits but its sign are flipped.
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _sorting_order(keys: Sequence[Array]) -> Array:
    """A stable argsort along the last axis, by the first key, then by the second, and so on.

    It compares all pairs, which needs no branch. An element's rank is how many come before it.
    """
    index = jnp.arange(keys[0].shape[-1], dtype=jnp.int32)
    # comes_before[i, j] says whether element j comes before element i. Ties go by the index.
    comes_before = index[None, :] < index[:, None]
    for key in reversed(keys):
        key_j = key[..., None, :]
        key_i = key[..., :, None]
        comes_before = (key_j < key_i) | ((key_j == key_i) & comes_before)
    rank = comes_before.sum(-1, dtype=jnp.int32)
    has_rank = rank[..., None, :] == index[:, None]  # [rank, element]
    return jnp.where(has_rank, index, 0).sum(-1, dtype=jnp.int32)


def _sort(*xs: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array] | None:
    """Put all arrays in the order that sorts the first `num_keys` of them."""
    if xs[0].shape[dimension] > _LONGEST_SORT:
        return None
    if not all(_has_total_order(key) for key in xs[:num_keys]):
        return None
    keys = []
    for key in xs[:num_keys]:
        if key.dtype == jnp.float32:
            # For a sort, −0 equals +0, and all NaNs are equal.
            key = jnp.where(key != key, jnp.nan, jnp.where(key == 0, 0.0, key))
        keys.append(jnp.moveaxis(_in_total_order(key), dimension, -1))
    order = jnp.moveaxis(_sorting_order(keys), -1, dimension)
    return [jnp.take_along_axis(x, order, dimension, mode="clip") for x in xs]


def _top_k(x: Array, *, k: int, axis: int, is_stable: bool = True) -> list[Array] | None:
    """The first `k` of a sort in descending order, and their indices."""
    if x.shape[axis] > _LONGEST_SORT or not _has_total_order(x):
        return None
    descending = ~jnp.moveaxis(_in_total_order(x), axis, -1)
    order = jnp.moveaxis(_sorting_order([descending])[..., :k], -1, axis)
    return [jnp.take_along_axis(x, order, axis, mode="clip"), order]


def _has_total_order(x: Array) -> bool:
    """Whether `_in_total_order` can order `x`: it holds float32, integers or booleans."""
    return x.dtype == jnp.float32 or not jnp.issubdtype(x.dtype, jnp.inexact)


def _compare_in_total_order(compare: Any, x: Array, y: Array) -> Array | None:
    """`compare(x, y)`, with NaN and −0 given a place in the order, as `jnp.searchsorted` needs."""
    if not _has_total_order(x):
        return None
    return compare(_in_total_order(x), _in_total_order(y))


def _cholesky(a: Array) -> Array | None:
    """L with A = L·Lᵀ, column by column. As in JAX, it is NaN if A isn't positive definite."""
    size = a.shape[-1]
    if not 0 < size <= _LARGEST_MATRIX:
        return None
    columns: list[Array] = []
    has_failed = jnp.zeros(a.shape[:-2], bool)
    for j in range(size):
        column = a[..., j:, j]
        for earlier in columns:
            column -= earlier[..., j:] * earlier[..., j : j + 1]
        has_failed |= ~(column[..., 0] > 0)
        column *= lax.rsqrt(column[..., :1])
        zeros_above_diagonal = [(0, 0)] * (a.ndim - 2) + [(j, 0)]
        columns.append(jnp.pad(column, zeros_above_diagonal))
    return jnp.where(has_failed[..., None, None], jnp.nan, jnp.stack(columns, -1))


def _triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array | None:
    """Solve A·x = B by substitution, one row at a time. x·A = B is solved as Aᵀ·xᵀ = Bᵀ."""
    size = a.shape[-1]
    if not 0 < size <= _LARGEST_MATRIX:
        return None
    # `transpose_a` transposes A, and so does solving from the right. Together they cancel out.
    if transpose_a == left_side:
        a = a.mT
        lower = not lower
    if not left_side:
        b = b.mT
    solved: dict[int, Array] = {}
    order = range(size) if lower else reversed(range(size))
    for i in order:
        row = b[..., i, :]
        for j, known in solved.items():
            row -= a[..., i, j : j + 1] * known
        solved[i] = row if unit_diagonal else row / a[..., i, i : i + 1]
    x = jnp.stack([solved[i] for i in range(size)], -2)
    return x if left_side else x.mT


def _polynomial(x: Array, *coefficients: Array, unroll: int | None = None) -> Array:
    """A polynomial of `x` by Horner's rule. The constant term is the first coefficient."""
    shape = jnp.broadcast_shapes(x.shape, *[each.shape for each in coefficients])
    total = jnp.broadcast_to(coefficients[-1], shape)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _expand(*arrays: Array, _prim: Any) -> Any:
    """A high-level primitive, such as `searchsorted` in jax 0.12, has its own decomposition."""
    return _prim.expand(*jax.tree.unflatten(_prim.in_tree, arrays))


def _hash(keys: Array, counts: Array) -> list[Array]:
    """Hash each key with each count by threefry, and return two arrays of 32-bit words.

    JAX derives all random numbers and keys from such words.
    """
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    return threefry2x32_p.bind(*jnp.broadcast_arrays(*words, jnp.uint32(0), counts))


def _hash_each_index(keys: Array, shape: tuple[int, ...]) -> list[Array]:
    """Hash each key with 0, 1, 2, ..., to get two arrays [*keys.shape, *shape] of random bits."""
    counts = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        counts = counts * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return _hash(keys.reshape(keys.shape + (1,) * len(shape)), counts)


def _as_keys(words: list[Array]) -> Array:
    """Random keys, each made from two 32-bit words."""
    return jax.random.wrap_key_data(jnp.stack(words, -1), impl="threefry2x32")


def _random_bits(
    keys: Array, *, bit_width: int, shape: tuple[int, ...], num_streams: int = 1
) -> Array | None:
    """The bits behind `jax.random.uniform` and all other draws."""
    if num_streams != 1 or bit_width > 32 or math.prod(shape) >= 2**32:
        return None
    first, second = _hash_each_index(keys, shape)
    return (first ^ second).astype(f"uint{bit_width}")


def _random_fold_in(keys: Array, data: Array) -> Array:
    return _as_keys(_hash(keys, data.astype(jnp.uint32)))


def _random_split(keys: Array, *, shape: tuple[int, ...]) -> Array:
    return _as_keys(_hash_each_index(keys, shape))


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "argmax": partial(_arg_extreme, jnp.max),
    "argmin": partial(_arg_extreme, jnp.min),
    "call_hi_primitive": _expand,
    "cholesky": _cholesky,
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "cummax": partial(_cumulative, lax.max),
    "cummin": partial(_cumulative, lax.min),
    "cumprod": partial(_cumulative, lax.mul),
    "cumsum": partial(_cumulative, lax.add),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "empty": lambda *, shape, dtype: jnp.zeros(shape, dtype),
    "le_to": partial(_compare_in_total_order, lax.le),
    "lt_to": partial(_compare_in_total_order, lax.lt),
    "polynomial": _polynomial,
    "random_bits": _random_bits,
    "random_fold_in": _random_fold_in,
    "random_split": _random_split,
    "reshape": _transposing_reshape,
    "sort": _sort,
    "split": _split,
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "triangular_solve": _triangular_solve,
    "unstack": _unstack,
}
