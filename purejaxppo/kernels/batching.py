"""Doing work for many rows or members: all at once, one after another, or only if any needs it.

A *row* is one environment or one sample. On a CPU, a *kernel* is a function that our compiler has
turned into machine code, and it takes a *tile* of a few rows at a time.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from purejaxppo.config import PyTree
from purejaxppo.kernels import target
from purejaxppo.kernels.rows import over_rows

T = TypeVar("T")

# On an accelerator each part launches kernels of its own. A few parts are enough, since a forward
# pass needs far less memory than an update.
_MAX_PARTS_ON_ACCELERATOR = 8


def any_row(flags: jax.Array) -> jax.Array:
    """Whether a flag is set in any of the rows that are computed together. It is a scalar.

    Under `vmap` those are the rows of all members, so a `lax.cond` on it stays a real branch. In a
    kernel they are the rows of one tile. So use it only to decide whether to do work that changes
    nothing for a row whose flag isn't set.
    """
    return _any_row_p.bind(flags)


def _batch_any_row(arrays: Sequence[jax.Array], axes: Sequence[int]) -> tuple[jax.Array, None]:
    """What `any_row` does under `vmap`: it looks along the mapped axis too, and gives one flag."""
    return _any_row_p.bind(*arrays), None


_any_row_p = Primitive("any_row")
_any_row_p.def_impl(jnp.any)
_any_row_p.def_abstract_eval(lambda flags: flags.update(shape=(), sharding=None))
batching.primitive_batchers[_any_row_p] = _batch_any_row
mlir.register_lowering(_any_row_p, mlir.lower_fun(jnp.any, multiple_results=False))


def only_if_any(flags: jax.Array, work: Callable[[], T], otherwise: T) -> T:
    """`work()`, which a CPU skips if no flag is set.

    An accelerator always does the work, since a branch would make the host wait for the device.

    Args:
        flags: Booleans that say which rows need the work.
        work: Computes the result. In each row whose flag isn't set, it must give `otherwise`.
        otherwise: The result if the work is skipped.
    """
    if target.current().platform not in ("cpu", "kernel"):
        return work()
    return jax.lax.cond(any_row(flags), work, lambda: otherwise)


def map_rows(name: str, function: Callable[[PyTree], PyTree], tree: PyTree, parts: int) -> PyTree:
    """Apply a function of independent rows to every step of a rollout.

    Args:
        name: What `purejaxppo benchmark` calls the function.
        function: It takes a tree of arrays [n, ...] for any n, and gives arrays [n, ...].
        tree: Arrays [steps, rows, ...].
        parts: Without a kernel, the samples are taken in up to this many parts, to save memory.

    Returns:
        The function's results, as arrays [steps, rows, ...].
    """
    leading_shape = jax.tree.leaves(tree)[0].shape[:2]
    samples = math.prod(leading_shape)

    def merge_first_two_axes(array: jax.Array) -> jax.Array:
        return array.reshape(samples, *array.shape[2:])

    flat = jax.tree.map(merge_first_two_axes, tree)

    def in_parts() -> PyTree:
        """Apply the function to equal parts of the samples in turn, and join the results."""
        max_parts = min(parts, _MAX_PARTS_ON_ACCELERATOR) if target.on_accelerator() else parts
        count = max(n for n in range(1, max_parts + 1) if samples % n == 0)
        by_part = jax.tree.map(lambda x: x.reshape(count, samples // count, *x.shape[1:]), flat)
        return jax.tree.map(merge_first_two_axes, jax.lax.map(function, by_part))

    results = over_rows(name, lambda: function(flat), flat, otherwise=in_parts)
    return jax.tree.map(lambda x: x.reshape(*leading_shape, *x.shape[1:]), results)


def member_by_member(function: Callable[..., T]) -> Callable[..., T]:
    """`function`, except that under `vmap` on a CPU it loops over the members.

    This avoids a deadlock in jaxlib 0.10. A batched LAPACK call, as in an orthogonal initialiser,
    waits on the thread pool that it runs in. With as many such calls as cores, none can finish.
    """

    def for_this_platform(*args: Any) -> T:
        if target.on_cpu():
            return jax.custom_batching.sequential_vmap(function)(*args)
        return function(*args)

    return target.for_each_platform(for_this_platform)


def by_member_count(
    choose: Callable[[int], Callable[..., T]], in_one_env: bool = False
) -> Callable[..., T]:
    """A function that behaves like `choose(members)`, where the `vmap`s around it set `members`.

    Inside a `vmap` of size 3 inside one of size 2, it calls the function `choose(6)`. That function
    must take every traced array as an argument, and none from its closure.

    Args:
        choose: Gives the function for a number of members.
        in_one_env: The innermost `vmap` is over environments, so its size doesn't count.
    """

    @jax.custom_batching.custom_vmap
    def chosen(*args: Any) -> T:
        return choose(1)(*args)

    @chosen.def_vmap
    def under_vmap(size: int, batched: Any, *args: Any) -> tuple[T, Any]:
        in_axes = tuple(jax.tree.map(lambda is_batched: 0 if is_batched else None, batched))
        members = 1 if in_one_env else size

        # Further `vmap`s may follow outside this one, so the choice is put off again.
        def choose_mapped(outer_members: int) -> Callable[..., T]:
            return jax.vmap(choose(outer_members * members), in_axes)

        result = by_member_count(choose_mapped)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return chosen
