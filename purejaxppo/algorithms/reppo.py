"""Relative Entropy Pathwise Policy Optimization. Voelcker et al. 2025, arXiv:2507.11019.

It is on-policy, as PPO is, but has no ratio and no advantage. A critic learns Q(s, a) from fresh
experience, and the actor climbs that critic's gradient, as in SAC, within a limit on its KL. Each
function is pure, and sees one policy of one seed. See docs/reppo.md.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import MLP, ActionDistribution, ActionSpace, Head, Normal, Outputs

# The critic's bins are even in arcsinh(value): fine near 0, and wide enough for any scaled return.
LARGEST_VALUE = 20.0
SMOOTHING = 0.75  # the deviation of a target's histogram, in bins
LEAST_STD = 0.1
# Until a sparse task's first reward, α and β only fall. Near 0, noise would steer the actor.
LEAST_ALPHA = 5e-4
LEAST_BETA = 1e-2
LARGEST_LOG_WEIGHT = 10.0
WEIGHTS_LR = 1e-2


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    """The network is the actor: a mean and a deviation for each element of the action."""
    if actions.has_choices:
        raise core.UsageError(
            f"REPPO takes continuous actions, but these are {actions.tree}. For discrete ones, set "
            'algorithm = "ppo".'
        )
    return {"actor": Head(actions.num_outputs, gain=0.01)}


def interpret(
    config: Config, heads: dict[str, jax.Array], actions: ActionSpace, mask: PyTree
) -> tuple[ActionDistribution, None]:
    """The policy π(· | s), a squashed Gaussian whose deviation is at least `LEAST_STD`."""
    policy = actions.distribution(heads["actor"], heads["log_std"], mask)
    parts = []
    for part in policy.parts:
        parts.append(part._replace(base=Normal(part.base.mean, part.base.std + LEAST_STD)))
    return policy.replace(parts=tuple(parts)), None


class Trained(NamedTuple):
    """What REPPO trains beside the actor."""

    critic: PyTree
    log_alpha: jax.Array  # α weighs the entropy
    log_beta: jax.Array  # β weighs the KL, where it is beyond its limit
    critic_opt_state: PyTree
    weights_opt_state: PyTree


def init(learner: Learner, state: LearnerState, key: jax.Array) -> Trained:
    """The first `state.algorithm`: a new critic, α and β."""
    config, obs = learner.config, learner.blank_obs((1,))
    features = learner.flatten_obs(state, obs, for_critic=True)
    inputs = jnp.zeros((1, features.shape[1] + learner.actions.num_outputs // 2))
    critic = MLP(config, config.bins, gain=0.01).init(key, inputs)
    weights = (
        jnp.float32(math.log(config.initial_alpha)),
        jnp.float32(math.log(config.initial_beta)),
    )
    return Trained(
        critic, *weights, learner.init_optimizer(critic), learner.init_optimizer(weights)
    )


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    """What training draws its actions from."""
    return outputs.distribution


class Sample(NamedTuple):
    """What the losses read of a step. Actions have the Box's bounds at ±1."""

    features: jax.Array  # the observation, as the critic reads it
    action: jax.Array
    old_policy: Normal  # before the squashing
    target: jax.Array


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """From a rollout [steps, rows] to the next actor and critic. Algorithm 1 of the paper."""
    target_key, update_key = jax.random.split(key)
    samples = Sample(
        learner.flatten_obs(state, rollout.obs, for_critic=True),
        learner.actions.as_vectors(rollout.action),
        gaussian_of(rollout.distribution),
        soft_returns(learner, state, rollout, hyper, target_key),
    )

    def update_once(state: LearnerState, batch: core.Batch) -> tuple[LearnerState, Metrics]:
        return update(learner, state, batch, hyper)

    return core.run_updates(learner, state, rollout, samples, update_once, update_key)


def soft_returns(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> jax.Array:
    """The critic's targets, with a′ ~ π(· | s′). At a time limit it bootstraps from Q alone.

    G[t] = r[t] + γ · (−α log π(a′|s′) + (1 − λ) · Q(s′, a′) + λ · G[t+1])
    """
    own: Trained = state.algorithm
    next_action, log_prob = draw(learner.apply(state, rollout.next_obs).distribution, key)
    features = learner.flatten_obs(state, rollout.next_obs, for_critic=True)
    next_value = q_value(critic_logits(learner.config, own.critic, features, next_action))
    bonus = jnp.where(rollout.terminated, 0.0, -hyper.gamma * jnp.exp(own.log_alpha) * log_prob)
    soft = rollout.replace(
        reward=learner.scale_rewards(state, rollout.reward, hyper) + bonus,
        value=jnp.roll(next_value, 1, axis=0),  # a step's own value cancels out of its target
        next_value=next_value,
    )
    return core.lambda_returns(soft, hyper.gamma, hyper.q_lambda)[1]


def update(
    learner: Learner, state: LearnerState, batch: core.Batch, hyper: Hyper
) -> tuple[LearnerState, Metrics]:
    """One gradient step each for the critic, the actor, and α with β."""
    config, own = learner.config, state.algorithm
    alpha, beta = jnp.exp(own.log_alpha), jnp.exp(own.log_beta)

    def critic_loss(critic: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper) -> Any:
        """The cross-entropy to the target's histogram (HL-Gauss, Farebrother et al. 2024)."""
        logits = critic_logits(config, critic, sample.features, sample.action)
        loss = -(histogram(sample.target, config.bins) * jax.nn.log_softmax(logits)).sum(-1)
        return loss, {"critic_loss": loss, "q_value": q_value(logits)}

    for_critic = hyper if hyper.critic_lr is None else hyper.replace(lr=hyper.critic_lr)
    critic, critic_opt_state, of_critic = batch.train_own(
        state, critic_loss, own.critic, own.critic_opt_state, for_critic
    )

    def actor_loss(params: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper) -> Any:
        """α log π(a|s) − Q(s, a) with a ~ π reparameterised, or β · KL beyond the KL's limit."""
        action, log_prob = draw(outputs.distribution, batch.key)
        q = q_value(critic_logits(config, critic, sample.features, action))
        kl = sample.old_policy.kl_divergence(gaussian_of(outputs.distribution)).sum(-1)
        loss = jnp.where(kl < hyper.kl_limit, alpha * log_prob - q, beta * kl)
        return loss, {"actor_loss": loss, "entropy": -log_prob, "kl": kl}

    state, of_actor = batch.train_network(state, actor_loss, hyper)

    def weights_loss(weights: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Metrics]:
        """α rises while the entropy is below its target, and β while the KL is above its limit."""
        log_alpha, log_beta = weights
        target_entropy = hyper.target_entropy * (learner.actions.num_outputs // 2)
        loss = log_alpha * (of_actor["entropy"] - target_entropy)
        return loss + log_beta * (hyper.kl_limit - of_actor["kl"]), {}

    weights, weights_opt_state, _ = core.gradient_step(
        learner,
        weights_loss,
        (own.log_alpha, own.log_beta),
        own.weights_opt_state,
        hyper.replace(lr=WEIGHTS_LR),
    )
    log_alpha = jnp.clip(weights[0], math.log(LEAST_ALPHA), LARGEST_LOG_WEIGHT)
    log_beta = jnp.clip(weights[1], math.log(LEAST_BETA), LARGEST_LOG_WEIGHT)

    trained = Trained(critic, log_alpha, log_beta, critic_opt_state, weights_opt_state)
    lost_share = jnp.maximum(of_critic["lost_share"], of_actor["lost_share"])
    metrics = of_critic | of_actor | {"alpha": alpha, "beta": beta, "lost_share": lost_share}
    return state.replace(algorithm=trained), metrics


def gaussian_of(policy: ActionDistribution) -> Normal:
    """The Gaussians of all of an action's parts, side by side."""
    gaussians = [part.base for part in policy.parts]
    return jax.tree.map(lambda *xs: jnp.concatenate(xs, -1), *gaussians)


def draw(policy: ActionDistribution, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """a = tanh(u), and log π(a) = log N(u) − log(1 − tanh²u), in a form that doesn't round to 0."""
    gaussian = gaussian_of(policy)
    u = gaussian.sample(jax.random.normal(key, gaussian.mean.shape, jnp.float32))
    log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
    return jnp.tanh(u), (gaussian.log_prob(u) - log_slope).sum(-1)


def critic_logits(config: Config, critic: PyTree, features: jax.Array, action: jax.Array) -> Any:
    return MLP(config, config.bins).apply(critic, jnp.concatenate([features, action], -1))


def bin_centres(bins: int) -> np.ndarray:
    """In arcsinh(value)."""
    return np.linspace(-1, 1, bins, dtype=np.float32) * np.float32(math.asinh(LARGEST_VALUE))


def q_value(logits: jax.Array) -> jax.Array:
    return (jax.nn.softmax(logits) * np.sinh(bin_centres(logits.shape[-1]))).sum(-1)


def histogram(target: jax.Array, bins: int) -> jax.Array:
    """A Gaussian around each target, at the bins' centres, [..., bins]."""
    centres = bin_centres(bins)
    place = jnp.clip(jnp.arcsinh(target), centres[0], centres[-1])
    distance = (centres - place[..., None]) / (SMOOTHING * (centres[1] - centres[0]))
    return jax.nn.softmax(-0.5 * distance**2)


FAMILY = "reppo"  # whose presets it takes

# For shared settings, where it wants others.
DEFAULTS = {
    "num_envs": 512,
    "rollout_steps": 32,
    "epochs": 4,
    "minibatches": 64,
    "noise_steps": 8,
    "lr": 3e-3,
    "hidden": (64, 64),
    "activation": "silu",
    "layer_norm": True,
    "distribution": "tanh_normal",
    "state_dependent_std": True,
}

# What it would ignore, and so refuses. Its bins need scaled rewards.
LACKS = (
    *("shared", "central_critic", "distribution", "distribution_outputs", "state_dependent_std"),
    *("memory", "memory_size", "memory_options", "window", "normalize_reward", "added_advantage"),
)

# What `init_from` hands down of `state.algorithm`, unless the setting beside it is given.
INHERITED = {"critic": None, "log_alpha": "initial_alpha", "log_beta": "initial_beta"}
SAME_ON_ALL_DEVICES = True  # only gradient steps change `state.algorithm`

# Its own settings. Each becomes a flag, a key in files, and a field of `config` or of `hyper`.
SETTINGS = {
    "bins": core.setting(51, core.whole(3, 4096), "How many values the critic chooses among."),
    "initial_alpha": core.setting(0.003, core.positive, "First temperature.", is_first_value=True),
    "initial_beta": core.setting(
        0.1, core.positive, "First weight of the KL.", is_first_value=True
    ),
    "critic_lr": core.hyperparameter(
        None, core.optional(core.non_negative), "The critic's learning rate. Without it, lr."
    ),
    "q_lambda": core.hyperparameter(
        0.95,
        core.fraction,
        "The return's λ, which trades bias (0) for variance (1).",
        is_near_one=True,
        search="0.8..1",
    ),
    "kl_limit": core.hyperparameter(
        0.1, core.positive, "How far one iteration may move the policy.", search="log:0.02..0.5"
    ),
    "target_entropy": core.hyperparameter(
        -0.5,
        core.number("a number below log 2", lambda x: (x > -math.inf) & (x < math.log(2))),
        "The entropy that the temperature aims for, for each element of the action.",
    ),
}

# What the report draws, and which curves it takes for trouble.
CHARTS = {
    "critic_loss": {"title": "Critic's loss"},
    "q_value": {"title": "Q-value"},
    "entropy": {"title": "Entropy"},
    "kl": {"title": "KL of an update"},
    "alpha": {"title": "Temperature", "log": True},
}
SIGNS: list[Any] = []
