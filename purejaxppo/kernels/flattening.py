"""Parameters as one vector."""

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels import target


def as_vector(tree: PyTree) -> jax.Array:
    """`ravel_pytree(tree)[0]`.

    On a CPU, XLA fuses a concatenation with its neighbours, which is up to 100 times slower than
    copying. The barriers keep it apart.
    """
    pieces = [x.ravel() for x in jax.tree.leaves(tree)]
    if not target.on_cpu():
        return jnp.concatenate(pieces)
    barrier = jax.lax.optimization_barrier
    return barrier(jnp.concatenate([barrier(x) for x in pieces]))
