"""A dense layer's product. On an accelerator a thin one is written out, and so fuses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.kernels import target
from purejaxppo.kernels.accelerators.short_axes import MOST_TERMS


def dense_product(dtype: DTypeLike, x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> Any:
    """As `nn.Dense`'s `dot_general`: `x @ kernel`, with both in `dtype`, summed in float32."""
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    if target.on_accelerator():
        wide_x, wide_kernel = x.astype(jnp.float32), kernel.astype(jnp.float32)
        # An update writes out only its heads: the others' gradients would move far more bytes.
        is_acting = not target.current().in_gradient
        if is_acting and len(kernel) <= MOST_TERMS:
            first, *rest = (wide_x[:, k, None] * wide_kernel[None, k] for k in range(len(kernel)))
            return sum(rest, first)
        if kernel.shape[1] <= MOST_TERMS or (is_acting and len(x) <= MOST_TERMS):
            return (wide_x[:, :, None] * wide_kernel[None]).sum(1)
    return jnp.matmul(x, kernel, preferred_element_type=jnp.float32)
