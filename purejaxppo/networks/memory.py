"""Recurrent layers, which give a policy memory. Their hidden state is called the *carry*.

Each is called as `layer(carry, x, first)`, with inputs `x` [rows, steps, n] and flags `first`
[rows, steps]. It returns the last carry, and its outputs [rows, steps, size]. It resets the carry
before each step that is an episode's `first`. A new episode's carry is zeros, from `blank_carry`.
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

_LONGEST_INITIAL_MEMORY = 64  # the steps that a new MinGRU's slowest unit remembers


def _gru(h: jax.Array, from_x: jax.Array, from_h: jax.Array) -> tuple[PyTree, jax.Array]:
    """One step of a gated recurrent unit (Cho et al. 2014). Returns the carry and the output.

        r = σ(Wr x + Ur h),   z = σ(Wz x + Uz h),   h ← z · h + (1 − z) · tanh(W x + r · U h)

    `from_x` holds the three products with x, and `from_h` those with h, each [rows, 3 × size]. The
    reset gate r is applied after the product, as in Flax and PyTorch.
    """
    size = h.shape[-1]
    gates = nn.sigmoid(from_x[:, :-size] + from_h[:, :-size])
    reset, keep = jnp.split(gates, 2, axis=-1)
    h = keep * h + (1 - keep) * jnp.tanh(from_x[:, -size:] + reset * from_h[:, -size:])
    return h, h


def _lstm(carry: PyTree, from_x: jax.Array, from_h: jax.Array) -> tuple[PyTree, jax.Array]:
    """One step of an LSTM (Hochreiter and Schmidhuber 1997). Returns the carry and the output.

        c ← σ(forget) · c + σ(input) · tanh(candidate),   h ← σ(output) · tanh(c)

    `from_x` holds the four products with x, and `from_h` those with h, each [rows, 4 × size].
    """
    c, _ = carry
    input_gate, forget_gate, candidate, output_gate = jnp.split(from_x + from_h, 4, axis=-1)
    c = nn.sigmoid(forget_gate) * c + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    h = nn.sigmoid(output_gate) * jnp.tanh(c)
    return (c, h), h


_CELLS = {"gru": (_gru, 3), "lstm": (_lstm, 4)}  # with their numbers of gates


def _orthogonal_gates(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    """Initial weights [size, gates × size], with an orthogonal matrix for each gate."""
    size = shape[0]
    orthogonal = nn.initializers.orthogonal()
    keys = jax.random.split(key, shape[1] // size)
    return jnp.hstack(jax.lax.map(lambda key: orthogonal(key, (size, size), dtype), keys))


def memory_layer(config: NetworkConfig) -> nn.Module | None:
    """The layer that the setting `memory` asks for, or None."""
    kind = config.memory
    size = config.memory_size
    if config.memory_options and kind in (None, "gru", "lstm", "mingru"):
        raise UsageError("memory_options has no effect without the transformer or a cell's class.")
    if kind is None:
        return None
    if kind == "transformer":
        return transformer(size, config.window or 1, config.compute_dtype, config.memory_options)
    if kind == "mingru":
        return MinGRU(size, config.compute_dtype)
    if kind in MEMORIES:
        return RNN(kind, size, config.compute_dtype)
    return cell_memory(kind, size, config.memory_options)


class RNN(nn.Module):
    """A GRU or an LSTM. The products with x don't need h, so they are made before the loop."""

    kind: str
    size: int
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def blank_carry(self, rows: int) -> PyTree:
        """Zeros for a GRU's h, or for an LSTM's pair (c, h), each [rows, size]."""
        blank = jnp.zeros((rows, self.size), jnp.float32)
        return (blank, blank) if self.kind == "lstm" else blank

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, first: jax.Array) -> tuple[PyTree, jax.Array]:
        cell, gates = _CELLS[self.kind]

        def step(layer: nn.Module, carry: PyTree, from_x: jax.Array, first: jax.Array) -> PyTree:
            carry = jax.tree.map(lambda state: jnp.where(first[:, None], 0.0, state), carry)
            h = carry[1] if self.kind == "lstm" else carry
            from_h = _rounded(layer(h), self.dtype)
            return cell(carry, from_x, from_h)

        from_x = _on_all_steps(dense(gates * self.size, "inputs", self.dtype), x, first)
        recurrent = dense(gates * self.size, "recurrent", self.dtype, kernel_init=_orthogonal_gates)
        along_steps = nn.scan(step, variable_broadcast="params", split_rngs={"params": False})
        carry, outputs = along_steps(recurrent, carry, _rounded(from_x, self.dtype), first.T)
        return carry, outputs.swapaxes(0, 1)


class MinGRU(nn.Module):
    """The minimal GRU (Feng et al. 2024, arXiv:2410.01201).

        z = σ(U x),   h ← (1 − z) · h + z · W x

    The gate z doesn't read h, so h is a discounted sum, which can be taken for all steps at once.
    """

    size: int
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def blank_carry(self, rows: int) -> jax.Array:
        return jnp.zeros((rows, self.size), jnp.float32)

    @nn.compact
    def __call__(self, h: jax.Array, x: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        inputs = dense(2 * self.size, "inputs", self.dtype, bias_init=_spread_gates)
        from_x = _on_all_steps(inputs, x, first)
        gate, candidate = jnp.split(_rounded(from_x, self.dtype), 2, axis=-1)
        z = nn.sigmoid(gate)
        outputs = discounted_sums(z * candidate, 1 - z, cut=first.T[..., None], start=h)
        return outputs[-1], outputs.swapaxes(0, 1)


def _on_all_steps(layer: nn.Module, x: jax.Array, first: jax.Array) -> jax.Array:
    """Apply a dense layer to x [rows, steps, n]. The result is [steps, rows, outputs]."""
    outputs = layer(x.swapaxes(0, 1).reshape(first.size, -1))
    return outputs.reshape(*first.T.shape, -1)


def _rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Round a layer's outputs to the precision of `dtype`. The gates then compute in float32."""
    return x.astype(dtype).astype(jnp.float32)


def _spread_gates(key: jax.Array, shape: tuple[int], dtype: DTypeLike) -> jax.Array:
    """Initial biases with which the units remember for many lengths of time.

    The bias −log(T − 1) gives z = 1/T, which remembers about T steps (Tallec and Ollivier 2018).
    """
    lengths = jnp.geomspace(2, _LONGEST_INITIAL_MEMORY, shape[0] // 2, dtype=dtype)
    return jnp.concatenate([-jnp.log(lengths - 1), jnp.zeros_like(lengths)])
