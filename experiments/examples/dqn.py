"""Double DQN, as an edited copy of pqn.py. Mnih et al. 2015; van Hasselt et al. 2016.

The edit gives `learn` a replay buffer and a target network, and leaves out memory and teams.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import (
    FORBIDDEN_LOGIT,
    ActionDistribution,
    ActionSpace,
    Categorical,
    Head,
    Outputs,
)


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    if actions.has_box:
        raise core.UsageError(f"DQN takes discrete actions, but these are {actions.tree}.")
    return {"q": Head(actions.num_outputs, is_value=True)}


def interpret(
    config: Config, heads: dict[str, jax.Array], actions: ActionSpace, mask: PyTree
) -> tuple[ActionDistribution, jax.Array]:
    q = actions.distribution(heads["q"], heads["log_std"], mask)  # its logits are the Q-values
    value = jnp.concatenate([part.logits.max(-1) for part in q.parts], -1).sum(-1)
    return epsilon_greedy(q, 0.05), value


def epsilon_greedy(preferences: ActionDistribution, epsilon: Any) -> ActionDistribution:
    def softened(part: Categorical) -> Categorical:
        is_allowed = part.logits > FORBIDDEN_LOGIT / 2
        is_best = jax.nn.one_hot(part.mode(), part.logits.shape[-1])
        chance = (1 - epsilon) * is_best + epsilon / is_allowed.sum(-1, keepdims=True)
        return Categorical(jnp.where(is_allowed, jnp.log(chance + 1e-30), FORBIDDEN_LOGIT))

    return preferences.replace(parts=tuple(map(softened, preferences.parts)))


def replay_buffer(learner: Learner) -> core.ReplayBuffer:
    return core.ReplayBuffer(learner, learner.config.buffer_size, learner.config.batch_size)


def init(learner: Learner, state: LearnerState, key: jax.Array) -> PyTree:
    return {"buffer": replay_buffer(learner).init(), "target": state.params}


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    epsilon = jnp.maximum(1 - learner.progress / hyper.epsilon_decay, hyper.epsilon_end)
    return epsilon_greedy(outputs.distribution, epsilon)


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    replay = replay_buffer(learner)
    buffer = replay.add(state.algorithm["buffer"], rollout)

    def q(params: PyTree, obs: PyTree, action: PyTree) -> jax.Array:
        return learner.actions.chosen(learner.apply(state, obs, params).heads["q"], action)

    def update(carry: tuple[PyTree, ...], key: jax.Array) -> tuple[tuple[PyTree, ...], Metrics]:
        (params, opt_state, target_params), batch = carry, replay.sample(buffer, key)
        # The network chooses the next action, and the target network says what it is worth.
        best = learner.apply(state, batch.next_obs, params).distribution.mode()
        future = jnp.where(batch.terminated, 0.0, q(target_params, batch.next_obs, best))
        target = learner.scale_rewards(state, batch.reward, hyper) + hyper.gamma * future

        def loss(params: PyTree) -> tuple[jax.Array, Metrics]:
            errors = optax.huber_loss(q(params, batch.obs, batch.action), target)
            mean = (batch.valid * errors).sum() / jnp.maximum(batch.valid.sum(), 1)
            return mean, {"td_loss": mean}

        params, opt_state, metrics = core.gradient_step(learner, loss, params, opt_state, hyper)
        target_params = optax.incremental_update(params, target_params, hyper.tau)
        return (params, opt_state, target_params), metrics

    start = state.params, state.opt_state, state.algorithm["target"]
    keys = jax.random.split(key, learner.config.rollout_steps)
    (params, opt_state, target), metrics = jax.lax.scan(update, start, keys)
    own = {"buffer": buffer, "target": target}
    return state.replace(params=params, opt_state=opt_state, algorithm=own), jax.tree.map(
        jnp.mean, metrics
    )


FAMILY = "dqn"
DEFAULTS = {"num_envs": 8, "activation": "relu", "layer_norm": True, "max_grad_norm": 10.0}
LACKS = (
    "epochs", "minibatches", "shared", "central_critic", "distribution", "distribution_outputs",
    "initial_std", "state_dependent_std", "memory", "memory_size", "memory_options", "window",
    "added_advantage",
)  # fmt: skip
SETTINGS = {
    "buffer_size": core.setting(100_000, core.whole(1), "Transitions in the replay buffer."),
    "batch_size": core.setting(128, core.whole(1), "Transitions in each update."),
    "tau": core.hyperparameter(0.02, core.fraction, "How far the target network follows."),
    "epsilon_end": core.hyperparameter(0.05, core.fraction, "Last chance of a random action."),
    "epsilon_decay": core.hyperparameter(
        0.2, core.positive, "The share of training that it falls."
    ),
}
CHARTS = {"td_loss": {"title": "TD loss", "log": True}}
SIGNS: list[Any] = []
