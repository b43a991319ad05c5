"""Doing work for many rows or members: all at once, in turn, or only where it is needed."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from purejaxppo.config import PyTree
from purejaxppo.kernels import target
from purejaxppo.kernels.rows import over_rows

T = TypeVar("T")

# Each part costs an accelerator its launches, and a forward pass needs far less than an update.
_MOST_PARTS = 8


_any_row_p = Primitive("any_row")
_any_row_p.def_impl(jnp.any)
_any_row_p.def_abstract_eval(lambda flags: flags.update(shape=(), sharding=None))
batching.primitive_batchers[_any_row_p] = lambda arrays, _: (_any_row_p.bind(*arrays), None)
mlir.register_lowering(_any_row_p, mlir.lower_fun(jnp.any, multiple_results=False))


def any_row(flags: jax.Array) -> jax.Array:
    """Whether a flag is set in any of the rows that are computed together.

    Under `vmap` those are the rows of all members, and in a kernel those of one tile. So it may
    only decide whether to do work that changes nothing for a row whose flag isn't set.
    """
    return _any_row_p.bind(flags)


def only_if_any(flags: jax.Array, work: Callable[[], T], otherwise: T) -> T:
    """`work()`, which must give `otherwise` in each row whose flag isn't set. A CPU may skip it.

    On an accelerator a branch would make the host wait for the device.
    """
    if target.current().platform not in ("cpu", "kernel"):
        return work()
    return jax.lax.cond(any_row(flags), work, lambda: otherwise)


def map_rows(name: str, function: Callable[[PyTree], PyTree], tree: PyTree, parts: int) -> PyTree:
    """`function` of rows [n, ...], over a tree [steps, rows, ...].

    Plain JAX takes the rows in `parts`, which bounds the memory.
    """
    leading = jax.tree.leaves(tree)[0].shape[:2]
    flat = jax.tree.map(lambda x: x.reshape(math.prod(leading), *x.shape[2:]), tree)

    def in_parts() -> PyTree:
        most = min(parts, _MOST_PARTS) if target.on_accelerator() else parts
        count = max(n for n in range(1, most + 1) if math.prod(leading) % n == 0)
        split = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), flat)
        results = jax.lax.map(function, split)
        return jax.tree.map(lambda x: x.reshape(math.prod(leading), *x.shape[2:]), results)

    results = over_rows(name, lambda: function(flat), flat, otherwise=in_parts)
    return jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), results)


def member_by_member(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, which under `vmap` on a CPU loops over the members.

    Batched LAPACK calls, as in orthogonal initialisers, wait on the thread pool that runs them:
    with as many at once as there are cores, jaxlib 0.10 deadlocks.
    """

    def chosen(*args: Any) -> T:
        in_turn = jax.custom_batching.sequential_vmap(function)
        return in_turn(*args) if target.on_cpu() else function(*args)

    return target.for_each_platform(chosen)


def by_member_count(
    choose: Callable[[int], Callable[..., T]], in_one_env: bool = False
) -> Callable[..., T]:
    """The function that `choose` gives for the number of members in all enclosing `vmap`s.

    `in_one_env`, the innermost `vmap` is over environments, and doesn't count.
    Every traced value that it uses must be among its arguments.
    """

    @jax.custom_batching.custom_vmap
    def chosen(*args: Any) -> T:
        return choose(1)(*args)

    @chosen.def_vmap
    def _(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        axes = tuple(jax.tree.map(lambda is_batched: 0 if is_batched else None, batched))
        members = 1 if in_one_env else size
        result = by_member_count(lambda outer: jax.vmap(choose(outer * members), axes))(*args)
        return result, jax.tree.map(lambda _: True, result)

    return chosen
