"""An unpadded convolution with many channels, whose patches would overflow a CPU's cache.

Inside a loop, XLA's CPU code is fast for one layout alone, and about 60 times slower for those of
a gradient or of `vmap`. So each of the three products is written out in that layout.
"""

import jax

from purejaxppo.kernels import target

_LAYOUT = "NHWC", "HWIO", "NHWC"


def convolve_unpadded(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`x` [n, height, width, depth] with `kernel` [size, size, depth, channels].

    `stride` divides the kernel's size.
    """
    if not target.on_cpu():
        return _convolve(x, kernel, stride)
    # With each tile of stride × stride as one deep pixel, the stride is 1.
    rows, columns = (side // stride for side in x.shape[1:3])
    tiles = x[:, : rows * stride, : columns * stride].reshape(
        -1, rows, stride, columns, stride, x.shape[3]
    )
    size = len(kernel) // stride
    filters = kernel.reshape(size, stride, size, stride, *kernel.shape[2:]).swapaxes(1, 2)
    return _with_own_gradient(
        tiles.swapaxes(2, 3).reshape(len(x), rows, columns, -1),
        filters.reshape(size, size, -1, kernel.shape[3]),
    )


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1, padding: int = 0) -> jax.Array:
    pads = [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), pads, dimension_numbers=_LAYOUT
    )


def _as_laid_out(x: jax.Array, kernel: jax.Array, padding: int = 0) -> jax.Array:
    """The barriers keep XLA from folding a transposition into it."""
    keep = jax.lax.optimization_barrier
    one = jax.custom_batching.sequential_vmap(
        lambda x, k: keep(_convolve(keep(x), keep(k), 1, padding))
    )
    return one(x, kernel)


@jax.custom_vjp
def _with_own_gradient(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _as_laid_out(x, kernel)


def _backward(inputs: tuple[jax.Array, jax.Array], grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = inputs
    of_x = _as_laid_out(grad, kernel[::-1, ::-1].swapaxes(2, 3), len(kernel) - 1)
    of_kernel = _as_laid_out(x.transpose(3, 1, 2, 0), grad.transpose(1, 2, 0, 3))
    return of_x, of_kernel.transpose(1, 2, 0, 3)


_with_own_gradient.defvjp(lambda x, kernel: (_as_laid_out(x, kernel), (x, kernel)), _backward)
