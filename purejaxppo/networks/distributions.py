"""The distributions of one part of an action, with distrax's names for their methods.

They are written out, since distrax brings TensorFlow Probability, which is slow to import.
Each method gives a value for each element, [..., elements].
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, digamma, log_ndtr

from purejaxppo.kernels.accelerators.short_axes import log_softmax, sum_last

# Finite, so that 0 × logit is 0 in entropies, KLs and their gradients.
FORBIDDEN_LOGIT = -1e9
# Where an action has no effect, the entropy bonus would widen it for ever. 2 is SAC's bound.
LOG_STD_RANGE = -12.0, 2.0
_LOG_ROOT_TAU = 0.5 * math.log(math.tau)
_TANH_EDGE = 1 - 1e-4  # beyond it, float32 can't undo a tanh
_BETA_EDGE = 1e-6
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(24)


class Categorical(NamedTuple):
    """`logits` is [..., elements, most choices]. Acting doesn't need them normalised."""

    logits: jax.Array

    def sample(self, gumbel_noise: jax.Array) -> jax.Array:
        return jnp.argmax(self.logits + gumbel_noise, axis=-1)

    def mode(self) -> jax.Array:
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, choice: jax.Array) -> jax.Array:
        chosen = jax.nn.one_hot(choice, self.logits.shape[-1], dtype=bool)
        return sum_last(jnp.where(chosen, log_softmax(self.logits), 0.0))

    def entropy(self) -> jax.Array:
        log_probs = log_softmax(self.logits)
        return -sum_last(jnp.exp(log_probs) * log_probs)

    def kl_divergence(self, other: Self) -> jax.Array:
        log_probs = log_softmax(self.logits, is_trained=False)  # the rollout's
        return sum_last(jnp.exp(log_probs) * (log_probs - log_softmax(other.logits)))


class Normal(NamedTuple):
    """`mean` and `std` are [..., elements], in the units of the Box."""

    mean: jax.Array
    std: jax.Array

    def sample(self, normal_noise: jax.Array) -> jax.Array:
        return self.mean + self.std * normal_noise

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, value: jax.Array) -> jax.Array:
        return -0.5 * ((value - self.mean) / self.std) ** 2 - jnp.log(self.std) - _LOG_ROOT_TAU

    def entropy(self) -> jax.Array:
        return 0.5 + jnp.log(self.std) + _LOG_ROOT_TAU

    def kl_divergence(self, other: Self) -> jax.Array:
        log_ratio = jnp.log(self.std) - jnp.log(other.std)
        distance = (self.mean - other.mean) / other.std
        return 0.5 * (distance**2 + jnp.expm1(2 * log_ratio)) - log_ratio


class TanhNormal(NamedTuple):
    """centre + half_width · tanh(u), u ~ `base`. Haarnoja et al. 2018, arXiv:1801.01290."""

    base: Normal
    centre: jax.Array
    half_width: jax.Array

    def sample(self, normal_noise: jax.Array) -> jax.Array:
        return self.centre + self.half_width * jnp.tanh(self.base.sample(normal_noise))

    def mode(self) -> jax.Array:
        """The median, as is usual: the density itself may peak at a bound."""
        return self.centre + self.half_width * jnp.tanh(self.base.mean)

    def log_prob(self, value: jax.Array) -> jax.Array:
        """Next to a bound, all values share the tail's probability. So the ratio stays exact."""
        unit = (value - self.centre) / self.half_width
        u = jnp.arctanh(jnp.clip(unit, -_TANH_EDGE, _TANH_EDGE))
        inside = self.base.log_prob(u) - _log_tanh_slope(u)
        tail = log_ndtr(jnp.sign(u) * (self.base.mean - u) / self.base.std) - math.log1p(
            -_TANH_EDGE
        )
        return jnp.where(jnp.abs(unit) < _TANH_EDGE, inside, tail) - jnp.log(self.half_width)

    def entropy(self) -> jax.Array:
        """H(u) + E[log tanh′(u)], with the mean by Gauss–Hermite quadrature."""
        nodes, weights = (
            jnp.expand_dims(x.astype(np.float32), range(self.centre.ndim))
            for x in (_NODES, _WEIGHTS / _WEIGHTS.sum())
        )
        u = self.base.mean[..., None] + self.base.std[..., None] * nodes
        squeeze = (weights * _log_tanh_slope(u)).sum(-1)
        return self.base.entropy() + squeeze + jnp.log(self.half_width)

    def kl_divergence(self, other: Self) -> jax.Array:
        return self.base.kl_divergence(other.base)


class Beta(NamedTuple):
    """Stretched over the Box, with α, β > 1 (Chou, Maturana and Scherer 2017)."""

    alpha: jax.Array
    beta: jax.Array
    centre: jax.Array
    half_width: jax.Array

    def sample(self, key_data: jax.Array) -> jax.Array:
        """It takes a key for each element."""

        def draw(data: jax.Array, alpha: jax.Array, beta: jax.Array) -> jax.Array:
            return jax.random.beta(as_key(data), alpha, beta, dtype=jnp.float32)

        draws = jnp.vectorize(draw, signature="(k),(),()->()")(key_data, self.alpha, self.beta)
        return self._stretched(draws)

    def mode(self) -> jax.Array:
        above, below = self.alpha - 1 + _BETA_EDGE, self.beta - 1 + _BETA_EDGE
        return self._stretched(above / (above + below))

    def log_prob(self, value: jax.Array) -> jax.Array:
        x = jnp.clip(((value - self.centre) / self.half_width + 1) / 2, _BETA_EDGE, 1 - _BETA_EDGE)
        kernel = (self.alpha - 1) * jnp.log(x) + (self.beta - 1) * jnp.log1p(-x)
        return kernel - betaln(self.alpha, self.beta) - jnp.log(2 * self.half_width)

    def entropy(self) -> jax.Array:
        return self._cross_entropy(self) + jnp.log(2 * self.half_width)

    def kl_divergence(self, other: Self) -> jax.Array:
        return self._cross_entropy(other) - self._cross_entropy(self)

    def _cross_entropy(self, other: Self) -> jax.Array:
        total = digamma(self.alpha + self.beta)
        mean_log_x, mean_log_rest = digamma(self.alpha) - total, digamma(self.beta) - total
        kernel = (other.alpha - 1) * mean_log_x + (other.beta - 1) * mean_log_rest
        return betaln(other.alpha, other.beta) - kernel

    def _stretched(self, x: jax.Array) -> jax.Array:
        return self.centre + self.half_width * (2 * x - 1)


def key_noise(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The noise of a distribution that samples by itself: the data of keys [*shape]."""
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def as_key(data: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _log_tanh_slope(u: jax.Array) -> jax.Array:
    """log(1 − tanh²u), without its rounding."""
    return 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
