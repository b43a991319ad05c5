"""PPO with a critic that classifies, as an edited copy of ppo.py. Farebrother et al. 2024.

The critic gives a histogram of the return, and learns by cross-entropy towards a Gaussian around
the target (HL-Gauss, arXiv:2403.03950). The copy keeps the clipped objective alone.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import ActionDistribution, ActionSpace, Head, Outputs


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    return {
        "actor": Head(actions.num_outputs, gain=0.01),
        "critic": Head(config.bins, trunk="critic", gain=0.01),
    }


def edges(config: Config) -> jax.Array:
    return jnp.linspace(-config.largest_value, config.largest_value, config.bins + 1)


def interpret(
    config: Config, heads: dict[str, jax.Array], actions: ActionSpace, mask: PyTree
) -> tuple[ActionDistribution, jax.Array]:
    """The value is the histogram's mean."""
    centres = (edges(config)[1:] + edges(config)[:-1]) / 2
    value = jax.nn.softmax(heads["critic"]) @ centres
    return actions.distribution(heads["actor"], heads["log_std"], mask), value


def init(learner: Learner, state: LearnerState, key: jax.Array) -> PyTree:
    return {}


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    return outputs.distribution


class Sample(NamedTuple):
    action: PyTree
    log_prob: jax.Array
    advantage: jax.Array
    target: jax.Array
    valid: jax.Array


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    rollout = rollout.replace(reward=learner.scale_rewards(state, rollout.reward, hyper))
    advantage, target = core.lambda_returns(rollout, hyper.gamma, hyper.gae_lambda)
    samples = Sample(rollout.action, rollout.log_prob, advantage, target, rollout.valid)
    own_loss = partial(loss, learner.config)
    return core.run_epochs(
        learner, state, rollout, samples, own_loss, hyper, key, standardise=("advantage",)
    )


def loss(
    config: Config, params: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper
) -> tuple[jax.Array, Metrics]:
    log_prob, entropy = outputs.distribution.log_prob(sample.action), outputs.distribution.entropy()
    ratio = jnp.exp(jnp.where(sample.valid, log_prob - sample.log_prob, 0.0))
    clipped = jnp.clip(ratio, 1 - hyper.clip, 1 + hyper.clip)
    policy_loss = -jnp.minimum(ratio * sample.advantage, clipped * sample.advantage)

    # Each bin's share of a Gaussian around the target.
    target = jnp.clip(sample.target, -config.largest_value, config.largest_value)[..., None]
    sigma = hyper.smoothing * 2 * config.largest_value / config.bins
    below = jax.scipy.stats.norm.cdf(edges(config)[None, None], target, sigma)
    shares = jnp.diff(below) / (below[..., -1:] - below[..., :1])
    value_loss = -(shares * jax.nn.log_softmax(outputs.heads["critic"])).sum(-1)

    total = policy_loss + hyper.value_coef * value_loss - hyper.entropy_coef * entropy
    return total, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


FAMILY = "ppo"
DEFAULTS: dict[str, Any] = {}
LACKS = ("added_advantage",)
SETTINGS = {
    "bins": core.setting(51, core.whole(2), "Bins of the critic's histogram."),
    "largest_value": core.setting(10.0, core.positive, "Where they end, in scaled reward."),
    "smoothing": core.hyperparameter(0.75, core.positive, "The Gaussian's deviation, in bins."),
    "gae_lambda": core.hyperparameter(0.95, core.fraction, "GAE's λ.", is_near_one=True),
    "clip": core.hyperparameter(0.2, core.positive, "How far the ratio may leave 1."),
    "entropy_coef": core.hyperparameter(0.01, core.non_negative, "Weight of the entropy bonus."),
    "value_coef": core.hyperparameter(0.5, core.non_negative, "Weight of the critic's loss."),
}
CHARTS = {"value_loss": {"title": "Critic's cross-entropy"}, "entropy": {"title": "Entropy"}}
SIGNS: list[Any] = []
