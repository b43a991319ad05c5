"""Recurrent layers. Without one, the carry is empty.

Each runs along `x` [rows, steps, n], and wipes its carry before a `first` step. A carry of zeros
is that of a new episode, and `blank_carry(rows)` gives one.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.config import MEMORIES, NetworkConfig, PyTree, UsageError
from purejaxppo.kernels.recurrence import discounted_sums
from purejaxppo.networks.cells import cell_memory
from purejaxppo.networks.dense import dense
from purejaxppo.networks.transformer import transformer

_LONGEST_FIRST_MEMORY = 64  # steps


def _gru(h: jax.Array, from_x: jax.Array, from_h: jax.Array) -> tuple[PyTree, jax.Array]:
    """Cho et al. 2014, with the reset applied after the product, as in Flax and PyTorch."""
    size = h.shape[-1]
    reset, keep = jnp.split(nn.sigmoid(from_x[:, :-size] + from_h[:, :-size]), 2, axis=-1)
    h = keep * h + (1 - keep) * jnp.tanh(from_x[:, -size:] + reset * from_h[:, -size:])
    return h, h


def _lstm(carry: PyTree, from_x: jax.Array, from_h: jax.Array) -> tuple[PyTree, jax.Array]:
    write, keep, new, show = jnp.split(from_x + from_h, 4, axis=-1)
    c = nn.sigmoid(keep) * carry[0] + nn.sigmoid(write) * jnp.tanh(new)
    h = nn.sigmoid(show) * jnp.tanh(c)
    return (c, h), h


_CELLS = {"gru": (_gru, 3), "lstm": (_lstm, 4)}  # with their numbers of gates


def _orthogonal_gates(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    size, init = shape[0], nn.initializers.orthogonal()
    keys = jax.random.split(key, shape[1] // size)
    return jnp.hstack(jax.lax.map(lambda key: init(key, (size, size), dtype), keys))


def memory_layer(config: NetworkConfig) -> nn.Module | None:
    kind, size, dtype = config.memory, config.memory_size, config.compute_dtype
    options = config.memory_options
    if options and kind in (None, "gru", "lstm", "mingru"):
        raise UsageError("memory_options has no effect without the transformer or a cell's class.")
    if kind is None:
        return None
    if kind == "transformer":
        return transformer(size, config.window or 1, dtype, options)
    if kind in MEMORIES:
        return MinGRU(size, dtype) if kind == "mingru" else RNN(kind, size, dtype)
    return cell_memory(kind, size, options)


class RNN(nn.Module):
    """A GRU or an LSTM. The inputs' share of all gates is one product, for all steps at once."""

    kind: str
    size: int
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def blank_carry(self, rows: int) -> PyTree:
        """Its last leaf is the cell's output."""
        blank = jnp.zeros((rows, self.size), jnp.float32)
        return (blank, blank) if self.kind == "lstm" else blank

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, first: jax.Array) -> tuple[PyTree, jax.Array]:
        cell, gates = _CELLS[self.kind]

        def step(layer: nn.Module, carry: PyTree, from_x: jax.Array, first: jax.Array) -> PyTree:
            carry = jax.tree.map(lambda c: jnp.where(first[:, None], 0.0, c), carry)
            return cell(carry, from_x, _rounded(layer(jax.tree.leaves(carry)[-1]), self.dtype))

        inputs = dense(gates * self.size, "inputs", self.dtype)
        from_x = inputs(x.swapaxes(0, 1).reshape(first.size, -1)).reshape(*first.T.shape, -1)
        recurrent = dense(gates * self.size, "recurrent", self.dtype, kernel_init=_orthogonal_gates)
        along_steps = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        carry, outputs = along_steps(recurrent, carry, _rounded(from_x, self.dtype), first.T)
        return carry, outputs.swapaxes(0, 1)


class MinGRU(nn.Module):
    """h = (1 − z) · h + z · Wx, with z = σ(Ux). Feng et al. 2024, arXiv:2410.01201.

    The gate doesn't read h, so an associative scan can take all steps at once.
    """

    size: int
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def blank_carry(self, rows: int) -> jax.Array:
        return jnp.zeros((rows, self.size), jnp.float32)

    @nn.compact
    def __call__(self, h: jax.Array, x: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = dense(2 * self.size, "inputs", self.dtype, bias_init=_spread_gates)
        from_x = inputs(x.swapaxes(0, 1).reshape(first.size, -1)).reshape(*first.T.shape, -1)
        gate, candidate = jnp.split(_rounded(from_x, self.dtype), 2, axis=-1)
        z = nn.sigmoid(gate)
        outputs = discounted_sums(z * candidate, 1 - z, cut=first.T[..., None], start=h)
        return outputs[-1], outputs.swapaxes(0, 1)


def _rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A layer's outputs have the precision of `dtype`, and the gates are computed in float32."""
    return x.astype(dtype).astype(jnp.float32)


def _spread_gates(key: jax.Array, shape: tuple[int], dtype: DTypeLike) -> jax.Array:
    """Biases for memories of many lengths at the start (Tallec and Ollivier 2018)."""
    lengths = jnp.geomspace(2, _LONGEST_FIRST_MEMORY, shape[0] // 2, dtype=dtype)
    return jnp.concatenate([-jnp.log(lengths - 1), jnp.zeros_like(lengths)])
