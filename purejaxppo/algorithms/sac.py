"""Soft Actor-Critic. Haarnoja et al. 2018, arXiv:1812.05905.

SAC maximises the return plus α times the policy's entropy. It is off-policy: two critics learn
Q(s, a) from a replay buffer, the actor follows their gradient, and the temperature α adapts to keep
the entropy near a target. The critics and the entropy see actions with the Box's bounds at ±1.

In each iteration, the trainer collects a rollout with `act`, and hands it to `learn`. Each function
is pure, and sees one policy of one seed. Equations have the paper's numbers.
See docs/algorithms.md.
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
    """The policy π(· | s), a Gaussian squashed by tanh, and None, since SAC has no V(s)."""
    return actions.distribution(heads["actor"], heads["log_std"], mask), None


class Trained(NamedTuple):
    """What SAC trains beside the actor."""

    critics: PyTree  # the parameters of both, stacked along a first axis of length 2
    targets: PyTree  # the target networks: a moving average of the critics' parameters
    log_alpha: jax.Array
    critics_opt_state: PyTree
    alpha_opt_state: PyTree


def replay_buffer(learner: Learner) -> core.ReplayBuffer:
    """The object that adds and samples transitions. They are in `state.algorithm["buffer"]`."""
    config = learner.config
    return core.ReplayBuffer(learner, config.buffer_size, config.batch_size, config.return_steps)


def check_sizes(config: Config) -> None:
    """Refuse a buffer that is smaller than a batch, and an iteration with too many updates."""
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
    replay = replay_buffer(learner)
    buffer = replay.init()

    batch = replay.sample(buffer, key)  # only its shapes matter
    inputs = critic_inputs(learner, state, batch.obs, learner.actions.as_vectors(batch.action))
    critic = MLP(learner.config, outputs=1)
    critics = jax.lax.map(lambda key: critic.init(key, inputs), jax.random.split(key, 2))

    log_alpha = jnp.float32(math.log(learner.config.initial_alpha))
    trained = Trained(
        critics=critics,
        targets=critics,
        log_alpha=log_alpha,
        critics_opt_state=learner.init_optimizer(critics),
        alpha_opt_state=learner.init_optimizer(log_alpha),
    )
    return {"buffer": buffer, "trained": trained}


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    """The distribution that a rollout draws its actions from. SAC explores by its own policy."""
    return outputs.distribution


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """Store a rollout [steps, rows], and take `updates_per_step` updates for each of its steps."""
    config = learner.config
    replay = replay_buffer(learner)
    buffer = replay.add(state.algorithm["buffer"], rollout)
    # The updates only read the buffer, so it stays out of the state that their loop carries.
    before = state.replace(algorithm=state.algorithm["trained"])

    def step(state: LearnerState, key: jax.Array) -> tuple[LearnerState, Metrics]:
        sample_key, update_key = jax.random.split(key)
        batch = replay.sample(buffer, sample_key, hyper.gamma)
        return update(learner, state, batch, hyper, update_key)

    def train() -> tuple[LearnerState, Metrics]:
        keys = jax.random.split(key, config.rollout_steps * config.updates_per_step)
        after, metrics = jax.lax.scan(step, before, keys)
        return after, jax.tree.map(jnp.mean, metrics)

    has_enough_data = replay.has_seen(buffer, config.learning_starts)
    after, metrics = core.train_if(has_enough_data, train, before)
    return after.replace(algorithm={"buffer": buffer, "trained": after.algorithm}), metrics


def update(
    learner: Learner, state: LearnerState, batch: core.Transition, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """Take one gradient step each for the critics, the actor and α. Algorithm 1 of the paper.

    Args:
        learner: The policy.
        state: Its state, with a `Trained` as `state.algorithm`. `state.params` are the actor's.
        batch: Transitions from the buffer, with leaves [batch, ...].
        hyper: The hyperparameters.
        key: The random key for the actions that the losses sample.
    """
    trained: Trained = state.algorithm
    alpha = jnp.exp(trained.log_alpha)
    stored_action = learner.actions.as_vectors(batch.action)  # [batch, elements]
    next_noise, noise = jax.random.normal(key, (2, *stored_action.shape), jnp.float32)
    # `weight @ x` is the mean of x over the valid transitions.
    weight = batch.valid / jnp.maximum(batch.valid.sum(), 1)

    def q_values(critics: PyTree, obs: PyTree, action: jax.Array) -> jax.Array:
        """Q(s, a) by both critics, [2, batch]."""
        inputs = critic_inputs(learner, state, obs, action)
        apply_both = jax.vmap(MLP(learner.config, outputs=1).apply, in_axes=(0, None))
        values: Any = apply_both(critics, inputs)
        return values[..., 0]

    # 1. The critics learn the target y = r + γⁿ · (min Q_target(s′, a′) − α log π(a′|s′)), with
    # a′ ~ π. Here r is the discounted reward of the n steps that lead to s′. Only a termination
    # drops the second term, so a time limit bootstraps.
    next_action, next_log_prob = squashed(learner.apply(state, batch.next_obs), next_noise)
    next_q = q_values(trained.targets, batch.next_obs, next_action).min(0)
    next_value = next_q - alpha * next_log_prob
    reward = learner.scale_rewards(state, batch.reward, hyper)
    target = reward + hyper.gamma**batch.steps * jnp.where(batch.terminated, 0.0, next_value)

    def critic_loss(critics: PyTree) -> tuple[jax.Array, Metrics]:
        """½(Q(s, a) − y)², for each critic. Equation 5."""
        q = q_values(critics, batch.obs, stored_action)
        loss = weight @ (0.5 * (q[0] - target) ** 2 + 0.5 * (q[1] - target) ** 2)
        return loss, {"critic_loss": loss, "q_value": weight @ q[0]}

    critic_hyper = hyper if hyper.critic_lr is None else hyper.replace(lr=hyper.critic_lr)
    critics, critics_opt_state, critic_metrics = core.gradient_step(
        learner, critic_loss, trained.critics, trained.critics_opt_state, critic_hyper
    )

    # 2. The actor moves towards actions that the new critics rate highly, and towards more entropy.
    def actor_loss(params: PyTree) -> tuple[jax.Array, Metrics]:
        """α log π(a|s) − min Q(s, a), with a ~ π reparameterised. Equation 9."""
        action, log_prob = squashed(learner.apply(state, batch.obs, params), noise)
        entropy_term = alpha * log_prob
        q1, q2 = q_values(critics, batch.obs, action)
        loss = weight @ (entropy_term - jnp.minimum(q1, q2))
        return loss, {"actor_loss": loss, "entropy": -weight @ log_prob}

    params, opt_state, actor_metrics = core.gradient_step(
        learner, actor_loss, state.params, state.opt_state, hyper
    )

    # 3. α rises while the entropy is below its target, and falls while it is above.
    def alpha_loss(log_alpha: jax.Array) -> tuple[jax.Array, Metrics]:
        """α · (entropy − its target). Equation 18."""
        target_entropy = hyper.target_entropy * stored_action.shape[1]
        excess = actor_metrics["entropy"] - target_entropy
        # The weights sum to 1, or to 0 if no transition is valid.
        return jnp.exp(log_alpha) * excess * weight.sum(), {}

    log_alpha, alpha_opt_state, _ = core.gradient_step(
        learner, alpha_loss, trained.log_alpha, trained.alpha_opt_state, hyper
    )

    # 4. The target networks follow: target ← τ · critic + (1 − τ) · target.
    targets = optax.incremental_update(critics, trained.targets, hyper.tau)

    trained = Trained(critics, targets, log_alpha, critics_opt_state, alpha_opt_state)
    lost_share = jnp.maximum(critic_metrics["lost_share"], actor_metrics["lost_share"])
    metrics = actor_metrics | critic_metrics | {"alpha": alpha, "lost_share": lost_share}
    return state.replace(params=params, opt_state=opt_state, algorithm=trained), metrics


def critic_inputs(
    learner: Learner, state: LearnerState, obs: PyTree, action: jax.Array
) -> jax.Array:
    """The normalised observation and the action side by side, [batch, n]."""
    return jnp.hstack([learner.flatten_obs(state, obs, for_critic=True), action])


def squashed(outputs: Outputs, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sample actions so that gradients reach the actor through them. Appendix C of the paper.

        u = mean + std · noise,   a = tanh(u),   log π(a) = Σ log N(u) − log(1 − tanh²u)

    Args:
        outputs: The actor's outputs on a batch.
        noise: Standard normal numbers, [batch, elements].

    Returns:
        The actions a [batch, elements], and log π(a) [batch].
    """
    gaussians = [part.base for part in outputs.distribution.parts]
    gaussian = Normal(
        mean=jnp.hstack([part.mean for part in gaussians]),
        std=jnp.hstack([part.std for part in gaussians]),
    )
    u = gaussian.sample(noise)
    # This equals log(1 − tanh²u), and stays finite where tanh(u) rounds to ±1.
    log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
    return jnp.tanh(u), (gaussian.log_prob(u) - log_slope).sum(-1)


def why_it_cannot_learn(config: Config, agents: int) -> list[str]:
    """The reasons why a run would never learn. If there is one, the run is refused."""
    transitions = config.iterations * config.batch_steps * agents
    if min(config.learning_starts, config.buffer_size) <= transitions:
        return []
    return [
        f"learning_starts = {config.learning_starts:,}, but the whole run has {transitions:,} "
        "transitions, so it would never learn. Lower learning_starts, or raise total_steps."
    ]


FAMILY = "sac"  # a copy of this file that keeps this name gets SAC's presets

# Its defaults for the settings that all algorithms share, where they differ from the usual ones.
DEFAULTS = {
    "num_envs": 8,
    "rollout_steps": 16,
    "hidden": (128, 128),
    "activation": "relu",
    "layer_norm": True,
    "anneal_lr": False,
    "max_grad_norm": math.inf,
    "normalize_reward": False,
    "distribution": "tanh_normal",
    "state_dependent_std": True,
}

# The shared settings and the features that it would ignore. A run that asks for one is refused.
LACKS = (
    "epochs",
    "minibatches",
    "shared",
    "central_critic",
    "distribution",
    "distribution_outputs",
    "state_dependent_std",
    "memory",
    "memory_size",
    "memory_options",
    "window",
    "added_advantage",
)

# The parts of `state.algorithm` that `init_from` copies from the earlier run. Where a setting is
# named beside a part, giving that setting makes the part start anew.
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
        1,
        core.whole(1, 64),
        "Steps of real reward in each target, before it bootstraps.",
        aliases=("n_step",),
    ),
    "initial_alpha": core.setting(1.0, core.positive, "First temperature.", is_first_value=True),
    "critic_lr": core.hyperparameter(
        None, core.optional(core.non_negative), "The critic's learning rate. Without it, lr."
    ),
    "tau": core.hyperparameter(
        0.01,
        core.fraction,
        "How far the target critics move towards the critics in each update.",
        search="log:0.002..0.1",
    ),
    "target_entropy": core.hyperparameter(
        -1.0,
        # No distribution on [−1, 1] has more entropy than the uniform one, which has log 2.
        core.number("a number below log 2", lambda x: (x > -math.inf) & (x < math.log(2))),
        "The entropy that the temperature aims for, for each element of the action.",
    ),
}

# The metrics that the report draws.
CHARTS = {
    "critic_loss": {"title": "Critics' loss", "log": True},
    "q_value": {"title": "Q-value"},
    "entropy": {"title": "Entropy"},
    "alpha": {"title": "Temperature", "log": True},
}
# The shapes of those curves that the report warns about. See ppo.py for examples.
SIGNS: list[Any] = []
