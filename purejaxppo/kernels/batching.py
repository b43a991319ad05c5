"""Doing work for many rows or members: all at once, in turn, or only where it is needed."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels import target

T = TypeVar("T")

# Each part costs an accelerator its launches, and a forward pass needs far less than an update.
_MOST_PARTS = 8


@jax.custom_batching.custom_vmap
def in_any_member(flags: jax.Array) -> jax.Array:
    """`flags`, or under `vmap`, whether each is set in any member: one answer for them all."""
    return flags


@in_any_member.def_vmap
def _in_any_of_batch(size: int, batched: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_member(flags.any(0)), False


def only_if_any(flags: jax.Array, work: Callable[[], T], otherwise: T) -> T:
    """`work()`, which must give `otherwise` when no flag is set. A CPU then skips it.

    On an accelerator a branch would make the host wait for the device.
    """
    if not target.on_cpu():
        return work()
    return jax.lax.cond(in_any_member(flags.any()), work, lambda: otherwise)


def map_rows(function: Callable[[PyTree], jax.Array], tree: PyTree, parts: int) -> jax.Array:
    """`function` from [n, ...] to [n], over a tree [steps, rows, ...]. `parts` bound the memory."""
    leading = jax.tree.leaves(tree)[0].shape[:2]
    most = min(parts, _MOST_PARTS) if target.on_accelerator() else parts
    parts = max(n for n in range(1, most + 1) if math.prod(leading) % n == 0)
    split = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[2:]), tree)
    return jax.lax.map(function, split).reshape(leading)


def map_rows_where(
    needed: jax.Array, function: Callable[[PyTree], jax.Array], tree: PyTree, parts: int
) -> jax.Array:
    """`map_rows`, right where `needed` [steps, rows]. A CPU leaves out the other steps."""
    if not target.on_cpu():
        return map_rows(function, tree, parts)

    def one_step(step: jax.Array, results: jax.Array) -> jax.Array:
        def work() -> jax.Array:
            return results.at[step].set(function(jax.tree.map(lambda x: x[step], tree)))

        return jax.lax.cond(wanted[step], work, lambda: results)

    wanted = in_any_member(needed.any(1))
    return jax.lax.fori_loop(0, len(needed), one_step, jnp.zeros(needed.shape, jnp.float32))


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
