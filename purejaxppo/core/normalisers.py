"""Running statistics that scale observations and rewards, as pytree state.

A *part* is one array of an observation. A Dict or a Tuple space has several.
"""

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

OBS_CLIP = 10.0  # in standard deviations
_NEGLIGIBLE_STD = 1e-18
# float32 stops counting at 2^24 and int32 at 2^31, so a count is kept as two digits of this base.
_COUNT_BASE = 2**24
_DEFAULT_RULES = ScalingRules()


class Moments(struct.PyTreeNode):
    """The running mean and variance of each element, over all samples so far."""

    mean: jax.Array
    var: jax.Array
    count: jax.Array  # int32 [high, low], for high · _COUNT_BASE + low samples
    rules: ScalingRules = struct.field(pytree_node=False, default=_DEFAULT_RULES)

    @classmethod
    def start(cls, shape: tuple[int, ...] = (), rules: ScalingRules = _DEFAULT_RULES) -> Self:
        """The statistics before any sample: mean 0 and variance 1."""
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(mean=zeros, var=zeros + 1, count=jnp.zeros(2, jnp.int32), rules=rules)

    @property
    def std(self) -> jax.Array:
        """The standard deviation. It is never 0, nor less than the mean's rounding error."""
        rounding = (self.rules.resolution * self.mean) ** 2
        return jnp.sqrt(self.var + (rounding + self.rules.least_variance))

    @property
    def divisor(self) -> jax.Array:
        """What an observation is divided by: its standard deviation, if it has ever varied.

        An element that has been constant is divided by max(|mean|, 1). Its deviation is nearly 0,
        and would turn its first small change into a huge input.
        """
        if not self.rules.guards_constants:
            return self.std
        rounding = self.rules.resolution * self.mean
        has_varied = self.var > (0.01 * rounding) ** 2 + _NEGLIGIBLE_STD**2
        variance = jnp.where(has_varied, self.var + rounding**2, jnp.maximum(self.mean**2, 1.0))
        return jnp.sqrt(variance)

    def update(self, x: jax.Array, valid: jax.Array, axis_name: AxisName = ()) -> Self:
        """Add a batch of samples to the statistics (Chan, Golub and LeVeque 1979).

            mean ← mean + w · Δ
            var  ← (1 − w) · (var + w · Δ²) + w · the batch's variance

        w is the batch's share of all samples so far, and Δ is its mean less the running mean.

        Args:
            x: The samples, [*valid.shape, *shape].
            valid: Which of them count.
            axis_name: The devices whose samples make up the batch.
        """
        batch_count, batch_mean, batch_var = moments(x, valid, axis_name)
        high = self.count[0]
        low = self.count[1] + batch_count
        total = high.astype(jnp.float32) * _COUNT_BASE + low
        share = batch_count / jnp.maximum(total, 1)
        shift = batch_mean - self.mean
        count = jnp.stack([high + low // _COUNT_BASE, low % _COUNT_BASE])

        # These are two forms of one formula. Late in a run, `1 - share` is rounded by as much as
        # `share` itself, so the variance is then updated by adding its change.
        var_change = share * (batch_var - self.var + (1 - share) * shift**2)
        pooled_var = (1 - share) * (self.var + share * shift**2) + share * batch_var
        mean = _add_with_stochastic_rounding(self.mean, share * shift, count)
        is_late = share < 1e-3
        changed_var = _add_with_stochastic_rounding(self.var, var_change, count)
        return self.replace(mean=mean, var=jnp.where(is_late, changed_var, pooled_var), count=count)


def _add_with_stochastic_rounding(x: jax.Array, change: jax.Array, count: jax.Array) -> jax.Array:
    """`x + change`, which is right on average even where float32 would round the change away.

    A small change is rounded up or down at random to a multiple of a step that `x` can take. A hash
    of the sample `count` serves as the random number, so that no key is needed.
    """
    step = jax.lax.stop_gradient(jnp.abs(x)) * 2.0**-20
    is_small = jnp.abs(change) < 8 * step
    hashed = (count[0] * _COUNT_BASE + count[1]).astype(jnp.uint32) * jnp.uint32(0x9E3779B1)
    hashed = (hashed ^ (hashed >> 15)) * jnp.uint32(0x85EBCA6B)
    uniform = hashed.astype(jnp.float32) / 2.0**32
    whole_steps = jnp.floor(change / jnp.where(is_small, step, 1.0) + uniform)
    return x + jnp.where(is_small, whole_steps * step, change)


def reward_scale(return_stats: Moments) -> jax.Array:
    """The standard deviation of the discounted return (Engstrom et al. 2020, arXiv:2005.12729).

    It is at least a fixed share of the mean return. Where returns hardly vary, dividing by their
    deviation alone would make every reward so large that it is clipped.
    """
    least = return_stats.rules.least_share_of_return * jnp.abs(return_stats.mean)
    return jnp.maximum(return_stats.std, least)


def discounted_returns(
    running_return: jax.Array, rewards: jax.Array, ended: jax.Array, gamma: Number
) -> tuple[jax.Array, jax.Array]:
    """The discounted sum of each episode's past rewards: R[t] = γ · R[t−1] + r[t].

    Args:
        running_return: R at the end of the last rollout [rows], or 0 where an episode ended there.
        rewards: r, [steps, rows].
        ended: Where an episode ended, [steps, rows].
        gamma: The discount γ.

    Returns:
        `running_return` for the next rollout, and R [steps, rows].
    """
    chex.assert_rank([running_return, rewards, ended], [1, 2, 2])
    follows_an_end = jnp.roll(ended, 1, axis=0).at[0].set(False)
    returns = discounted_sums(rewards, gamma, cut=follows_an_end, start=running_return)
    return jnp.where(ended[-1], 0.0, returns[-1]), returns


def start_obs_stats(model: Model) -> Inputs:
    """The first `Moments` of each part of the inputs, or None for one that isn't standardised."""

    def start(space: PyTree, is_normalised: bool) -> Moments | None:
        return Moments.start(space.shape, model.rules) if is_normalised else None

    return jax.tree.map(start, model.spaces, model.normalised_parts())


def normalise_obs(stats: Inputs, inputs: Inputs) -> Inputs:
    """clip((x − mean) / deviation, ±OBS_CLIP) for each part x of `inputs` that has statistics."""

    def normalise(x: jax.Array, part_stats: Moments | None) -> jax.Array:
        if part_stats is None:
            return x
        divisor = part_stats.divisor
        mean = jnp.broadcast_to(part_stats.mean, x.shape)
        divisor = jnp.broadcast_to(divisor, x.shape)
        return jnp.clip((x - mean) / divisor, -OBS_CLIP, OBS_CLIP)

    return jax.tree.map(normalise, inputs, stats)


def update_obs_stats(
    stats: Inputs, inputs: Inputs, valid: jax.Array, axis_name: AxisName = ()
) -> Inputs:
    """Add the valid samples of `inputs` [*valid.shape, ...] to the statistics of each part."""

    def update(x: jax.Array, part_stats: Moments | None) -> Moments | None:
        if part_stats is None:
            return None
        return part_stats.update(x, valid, axis_name)

    return jax.tree.map(update, inputs, stats)
