"""The gated Transformer-XL as memory (Parisotto et al. 2020, arXiv:1910.06764)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from purejaxppo.config import UsageError, settings, unknown_name

_OPTIONS = {"layers": 2, "heads": 4}
_GATE_BIAS = 2.0  # each layer begins near the identity, so the policy begins near reactive
_LONGEST_WINDOW = 8192
_MASKED = -1e9


class Cache(NamedTuple):
    """The last `window` steps, oldest first. No gradient flows into them."""

    inputs: jax.Array  # [rows, window, layers, size]: what each layer's attention read
    reach: jax.Array  # [rows, window]: how many steps each could see, itself included


class Transformer(nn.Module):
    """Each layer attends over the last `window` steps, within the episode."""

    size: int
    window: int
    layers: int
    heads: int
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def blank_carry(self, rows: int) -> Cache:
        shape = rows, self.window, self.layers, self.size
        return Cache(jnp.zeros(shape, jnp.float32), jnp.zeros(shape[:2], jnp.float32))

    @nn.compact
    def __call__(self, cache: Cache, x: jax.Array, first: jax.Array) -> tuple[Cache, jax.Array]:
        steps = np.arange(first.shape[1])
        reach = jnp.minimum(_steps_into_episode(first, cache.reach[:, -1]), self.window)
        # [steps, window + steps]: how far each key, cached or new, lies behind each query.
        distance = steps[:, None] - np.arange(-self.window, len(steps))[None]
        is_visible = (reach[..., None] > distance[None]) & (distance >= 0)[None]

        x, inputs = nn.Dense(self.size, dtype=self.dtype, name="embedding")(x), []
        for i in range(self.layers):
            queries = nn.LayerNorm(dtype=jnp.float32, name=f"attention_norm_{i}")(x)
            inputs.append(jnp.concatenate([cache.inputs[:, :, i], queries], axis=1))
            attention = Attention(self.heads, self.window, self.dtype, name=f"attention_{i}")
            y = attention(queries, inputs[i], distance, is_visible)
            x = Gate(self.dtype, name=f"attention_gate_{i}")(x, nn.relu(y))

            y = nn.LayerNorm(dtype=self.dtype, name=f"dense_norm_{i}")(x)
            y = nn.gelu(nn.Dense(self.size, dtype=self.dtype, name=f"dense_in_{i}")(y))
            y = nn.Dense(self.size, dtype=self.dtype, name=f"dense_out_{i}")(y)
            x = Gate(self.dtype, name=f"dense_gate_{i}")(x, nn.relu(y))

        seen = Cache(jnp.stack(inputs, axis=2), jnp.concatenate([cache.reach, reach], axis=1))
        return jax.tree.map(lambda each: each[:, len(steps) :], seen), x.astype(jnp.float32)


class Attention(nn.Module):
    """Multi-head attention, with a learned bias for each head and distance.

    The cache holds what comes before the projections of keys and values, so that gradients reach
    those. `einsum` takes the cheapest order: acting projects its one query, and not the cache.
    """

    heads: int
    window: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: jax.Array, seen: jax.Array, distance: np.ndarray, is_visible: jax.Array
    ) -> jax.Array:
        size = x.shape[-1]
        shape = size, self.heads, size // self.heads
        init = nn.initializers.normal(size**-0.5)
        query, key, value, output = (
            self.param(name, init, shape, jnp.float32).astype(self.dtype)
            for name in ("query", "key", "value", "output")
        )
        bias = self.param("bias", nn.initializers.zeros, (self.heads, self.window), jnp.float32)
        x, seen = x.astype(self.dtype), seen.astype(self.dtype)

        # r: rows, t: steps, s: steps seen, h: heads, d: size, k: a head's size.
        queries = jnp.einsum("rtd,dhk->rthk", x, query)
        scores = jnp.einsum("rthk,dhk,rsd->rhts", queries, key, seen, optimize="optimal")
        scores = scores.astype(jnp.float32) * shape[2] ** -0.5
        scores += bias[:, distance.clip(0, self.window - 1)][None]
        weights = nn.softmax(jnp.where(is_visible[:, None], scores, _MASKED)).astype(self.dtype)
        values = jnp.einsum("rhts,rsd,dhk->rthk", weights, seen, value, optimize="optimal")
        return jnp.einsum("rthk,dhk->rtd", values, output)


class Gate(nn.Module):
    """A GRU's update of the stream `x` by a sublayer's output `y`, in place of x + y."""

    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        def linear(width: int, name: str, *parts: jax.Array) -> jax.Array:
            layer = nn.Dense(width, use_bias=False, dtype=self.dtype, name=name)
            return layer(jnp.concatenate(parts, axis=-1))

        size = x.shape[-1]
        reset, update = jnp.split(linear(2 * size, "gates", x, y), 2, axis=-1)
        bias = self.param("bias", nn.initializers.constant(_GATE_BIAS), (size,), jnp.float32)
        update = nn.sigmoid(update - bias.astype(self.dtype)[None, None])
        candidate = jnp.tanh(linear(size, "candidate", nn.sigmoid(reset) * x, y))
        return (1 - update) * x + update * candidate


def transformer(
    size: int, window: int, dtype: DTypeLike, options: Mapping[str, Any]
) -> Transformer:
    for name in options.keys() - _OPTIONS.keys():
        raise unknown_name("option in memory_options:", name, _OPTIONS)
    layers, heads = (
        settings.whole(1, 256)(f"memory_options.{name}", options.get(name, default))
        for name, default in _OPTIONS.items()
    )
    if size % heads:
        raise UsageError(f"memory_size = {size} must be a multiple of the {heads} heads.")
    if window > _LONGEST_WINDOW:
        scores = 2 * window**2 * heads * layers * 4 / 1e9
        raise UsageError(
            f"The transformer's attention over window = {window:,} steps would take "
            f"{scores:,.0f} GB for each sequence. Set window to {_LONGEST_WINDOW:,} or less, or "
            "use mingru."
        )
    return Transformer(size, window, layers, heads, dtype)


def _steps_into_episode(first: jax.Array, before: jax.Array) -> jax.Array:
    """[rows, steps], counting from 1. Rows had come `before` [rows] steps at the start."""
    steps = np.arange(first.shape[1], dtype=np.float32)
    has_begun = first[:, None] & (steps[None] <= steps[:, None])[None]
    start = jnp.where(has_begun, steps[None, None], -before[:, None, None]).max(-1)
    return 1 - start + steps[None]
