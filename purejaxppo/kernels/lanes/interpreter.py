"""Running a traced function with the batch last: its control flow, and where its fusions end."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from purejaxppo.kernels import target
from purejaxppo.kernels.lanes import compiled, rules
from purejaxppo.kernels.lanes.rules import Value

# Left alone, XLA's CPU compiler fuses hundreds of operations into loops that it can't vectorise,
# and repeats their work for each use. So a fusion ends at this size, and after those operations
# that branch, that call the C library, or whose result is soon broadcast.
_LARGEST_FUSION = 24
_ENDS_A_FUSION = (
    "concatenate", "stack", "gather", "dot_general", "reduce_sum", "reduce_and", "reduce_or",
    "sqrt", "pow", "sin", "cos", "asin", "acos", "atan", "atan2",
)  # fmt: skip
_FREE = ("slice", "squeeze", "unstack", "reshape", "transpose", "broadcast_in_dim")


def evaluate(closed: Any, inputs: Sequence[Value], size: int) -> list[Value]:
    jaxpr = closed.jaxpr
    values = {v: Value(x, False) for v, x in zip(jaxpr.constvars, closed.consts, strict=True)}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> Value:
        return Value(variable.val, False) if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        results = _equation(equation, [read(v) for v in equation.invars], size)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(v) for v in jaxpr.outvars]


def _equation(equation: Any, inputs: list[Value], size: int) -> list[Value]:
    name = equation.primitive.name
    if not any(x.is_batched for x in inputs):
        return [Value(x, False) for x in rules.bind(equation, *(x.array for x in inputs))]
    if name == "jit":
        return evaluate(equation.params["jaxpr"], inputs, size)
    if name == "cond" and inputs[0].is_batched:
        return _every_branch(equation, inputs, size)
    if name in ("scan", "while"):
        return (_scan if name == "scan" else _while)(equation, inputs, size)
    arrays = rules.apply(equation, inputs, size)
    fused = frozenset().union(*(x.fused for x in inputs), () if name in _FREE else [object()])
    if (name in _ENDS_A_FUSION or len(fused) > _LARGEST_FUSION) and not target.on_accelerator():
        return [Value(lax.optimization_barrier(x), True) for x in arrays]
    return [Value(x, True, fused) for x in arrays]


def _every_branch(equation: Any, inputs: list[Value], size: int) -> list[Value]:
    index, results = inputs[0].array, []

    def only_if_taken(branch: int, x: Value) -> Value:
        """A NaN in the gradient of a branch must not reach the rows that don't take it."""
        if not (x.is_batched and jnp.issubdtype(x.array.dtype, jnp.inexact)):
            return x
        return Value(_select(index == branch, lax.stop_gradient(x.array), x.array), True)

    for i, branch in enumerate(equation.params["branches"]):
        found = evaluate(branch, [only_if_taken(i, x) for x in inputs[1:]], size)
        results.append([x.spread(size) for x in found])
    return [Value(_select(index, *choices), True) for choices in zip(*results, strict=True)]


def _scan(equation: Any, inputs: list[Value], size: int) -> list[Value]:
    body = equation.params["jaxpr"]

    def count_stacked(outside: Iterable[Any], inside: Iterable[Any]) -> int:
        return sum(a.aval.ndim > b.ndim for a, b in zip(outside, inside, strict=True))

    end = len(inputs) - count_stacked(equation.invars, body.in_avals)
    carried = len(equation.outvars) - count_stacked(equation.outvars, body.out_avals)
    fixed, start, xs = inputs[: end - carried], inputs[end - carried : end], inputs[end:]
    flags = _settled(body, _flags(fixed), _flags(start), _flags(xs))

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        given = [*fixed, *map(Value, carry, flags), *map(Value, x, _flags(xs))]
        found = compiled.evaluate(evaluate, body, given, size)
        return _arrays(found[:carried], flags, size), [y.spread(size) for y in found[carried:]]

    how = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, _arrays(start, flags, size), [x.array for x in xs], **how)
    return [*map(Value, carry, flags), *(Value(y, True) for y in ys)]


def _while(equation: Any, inputs: list[Value], size: int) -> list[Value]:
    test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
    first, last = equation.params["cond_nconsts"], len(inputs) - len(equation.outvars)
    for_test, for_body, start = inputs[:first], inputs[first:last], inputs[last:]
    flags = _settled(body, _flags(for_body), _flags(start), [])
    [ends_by_row] = _batched_results(test, _flags(for_test) + flags)
    flags = [flag or ends_by_row for flag in flags]

    def tested(carry: list[Any]) -> tuple[jax.Array, list[Any]]:
        found = evaluate(test, [*for_test, *map(Value, carry, flags)], size)
        return _arrays(found, [ends_by_row], size)[0], carry

    def step(loop: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
        goes_on, old = loop
        new = _arrays(evaluate(body, [*for_body, *map(Value, old, flags)], size), flags, size)
        if ends_by_row:
            new = [_select(goes_on, *pair) for pair in zip(old, new, strict=True)]
        return tested(new)

    _, carry = lax.while_loop(
        lambda loop: jnp.any(loop[0]), step, tested(_arrays(start, flags, size))
    )
    return list(map(Value, carry, flags))


def _settled(body: Any, before: list[bool], carry: list[bool], after: list[bool]) -> list[bool]:
    """Which of a loop's carries come to differ by row. A counter doesn't, so it indexes cheaply."""
    results = _batched_results(body, before + carry + after)
    grown = [old or new for old, new in zip(carry, results, strict=False)]
    return carry if grown == carry else _settled(body, before, grown, after)


def _batched_results(closed: Any, flags: list[bool]) -> list[bool]:
    batched = {id(v) for v, flag in zip(closed.jaxpr.invars, flags, strict=True) if flag}
    for equation in closed.jaxpr.eqns:
        if not batched.isdisjoint(map(id, equation.invars)):
            batched.update(map(id, equation.outvars))
    return [id(v) in batched for v in closed.jaxpr.outvars]


def _flags(values: Iterable[Value]) -> list[bool]:
    return [x.is_batched for x in values]


def _arrays(values: Iterable[Value], flags: Iterable[bool], size: int) -> list[Any]:
    """C++ gives each row a copy of what they all share."""
    return [
        x.spread(size) if flag else x.array[..., 0] if x.is_batched else x.array
        for x, flag in zip(values, flags, strict=True)
    ]


def _select(which: jax.Array, *choices: jax.Array) -> jax.Array:
    return lax.select_n(jnp.broadcast_to(which, np.shape(choices[0])), *choices)
