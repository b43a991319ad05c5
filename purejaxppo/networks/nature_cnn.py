"""The convolutions of DQN (Mnih et al. 2015), with which most results on Atari are published."""

import math

import flax.linen as nn
import jax
from jax.typing import DTypeLike

from purejaxppo.kernels.wide_convolution import convolve_unpadded
from purejaxppo.networks.convolution import as_channels_last

_LAYERS = (32, 8, 4), (64, 4, 2), (64, 3, 1)  # channels, kernel size and stride
SMALLEST_SIDE = 36


class NatureCNN(nn.Module):
    """Takes what `ConvNet` takes. The paper's dense layer is `hidden = [512]`."""

    channels_first: bool
    dtype: DTypeLike

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = as_channels_last(images, self.channels_first).astype(self.dtype)
        start = nn.initializers.orthogonal(math.sqrt(2))
        for i, (channels, size, stride) in enumerate(_LAYERS):
            kernel = self.param(f"kernel_{i}", start, (size, size, x.shape[3], channels), "float32")
            bias = self.param(f"bias_{i}", nn.initializers.zeros, (1, 1, 1, channels), "float32")
            x = nn.relu(convolve_unpadded(x, kernel.astype(x.dtype), stride) + bias.astype(x.dtype))
        return x.reshape(len(images), -1)
