"""Running two networks of the same shape, such as an actor and a critic, as one batched network.

On a GPU or a TPU, launching each operation takes time, and this halves the number of launches.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels import target

# With fewer rows, stacking the weights costs as much as the launches that it saves.
_FEWEST_ROWS = 256
# If both networks read the same input, a narrow one is stacked anyway. A wider one isn't copied.
_MAX_COPIED_WIDTH = 64


def are_worth_stacking(first: PyTree, second: PyTree, rows: int) -> bool:
    """Whether to call `stacked` with these two sets of arguments, for a batch of `rows`.

    It is only worth it in an update on an accelerator, since acting doesn't wait for the critic.
    """
    if not (target.on_accelerator() and target.current().in_gradient and rows >= _FEWEST_ROWS):
        return False
    return jax.tree.map(jnp.shape, first) == jax.tree.map(jnp.shape, second)


def stacked(function: Callable[..., Any], first: tuple, second: tuple) -> tuple[Any, Any]:
    """`function(*first), function(*second)`, with one matrix product for each pair of layers."""
    arguments = []
    in_axes: list[int | None] = []
    for one, other in zip(first, second, strict=True):
        if one is other and _is_wide(one):
            arguments.append(one)
            in_axes.append(None)
        else:
            arguments.append(jax.tree.map(lambda a, b: jnp.stack([a, b]), one, other))
            in_axes.append(0)
    results = jax.vmap(function, tuple(in_axes), axis_size=2)(*arguments)
    # Turn a tree of pairs into a pair of trees.
    tree_of_pairs = jax.tree.map(jnp.unstack, results)
    return jax.tree.transpose(jax.tree.structure(results), None, tree_of_pairs)


def _is_wide(tree: PyTree) -> bool:
    return any(leaf.shape[-1] > _MAX_COPIED_WIDTH for leaf in jax.tree.leaves(tree))
