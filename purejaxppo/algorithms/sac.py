"""Soft Actor-Critic. Haarnoja et al. 2018, arXiv:1812.05905.

Two critics, a learned temperature α, and a replay buffer. In each iteration, the trainer collects a
rollout with `act`, and hands it to `learn`. Each function is pure, and sees one policy of one
seed. The critics and the entropy see actions with the Box's bounds at ±1. See docs/sac.md.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import MLP, ActionDistribution, ActionSpace, Head, Normal, Outputs


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    """The network is the actor: a mean and a deviation for each element of the action."""
    if actions.has_choices:
        raise core.UsageError(
            f"SAC takes continuous actions, but these are {actions.tree}. For discrete ones, set "
            'algorithm = "pqn".'
        )
    return {"actor": Head(actions.num_outputs, gain=0.01)}


def interpret(
    config: Config, heads: dict[str, jax.Array], actions: ActionSpace, mask: PyTree
) -> tuple[ActionDistribution, None]:
    """The policy π(· | s), a squashed Gaussian. There is no value of a state alone."""
    return actions.distribution(heads["actor"], heads["log_std"], mask), None


class Trained(NamedTuple):
    """What SAC trains beside the actor."""

    critics: PyTree  # both, with a leading axis of 2
    targets: PyTree  # their slow average
    log_alpha: jax.Array
    critics_opt_state: PyTree
    alpha_opt_state: PyTree


def replay_buffer(learner: Learner) -> core.ReplayBuffer:
    config = learner.config
    return core.ReplayBuffer(learner, config.buffer_size, config.batch_size, config.return_steps)


def check_sizes(config: Config) -> None:
    if config.buffer_size < config.batch_size:
        raise core.UsageError(
            f"buffer_size = {config.buffer_size:,} is less than batch_size = "
            f"{config.batch_size:,}. Lower batch_size, or make the buffer at least "
            f"{config.batch_size:,}."
        )
    updates = config.rollout_steps * config.updates_per_step
    if updates > 2**20:  # an iteration can't be stopped or saved half-way
        raise core.UsageError(
            f"rollout_steps × updates_per_step = {updates:,} updates in each iteration, and the "
            f"limit is {2**20:,}. Lower either."
        )


def init(learner: Learner, state: LearnerState, key: jax.Array) -> PyTree:
    """The first `state.algorithm`: an empty buffer, two new critics, and α."""
    check_sizes(learner.config)
    buffer = replay_buffer(learner).init()
    batch = replay_buffer(learner).sample(buffer, key)  # for its shapes alone
    inputs = critic_inputs(learner, state, batch.obs, learner.actions.as_vectors(batch.action))
    critic = MLP(learner.config, 1)
    critics = jax.lax.map(lambda key: critic.init(key, inputs), jax.random.split(key))
    log_alpha = jnp.float32(math.log(learner.config.initial_alpha))
    opt_states = learner.init_optimizer(critics), learner.init_optimizer(log_alpha)
    return {"buffer": buffer, "trained": Trained(critics, critics, log_alpha, *opt_states)}


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    """What training draws its actions from."""
    return outputs.distribution


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """Store the rollout, and take `updates_per_step` updates for each of its steps."""
    config, replay = learner.config, replay_buffer(learner)
    buffer = replay.add(state.algorithm["buffer"], rollout)
    # The updates carry all but the buffer, which they only read.
    before = state.replace(algorithm=state.algorithm["trained"])

    def step(state: LearnerState, key: jax.Array) -> tuple[LearnerState, Metrics]:
        sample_key, update_key = jax.random.split(key)
        batch = replay.sample(buffer, sample_key, hyper.gamma)
        return update(learner, state, batch, hyper, update_key)

    def train() -> tuple[LearnerState, Metrics]:
        keys = jax.random.split(key, config.rollout_steps * config.updates_per_step)
        after, metrics = jax.lax.scan(step, before, keys)
        return after, jax.tree.map(jnp.mean, metrics)

    state, metrics = core.train_if(replay.has_seen(buffer, config.learning_starts), train, before)
    return state.replace(algorithm={"buffer": buffer, "trained": state.algorithm}), metrics


def update(
    learner: Learner, state: LearnerState, batch: core.Transition, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """One gradient step each for the critics, the actor and α. Algorithm 1 of the paper."""
    own: Trained = state.algorithm
    alpha, stored = jnp.exp(own.log_alpha), learner.actions.as_vectors(batch.action)
    next_noise, noise = jax.random.normal(key, (2, *stored.shape), jnp.float32)
    weight = batch.valid / jnp.maximum(batch.valid.sum(), 1)

    def q_values(critics: PyTree, obs: PyTree, action: jax.Array) -> jax.Array:
        """Both critics' values, [2, batch]."""
        inputs = critic_inputs(learner, state, obs, action)
        values: Any = jax.vmap(MLP(learner.config, 1).apply, (0, None))(critics, inputs)
        return values[..., 0]

    # y = r + γⁿ · (min Q_target(s′, a′) − α log π(a′|s′)), with a′ ~ π, where r is the discounted
    # reward of the n steps that lead to s′. A time limit bootstraps.
    next_action, next_log_prob = squashed(learner.apply(state, batch.next_obs), next_noise)
    next_value = q_values(own.targets, batch.next_obs, next_action).min(0) - alpha * next_log_prob
    reward = learner.scale_rewards(state, batch.reward, hyper)
    target = reward + hyper.gamma**batch.steps * jnp.where(batch.terminated, 0.0, next_value)

    def critic_loss(critics: PyTree) -> tuple[jax.Array, Metrics]:
        """½(Q(s, a) − y)², for each critic. Equation 5."""
        q = q_values(critics, batch.obs, stored)
        loss = weight @ (0.5 * (q[0] - target) ** 2 + 0.5 * (q[1] - target) ** 2)
        return loss, {"critic_loss": loss, "q_value": weight @ q[0]}

    for_critics = hyper if hyper.critic_lr is None else hyper.replace(lr=hyper.critic_lr)
    critics, critics_opt_state, of_critics = core.gradient_step(
        learner, critic_loss, own.critics, own.critics_opt_state, for_critics
    )

    def actor_loss(params: PyTree) -> tuple[jax.Array, Metrics]:
        """α log π(a|s) − min Q(s, a), with a ~ π reparameterised. Equation 9."""
        action, log_prob = squashed(learner.apply(state, batch.obs, params), noise)
        loss = weight @ (alpha * log_prob - jnp.minimum(*q_values(critics, batch.obs, action)))
        return loss, {"actor_loss": loss, "entropy": -weight @ log_prob}

    params, opt_state, of_actor = core.gradient_step(
        learner, actor_loss, state.params, state.opt_state, hyper
    )

    def alpha_loss(log_alpha: jax.Array) -> tuple[jax.Array, Metrics]:
        """α · (entropy − its target). Equation 18."""
        excess = of_actor["entropy"] - hyper.target_entropy * stored.shape[1]
        return jnp.exp(log_alpha) * excess * weight.sum(), {}

    log_alpha, alpha_opt_state, _ = core.gradient_step(
        learner, alpha_loss, own.log_alpha, own.alpha_opt_state, hyper
    )

    targets = optax.incremental_update(critics, own.targets, hyper.tau)
    trained = Trained(critics, targets, log_alpha, critics_opt_state, alpha_opt_state)
    lost_share = jnp.maximum(of_critics["lost_share"], of_actor["lost_share"])
    metrics = of_actor | of_critics | {"alpha": alpha, "lost_share": lost_share}
    return state.replace(params=params, opt_state=opt_state, algorithm=trained), metrics


def critic_inputs(
    learner: Learner, state: LearnerState, obs: PyTree, action: jax.Array
) -> jax.Array:
    return jnp.hstack([learner.flatten_obs(state, obs, for_critic=True), action])


def squashed(outputs: Outputs, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """a = tanh(u), and log π(a) = log N(u) − log(1 − tanh²u), in a form that doesn't round to 0."""
    gaussians = (part.base for part in outputs.distribution.parts)
    gaussian = Normal(*map(jnp.hstack, zip(*gaussians, strict=True)))
    u = gaussian.sample(noise)
    log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
    return jnp.tanh(u), (gaussian.log_prob(u) - log_slope).sum(-1)


def why_it_cannot_learn(config: Config, agents: int) -> list[str]:
    """Any reason here refuses the run before it compiles."""
    transitions = config.iterations * config.batch_steps * agents
    if min(config.learning_starts, config.buffer_size) <= transitions:
        return []
    return [
        f"learning_starts = {config.learning_starts:,}, but the whole run has {transitions:,} "
        "transitions, so it would never learn. Lower learning_starts, or raise total_steps."
    ]


FAMILY = "sac"  # whose presets it takes

# For shared settings, where it wants others.
DEFAULTS = {
    "num_envs": 8, "rollout_steps": 16, "hidden": (128, 128), "activation": "relu",
    "layer_norm": True, "anneal_lr": False, "max_grad_norm": math.inf, "normalize_reward": False,
    "distribution": "tanh_normal", "state_dependent_std": True,
}  # fmt: skip

# What it would ignore, and so refuses.
LACKS = (
    "epochs", "minibatches", "shared", "central_critic", "distribution", "distribution_outputs",
    "state_dependent_std", "memory", "memory_size", "memory_options", "window", "added_advantage",
)  # fmt: skip

# What `init_from` hands down of `state.algorithm`, unless the setting beside it is given.
INHERITED = {"trained.critics": None, "trained.targets": None, "trained.log_alpha": "initial_alpha"}

# Its own settings. Each becomes a flag, a key in files, and a field of `config` or of `hyper`.
SETTINGS = {
    "buffer_size": core.setting(500_000, core.whole(1), "Transitions in the replay buffer."),
    "batch_size": core.setting(256, core.whole(1), "Transitions in each update."),
    "updates_per_step": core.setting(
        4, core.whole(1), "Updates for each step of all num_envs environments."
    ),
    "learning_starts": core.setting(1000, core.whole(0), "Transitions to store before any update."),
    "return_steps": core.setting(
        1, core.whole(1, 64), "Steps of real reward in each target, before it bootstraps.",
        aliases=("n_step",),
    ),
    "initial_alpha": core.setting(1.0, core.positive, "First temperature.", is_first_value=True),
    "critic_lr": core.hyperparameter(
        None, core.optional(core.non_negative), "The critic's learning rate. Without it, lr."
    ),
    "tau": core.hyperparameter(
        0.01, core.fraction, "How far the target critics follow, in each update.",
        search="log:0.002..0.1",
    ),
    "target_entropy": core.hyperparameter(
        -1.0, core.number("a number below log 2", lambda x: (x > -math.inf) & (x < math.log(2))),
        "The entropy that the temperature aims for, for each element of the action.",
    ),
}  # fmt: skip

# What the report draws, and which curves it takes for trouble.
CHARTS = {
    "critic_loss": {"title": "Critics' loss", "log": True},
    "q_value": {"title": "Q-value"},
    "entropy": {"title": "Entropy"},
    "alpha": {"title": "Temperature", "log": True},
}
SIGNS: list[Any] = []
