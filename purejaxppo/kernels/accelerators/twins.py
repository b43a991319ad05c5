"""Two networks of one shape, such as actor and critic, run as one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels import target

# With fewer rows, the copies of the weights cost as much as the launches that they save.
_FEWEST_ROWS = 256
# An input wider than this is read once by both networks. A narrow one is cheaper to copy.
_WIDEST_COPIED = 64


def are_worth_stacking(first: PyTree, second: PyTree, rows: int) -> bool:
    """Only in an update, since acting doesn't wait for the critic."""
    if not (target.on_accelerator() and target.current().in_gradient and rows >= _FEWEST_ROWS):
        return False
    return jax.tree.map(jnp.shape, first) == jax.tree.map(jnp.shape, second)


def stacked(function: Callable[..., Any], first: tuple, second: tuple) -> tuple[Any, Any]:
    """`function(*first), function(*second)`, with one product for each pair of layers."""
    pairs = list(zip(first, second, strict=True))
    axes = tuple(None if a is b and _is_wide(a) else 0 for a, b in pairs)
    both = [
        a if axis is None else jax.tree.map(lambda *xs: jnp.stack(xs), a, b)
        for axis, (a, b) in zip(axes, pairs, strict=True)
    ]
    results = jax.vmap(function, axes, axis_size=2)(*both)
    halves = jax.tree.map(jnp.unstack, results)
    return jax.tree.transpose(jax.tree.structure(results), None, halves)


def _is_wide(tree: PyTree) -> bool:
    return any(x.shape[-1] > _WIDEST_COPIED for x in jax.tree.leaves(tree))
