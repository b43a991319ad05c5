"""Primitives that are written in JAX, in terms of simpler ones, and so need no rule of their own.

Each function takes the primitive's arrays and parameters. It returns None for a case that it
doesn't cover, which then stays as it is.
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

_LONGEST_SORT = 128  # the work grows with the square of the length
_LARGEST_MATRIX = 32  # the code grows with the number of columns


def find(name: str, avals: Sequence[Any], params: dict[str, Any]) -> Any:
    """A closed jaxpr that computes the primitive, or None."""
    if name not in DECOMPOSITIONS:
        return None
    if name.startswith("random_"):
        if str(avals[0].dtype) != "key<fry>" or not jax.config.values["jax_threefry_partitionable"]:
            return None
    elif any(jax.dtypes.issubdtype(x.dtype, jnp.complexfloating) for x in avals):
        return None
    try:
        inspect.signature(DECOMPOSITIONS[name]).bind(*avals, **params)
    except TypeError:  # a parameter that we didn't foresee
        return None
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in avals]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        closed = _jitted(name, tuple(params)).trace(*types, **params).jaxpr
    return closed if closed.out_avals else None


@cache
def _jitted(name: str, static: tuple[str, ...]) -> Any:
    """So that each shape is traced only once."""
    return jax.jit(DECOMPOSITIONS[name], static_argnames=static)


def _split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    starts = [sum(sizes[:i]) for i in range(len(sizes) + 1)]
    return [lax.slice_in_dim(x, starts[i], starts[i + 1], axis=axis) for i in range(len(sizes))]


def _unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _stack(*xs: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis)


def _tile(x: Array, *, reps: Sequence[int]) -> Array:
    shape = list(x.shape)
    for axis, count in enumerate(reps):
        shape[axis] *= count
        x = jnp.expand_dims(x, axis)
        x = jnp.broadcast_to(x, (*x.shape[:axis], count, *x.shape[axis + 1 :])).reshape(shape)
    return x


def _transposing_reshape(x: Array, *, new_sizes: Sequence[int], dimensions: Sequence[int]) -> Array:
    return x.transpose(dimensions).reshape(new_sizes)


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: tuple[int, ...]) -> Array:
    axes = tuple(axis for axis in range(x.ndim) if slice_sizes[axis] < x.shape[axis])
    if not axes:
        return x
    numbers = lax.GatherDimensionNumbers(tuple(range(x.ndim)), (), axes)
    return lax.gather(x, jnp.stack([starts[i] for i in axes]), numbers, slice_sizes, mode="clip")


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    axes = tuple(axis for axis in range(x.ndim) if update.shape[axis] < x.shape[axis])
    if not axes:
        return update
    numbers = lax.ScatterDimensionNumbers(tuple(range(x.ndim)), (), axes)
    return lax.scatter(x, jnp.stack([starts[i] for i in axes]), update, numbers, mode="clip")


def _arg_extreme(extreme: Any, x: Array, *, axes: tuple[int], index_dtype: Any) -> Array:
    """The first index of the extreme value, or of a NaN."""
    [axis] = axes
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    index = lax.broadcasted_iota(index_dtype, x.shape, axis)
    return jnp.where(is_extreme, index, x.shape[axis] - 1).min(axis)


def _cumulative(combine: Any, x: Array, *, axis: int, reverse: bool) -> Array:
    def step(total: Array, term: Array) -> tuple[Array, Array]:
        return combine(total, term), combine(total, term)

    if x.shape[axis] < 2:
        return x
    terms = jnp.moveaxis(jnp.flip(x, axis) if reverse else x, axis, 0)
    totals = jnp.concatenate([terms[:1], lax.scan(step, terms[0], terms[1:])[1]])
    totals = jnp.moveaxis(totals, 0, axis)
    return jnp.flip(totals, axis) if reverse else totals


def _in_total_order(x: Array) -> Array:
    """Integers that are ordered as −NaN < −inf < −0 < +0 < inf < NaN."""
    if x.dtype != jnp.float32:
        return x
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _sorting_order(keys: Sequence[Array]) -> Array:
    """A stable argsort along the last axis. An element's rank is how many come before it."""
    index = jnp.arange(keys[0].shape[-1], dtype=jnp.int32)
    comes_before = index[None, :] < index[:, None]
    for key in reversed(keys):
        other, own = key[..., None, :], key[..., :, None]
        comes_before = (other < own) | ((other == own) & comes_before)
    rank = comes_before.sum(-1, dtype=jnp.int32)
    return jnp.where(rank[..., None, :] == index[:, None], index, 0).sum(-1, dtype=jnp.int32)


def _sort(*xs: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array] | None:
    if xs[0].shape[dimension] > _LONGEST_SORT or not all(map(_has_total_order, xs[:num_keys])):
        return None
    keys = []
    for key in xs[:num_keys]:
        if key.dtype == jnp.float32:  # a sort holds both zeros equal, and all NaNs
            key = jnp.where(key != key, jnp.nan, jnp.where(key == 0, 0.0, key))
        keys.append(jnp.moveaxis(_in_total_order(key), dimension, -1))
    order = jnp.moveaxis(_sorting_order(keys), -1, dimension)
    return [jnp.take_along_axis(x, order, dimension, mode="clip") for x in xs]


def _top_k(x: Array, *, k: int, axis: int, is_stable: bool = True) -> list[Array] | None:
    if x.shape[axis] > _LONGEST_SORT or not _has_total_order(x):
        return None
    descending = ~jnp.moveaxis(_in_total_order(x), axis, -1)
    order = jnp.moveaxis(_sorting_order([descending])[..., :k], -1, axis)
    return [jnp.take_along_axis(x, order, axis, mode="clip"), order]


def _has_total_order(x: Array) -> bool:
    return x.dtype == jnp.float32 or not jnp.issubdtype(x.dtype, jnp.inexact)


def _compare_in_total_order(compare: Any, x: Array, y: Array) -> Array | None:
    return compare(_in_total_order(x), _in_total_order(y)) if _has_total_order(x) else None


def _cholesky(a: Array) -> Array | None:
    """Column by column. As in LAPACK, a matrix that isn't positive definite gives NaN."""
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
        columns.append(jnp.pad(column, [(0, 0)] * (a.ndim - 2) + [(j, 0)]))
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
    """By substitution. x·A = B is solved as Aᵀ·xᵀ = Bᵀ."""
    size = a.shape[-1]
    if not 0 < size <= _LARGEST_MATRIX:
        return None
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    solved: dict[int, Array] = {}
    for i in range(size) if lower else reversed(range(size)):
        row = b[..., i, :]
        for j, known in solved.items():
            row -= a[..., i, j : j + 1] * known
        solved[i] = row if unit_diagonal else row / a[..., i, i : i + 1]
    x = jnp.stack([solved[i] for i in range(size)], -2)
    return x if left_side else x.mT


def _hash(keys: Array, counts: Array) -> list[Array]:
    """JAX's generator is the two words of threefry(key, count), with a count for each number."""
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    return threefry2x32_p.bind(*jnp.broadcast_arrays(*words, jnp.uint32(0), counts))


def _hash_each_place(keys: Array, shape: tuple[int, ...]) -> list[Array]:
    counts = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        counts = counts * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return _hash(keys.reshape(keys.shape + (1,) * len(shape)), counts)


def _as_keys(words: list[Array]) -> Array:
    return jax.random.wrap_key_data(jnp.stack(words, -1), impl="threefry2x32")


def _random_bits(keys: Array, *, bit_width: int, shape: tuple[int, ...]) -> Array | None:
    if bit_width > 32 or math.prod(shape) >= 2**32:
        return None
    first, second = _hash_each_place(keys, shape)
    return (first ^ second).astype(f"uint{bit_width}")


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "argmax": partial(_arg_extreme, jnp.max),
    "argmin": partial(_arg_extreme, jnp.min),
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
    "random_bits": _random_bits,
    "random_fold_in": lambda keys, data: _as_keys(_hash(keys, data.astype(jnp.uint32))),
    "random_split": lambda keys, *, shape: _as_keys(_hash_each_place(keys, shape)),
    "reshape": _transposing_reshape,
    "sort": _sort,
    "split": _split,
    "stack": _stack,
    "tile": _tile,
    "top_k": _top_k,
    "triangular_solve": _triangular_solve,
    "unstack": _unstack,
}
