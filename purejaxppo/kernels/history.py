"""Recording a queue that gains one entry at each step, such as a transformer's cache.

A queue holds the last `window` entries, so a copy of it for each step of a rollout would store
each entry `window` times. So a rollout stores only the newest, and the queues are rebuilt later.

A `Deferred` is a call that hasn't been made yet, and its `get()` makes it.
"""

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels.accelerators.scan import Deferred


def newest(queue: PyTree) -> PyTree:
    """From a queue with leaves [rows, window, ...], the entry [rows, ...] that was added last."""
    return jax.tree.map(lambda leaf: leaf[:, -1], queue)


def before_and_after(start: PyTree, added: PyTree) -> tuple[Deferred, Deferred]:
    """The queue before each step of a rollout, and the queue after it.

    Args:
        start: The queue before the first step, with leaves [rows, window, ...].
        added: Each step's `newest` entry, with leaves [steps, rows, ...].

    Returns:
        Two `Deferred`s whose leaves are indices [steps, rows], which can be cut and shuffled like
        any other data. Once they are flattened to [n], `get()` reads the queues [n, window, ...].
    """

    def concatenate(first_queue: jax.Array, later_entries: jax.Array) -> jax.Array:
        return jnp.concatenate([first_queue.swapaxes(0, 1), later_entries])

    # The entries are [window + steps, rows, ...], so the queue before step t begins at entry t.
    entries = jax.tree.map(concatenate, start, added)
    window = jax.tree.leaves(start)[0].shape[1]
    steps, rows = jnp.indices(jax.tree.leaves(added)[0].shape[:2], jnp.int32)

    def read_queues(steps_and_rows: tuple[jax.Array, jax.Array]) -> PyTree:
        step, row = steps_and_rows
        index = (step[:, None] + jnp.arange(window)[None], row[:, None])
        return jax.tree.map(lambda leaf: leaf.at[index].get(mode="promise_in_bounds"), entries)

    return Deferred((steps, rows), read_queues), Deferred((steps + 1, rows), read_queues)
