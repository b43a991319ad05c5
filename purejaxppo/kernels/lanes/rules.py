"""Single operations on arrays whose last axis is the batch."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A sum of up to this many terms is written out, so that it fuses with its neighbours.
_MOST_TERMS = 32


class Value(NamedTuple):
    """With `is_batched`, `array` has one more axis than the traced function saw."""

    array: Any
    is_batched: bool
    fused: frozenset[object] = frozenset()  # the operations since the last barrier

    def spread(self, size: int) -> jax.Array:
        if self.is_batched:
            return self.array
        shape = np.shape(self.array)
        return lax.broadcast_in_dim(self.array, (*shape, size), range(len(shape)))


def bind(equation: Any, *arrays: Any) -> list[jax.Array]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def apply(equation: Any, inputs: Sequence[Value], size: int) -> list[jax.Array]:
    """The equation's results, all batched. Where no rule gives them, `vmap` does."""
    rule, variables = RULES.get(equation.primitive.name), (*equation.invars, *equation.outvars)
    are_numbers = rule and all(isinstance(x.aval.dtype, np.dtype) for x in variables)
    results = rule(equation, size, *inputs) if rule and are_numbers else None
    if results is None:
        axes = [-1 if x.is_batched else None for x in inputs]
        return jax.vmap(partial(bind, equation), axes, -1)(*(x.array for x in inputs))
    return results if isinstance(results, list) else [results]


def _shape(equation: Any, size: int) -> tuple[int, ...]:
    return (*equation.outvars[0].aval.shape, size)


def _elementwise(equation: Any, size: int, *inputs: Value) -> list[jax.Array]:
    shape = _shape(equation, size)

    def full(x: Value) -> jax.Array:
        if np.shape(x.array) == shape and x.is_batched:
            return x.array
        axes = [*range(np.ndim(x.array) - x.is_batched)] + [len(shape) - 1] * x.is_batched
        return lax.broadcast_in_dim(x.array, shape, axes)

    return bind(equation, *map(full, inputs))


def _unchanged(equation: Any, size: int, *inputs: Value) -> list[jax.Array]:
    """Its axes count from the front, so a further one at the back changes nothing."""
    return bind(equation, *(x.spread(size) for x in inputs))


def _broadcast(equation: Any, size: int, x: Value) -> jax.Array:
    shape = _shape(equation, size)
    axes = *equation.params["broadcast_dimensions"], len(shape) - 1
    return lax.broadcast_in_dim(x.array, shape, axes)


def _reshape(equation: Any, size: int, x: Value) -> jax.Array:
    order = equation.params["dimensions"]
    return lax.reshape(x.array, _shape(equation, size), order and (*order, len(order)))


def _transpose(equation: Any, size: int, x: Value) -> jax.Array:
    return lax.transpose(x.array, (*equation.params["permutation"], x.array.ndim - 1))


def _slice(equation: Any, size: int, x: Value) -> jax.Array:
    start, limit, strides = map(equation.params.get, ("start_indices", "limit_indices", "strides"))
    return lax.slice(x.array, (*start, 0), (*limit, size), strides and (*strides, 1))


def _tile(equation: Any, size: int, x: Value) -> jax.Array:
    return jnp.tile(x.array, (*equation.params["reps"], 1))


def _fold(pair: Callable[..., jax.Array], x: jax.Array, axes: Iterable[int]) -> jax.Array:
    for axis in sorted(axes, reverse=True):
        x = reduce(pair, jnp.unstack(x, axis=axis))
    return x


def _reduction(pair: Callable[..., jax.Array], equation: Any, size: int, x: Value) -> Any:
    axes = equation.params["axes"]
    is_short = all(0 < x.array.shape[axis] <= _MOST_TERMS for axis in axes)
    is_half = x.array.dtype.itemsize == 2  # XLA may sum those in more bits
    return _fold(pair, x.array, axes) if is_short and not is_half else None


def _product(equation: Any, size: int, a: Value, b: Value) -> jax.Array | None:
    """Term by term, with each factor spread to [shared axes, a's own, b's own, batch]."""
    (summed_a, summed_b), (shared_a, shared_b) = equation.params["dimension_numbers"]
    shape, terms = _shape(equation, size), [equation.invars[0].aval.shape[i] for i in summed_a]
    dtypes = {x.aval.dtype.name for x in (*equation.invars, *equation.outvars)}
    if not (0 < math.prod(terms) <= _MOST_TERMS and dtypes in ({"float32"}, {"float64"})):
        return None
    shared = len(shared_a)

    def factors(x: Value, summed: Any, first: Any, own_start: int) -> list[jax.Array]:
        array = x.spread(size)
        own = [i for i in range(array.ndim - 1) if i not in (*summed, *first)]
        array = array.transpose(*summed, *first, *own, array.ndim - 1)
        places = *range(shared), *range(own_start, own_start + len(own)), len(shape) - 1
        by_term = jnp.unstack(array.reshape(math.prod(terms), *array.shape[len(terms) :]))
        return [lax.broadcast_in_dim(each, shape, places) for each in by_term]

    left = factors(a, summed_a, shared_a, shared)
    right = factors(b, summed_b, shared_b, equation.invars[0].aval.ndim - len(terms))
    return reduce(lax.add, map(lax.mul, left, right))


def _gather(equation: Any, size: int, x: Value, indices: Value) -> list[jax.Array] | None:
    if indices.is_batched:
        return None
    numbers, last = equation.params["dimension_numbers"], equation.outvars[0].aval.ndim
    changes = {
        "dimension_numbers": numbers._replace(offset_dims=(*numbers.offset_dims, last)),
        "slice_sizes": (*equation.params["slice_sizes"], size),
    }
    return bind(equation.replace(params=equation.params | changes), x.array, indices.array)


def _scatter(equation: Any, size: int, x: Value, indices: Value, updates: Value) -> Any:
    if indices.is_batched:
        return None
    numbers, last = equation.params["dimension_numbers"], equation.invars[2].aval.ndim
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, last))
    widened = equation.replace(params=equation.params | {"dimension_numbers": numbers})
    return bind(widened, x.spread(size), indices.array, updates.spread(size))


_ELEMENTWISE = """abs acos add and asin atan atan2 clamp convert_element_type copy cos div eq exp
    floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem
    rsqrt select_n sign sin sqrt square sub tanh xor"""
_PAIRS = {
    "sum": lax.add,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("concatenate", "squeeze", "stack", "unstack", "split", "rev"), _unchanged),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-mul"), _scatter),
    **{f"reduce_{name}": partial(_reduction, pair) for name, pair in _PAIRS.items()},
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "tile": _tile,
    "dot_general": _product,
    "gather": _gather,
}
