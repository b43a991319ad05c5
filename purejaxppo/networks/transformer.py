"""The gated Transformer-XL as memory (Parisotto et al. 2020, arXiv:1910.06764).

`first` flags the steps that begin an episode. A step's *reach* is how many steps it may attend to.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from purejaxppo.config import UsageError, settings, unknown_name

_DEFAULT_OPTIONS = {"layers": 2, "heads": 4}
# With this bias each layer begins near the identity, so a new policy hardly uses its memory.
_GATE_BIAS = 2.0
_LONGEST_WINDOW = 8192
_MASKED = -1e9  # the attention score of a step that mustn't be seen


class Cache(NamedTuple):
    """The transformer's carry: the last `window` steps, oldest first. No gradient reaches them."""

    inputs: jax.Array  # [rows, window, layers, size]: what each layer's attention read
    reach: jax.Array  # [rows, window]: how many steps each could see, itself included


class Transformer(nn.Module):
    """A memory layer in which each step attends over its episode's last `window` steps."""

    size: int
    window: int
    layers: int
    heads: int
    dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def blank_carry(self, rows: int) -> Cache:
        shape = (rows, self.window, self.layers, self.size)
        return Cache(jnp.zeros(shape, jnp.float32), jnp.zeros(shape[:2], jnp.float32))

    @nn.compact
    def __call__(self, cache: Cache, x: jax.Array, first: jax.Array) -> tuple[Cache, jax.Array]:
        """From `x` [rows, steps, n] and `first` [rows, steps] to the next cache and the outputs."""
        steps = first.shape[1]
        reach = jnp.minimum(_steps_into_episode(first, cache.reach[:, -1]), self.window)
        # Each new step is a query, and both the cached and the new steps are keys. `distance` says
        # how far each key lies behind each query, [steps, window + steps].
        distance = np.arange(steps)[:, None] - np.arange(-self.window, steps)[None]
        is_visible = (reach[..., None] > distance[None]) & (distance >= 0)[None]

        x = nn.Dense(self.size, dtype=self.dtype, name="embedding")(x)
        inputs = []  # for each layer, [rows, window + steps, size]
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

        all_inputs = jnp.stack(inputs, axis=2)
        all_reach = jnp.concatenate([cache.reach, reach], axis=1)
        next_cache = Cache(all_inputs[:, steps:], all_reach[:, steps:])  # the oldest are dropped
        return next_cache, x.astype(jnp.float32)


class Attention(nn.Module):
    """Multi-head attention, with a learned bias for each head and distance.

        output = softmax(query · key / √(a head's size) + bias[distance]) · value

    The cache holds the inputs of the key and value projections, and not their results, so that
    gradients reach those projections. That would be slow in acting, where one query meets a whole
    cache. But `einsum` takes the cheapest order, and so projects the query and not the cache.
    """

    heads: int
    window: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: jax.Array, seen: jax.Array, distance: np.ndarray, is_visible: jax.Array
    ) -> jax.Array:
        """Let each step of `x` attend to the steps in `seen`.

        Args:
            x: The queries' inputs, [rows, steps, size].
            seen: The inputs of the keys and values, [rows, steps seen, size].
            distance: How far each step seen lies behind each step, [steps, steps seen].
            is_visible: Which of them it may attend to, [rows, steps, steps seen].
        """
        size = x.shape[-1]
        head_size = size // self.heads

        def projection(name: str) -> jax.Array:
            init = nn.initializers.normal(size**-0.5)
            weights = self.param(name, init, (size, self.heads, head_size), jnp.float32)
            return weights.astype(self.dtype)

        query = projection("query")
        key = projection("key")
        value = projection("value")
        output = projection("output")
        bias = self.param("bias", nn.initializers.zeros, (self.heads, self.window), jnp.float32)
        x = x.astype(self.dtype)
        seen = seen.astype(self.dtype)

        # r: rows, t: steps, s: steps seen, h: heads, d: size, k: a head's size.
        queries = jnp.einsum("rtd,dhk->rthk", x, query)
        scores = jnp.einsum("rthk,dhk,rsd->rhts", queries, key, seen, optimize="optimal")
        scores = scores.astype(jnp.float32) * head_size**-0.5
        scores += bias[:, distance.clip(0, self.window - 1)][None]
        weights = nn.softmax(jnp.where(is_visible[:, None], scores, _MASKED)).astype(self.dtype)
        values = jnp.einsum("rhts,rsd,dhk->rthk", weights, seen, value, optimize="optimal")
        return jnp.einsum("rthk,dhk->rtd", values, output)


class Gate(nn.Module):
    """Mixes a sublayer's output `y` into its input `x` as a GRU would, in place of x + y."""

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
    """Check the settings `memory_size`, `window` and `memory_options`, and make the layer."""
    for name in options:
        if name not in _DEFAULT_OPTIONS:
            raise unknown_name("option in memory_options:", name, _DEFAULT_OPTIONS)
    options = {**_DEFAULT_OPTIONS, **options}
    check_count = settings.whole(1, 256)
    layers = check_count("memory_options.layers", options["layers"])
    heads = check_count("memory_options.heads", options["heads"])
    if size % heads != 0:
        raise UsageError(f"memory_size = {size} must be a multiple of the {heads} heads.")
    if window > _LONGEST_WINDOW:
        # Each of `window` queries has a 4-byte score for each of 2 × `window` keys.
        gigabytes = 2 * window**2 * heads * layers * 4 / 1e9
        raise UsageError(
            f"The transformer's attention over window = {window:,} steps would take "
            f"{gigabytes:,.0f} GB for each sequence. Set window to {_LONGEST_WINDOW:,} or less, or "
            "use mingru."
        )
    return Transformer(size, window, layers, heads, dtype)


def _steps_into_episode(first: jax.Array, before: jax.Array) -> jax.Array:
    """Each step's number within its episode [rows, steps], counting from 1.

    Args:
        first: Where a step begins an episode, [rows, steps].
        before: How many steps each row's episode had had before these, [rows].
    """
    steps = np.arange(first.shape[1], dtype=np.float32)
    # [rows, t, s]: whether an episode began at step s, and s is no later than t.
    has_begun = first[:, None] & (steps[None] <= steps[:, None])[None]
    latest_start = jnp.where(has_begun, steps[None, None], -before[:, None, None]).max(-1)
    return 1 - latest_start + steps[None]
