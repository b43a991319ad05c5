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
    If a δ isn't finite, only that step's advantage is lost: the sum of the steps before it ends.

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
    # Multiplying by 1.0 turns integers into floats, and leaves a float's precision as it is.
    rewards = jnp.asarray(rewards) * 1.0
    values = jnp.asarray(values) * 1.0
    next_values = jnp.asarray(next_values) * 1.0
    terminated = jnp.asarray(terminated, bool)
    truncated = jnp.asarray(truncated, bool)
    chex.assert_equal_shape([rewards, values, next_values, terminated, truncated])

    deltas = rewards + gamma * jnp.where(terminated, 0.0, next_values) - values
    is_finite = jnp.isfinite(deltas)
    ends_sum = terminated | truncated | ~is_finite
    finite_deltas = jnp.where(is_finite, deltas, 0.0)
    sums = discounted_sums(finite_deltas, gamma * gae_lambda, ends_sum, reverse=True)
    advantages = jnp.where(is_finite, sums, deltas)
    return advantages, advantages + values


def lambda_returns(rollout: Rollout, gamma: Number, trace_decay: Number) -> tuple[jax.Array, ...]:
    """Apply `gae` to a rollout. Its targets are the λ-returns (Sutton and Barto 2018, chapter 12).

    Args:
        rollout: The experience, with its `value` and `next_value`.
        gamma: The discount γ.
        trace_decay: λ.

    Returns:
        The advantages and the targets, each [steps, rows].
    """
    # An invalid step counts as terminated with the reward V. Its δ is then 0, and the step before
    # it bootstraps from its own V'.
    rewards = jnp.where(rollout.valid, rollout.reward, rollout.value)
    terminated = rollout.terminated | ~rollout.valid
    return gae(
        rewards,
        rollout.value,
        rollout.next_value,
        terminated,
        rollout.truncated,
        gamma=gamma,
        gae_lambda=trace_decay,
    )
