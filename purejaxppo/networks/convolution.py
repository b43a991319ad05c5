"""The default network for images."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from purejaxppo.kernels.convolution import convolve
from purejaxppo.networks.scaling import LARGEST_GRID_SIDE


class Conv(nn.Module):
    """As `nn.Conv`, in the dtype of its input, with its filters stored as one matrix."""

    channels: int
    size: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = self.size**2 * x.shape[-1], self.channels
        kernel = self.param("kernel", nn.initializers.he_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.channels,), jnp.float32)
        filters = kernel.reshape(self.size, self.size, -1, self.channels).astype(x.dtype)
        return convolve(x, filters, self.stride) + bias.reshape(1, 1, 1, -1).astype(x.dtype)


class ConvNet(nn.Module):
    """Takes [batch, *stack, image], and passes each image of a stack through the same filters."""

    channels_first: bool
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = as_channels_last(images, self.channels_first).astype(self.dtype)
        for i, (channels, size, stride) in enumerate(_layers(min(x.shape[1:3]))):
            # Stored runs know the layers by this name.
            x = nn.relu(Conv(channels, size, stride, name=f"Dense_{i}")(x))
        return x.reshape(len(images), -1)


def as_channels_last(images: jax.Array, channels_first: bool) -> jax.Array:
    """[batch, *stack, image] as [batch × stack, height, width, channels]."""
    if images.ndim == 3:
        images = images[..., None]
    elif channels_first:
        images = jnp.moveaxis(images, -3, -1)
    return images.reshape(-1, *images.shape[-3:])


def _layers(side: int) -> list[tuple[int, int, int]]:
    """Channels, kernel size and stride: keep every cell of a small grid, shrink a large image."""
    if side <= LARGEST_GRID_SIDE:
        return [(16, 3, 1)]
    halvings = max(1, math.ceil(math.log2(side / 4 / 6)))
    return [(16, 4, 4)] + [(min(32 * 2**i, 64), 3, 2) for i in range(halvings)]
