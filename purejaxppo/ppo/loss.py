"""The loss that each gradient step minimises.

To change the policy's part, give `Config(objective=...)` a function like those in objectives.py.
To add a term, write an extension with a `loss`. The value loss and the entropy bonus are in
`sample_losses`. Every update traces that function, a GPU's fused one too.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from purejaxppo.config import Hyper, PyTree
from purejaxppo.kernels.short_axes import weighted_sums
from purejaxppo.networks.actions import ActionDistribution
from purejaxppo.ppo.learner import Learner
from purejaxppo.ppo.minibatches import MinibatchInfo, Samples
from purejaxppo.ppo.normalisers import ObsStats, normalise_obs
from purejaxppo.ppo.objectives import Terms
from purejaxppo.ppo.state import Metrics


class LossMetrics(NamedTuple):
    policy_loss: jax.Array
    value_loss: jax.Array
    entropy: jax.Array
    approx_kl: jax.Array
    clip_fraction: jax.Array


def loss(
    params: PyTree,
    learner: Learner,
    obs_stats: ObsStats,
    samples: Samples,
    minibatch: MinibatchInfo,
    hyper: Hyper,
) -> tuple[jax.Array, tuple[LossMetrics, Metrics]]:
    """The mean loss over one minibatch's valid `samples`, our metrics, and the extensions'."""
    inputs = normalise_obs(obs_stats, samples.inputs)
    outputs = learner.model.apply(params, samples.carry, inputs, samples.first)
    losses, metrics = sample_losses(
        learner, outputs.distribution, outputs.value, samples, minibatch, hyper
    )
    # Invalid samples hold finite numbers too, so a weight of 0 removes them.
    weight = samples.valid / jnp.maximum(minibatch.num_valid, 1)
    extension_metrics: Metrics = {}
    if learner.extension_loss and samples.for_extensions:
        given = samples.for_extensions._replace(valid=samples.valid)
        more, measured = learner.extension_loss(params, outputs, given, minibatch.windows)
        losses, extension_metrics = (
            losses + more,
            {n: (weight * x).sum() for n, x in measured.items()},
        )
    return (weight * losses).sum(), (
        LossMetrics(*weighted_sums(metrics, weight)),
        extension_metrics,
    )


def sample_losses(
    learner: Learner,
    distribution: ActionDistribution,
    value: jax.Array,
    samples: Samples,
    minibatch: MinibatchInfo,
    hyper: Hyper,
) -> tuple[jax.Array, LossMetrics]:
    """objective + value_coef · ½(V − target)² − entropy_coef · entropy, for each sample.

    Equation 9 of Schulman et al. 2017, with its sign turned, since it is minimised.
    """
    chex.assert_equal_shape([value, samples.target, samples.advantage, samples.valid])

    advantage = samples.advantage
    if learner.config.normalize_advantage:
        advantage = (advantage - minibatch.advantage_mean) / (minibatch.advantage_std + 1e-8)

    log_prob = distribution.log_prob(samples.action)
    log_ratio = jnp.where(samples.valid, log_prob - samples.old_log_prob, 0.0)
    ratio, entropy = jnp.exp(log_ratio), distribution.entropy()
    kl = samples.old_distribution.kl_divergence(distribution)
    terms = Terms(ratio, log_ratio, log_prob, advantage, kl, entropy)
    policy_loss = learner.objective(terms, hyper)

    # By default `value_clip` is infinite, and this is the plain squared error.
    old_value, target = samples.old_value, samples.target
    clipped_value = jnp.clip(value, old_value - hyper.value_clip, old_value + hyper.value_clip)
    value_loss = 0.5 * jnp.maximum((value - target) ** 2, (clipped_value - target) ** 2)

    total = policy_loss + hyper.value_coef * value_loss - hyper.entropy_coef * entropy
    return total, LossMetrics(
        policy_loss=policy_loss,
        value_loss=value_loss,
        entropy=entropy,
        approx_kl=ratio - 1 - log_ratio,  # estimates KL(π_old ‖ π) without bias, and is never < 0
        clip_fraction=jnp.abs(ratio - 1) > hyper.clip,
    )
