"""A convolution, which a CPU computes as one matrix product."""

import math

import jax
import jax.numpy as jnp

from purejaxppo.kernels import target


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolve images with square filters, with "SAME" padding, as Flax's `nn.Conv` does.

    XLA's own convolution is about ten times slower on a CPU, and slower still under `vmap`.

    Args:
        x: The images [n, height, width, depth].
        kernel: The filters [size, size, depth, channels].
        stride: How many pixels the filters move at a time.

    Returns:
        An array [n, ceil(height / stride), ceil(width / stride), channels].
    """
    if not target.on_cpu():
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), "SAME", dimension_numbers=layout
        )
    patches = _patches(x, len(kernel), stride)
    patch_size = patches.shape[-1]
    product = patches.reshape(-1, patch_size) @ kernel.reshape(patch_size, -1)
    return product.reshape(*patches.shape[:3], -1)


def _patches(x: jax.Array, size: int, stride: int) -> jax.Array:
    """The pixels that a filter covers at each position: [n, rows, columns, size² × depth]."""
    n, height, width, depth = x.shape
    rows = math.ceil(height / stride)
    columns = math.ceil(width / stride)
    padding = jax.lax.padtype_to_pads((height, width), (size, size), (stride, stride), "SAME")
    padded = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    if size == stride:
        # The patches don't overlap, so they are only a rearrangement of the image.
        squares = padded.reshape(n, rows, size, columns, size, -1).swapaxes(2, 3)
        return squares.reshape(n, rows, columns, -1)

    # Each of these slices holds pixel (i, j) of every patch.
    slices = []
    for i in range(size):
        for j in range(size):
            start = (0, i, j, 0)
            limit = (n, i + (rows - 1) * stride + 1, j + (columns - 1) * stride + 1, depth)
            slices.append(jax.lax.slice(padded, start, limit, strides=(1, stride, stride, 1)))
    return jnp.concatenate(slices, axis=-1)
