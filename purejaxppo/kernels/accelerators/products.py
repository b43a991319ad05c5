"""A dense layer's matrix product, in a form that an accelerator can fuse if one side is short.

To *fuse* operations is to run them as one program on the device, which saves time. A sum over a
short axis can fuse if it is written elementwise, but a real matrix product can't.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.kernels import target
from purejaxppo.kernels.accelerators.short_axes import MAX_SHORT_AXIS


def dense_product(dtype: DTypeLike, x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> Any:
    """`x @ kernel`, with both rounded to `dtype` and the sum taken in float32.

    With `dtype` bound, it serves as the `dot_general` of `nn.Dense`, and ignores what else that
    layer passes.

    Args:
        dtype: The precision of the factors, such as bfloat16.
        x: The layer's input [rows, inputs].
        kernel: The layer's weights [inputs, outputs].

    Returns:
        A float32 array [rows, outputs].
    """
    x = x.astype(dtype)
    kernel = kernel.astype(dtype)
    if target.on_accelerator():
        x_32 = x.astype(jnp.float32)
        kernel_32 = kernel.astype(jnp.float32)
        inputs, outputs = kernel.shape
        # In an update, only a layer with few outputs is written elementwise. For any other, the
        # gradient of that form would move far more bytes.
        is_acting = not target.current().in_gradient
        if is_acting and inputs <= MAX_SHORT_AXIS:
            terms = [x_32[:, i, None] * kernel_32[None, i] for i in range(inputs)]
            return sum(terms[1:], start=terms[0])
        if outputs <= MAX_SHORT_AXIS or (is_acting and len(x) <= MAX_SHORT_AXIS):
            return (x_32[:, :, None] * kernel_32[None]).sum(1)
    return jnp.matmul(x, kernel, preferred_element_type=jnp.float32)
