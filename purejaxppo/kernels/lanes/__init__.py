"""`vmap` with the batch on the last axis of every array, where it fills a CPU's vector lanes.

Physics is thousands of operations on arrays such as [links, 3]. `jax.vmap`, the plain reference,
puts the batch first, which leaves each inner loop three elements.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from purejaxppo.config import PyTree
from purejaxppo.kernels import target
from purejaxppo.kernels.lanes.interpreter import evaluate
from purejaxppo.kernels.lanes.rules import Value

_BLOCK = 128  # rows at a time, so that all their intermediate arrays stay in cache
_WIDEST_VECTOR = 16
_FEWEST_ROWS = 8
# These tell brax, MJX, MPE and SMAX, which gain, from classic control, grids and card games.
_ARITHMETIC = ("add", "sub", "mul", "div", "dot_general")
_FEWEST_OPERATIONS = 60
_LEAST_SHARE = 0.25


def vmap(function: Callable[[PyTree, PyTree], PyTree]) -> Callable[[PyTree, PyTree], PyTree]:
    """`jax.vmap(function, (None, 0))`, traced `as_written`, in the target's layout."""

    @jax.jit
    def on_block(shared: PyTree, rows: PyTree) -> PyTree:
        closed, results = _trace(function, shared, rows)
        # The barriers keep these two transpositions out of the loops that do the work.
        last = [jax.lax.optimization_barrier(jnp.moveaxis(x, 0, -1)) for x in jax.tree.leaves(rows)]
        inputs = [Value(x, False) for x in jax.tree.leaves(shared)] + [Value(x, True) for x in last]
        size = _count(rows)
        found = (
            jax.lax.optimization_barrier(x.spread(size)) for x in evaluate(closed, inputs, size)
        )
        return jax.tree.unflatten(results, [jnp.moveaxis(x, -1, 0) for x in found])

    def mapped(shared: PyTree, rows: PyTree) -> PyTree:
        count, choice = _count(rows), target.current().physics
        may_help = choice == "auto" and target.on_cpu() and count >= _FEWEST_ROWS
        if choice == "lanes" or (may_help and helps(_trace(function, shared, rows)[0])):
            return _in_blocks(lambda block: on_block(shared, block), rows)
        with target.as_written():
            return jax.vmap(function, (None, 0))(shared, rows)

    return mapped


def helps(closed: Any) -> bool:
    """Whether a traced function does much arithmetic on short vectors, and little else."""
    results = [*_results(closed.jaxpr)]
    short = [
        (name, kind, trips)
        for name, kind, trips in results
        if kind.shape[-1] < _WIDEST_VECTOR and jnp.issubdtype(kind.dtype, jnp.floating)
    ]
    # An operation on many vectors, as on all pairs of particles, counts several times.
    arithmetic = sum(
        trips * max(kind.size // 32 if kind.shape[-1] <= 4 else 0, 1)
        for name, kind, trips in short
        if name in _ARITHMETIC
    )
    is_physics = arithmetic >= _FEWEST_OPERATIONS and len(short) >= _LEAST_SHARE * len(results)
    return is_physics and not closed.effects  # padding would repeat an effect, such as a print


def _results(jaxpr: Any, trips: int = 1) -> Iterator[tuple[str, Any, int]]:
    """Each operation on arrays, with the type of its result, and how often it runs."""
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, [*jaxprs_in_params(equation.params)]
        for each in inner:
            yield from _results(each, trips * (equation.params["length"] if name == "scan" else 1))
        if not inner and equation.outvars and getattr(equation.outvars[0].aval, "ndim", 0):
            yield name, equation.outvars[0].aval, trips


def _trace(function: Callable[..., PyTree], shared: PyTree, rows: PyTree) -> tuple[Any, Any]:
    one = jax.tree.map(lambda x: x[0], rows)
    with target.as_written():
        closed, results = jax.make_jaxpr(function, return_shape=True)(shared, one)
    return closed, jax.tree.structure(results)


def _count(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _in_blocks(function: Callable[[PyTree], PyTree], rows: PyTree) -> PyTree:
    """Equal blocks of whole vectors. Copies of the first rows fill the last block."""
    count = _count(rows)
    blocks = 1 if target.on_accelerator() else math.ceil(count / _BLOCK)
    size = math.ceil(count / blocks / _WIDEST_VECTOR) * _WIDEST_VECTOR
    if blocks * size > count:
        rows = jax.tree.map(lambda x: x[np.arange(blocks * size) % count], rows)
    results = jax.lax.map(
        function, jax.tree.map(lambda x: x.reshape(blocks, size, *x.shape[1:]), rows)
    )
    return jax.tree.map(lambda x: x.reshape(blocks * size, *x.shape[2:])[:count], results)
