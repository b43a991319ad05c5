"""A tree of parameters as one vector."""

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels import target


def as_vector(tree: PyTree) -> jax.Array:
    """All the tree's numbers end to end, as `jax.flatten_util.ravel_pytree` gives them.

    On a CPU, XLA fuses a concatenation with the operations around it, and the result is up to 100
    times slower than copying. The barriers prevent that fusion.
    """
    pieces = [leaf.ravel() for leaf in jax.tree.leaves(tree)]
    if not target.on_cpu():
        return jnp.concatenate(pieces)
    pieces = [jax.lax.optimization_barrier(piece) for piece in pieces]
    return jax.lax.optimization_barrier(jnp.concatenate(pieces))
