"""The distributions of one part of an action, with distrax's names for their methods.

They are written out, since distrax brings TensorFlow Probability, which is slow to import.
Each method gives a value for each element, [..., elements]. `sample` takes noise in place of a
random key, so that a whole rollout's noise can be drawn at once.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import betaln, digamma, log_ndtr

from purejaxppo.kernels.accelerators.short_axes import log_softmax, sum_last

# The logit of a choice that a mask forbids. It is finite, so that 0 × logit is 0 in entropies, KLs
# and their gradients, where −inf would give NaN.
FORBIDDEN_LOGIT = -1e9
# Where an action has no effect, the entropy bonus would widen it for ever. 2 is SAC's bound.
LOG_STD_RANGE = (-12.0, 2.0)
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_TANH_EDGE = 1 - 1e-4  # beyond it, float32 can't undo a tanh
_BETA_EDGE = 1e-6  # keeps logarithms and divisions away from 0
# For u ~ N(0, 1), E[f(u)] is close to the mean of f at these nodes, with these weights.
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(24)


class Categorical(NamedTuple):
    """A choice among several, with probabilities softmax(logits).

    `logits` is [..., elements, most choices], and needn't be normalised.
    """

    logits: jax.Array

    def sample(self, gumbel_noise: jax.Array) -> jax.Array:
        """The Gumbel-max trick: the largest of logits + Gumbel noise is a draw from the softmax."""
        return jnp.argmax(self.logits + gumbel_noise, axis=-1)

    def mode(self) -> jax.Array:
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, choice: jax.Array) -> jax.Array:
        chosen = jax.nn.one_hot(choice, self.logits.shape[-1], dtype=bool)
        return sum_last(jnp.where(chosen, log_softmax(self.logits), 0.0))

    def entropy(self) -> jax.Array:
        """−Σ p log p."""
        log_probs = log_softmax(self.logits)
        return -sum_last(jnp.exp(log_probs) * log_probs)

    def kl_divergence(self, other: Self) -> jax.Array:
        """Σ p (log p − log q), where p is this distribution and q the other."""
        # These logits were stored by the rollout, so the update takes no gradient through them.
        log_probs = log_softmax(self.logits, fast_gradient=False)
        return sum_last(jnp.exp(log_probs) * (log_probs - log_softmax(other.logits)))


class Normal(NamedTuple):
    """A Gaussian for each element. Its `mean` μ and its `std` σ are [..., elements]."""

    mean: jax.Array
    std: jax.Array

    def sample(self, normal_noise: jax.Array) -> jax.Array:
        """μ + σ · noise. Gradients reach μ and σ through it: the reparameterisation trick."""
        return self.mean + self.std * normal_noise

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, value: jax.Array) -> jax.Array:
        """−½ ((x − μ) / σ)² − log σ − log √(2π)."""
        return -0.5 * ((value - self.mean) / self.std) ** 2 - jnp.log(self.std) - _LOG_SQRT_2PI

    def entropy(self) -> jax.Array:
        """½ + log σ + log √(2π)."""
        return 0.5 + jnp.log(self.std) + _LOG_SQRT_2PI

    def kl_divergence(self, other: Self) -> jax.Array:
        """½ (((μ − μ′) / σ′)² + (σ / σ′)² − 1) − log(σ / σ′), where μ′ and σ′ are the other's."""
        log_ratio = jnp.log(self.std) - jnp.log(other.std)
        distance = (self.mean - other.mean) / other.std
        return 0.5 * (distance**2 + jnp.expm1(2 * log_ratio)) - log_ratio


class TanhNormal(NamedTuple):
    """A Gaussian squashed into a Box (Haarnoja et al. 2018, arXiv:1801.01290).

    A sample is centre + half_width · tanh(u), with u drawn from `base`.
    """

    base: Normal
    centre: jax.Array
    half_width: jax.Array

    def sample(self, normal_noise: jax.Array) -> jax.Array:
        return self.centre + self.half_width * jnp.tanh(self.base.sample(normal_noise))

    def mode(self) -> jax.Array:
        """The median, as is usual: the density itself may peak at a bound."""
        return self.centre + self.half_width * jnp.tanh(self.base.mean)

    def log_prob(self, value: jax.Array) -> jax.Array:
        """log N(u) − log(1 − tanh²u) − log half_width, for the u that gives `value`.

        Next to a bound, float32 can't tell which u that was. All values there share the
        probability of the Gaussian's whole tail, which keeps PPO's probability ratio exact.
        """
        squashed = (value - self.centre) / self.half_width
        u = jnp.arctanh(jnp.clip(squashed, -_TANH_EDGE, _TANH_EDGE))
        inside = self.base.log_prob(u) - _log_tanh_slope(u)
        log_tail_probability = log_ndtr(jnp.sign(u) * (self.base.mean - u) / self.base.std)
        at_bound = log_tail_probability - math.log1p(-_TANH_EDGE)  # spread over the edge's width
        log_density = jnp.where(jnp.abs(squashed) < _TANH_EDGE, inside, at_bound)
        return log_density - jnp.log(self.half_width)

    def entropy(self) -> jax.Array:
        """H(u) + E[log(1 − tanh²u)] + log half_width, with E by Gauss–Hermite quadrature."""
        leading_axes = range(self.centre.ndim)
        nodes = jnp.expand_dims(_NODES.astype(np.float32), leading_axes)
        weights = jnp.expand_dims((_WEIGHTS / _WEIGHTS.sum()).astype(np.float32), leading_axes)
        u = self.base.mean[..., None] + self.base.std[..., None] * nodes
        mean_log_slope = (weights * _log_tanh_slope(u)).sum(-1)
        return self.base.entropy() + mean_log_slope + jnp.log(self.half_width)

    def kl_divergence(self, other: Self) -> jax.Array:
        """The KL of the Gaussians before tanh. Squashing both alike leaves a KL unchanged."""
        return self.base.kl_divergence(other.base)


class Beta(NamedTuple):
    """A Beta distribution stretched from [0, 1] over a Box (Chou, Maturana and Scherer 2017).

    Its density on [0, 1] is x^(α−1) · (1 − x)^(β−1) / B(α, β). With α, β > 1, it has one peak.
    """

    alpha: jax.Array
    beta: jax.Array
    centre: jax.Array
    half_width: jax.Array

    def sample(self, key_data: jax.Array) -> jax.Array:
        """A draw for each element. `key_data` holds a random key for each, from `key_noise`."""

        def draw(data: jax.Array, alpha: jax.Array, beta: jax.Array) -> jax.Array:
            return jax.random.beta(as_key(data), alpha, beta, dtype=jnp.float32)

        draws = jnp.vectorize(draw, signature="(k),(),()->()")(key_data, self.alpha, self.beta)
        return self._stretched(draws)

    def mode(self) -> jax.Array:
        """(α − 1) / (α + β − 2), stretched over the Box."""
        alpha_excess = self.alpha - 1 + _BETA_EDGE
        beta_excess = self.beta - 1 + _BETA_EDGE
        return self._stretched(alpha_excess / (alpha_excess + beta_excess))

    def log_prob(self, value: jax.Array) -> jax.Array:
        x = ((value - self.centre) / self.half_width + 1) / 2
        x = jnp.clip(x, _BETA_EDGE, 1 - _BETA_EDGE)
        unnormalised = (self.alpha - 1) * jnp.log(x) + (self.beta - 1) * jnp.log1p(-x)
        return unnormalised - betaln(self.alpha, self.beta) - jnp.log(2 * self.half_width)

    def entropy(self) -> jax.Array:
        return self._cross_entropy(self) + jnp.log(2 * self.half_width)

    def kl_divergence(self, other: Self) -> jax.Array:
        return self._cross_entropy(other) - self._cross_entropy(self)

    def _cross_entropy(self, other: Self) -> jax.Array:
        """−E[log q(x)] on [0, 1], where x is drawn from this distribution and q is the other."""
        digamma_of_sum = digamma(self.alpha + self.beta)
        mean_log_x = digamma(self.alpha) - digamma_of_sum  # E[log x]
        mean_log_rest = digamma(self.beta) - digamma_of_sum  # E[log(1 − x)]
        unnormalised = (other.alpha - 1) * mean_log_x + (other.beta - 1) * mean_log_rest
        return betaln(other.alpha, other.beta) - unnormalised

    def _stretched(self, x: jax.Array) -> jax.Array:
        """Map `x` from [0, 1] onto the Box."""
        return self.centre + self.half_width * (2 * x - 1)


def key_noise(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Noise for a distribution that needs random keys: the data of those keys, [*shape, 2]."""
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def as_key(data: jax.Array) -> jax.Array:
    """The random key that one entry [2] of `key_noise` stands for."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def _log_tanh_slope(u: jax.Array) -> jax.Array:
    """log(1 − tanh²u), in a form that stays finite where tanh(u) rounds to ±1."""
    return 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
