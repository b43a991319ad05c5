"""The convolutions of DQN (Mnih et al. 2015), with which most results on Atari are published."""

import math

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from purejaxppo.kernels.wide_convolution import convolve_unpadded
from purejaxppo.networks.convolution import as_channels_last

_LAYERS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # channels, kernel size and stride
SMALLEST_SIDE = 36  # of an image that leaves at least one pixel after those layers


class NatureCNN(nn.Module):
    """From images [batch, *stack, *image] to features [batch, n].

    The paper's dense layer isn't a part of it. For that, set `hidden = [512]`.
    """

    channels_first: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = as_channels_last(images, self.channels_first).astype(self.dtype)
        orthogonal = nn.initializers.orthogonal(math.sqrt(2))
        for i, (channels, size, stride) in enumerate(_LAYERS):
            shape = (size, size, x.shape[3], channels)
            kernel = self.param(f"kernel_{i}", orthogonal, shape, "float32")
            bias = self.param(f"bias_{i}", nn.initializers.zeros, (1, 1, 1, channels), "float32")
            x = nn.relu(convolve_unpadded(x, kernel.astype(x.dtype), stride) + bias.astype(x.dtype))
        return x.reshape(len(images), -1)
