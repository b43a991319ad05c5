"""A jaxpr's operations on arrays, as operations on their single `Numbers`."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

from purejaxppo.kernels.lanes.numbers import ELEMENTWISE, TYPES, Ids, Numbers, UnsupportedError
from purejaxppo.kernels.lanes.rules import bind

_MOST_NUMBERS = 60_000  # the compiler's time grows faster than the function
_LARGEST_ARRAY = 4096


def unroll(numbers: Numbers, closed: Any, inputs: Sequence[Ids]) -> list[Ids]:
    jaxpr = closed.jaxpr
    check_types([v.aval for v in jaxpr.constvars])
    ids = dict(zip(jaxpr.constvars, map(numbers.of_array, closed.consts), strict=True))
    ids.update(zip(jaxpr.invars, inputs, strict=True))

    def read(v: Any) -> Ids:
        dtype = v.aval.dtype
        return numbers.of_array(np.asarray(v.val, dtype)) if isinstance(v, Literal) else ids[v]

    for equation in jaxpr.eqns:
        if equation.effects or len(numbers.all) > _MOST_NUMBERS:
            raise UnsupportedError("an effect, or too long a function")
        check_types([v.aval for v in (*equation.invars, *equation.outvars)])
        results = _equation(numbers, equation, [read(v) for v in equation.invars])
        results = results if isinstance(results, list) else [results]
        ids.update(zip(equation.outvars, map(np.asarray, results), strict=True))
    return [read(v) for v in jaxpr.outvars]


def check_types(arrays: Sequence[Any]) -> None:
    if any(x.dtype.name not in TYPES or x.size > _LARGEST_ARRAY for x in arrays):
        raise UnsupportedError("another type, or a large array")


def _equation(numbers: Numbers, equation: Any, inputs: list[Ids]) -> Any:
    name, params = equation.primitive.name, equation.params
    if name in _MOVES:
        return _MOVES[name](*inputs, **params)
    if name in ("jit", "custom_jvp_call"):
        return unroll(numbers, params.get("jaxpr") or params["call_jaxpr"], inputs)
    if name == "cond":
        which, branches = int(inputs[0]), params["branches"]
        if which in numbers.constants:
            return unroll(numbers, branches[numbers.constants[which]], inputs[1:])
        results = zip(*(unroll(numbers, x, inputs[1:]) for x in branches), strict=True)
        return [_each(partial(numbers.select, which), *choices) for choices in results]
    try:
        return _arithmetic(numbers, equation, inputs)
    except UnsupportedError:
        if any(jaxprs_in_params(params)):
            raise
        given = [
            numbers.values(x, v.aval.dtype) for x, v in zip(inputs, equation.invars, strict=True)
        ]
        with jax.ensure_compile_time_eval():
            return [numbers.of_array(x) for x in bind(equation, *given)]


def _arithmetic(numbers: Numbers, equation: Any, inputs: list[Ids]) -> Any:
    name, params = equation.primitive.name, equation.params

    def apply(operation: str, *operands: Ids) -> Ids:
        return _each(partial(numbers.apply, operation), *operands)

    if name in ELEMENTWISE:
        return apply(name, *inputs)
    if name == "select_n":
        return _each(numbers.select, *inputs)
    if name == "convert_element_type":
        return _each(partial(numbers.convert, params["new_dtype"].name), *inputs)
    if name == "clamp":
        return apply("min", apply("max", inputs[1], inputs[0]), inputs[2])
    if name in ("square", "integer_pow") and params.get("y", 2) > 0:
        return reduce(partial(apply, "mul"), inputs * params.get("y", 2))
    if name in _REDUCTIONS and inputs[0].size:
        terms = np.moveaxis(inputs[0], params["axes"], range(len(params["axes"])))
        shape = equation.outvars[0].aval.shape
        return reduce(partial(apply, _REDUCTIONS[name]), terms.reshape(-1, *shape))
    is_of_floats = all(v.aval.dtype == np.float32 for v in (*equation.invars, *equation.outvars))
    if name == "dot_general" and is_of_floats and all(x.size for x in inputs):
        left, right = map(_factors, inputs, *params["dimension_numbers"])
        terms = apply("mul", left[..., None], right[:, :, None])
        return reduce(partial(apply, "add"), terms).reshape(equation.outvars[0].aval.shape)
    if name in ("gather", "pad", "dynamic_slice", "dynamic_update_slice"):
        return _indexed(numbers, equation, inputs)
    if name in _SCATTERS and not (name == "scatter" and params["update_jaxpr"]):
        return _scattered(numbers, equation, *inputs)
    raise UnsupportedError(name)


def _each(function: Callable[..., int], *operands: Ids) -> Ids:
    spread = np.broadcast_arrays(*operands)
    found = [function(*ids) for ids in zip(*(x.ravel().tolist() for x in spread), strict=True)]
    return np.array(found, np.int32).reshape(spread[0].shape)


def _factors(x: Ids, summed: Sequence[int], shared: Sequence[int]) -> Ids:
    """As [terms, shared axes, own axes]."""
    sizes = [math.prod(x.shape[i] for i in axes) for axes in (summed, shared)]
    return np.moveaxis(x, [*summed, *shared], range(len(summed) + len(shared))).reshape(*sizes, -1)


def _indexed(numbers: Numbers, equation: Any, inputs: list[Ids]) -> Any:
    """JAX does to the ids what it would do to the numbers."""
    moved = 2 if equation.primitive.name in ("pad", "dynamic_update_slice") else 1
    places = [numbers.values(x, np.int32) for x in inputs[moved:]]
    if (fill := equation.params.get("fill_value")) is not None:
        outside = numbers.constant(equation.invars[0].aval.dtype.type(fill))
        equation = equation.replace(params=equation.params | {"fill_value": outside})
    with jax.ensure_compile_time_eval():
        return bind(equation, *inputs[:moved], *places)


def _scattered(numbers: Numbers, equation: Any, into: Ids, indices: Ids, updates: Ids) -> Ids:
    how = {name: equation.params[name] for name in ("dimension_numbers", "mode")}
    places, result = numbers.values(indices, np.int32), into.flatten().tolist()
    # The transpose of a scatter tells each update its place, counted from 1, or 0 if it's dropped.
    with jax.ensure_compile_time_eval():
        scatter = partial(lax.scatter_add, np.zeros(into.shape, np.float32), places, **how)
        counted = np.arange(1, into.size + 1, dtype=np.float32).reshape(into.shape)
        [targets] = jax.vjp(scatter, np.zeros(updates.shape, np.float32))[1](counted)
    operation = _SCATTERS[equation.primitive.name]
    for target, update in zip(np.asarray(targets, int).flat, updates.ravel().tolist(), strict=True):
        if target:
            old = result[target - 1]
            result[target - 1] = numbers.apply(operation, old, update) if operation else update
    return np.array(result, np.int32).reshape(into.shape)


def _broadcast(x: Ids, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Ids:
    new_axes = tuple(i for i in range(len(shape)) if i not in broadcast_dimensions)
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _slice(x: Ids, start_indices: Any, limit_indices: Any, strides: Any) -> Ids:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


_REDUCTIONS = {
    "reduce_sum": "add", "reduce_prod": "mul", "reduce_max": "max", "reduce_min": "min",
    "reduce_and": "and", "reduce_or": "or",
}  # fmt: skip
_SCATTERS = {"scatter": None, "scatter-add": "add", "scatter-mul": "mul"}
_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("copy", "device_put", "stop_gradient"), lambda *xs, **_: list(xs)),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x.transpose(dimensions).reshape(new_sizes) if dimensions else x.reshape(new_sizes)
    ),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "tile": lambda x, reps: np.tile(x, reps),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
}
