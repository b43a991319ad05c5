"""Relative Entropy Pathwise Policy Optimization. Voelcker et al. 2025, arXiv:2507.11019.

REPPO is on-policy, as PPO is, but has no probability ratio and no advantage. A critic learns
Q(s, a) from fresh experience, and the actor follows that critic's gradient, as in SAC. A limit on
the KL divergence keeps the actor near the policy that collected the experience. Two weights adapt
as it trains: α, of the entropy, and β, of the KL.

The critic is a classifier. It gives a probability to each of `bins` fixed values, and Q is their
mean. Its actions have the Box's bounds at ±1.

In each iteration, the trainer collects a rollout with `act`, and hands it to `learn`. Each function
is pure, and sees one policy of one seed. See docs/algorithms.md.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import MLP, ActionDistribution, ActionSpace, Head, Normal, Outputs

LARGEST_VALUE = 20.0  # the critic's bins reach from minus this to plus this, in scaled reward
SMOOTHING = 0.75  # the standard deviation of a target's histogram, in bins
LEAST_STD = 0.1  # this is added to the standard deviation of the policy's Gaussian
# Until a sparse task's first reward, α and β only fall. If they came near 0, the critic's noise
# alone would steer the actor.
LEAST_ALPHA = 5e-4
LEAST_BETA = 1e-2
LARGEST_LOG_WEIGHT = 10.0  # the upper bound of log α and log β
WEIGHTS_LR = 1e-2  # their learning rate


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
        widened = Normal(part.base.mean, part.base.std + LEAST_STD)
        parts.append(part._replace(base=widened))
    return policy.replace(parts=tuple(parts)), None


class Trained(NamedTuple):
    """What REPPO trains beside the actor."""

    critic: PyTree
    log_alpha: jax.Array  # α weighs the entropy
    log_beta: jax.Array  # β weighs the KL, where it is beyond its limit
    critic_opt_state: PyTree
    weights_opt_state: PyTree  # of the pair (log α, log β)


def init(learner: Learner, state: LearnerState, key: jax.Array) -> Trained:
    """The first `state.algorithm`: a new critic, α and β."""
    config = learner.config
    features = learner.flatten_obs(state, learner.blank_obs((1,)), for_critic=True)
    inputs = jnp.zeros((1, features.shape[1] + action_elements(learner)))
    critic = MLP(config, outputs=config.bins, gain=0.01).init(key, inputs)
    log_alpha = jnp.float32(math.log(config.initial_alpha))
    log_beta = jnp.float32(math.log(config.initial_beta))
    return Trained(
        critic=critic,
        log_alpha=log_alpha,
        log_beta=log_beta,
        critic_opt_state=learner.init_optimizer(critic),
        weights_opt_state=learner.init_optimizer((log_alpha, log_beta)),
    )


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    """The distribution that a rollout draws its actions from. REPPO explores by its own policy."""
    return outputs.distribution


class Sample(NamedTuple):
    """What the losses read of a step. Actions have the Box's bounds at ±1."""

    features: jax.Array  # the observation, as the critic reads it
    action: jax.Array
    old_policy: Normal  # the rollout's Gaussian, before tanh squashes it
    target: jax.Array  # the return G, from `soft_returns`


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """Train the critic and the actor on a rollout [steps, rows]. Algorithm 1 of the paper."""
    target_key, update_key = jax.random.split(key)
    samples = Sample(
        features=learner.flatten_obs(state, rollout.obs, for_critic=True),
        action=learner.actions.as_vectors(rollout.action),
        old_policy=gaussian_of(rollout.distribution),
        target=soft_returns(learner, state, rollout, hyper, target_key),
    )

    def update_once(state: LearnerState, batch: core.Batch) -> tuple[LearnerState, Metrics]:
        return update(learner, state, batch, hyper)

    return core.run_updates(learner, state, rollout, samples, update_once, update_key)


def soft_returns(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> jax.Array:
    """The critic's targets [steps, rows]: λ-returns of the reward plus an entropy bonus.

        G[t] = r[t] + γ · (−α log π(a′|s′) + (1 − λ) · Q(s′, a′) + λ · G[t+1])

    s′ is the next observation, and a′ ~ π(· | s′). After a termination, G[t] = r[t]. At a time
    limit and at the rollout's last step, Q(s′, a′) takes the place of G[t+1].
    """
    trained: Trained = state.algorithm
    next_policy = learner.apply(state, rollout.next_obs).distribution
    next_action, next_log_prob = draw(next_policy, key)
    next_features = learner.flatten_obs(state, rollout.next_obs, for_critic=True)
    next_value = q_value(critic_logits(learner.config, trained.critic, next_features, next_action))

    entropy_bonus = -hyper.gamma * jnp.exp(trained.log_alpha) * next_log_prob
    entropy_bonus = jnp.where(rollout.terminated, 0.0, entropy_bonus)
    soft_rollout = rollout.replace(
        reward=learner.scale_rewards(state, rollout.reward, hyper) + entropy_bonus,
        # Each step's value is the `next_value` of the step before. That is wrong at a first step,
        # but does no harm there, since a step's own value cancels out of its target.
        value=jnp.roll(next_value, 1, axis=0),
        next_value=next_value,
    )
    _, targets = core.lambda_returns(soft_rollout, hyper.gamma, hyper.q_lambda)
    return targets


def update(
    learner: Learner, state: LearnerState, batch: core.Batch, hyper: Hyper
) -> tuple[LearnerState, Metrics]:
    """Take three gradient steps on a minibatch: for the critic, for the actor, and for α and β.

    The critic's and the actor's losses give a number for each sample [windows, steps], and `batch`
    averages those.
    """
    config = learner.config
    trained: Trained = state.algorithm
    alpha = jnp.exp(trained.log_alpha)
    beta = jnp.exp(trained.log_beta)

    # 1. The critic learns to predict the bins that the return falls into.
    def critic_loss(critic: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper) -> Any:
        """The cross-entropy to the target's histogram (HL-Gauss, Farebrother et al. 2024)."""
        logits = critic_logits(config, critic, sample.features, sample.action)
        target_probs = histogram(sample.target, config.bins)
        loss = -(target_probs * jax.nn.log_softmax(logits)).sum(-1)
        return loss, {"critic_loss": loss, "q_value": q_value(logits)}

    critic_hyper = hyper if hyper.critic_lr is None else hyper.replace(lr=hyper.critic_lr)
    critic, critic_opt_state, critic_metrics = batch.train_own(
        state, critic_loss, trained.critic, trained.critic_opt_state, critic_hyper
    )

    # 2. The actor follows the new critic. In a state where it has moved too far, it moves back.
    def actor_loss(params: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper) -> Any:
        """α log π(a|s) − Q(s, a) with a ~ π reparameterised, or β · KL beyond the KL's limit."""
        action, log_prob = draw(outputs.distribution, batch.key)
        q = q_value(critic_logits(config, critic, sample.features, action))
        kl = sample.old_policy.kl_divergence(gaussian_of(outputs.distribution)).sum(-1)
        loss = jnp.where(kl < hyper.kl_limit, alpha * log_prob - q, beta * kl)
        return loss, {"actor_loss": loss, "entropy": -log_prob, "kl": kl}

    state, actor_metrics = batch.train_network(state, actor_loss, hyper)

    # 3. α rises while the entropy is below its target, and β while the KL is above its limit.
    def weights_loss(weights: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Metrics]:
        """log α · (entropy − its target) + log β · (the KL's limit − KL)."""
        log_alpha, log_beta = weights
        target_entropy = hyper.target_entropy * action_elements(learner)
        alpha_loss = log_alpha * (actor_metrics["entropy"] - target_entropy)
        beta_loss = log_beta * (hyper.kl_limit - actor_metrics["kl"])
        return alpha_loss + beta_loss, {}

    (log_alpha, log_beta), weights_opt_state, _ = core.gradient_step(
        learner,
        weights_loss,
        (trained.log_alpha, trained.log_beta),
        trained.weights_opt_state,
        hyper.replace(lr=WEIGHTS_LR),
    )
    log_alpha = jnp.clip(log_alpha, math.log(LEAST_ALPHA), LARGEST_LOG_WEIGHT)
    log_beta = jnp.clip(log_beta, math.log(LEAST_BETA), LARGEST_LOG_WEIGHT)

    trained = Trained(critic, log_alpha, log_beta, critic_opt_state, weights_opt_state)
    lost_share = jnp.maximum(critic_metrics["lost_share"], actor_metrics["lost_share"])
    metrics = critic_metrics | actor_metrics
    metrics |= {"alpha": alpha, "beta": beta, "lost_share": lost_share}
    return state.replace(algorithm=trained), metrics


def action_elements(learner: Learner) -> int:
    """How many numbers an action has. The actor gives two outputs for each of them."""
    return learner.actions.num_outputs // 2


def gaussian_of(policy: ActionDistribution) -> Normal:
    """The policy's Gaussian before tanh, with all the action's parts joined: [..., elements]."""
    gaussians = [part.base for part in policy.parts]
    return Normal(
        mean=jnp.concatenate([part.mean for part in gaussians], axis=-1),
        std=jnp.concatenate([part.std for part in gaussians], axis=-1),
    )


def draw(policy: ActionDistribution, key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sample actions so that gradients reach the actor through them.

        u = mean + std · noise,   a = tanh(u),   log π(a) = Σ log N(u) − log(1 − tanh²u)

    Returns:
        The actions a [..., elements], and log π(a) [...].
    """
    gaussian = gaussian_of(policy)
    u = gaussian.sample(jax.random.normal(key, gaussian.mean.shape, jnp.float32))
    # This equals log(1 − tanh²u), and stays finite where tanh(u) rounds to ±1.
    log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
    return jnp.tanh(u), (gaussian.log_prob(u) - log_slope).sum(-1)


def critic_logits(config: Config, critic: PyTree, features: jax.Array, action: jax.Array) -> Any:
    """The critic's logits [..., bins], for observations [..., n] and actions [..., elements]."""
    inputs = jnp.concatenate([features, action], axis=-1)
    return MLP(config, outputs=config.bins).apply(critic, inputs)


def bin_centres(bins: int) -> np.ndarray:
    """arcsinh of the value that each bin stands for, [bins].

    These are evenly spaced, so the values themselves are dense near 0 and sparse far from it.
    """
    return np.linspace(-1, 1, bins, dtype=np.float32) * np.float32(math.asinh(LARGEST_VALUE))


def q_value(logits: jax.Array) -> jax.Array:
    """Q = Σ p(bin) · value(bin), from the critic's logits [..., bins]."""
    bin_values = np.sinh(bin_centres(logits.shape[-1]))
    return (jax.nn.softmax(logits) * bin_values).sum(-1)


def histogram(target: jax.Array, bins: int) -> jax.Array:
    """Spread each target [...] over the bins around it, as Gaussian probabilities [..., bins]."""
    centres = bin_centres(bins)
    bin_width = centres[1] - centres[0]
    position = jnp.clip(jnp.arcsinh(target), centres[0], centres[-1])
    distance = (centres - position[..., None]) / (SMOOTHING * bin_width)
    return jax.nn.softmax(-0.5 * distance**2)


FAMILY = "reppo"  # a copy of this file that keeps this name gets REPPO's presets

# Its defaults for the settings that all algorithms share, where they differ from the usual ones.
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

# The shared settings and the features that it would ignore. A run that asks for one is refused.
LACKS = (
    "shared",
    "central_critic",
    "distribution",
    "distribution_outputs",
    "state_dependent_std",
    "memory",
    "memory_size",
    "memory_options",
    "window",
    "normalize_reward",  # it must stay on, since the bins' range is fixed
    "added_advantage",
)

# The parts of `state.algorithm` that `init_from` copies from the earlier run. Where a setting is
# named beside a part, giving that setting makes the part start anew.
INHERITED = {"critic": None, "log_alpha": "initial_alpha", "log_beta": "initial_beta"}

# Only gradient steps change `state.algorithm`, and all devices take the same ones.
SAME_ON_ALL_DEVICES = True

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
        # No distribution on [−1, 1] has more entropy than the uniform one, which has log 2.
        core.number("a number below log 2", lambda x: (x > -math.inf) & (x < math.log(2))),
        "The entropy that the temperature aims for, for each element of the action.",
    ),
}

# The metrics that the report draws.
CHARTS = {
    "critic_loss": {"title": "Critic's loss"},
    "q_value": {"title": "Q-value"},
    "entropy": {"title": "Entropy"},
    "kl": {"title": "KL of an update"},
    "alpha": {"title": "Temperature", "log": True},
}
# The shapes of those curves that the report warns about. See ppo.py for examples.
SIGNS: list[Any] = []
