"""A network as a user would write it, in ordinary Flax."""

import flax.linen as nn
import jax


class Residual(nn.Module):
    """Blocks of LayerNorm and two dense layers, each added to its own input."""

    width: int = 64
    blocks: int = 2

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        x = nn.Dense(self.width)(obs)
        for _ in range(self.blocks):
            hidden = nn.relu(nn.Dense(self.width)(nn.LayerNorm()(x)))
            x = x + nn.Dense(self.width)(hidden)
        return nn.LayerNorm()(x)
