"""Means and variances over the valid samples, on all of a member's devices together."""

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName


def moments(
    x: jax.Array, valid: jax.Array, axis_name: AxisName = ()
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Count, mean and variance of `x` [*valid.shape, ...] where `valid`."""
    axes = tuple(range(valid.ndim))
    keep = valid.reshape(valid.shape + (1,) * (x.ndim - valid.ndim))
    count = jax.lax.psum(valid.sum(dtype=jnp.int32), axis_name)

    def mean(values: jax.Array) -> jax.Array:
        total = jnp.where(keep, values, 0.0).sum(axes, dtype=jnp.float32)
        return jax.lax.psum(total, axis_name) / jnp.maximum(count, 1)

    # Measuring from a first estimate keeps float32 accurate far from zero.
    rough = mean(x)
    offsets = x - jnp.broadcast_to(rough, x.shape)
    correction = mean(offsets)
    return count, rough + correction, jnp.maximum(mean(offsets**2) - correction**2, 0.0)


def explained_variance(
    errors: jax.Array, targets: jax.Array, valid: jax.Array, axis_name: AxisName = ()
) -> jax.Array:
    """1 − var(errors) / var(targets): 1 for a perfect critic, and 0 for a constant."""
    _, _, error_variance = moments(errors, valid, axis_name)
    _, _, target_variance = moments(targets, valid, axis_name)
    return 1 - ratio_or_nan(error_variance, target_variance)


def ratio_or_nan(total: jax.Array, count: jax.Array | int) -> jax.Array:
    """A metric with nothing to measure is NaN, or 0 while `jax_debug_nans` hunts for real ones."""
    missing = 0.0 if is_debugging() else jnp.nan
    return jnp.where(count > 0, total / jnp.where(count > 0, count, 1), missing)


def is_debugging() -> bool:
    """With `jax_debug_nans` every guard stands aside, so that JAX can point at the NaN's source."""
    return jax.config.values["jax_debug_nans"]
