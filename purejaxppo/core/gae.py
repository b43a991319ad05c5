"""Generalised advantage estimation."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from purejaxppo.config import Number
from purejaxppo.core.rollout import Rollout
from purejaxppo.kernels.recurrence import discounted_sums


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike = 0.99,
    gae_lambda: ArrayLike = 0.95,
) -> tuple[jax.Array, jax.Array]:
    """Advantages and value targets (Schulman et al. 2016, arXiv:1506.02438).

        δ[t] = r[t] + γ · V'[t] · (not terminated[t]) − V[t]
        A[t] = δ[t] + γλ · A[t+1] · (neither terminated[t] nor truncated[t])

    So a truncated step bootstraps from V', and a terminated one doesn't. Both end the sum.
    A δ that isn't finite spoils its own step alone: the step before bootstraps.

    Args:
        rewards: r. Like the next four, it has shape [steps, ...].
        values: V, the value of the observation that each step began with.
        next_values: V', the value of the observation that it led to, before any restart.
        terminated: Where the task ended.
        truncated: Where the episode was stopped though the task could have gone on.
        gamma: The discount γ.
        gae_lambda: λ, which trades bias (0) for variance (1).

    Returns:
        The advantages A, and the critic's targets A + V.
    """
    rewards, values, next_values = (jnp.asarray(x) * 1.0 for x in (rewards, values, next_values))
    terminated, truncated = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])

    deltas = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values
    is_sound = jnp.isfinite(deltas)
    cut = terminated | truncated | ~is_sound
    sums = discounted_sums(jnp.where(is_sound, deltas, 0.0), gamma * gae_lambda, cut, reverse=True)
    advantages = jnp.where(is_sound, sums, deltas)
    return advantages, advantages + values


def lambda_returns(rollout: Rollout, gamma: Number, trace_decay: Number) -> tuple[jax.Array, ...]:
    """`gae` on a rollout, with λ = `trace_decay`: advantages and targets [steps, rows].

    An invalid step gets r = V and is terminated, so its δ is 0, and the step before bootstraps.
    """
    rewards = jnp.where(rollout.valid, rollout.reward, rollout.value)
    values, ends = (rollout.value, rollout.next_value), rollout.terminated | ~rollout.valid
    return gae(rewards, *values, ends, rollout.truncated, gamma=gamma, gae_lambda=trace_decay)
