"""Running statistics that scale observations and rewards, as pytree state."""

from typing import TYPE_CHECKING, NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from flax import struct

from purejaxppo.config import AxisName, Hyper, Number, PyTree
from purejaxppo.kernels.recurrence import discounted_sums
from purejaxppo.networks.model import Inputs
from purejaxppo.ppo.statistics import moments

if TYPE_CHECKING:
    from purejaxppo.ppo.rollout import Rollout

OBS_CLIP = 10.0
# A spread below this share of the mean is float32's rounding, and one below `_TINY` is none at all.
_RESOLUTION, _TINY = 1e-6, 1e-18
_TINY_BY_VALUES = 1e-15
_LARGEST_MEAN_RETURN = 5.0  # after scaling
_EPSILON_BY_TYPE = 1e-8
# float32 stops counting at 2^24 and int32 at 2^31, so a count is kept as two digits of this base.
_COUNT_BASE = 2**24


class Moments(struct.PyTreeNode):
    """The mean and variance of everything seen so far."""

    mean: jax.Array
    var: jax.Array
    count: jax.Array  # int32 [high, low]
    rule: str = struct.field(pytree_node=False, default="by_part")  # the setting `scaling`

    @classmethod
    def start(cls, shape: tuple[int, ...] = (), rule: str = "by_part") -> Self:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(mean=zeros, var=zeros + 1, count=jnp.zeros(2, jnp.int32), rule=rule)

    @property
    def std(self) -> jax.Array:
        if self.rule == "by_type":
            return jnp.sqrt(self.var + _EPSILON_BY_TYPE)
        return jnp.sqrt(self.var + ((_RESOLUTION * self.mean) ** 2 + _TINY_BY_VALUES**2))

    @property
    def divisor(self) -> jax.Array:
        """For an input. One that has never varied has no scale, so a change isn't amplified."""
        if self.rule != "by_part":
            return self.std
        has_varied = self.var > (0.01 * _RESOLUTION * self.mean) ** 2 + _TINY**2
        variance = self.var + (_RESOLUTION * self.mean) ** 2
        return jnp.sqrt(jnp.where(has_varied, variance, jnp.maximum(self.mean**2, 1.0)))

    def frozen_if_empty(self) -> Self:
        """For weights that were fitted to inputs as they came. No later rollout moves it."""
        return self.replace(count=jnp.where(self.count.any(), self.count, jnp.array([2**30, 0])))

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


def scale_rewards(
    return_stats: Moments,
    running_return: jax.Array,
    rollout: "Rollout",
    hyper: Hyper,
    axis_name: AxisName,
) -> tuple[Moments, jax.Array, jax.Array]:
    """Divide rewards by the standard deviation of the discounted return, so values stay near 1.

    No mean is subtracted, which would change the task. Engstrom et al. 2020, arXiv:2005.12729.
    Returns the new statistics, each row's `running_return`, and the scaled rewards.
    """
    ended = rollout.terminated | rollout.truncated
    running_return, returns = discounted_returns(running_return, rollout.reward, ended, hyper.gamma)
    return_stats = return_stats.update(returns, rollout.valid, axis_name)
    scaled = rollout.reward / reward_scale(return_stats)
    return return_stats, running_return, jnp.clip(scaled, -hyper.reward_clip, hyper.reward_clip)


def reward_scale(return_stats: Moments) -> jax.Array:
    """Where returns hardly vary, their deviation alone would push every reward into the clip."""
    if return_stats.rule == "by_type":
        return return_stats.std
    return jnp.maximum(return_stats.std, jnp.abs(return_stats.mean) / _LARGEST_MEAN_RETURN)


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


class ObsStats(NamedTuple):
    """For each part of `Inputs`, its `Moments` or None. Checkpoints store these names."""

    public: PyTree  # the actor's
    private: PyTree  # the critic's own
    mask: PyTree


def start_obs_stats(spaces: Inputs, normalised: Inputs, rule: str) -> ObsStats:
    def start(space: PyTree, is_normalised: bool) -> Moments | None:
        return Moments.start(space.shape, rule) if is_normalised else None

    return ObsStats(*jax.tree.map(start, spaces, normalised))


def normalise_obs(stats: ObsStats, inputs: Inputs) -> Inputs:
    def normalise(x: jax.Array, seen: Moments | None) -> jax.Array:
        if seen is None:
            return x
        mean, std = (jnp.broadcast_to(each, x.shape) for each in (seen.mean, seen.divisor))
        return jnp.clip((x - mean) / std, -OBS_CLIP, OBS_CLIP)

    return jax.tree.map(normalise, inputs, Inputs(*stats))


def update_obs_stats(
    stats: ObsStats, inputs: Inputs, valid: jax.Array, axis_name: AxisName
) -> ObsStats:
    def update(x: jax.Array, seen: Moments | None) -> Moments | None:
        return seen and seen.update(x, valid, axis_name)

    return ObsStats(*jax.tree.map(update, inputs, Inputs(*stats)))
