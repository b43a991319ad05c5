"""The default network for images."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.kernels.convolution import convolve
from purejaxppo.networks.scaling import LARGEST_GRID_SIDE


class Conv(nn.Module):
    """A convolution of images [batch, height, width, channels], computed in their dtype.

    It is like `nn.Conv`, but stores its filters as one matrix [size² × input channels, channels].
    """

    channels: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size**2 * x.shape[-1], self.channels)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.channels,), jnp.float32)
        filters = kernel.reshape(self.size, self.size, -1, self.channels).astype(x.dtype)
        return convolve(x, filters, self.stride) + bias.reshape(1, 1, 1, -1).astype(x.dtype)


class ConvNet(nn.Module):
    """Convolutions with ReLUs, from images [batch, *stack, *image] to features [batch, n].

    Each image of a stack passes through the same filters.
    """

    channels_first: bool
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = as_channels_last(images, self.channels_first).astype(self.dtype)
        shorter_side = min(x.shape[1:3])
        for i, (channels, size, stride) in enumerate(_layers(shorter_side)):
            # Stored runs know the layers by this name.
            x = nn.relu(Conv(channels, size, stride, name=f"Dense_{i}")(x))
        return x.reshape(len(images), -1)


def as_channels_last(images: jax.Array, channels_first: bool) -> jax.Array:
    """Turn images [batch, *stack, *image] into [batch × stack, height, width, channels]."""
    if images.ndim == 3:
        images = images[..., None]
    elif channels_first:
        images = jnp.moveaxis(images, -3, -1)
    return images.reshape(-1, *images.shape[-3:])


def _layers(side: int) -> list[tuple[int, int, int]]:
    """The channels, kernel size and stride of each layer, for images with this shorter side."""
    if side <= LARGEST_GRID_SIDE:
        return [(16, 3, 1)]  # every cell of a small grid matters, so none is skipped
    # The first layer divides the side by 4, and the others halve it until it is at most 6.
    layers = [(16, 4, 4)]
    halvings = max(1, math.ceil(math.log2(side / 4 / 6)))
    for i in range(halvings):
        channels = min(32 * 2**i, 64)
        layers.append((channels, 3, 2))
    return layers
