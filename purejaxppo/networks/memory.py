"""The recurrent layer. Without one, the carry is empty."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from purejaxppo.env import PyTree

_CELLS = {"gru": nn.GRUCell, "lstm": nn.OptimizedLSTMCell}


def blank_carry(memory: str | None, size: int, rows: int) -> PyTree:
    """The carry with which an episode begins."""
    if memory is None:
        return ()
    blank = jnp.zeros((rows, size), jnp.float32)
    return (blank, blank) if memory == "lstm" else blank


class Memory(nn.Module):
    """Runs a cell along `x` [rows, steps, n], wiping the carry before each `first` step."""

    kind: str
    size: int

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, first: jax.Array) -> tuple[PyTree, jax.Array]:
        def step(cell: nn.Module, carry: PyTree, x: jax.Array, first: jax.Array) -> PyTree:
            return cell(jax.tree.map(lambda c: jnp.where(first[:, None], 0.0, c), carry), x)

        along_steps = nn.scan(
            step, variable_broadcast="params", split_rngs={"params": False}, in_axes=1, out_axes=1
        )
        return along_steps(_CELLS[self.kind](self.size, name="cell"), carry, x, first)
