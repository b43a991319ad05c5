"""A dense layer, for the small and thin matrices of a policy."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.kernels import native, target
from purejaxppo.kernels.short_axes import MOST_TERMS


def dense_layer(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    norm: Sequence[jax.Array] = (),
    activation: str | None = None,
    dtype: DTypeLike = jnp.float32,
) -> jax.Array:
    """activation(LayerNorm(x @ kernel + bias)) in `dtype`, for `x` [rows, features].

    `norm` is the LayerNorm's scale and shift, if there is one. `activation` is a name in Flax.
    """
    is_native = target.on_cpu() and target.current().native and native.is_available()
    if not (is_native and x.size and kernel.size):
        return _layer(activation, x.astype(dtype), kernel, (bias, *norm))
    x = x if x.dtype == jnp.uint8 else x.astype(dtype)
    return native.layer(_REFERENCES[activation], activation, x, kernel, jnp.stack([bias, *norm]))


def _layer(activation: str | None, x: jax.Array, kernel: jax.Array, vectors: Any) -> jax.Array:
    bias, *norm = vectors
    x = affine(x, kernel, bias)
    if norm:
        layer: Any = nn.LayerNorm(dtype=x.dtype, parent=None)
        x = layer.apply({"params": {"scale": norm[0], "bias": norm[1]}}, x)
    return getattr(nn, activation)(x) if activation else x


@target.compiling_for(None)
def _reference(activation: str | None, x: jax.Array, *weights: jax.Array) -> jax.Array:
    return _layer(activation, x.astype(jnp.float32), *weights)


_REFERENCES = {name: partial(_reference, name) for name in native.ACTIVATIONS}


def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """`x @ kernel + bias` for `x` [rows, features]: in the dtype of `x`, and summed in float32."""
    is_trained_on_cpu = target.on_cpu() and target.current().in_gradient
    return (_with_cpu_backward_pass if is_trained_on_cpu else _affine)(x, kernel, bias)


def _affine(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    return (_product(x, kernel) + bias[None]).astype(x.dtype)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b`. As multiplications and sums, a thin one fuses with its neighbours."""
    b = b.astype(a.dtype)
    wide_a, wide_b = a.astype(jnp.float32), b.astype(jnp.float32)
    # A GPU's update writes out only its heads: the others' gradients would move far more bytes.
    is_acting_on_accelerator = target.on_accelerator() and not target.current().in_gradient
    if (target.on_cpu() or is_acting_on_accelerator) and len(b) <= MOST_TERMS:
        first, *rest = (wide_a[:, k, None] * wide_b[None, k] for k in range(len(b)))
        return sum(rest, first)
    is_head = target.on_accelerator() and b.shape[1] <= MOST_TERMS
    if is_head or (is_acting_on_accelerator and len(a) <= MOST_TERMS):
        return (wide_a[:, :, None] * wide_b[None]).sum(1)
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _forward(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> tuple[jax.Array, tuple]:
    # Transposed here, it is transposed once for all steps of a scan.
    return _affine(x, kernel, bias), (x, kernel.T)


def _backward(saved: tuple, grad: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    x, transposed = saved
    by_kernel, by_bias = _sums_on_cpu(x, grad)
    return _product(grad, transposed).astype(x.dtype), by_kernel, by_bias


def _sums_on_cpu(x: jax.Array, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """XLA would fold a transpose into a slower product, so the thinner side is really copied."""
    really = jax.lax.optimization_barrier
    if grad.shape[1] < x.shape[1]:
        flipped = really(grad.T)
        return really(_product(flipped, x)).T, flipped.sum(1, jnp.float32)
    return _product(really(x.T), grad), grad.sum(0, jnp.float32)


_with_cpu_backward_pass = jax.custom_vjp(_affine)
_with_cpu_backward_pass.defvjp(_forward, _backward)
