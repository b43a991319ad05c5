"""Phasic policy gradient, as an edited copy of ppo.py. Cobbe et al. 2021, arXiv:2009.04416.

Actor and critic are separate. After every few rollouts, an auxiliary phase teaches the actor's
features the returns through a head of their own, while a KL penalty holds the policy in place.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import ActionDistribution, ActionSpace, Head, Outputs


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    return {
        "actor": Head(actions.num_outputs, gain=0.01),
        "auxiliary": Head(1, is_value=True),
        "critic": Head(1, trunk="critic", is_value=True),
    }


def interpret(
    config: Config, heads: dict[str, jax.Array], actions: ActionSpace, mask: PyTree
) -> tuple[ActionDistribution, jax.Array]:
    return actions.distribution(heads["actor"], heads["log_std"], mask), heads["critic"][..., 0]


def init(learner: Learner, state: LearnerState, key: jax.Array) -> PyTree:
    """Room for a phase's rollouts."""
    config = learner.config
    shape = config.phase_rollouts, config.batch_steps * len(learner.agents)
    kept = learner.blank_obs(shape), jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool)
    return {"count": 0, "kept": kept, "opt_state": learner.init_optimizer(state.params)}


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
    policy_key, auxiliary_key = jax.random.split(key)
    rollout = rollout.replace(reward=learner.scale_rewards(state, rollout.reward, hyper))
    advantage, target = core.lambda_returns(rollout, hyper.gamma, hyper.gae_lambda)
    samples = Sample(rollout.action, rollout.log_prob, advantage, target, rollout.valid)
    state, metrics = core.run_epochs(
        learner, state, rollout, samples, loss, hyper, policy_key, standardise=("advantage",)
    )

    own, slot = state.algorithm, state.algorithm["count"] % learner.config.phase_rollouts
    kept = jax.tree.map(
        lambda old, new: old.at[slot].set(new.reshape(old.shape[1:])),
        own["kept"],
        (rollout.obs, target, rollout.valid),
    )
    state = state.replace(algorithm=own | {"count": own["count"] + 1, "kept": kept})
    is_due = slot == learner.config.phase_rollouts - 1
    state, auxiliary = core.train_if(
        is_due, lambda: auxiliary_phase(learner, state, hyper, auxiliary_key), state
    )
    return state, auxiliary | metrics


def loss(
    params: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper
) -> tuple[jax.Array, Metrics]:
    log_prob, entropy = outputs.distribution.log_prob(sample.action), outputs.distribution.entropy()
    ratio = jnp.exp(jnp.where(sample.valid, log_prob - sample.log_prob, 0.0))
    clipped = jnp.clip(ratio, 1 - hyper.clip, 1 + hyper.clip)
    policy_loss = -jnp.minimum(ratio * sample.advantage, clipped * sample.advantage)
    value_loss = 0.5 * (outputs.value - sample.target) ** 2
    total = policy_loss + hyper.value_coef * value_loss - hyper.entropy_coef * entropy
    return total, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


def auxiliary_phase(
    learner: Learner, state: LearnerState, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    config = learner.config
    kept = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), state.algorithm["kept"])

    def step(carry: tuple[PyTree, PyTree], rows: jax.Array) -> tuple[Any, Metrics]:
        obs, target, valid = jax.tree.map(lambda x: x[rows], kept)
        old, weight = learner.apply(state, obs).distribution, valid / jnp.maximum(valid.sum(), 1)

        def joint_loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            new = learner.apply(state, obs, params)
            auxiliary = weight @ (0.5 * (new.heads["auxiliary"][:, 0] - target) ** 2)
            critic = weight @ (0.5 * (new.value - target) ** 2)
            kl = weight @ old.kl_divergence(new.distribution)
            total = auxiliary + hyper.clone_coef * kl + critic
            return total, {"auxiliary_loss": auxiliary, "clone_kl": kl}

        params, opt_state, metrics = core.gradient_step(learner, joint_loss, *carry, hyper)
        return (params, opt_state), metrics

    keys, count = jax.random.split(key, config.auxiliary_epochs), len(kept[1])
    orders = jax.vmap(lambda key: jax.random.permutation(key, count))(keys)
    minibatches = orders.reshape(-1, count // config.phase_rollouts // config.minibatches)
    start = state.params, state.algorithm["opt_state"]
    (params, opt_state), metrics = jax.lax.scan(step, start, minibatches)
    state = state.replace(params=params, algorithm=state.algorithm | {"opt_state": opt_state})
    return state, jax.tree.map(jnp.mean, metrics)


FAMILY = "ppo"
DEFAULTS: dict[str, Any] = {}
LACKS = (
    "shared", "central_critic", "memory", "memory_size", "memory_options", "window",
    "added_advantage",
)  # fmt: skip
SETTINGS = {
    "phase_rollouts": core.setting(8, core.whole(1), "Rollouts between auxiliary phases."),
    "auxiliary_epochs": core.setting(6, core.whole(1), "Passes over them in that phase."),
    "clone_coef": core.hyperparameter(1.0, core.non_negative, "Weight of its KL penalty."),
    "gae_lambda": core.hyperparameter(0.95, core.fraction, "GAE's λ.", is_near_one=True),
    "clip": core.hyperparameter(0.2, core.positive, "How far the ratio may leave 1."),
    "entropy_coef": core.hyperparameter(0.01, core.non_negative, "Weight of the entropy bonus."),
    "value_coef": core.hyperparameter(0.5, core.non_negative, "Weight of the value loss."),
}
CHARTS = {"auxiliary_loss": {"title": "Auxiliary loss"}, "entropy": {"title": "Entropy"}}
SIGNS: list[Any] = []
