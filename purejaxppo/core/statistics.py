"""Means and variances over the valid samples, on all of a member's devices together."""

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName


def moments(
    x: jax.Array, valid: jax.Array, axis_name: AxisName = ()
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The count, the mean and the variance of the valid samples.

    Args:
        x: The samples, [*valid.shape, *shape].
        valid: Which of them count.
        axis_name: The devices whose samples are included: `learner.axis_name`.

    Returns:
        The count, and the mean and the variance [*shape]. All three are 0 if no sample is valid.
    """
    axes = tuple(range(valid.ndim))
    element_axes = x.ndim - valid.ndim
    keep = valid.reshape(valid.shape + (1,) * element_axes)
    count = jax.lax.psum(valid.sum(dtype=jnp.int32), axis_name)

    def mean(values: jax.Array) -> jax.Array:
        total = jnp.where(keep, values, 0.0).sum(axes, dtype=jnp.float32)
        return jax.lax.psum(total, axis_name) / jnp.maximum(count, 1)

    # Subtracting a first estimate of the mean keeps float32 accurate where the mean is large.
    rough_mean = mean(x)
    offsets = x - jnp.broadcast_to(rough_mean, x.shape)
    correction = mean(offsets)
    exact_mean = rough_mean + correction
    variance = jnp.maximum(mean(offsets**2) - correction**2, 0.0)
    return count, exact_mean, variance


def explained_variance(
    errors: jax.Array, targets: jax.Array, valid: jax.Array, axis_name: AxisName = ()
) -> jax.Array:
    """1 − var(errors) / var(targets), which is 1 for a perfect critic and 0 for a constant one.

    Args:
        errors: The targets less the critic's values, [steps, rows].
        targets: What the critic should have predicted, [steps, rows].
        valid: Which steps count, [steps, rows].
        axis_name: The devices whose samples are included: `learner.axis_name`.
    """
    _, _, error_variance = moments(errors, valid, axis_name)
    _, _, target_variance = moments(targets, valid, axis_name)
    return 1 - ratio_or_nan(error_variance, target_variance)


def ratio_or_nan(total: jax.Array, count: jax.Array | int) -> jax.Array:
    """`total / count`, or NaN where the count is 0.

    With `jax_debug_nans` it gives 0 there, so that JAX stops only at a NaN that is a fault.
    """
    missing = 0.0 if is_debugging() else jnp.nan
    return jnp.where(count > 0, total / jnp.where(count > 0, count, 1), missing)


def is_debugging() -> bool:
    """Whether `jax_debug_nans` is on. The guards against NaNs are then off, to show the source."""
    return jax.config.values["jax_debug_nans"]
