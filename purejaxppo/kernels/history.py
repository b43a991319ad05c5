"""Queues that gain one entry a step, such as a transformer's cache, recorded without repeats.

A copy for each step of a rollout would take `window` times the memory.
"""

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels.accelerators.scan import Deferred


def newest(queue: PyTree) -> PyTree:
    """From leaves [rows, window, ...], what the last step added."""
    return jax.tree.map(lambda x: x[:, -1], queue)


def before_and_after(start: PyTree, added: PyTree) -> tuple[Deferred, Deferred]:
    """The queues around each step, from the first one and each step's `newest` [steps, rows, ...].

    Their leaves are indices [steps, rows], to be cut and shuffled. `get()` then reads the queues.
    """
    entries = jax.tree.map(lambda a, b: jnp.concatenate([a.swapaxes(0, 1), b]), start, added)
    window = jax.tree.leaves(start)[0].shape[1]
    step, row = jnp.indices(jax.tree.leaves(added)[0].shape[:2], jnp.int32)

    def read(at: tuple[jax.Array, jax.Array]) -> PyTree:
        places = at[0][:, None] + jnp.arange(window)[None], at[1][:, None]
        return jax.tree.map(lambda x: x.at[places].get(mode="promise_in_bounds"), entries)

    return Deferred((step, row), read), Deferred((step + 1, row), read)
