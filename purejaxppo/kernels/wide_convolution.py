"""An unpadded convolution with many channels, whose patches would overflow a CPU's cache.

`convolution.py` would copy those patches, so this file uses XLA's convolution. Inside a loop on a
CPU, that is fast for one layout of the axes, and about 60 times slower for the layouts that a
gradient or a `vmap` makes. So the convolution and both its gradients are written in the fast one.

A *patch* is the pixels that a filter covers at one position. XLA is JAX's compiler.
"""

import jax

from purejaxppo.kernels import target

_LAYOUT = ("NHWC", "HWIO", "NHWC")


def convolve_unpadded(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolve images with square filters, with "VALID" padding.

    Args:
        x: The images [n, height, width, depth].
        kernel: The filters [size, size, depth, channels].
        stride: How many pixels the filters move at a time. It must divide `size`.

    Returns:
        An array [n, (height − size) // stride + 1, (width − size) // stride + 1, channels].
    """
    if not target.on_cpu():
        return _convolve(x, kernel, stride)

    # Space to depth: each square of stride × stride pixels becomes one pixel with more channels,
    # in both the images and the filters. The stride is then 1.
    n, height, width, depth = x.shape
    rows = height // stride
    columns = width // stride
    cropped = x[:, : rows * stride, : columns * stride]
    squares = cropped.reshape(n, rows, stride, columns, stride, depth)
    size = len(kernel) // stride
    channels = kernel.shape[3]
    filter_squares = kernel.reshape(size, stride, size, stride, depth, channels).swapaxes(1, 2)
    images = squares.swapaxes(2, 3).reshape(n, rows, columns, -1)
    filters = filter_squares.reshape(size, size, -1, channels)
    return _convolve_with_fast_gradient(images, filters)


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: int = 0) -> jax.Array:
    amounts = [(padding, padding), (padding, padding)]
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), amounts, dimension_numbers=_LAYOUT
    )


def _convolve_in_fast_layout(x: jax.Array, kernel: jax.Array, padding: int = 0) -> jax.Array:
    """A convolution with stride 1, which XLA must compute with its axes in the fast order.

    The barriers stop XLA from folding a transposition into it, and `vmap` becomes a loop.
    """
    barrier = jax.lax.optimization_barrier

    @jax.custom_batching.sequential_vmap
    def for_one_member(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return barrier(_convolve(barrier(x), barrier(kernel), padding=padding))

    return for_one_member(x, kernel)


@jax.custom_vjp
def _convolve_with_fast_gradient(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _convolve_in_fast_layout(x, kernel)


def _forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """The forward pass: the convolution, and the inputs to keep for the backward pass."""
    return _convolve_in_fast_layout(x, kernel), (x, kernel)


def _backward(inputs: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gradients for the images and for the filters. Each is a convolution too."""
    x, kernel = inputs
    # For the images, flip the filters, and swap their input and output channels.
    flipped = kernel[::-1, ::-1].swapaxes(2, 3)
    x_grad = _convolve_in_fast_layout(grad, flipped, padding=len(kernel) - 1)
    # For the filters, `grad` acts as a filter, and the batch is summed over as channels are.
    kernel_grad = _convolve_in_fast_layout(x.transpose(3, 1, 2, 0), grad.transpose(1, 2, 0, 3))
    return x_grad, kernel_grad.transpose(1, 2, 0, 3)


_convolve_with_fast_gradient.defvjp(_forward, _backward)
