"""Running statistics that scale observations and rewards, as pytree state."""

from typing import Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from purejaxppo.config import AxisName, Number, PyTree
from purejaxppo.core.statistics import moments
from purejaxppo.kernels.recurrence import discounted_sums
from purejaxppo.networks import Inputs, Model
from purejaxppo.networks.scaling import ScalingRules

OBS_CLIP = 10.0
_NO_SPREAD = 1e-18
# float32 stops counting at 2^24 and int32 at 2^31, so a count is kept as two digits of this base.
_COUNT_BASE = 2**24
_TODAYS_RULES = ScalingRules()


class Moments(struct.PyTreeNode):
    """The mean and variance of everything seen so far."""

    mean: jax.Array
    var: jax.Array
    count: jax.Array  # int32 [high, low]
    rules: ScalingRules = struct.field(pytree_node=False, default=_TODAYS_RULES)

    @classmethod
    def start(cls, shape: tuple[int, ...] = (), rules: ScalingRules = _TODAYS_RULES) -> Self:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(mean=zeros, var=zeros + 1, count=jnp.zeros(2, jnp.int32), rules=rules)

    @property
    def std(self) -> jax.Array:
        rounding = (self.rules.resolution * self.mean) ** 2
        return jnp.sqrt(self.var + (rounding + self.rules.least_variance))

    @property
    def divisor(self) -> jax.Array:
        """For an input. One that has never varied has no scale, so a change isn't amplified."""
        if not self.rules.guards_constants:
            return self.std
        rounding = self.rules.resolution * self.mean
        has_varied = self.var > (0.01 * rounding) ** 2 + _NO_SPREAD**2
        variance = jnp.where(has_varied, self.var + rounding**2, jnp.maximum(self.mean**2, 1.0))
        return jnp.sqrt(variance)

    def update(self, x: jax.Array, valid: jax.Array, axis_name: AxisName = ()) -> Self:
        """Pool in the samples `x` [*valid.shape, ...] (Chan, Golub and LeVeque 1979)."""
        count, mean, var = moments(x, valid, axis_name)
        high, low = self.count[0], self.count[1] + count
        total = high.astype(jnp.float32) * _COUNT_BASE + low
        share = count / jnp.maximum(total, 1)
        shift = mean - self.mean
        count = jnp.stack([high + low // _COUNT_BASE, low % _COUNT_BASE])
        # Late in a run, `1 - share` is rounded by as much as `share` itself.
        change = share * (var - self.var + (1 - share) * shift**2)
        pooled = (1 - share) * (self.var + share * shift**2) + share * var
        return self.replace(
            mean=_add_on_average(self.mean, share * shift, count),
            var=jnp.where(share < 1e-3, _add_on_average(self.var, change, count), pooled),
            count=count,
        )


def _add_on_average(x: jax.Array, change: jax.Array, count: jax.Array) -> jax.Array:
    """`x + change`. A change that float32 would lose is made whole, that share of the time."""
    step = jax.lax.stop_gradient(jnp.abs(x)) * 2.0**-20
    is_small = jnp.abs(change) < 8 * step
    hashed = (count[0] * _COUNT_BASE + count[1]).astype(jnp.uint32) * jnp.uint32(0x9E3779B1)
    chance = ((hashed ^ (hashed >> 15)) * jnp.uint32(0x85EBCA6B)).astype(jnp.float32) / 2.0**32
    whole_steps = jnp.floor(change / jnp.where(is_small, step, 1.0) + chance)
    return x + jnp.where(is_small, whole_steps * step, change)


def reward_scale(return_stats: Moments) -> jax.Array:
    """The standard deviation of the discounted return (Engstrom et al. 2020, arXiv:2005.12729).

    Where returns hardly vary, that alone would push every reward into the clip.
    """
    least = return_stats.rules.least_share_of_return * jnp.abs(return_stats.mean)
    return jnp.maximum(return_stats.std, least)


def discounted_returns(
    running_return: jax.Array, rewards: jax.Array, ended: jax.Array, gamma: Number
) -> tuple[jax.Array, jax.Array]:
    """R[t] = γ · R[t−1] + r[t] within each episode, going on from `running_return` [rows].

    Returns `running_return` for the next rollout, and R [steps, rows].
    """
    chex.assert_rank([running_return, rewards, ended], [1, 2, 2])
    follows_an_end = jnp.roll(ended, 1, axis=0).at[0].set(False)
    returns = discounted_sums(rewards, gamma, cut=follows_an_end, start=running_return)
    return jnp.where(ended[-1], 0.0, returns[-1]), returns


def start_obs_stats(model: Model) -> Inputs:
    """For each part of the inputs, its `Moments`, or None where it isn't standardised."""

    def start(space: PyTree, is_normalised: bool) -> Moments | None:
        return Moments.start(space.shape, model.rules) if is_normalised else None

    return jax.tree.map(start, model.spaces, model.normalised_parts())


def normalise_obs(stats: Inputs, inputs: Inputs) -> Inputs:
    def normalise(x: jax.Array, seen: Moments | None) -> jax.Array:
        if seen is None:
            return x
        mean, std = (jnp.broadcast_to(each, x.shape) for each in (seen.mean, seen.divisor))
        return jnp.clip((x - mean) / std, -OBS_CLIP, OBS_CLIP)

    return jax.tree.map(normalise, inputs, stats)


def update_obs_stats(
    stats: Inputs, inputs: Inputs, valid: jax.Array, axis_name: AxisName = ()
) -> Inputs:
    return jax.tree.map(lambda x, seen: seen and seen.update(x, valid, axis_name), inputs, stats)
