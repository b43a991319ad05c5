"""Parallelised Q-Network. Gallici et al. 2025, arXiv:2407.04811.

PQN is Q(λ) on fresh experience. DQN stays stable by a replay buffer and a target network, and PQN
replaces those with many parallel environments and LayerNorm.

In each iteration, the trainer collects a rollout with `act`, and hands it to `learn`. Each function
is pure, and sees one policy of one seed. A row is one agent in one environment.
See docs/algorithms.md.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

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

# The ε of a trained policy that is asked to sample its actions, as in Mnih et al. 2015.
SAMPLED_EPSILON = 0.05


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    """The network's last layer, which gives Q(s, a) for each choice a.

    Where an action has several elements, its Q-value is the sum of theirs.
    """
    if actions.has_box:
        raise core.UsageError(
            f"PQN takes discrete actions, but these are {actions.tree}. For continuous ones, set "
            'algorithm = "sac".'
        )
    return {"q": Head(actions.num_outputs, is_value=True)}


def interpret(
    config: Config, heads: dict[str, jax.Array], actions: ActionSpace, mask: PyTree
) -> tuple[ActionDistribution, jax.Array]:
    """The ε-greedy policy and the value V(s) = max Q(s, a), both over the allowed actions."""
    # A distribution whose logits are the Q-values sorts them by element, and applies the mask.
    q = actions.distribution(heads["q"], heads["log_std"], mask)
    best_by_element = [part.logits.max(-1) for part in q.parts]
    value = jnp.concatenate(best_by_element, axis=-1).sum(-1)
    return epsilon_greedy(q, SAMPLED_EPSILON), value


def epsilon_greedy(preferences: ActionDistribution, epsilon: Any) -> ActionDistribution:
    """The policy that takes the best choice, or with probability ε, any allowed one.

        π(a|s) = (1 − ε) · [a is the best] + ε / the number of allowed choices

    Args:
        preferences: A distribution whose largest logit marks the best choice of each element.
        epsilon: ε. Each element of the action explores independently.
    """
    parts = []
    for part in preferences.parts:  # logits are [..., elements, choices]
        is_allowed = part.logits > FORBIDDEN_LOGIT / 2
        is_best = jax.nn.one_hot(part.mode(), part.logits.shape[-1], dtype=jnp.float32)
        greedy = (1 - epsilon) * is_best
        uniform = epsilon / is_allowed.sum(-1, jnp.float32, keepdims=True)
        log_probs = jnp.log(greedy + uniform + 1e-30)  # the 1e-30 keeps it finite where ε = 0
        parts.append(Categorical(jnp.where(is_allowed, log_probs, FORBIDDEN_LOGIT)))
    return preferences.replace(parts=tuple(parts))


def init(learner: Learner, state: LearnerState, key: jax.Array) -> PyTree:
    """The first `state.algorithm`. PQN keeps nothing but its network."""
    if learner.config.vdn and len(learner.agents) == 1:
        raise core.UsageError('vdn sums over the agents of one policy. Set policy_of = "shared".')
    return {}


def epsilon_at(progress: Any, hyper: Hyper) -> jax.Array:
    """ε at a `progress` from 0 to 1. It falls linearly until `epsilon_decay`, and then stays."""
    share = jnp.minimum(progress / hyper.epsilon_decay, 1.0)
    return hyper.epsilon_start + share * (hyper.epsilon_end - hyper.epsilon_start)


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    """The distribution that a rollout draws its actions from: ε-greedy, with the present ε."""
    return epsilon_greedy(outputs.distribution, epsilon_at(learner.progress, hyper))


class Sample(NamedTuple):
    """What the loss reads of a step."""

    action: PyTree
    target: jax.Array  # the λ-return G
    valid: jax.Array


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """Train Q towards the λ-returns of a rollout [steps, rows].

        G[t] = r[t] + γ · ((1 − λ) · max Q(s[t+1], a) + λ · G[t+1])

    That is GAE's target, with max Q as the value. After a termination, G[t] = r[t]. At a time limit
    and at the rollout's last step, G[t] = r[t] + γ · max Q(s[t+1], a).
    """
    rollout = rollout.replace(reward=learner.scale_rewards(state, rollout.reward, hyper))
    _, target = core.lambda_returns(rollout, hyper.gamma, hyper.q_lambda)
    samples = Sample(rollout.action, target, rollout.valid)
    state, metrics = core.run_epochs(
        learner,
        state,
        rollout,
        samples,
        partial(loss, learner),
        hyper,
        key,
        by_team=learner.config.vdn,
    )
    return state, metrics | {"epsilon": epsilon_at(learner.progress, hyper)}


def loss(
    learner: Learner, params: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper
) -> tuple[jax.Array, Metrics]:
    """½(Q(s, a) − G)², for each sample of a minibatch [windows, steps].

    A window is a run of consecutive steps. It is a single step, unless the network has memory.
    """
    q = learner.actions.chosen(outputs.heads["q"], sample.action)
    error = jnp.where(sample.valid, q - sample.target, 0.0)
    if learner.config.vdn:
        # In value decomposition, a team's Q is the sum of its agents', and so is its return
        # (Sunehag et al. 2018). `by_team` has kept an environment's agents side by side.
        agents = len(learner.agents)
        team_error = error.reshape(-1, agents, error.shape[1]).sum(1)
        error = team_error.repeat(agents, axis=0)
    return 0.5 * error**2, {"td_loss": 0.5 * error**2, "q_value": q}


FAMILY = "pqn"  # a copy of this file that keeps this name gets PQN's presets

# Its defaults for the settings that all algorithms share, where they differ from the usual ones.
DEFAULTS = {
    "num_envs": 32,
    "rollout_steps": 32,
    "epochs": 4,
    "minibatches": 8,
    "hidden": (128, 128),
    "activation": "relu",
    "layer_norm": True,
    "lr": 5e-4,
    "max_grad_norm": 10.0,
}

# The shared settings and the features that it would ignore. A run that asks for one is refused.
LACKS = (
    "shared",
    "central_critic",
    "distribution",
    "distribution_outputs",
    "initial_std",
    "state_dependent_std",
    "critic_hidden",
    "critic_network",
    "added_advantage",
)

# Its own settings. Each becomes a flag, a key in files, and a field of `config` or of `hyper`.
SETTINGS = {
    "vdn": core.setting(
        False, core.switch, "Sum the Q-values of the agents that share a policy, as a team's."
    ),
    "q_lambda": core.hyperparameter(
        0.65,
        core.fraction,
        "The return's λ, which trades bias (0) for variance (1).",
        is_near_one=True,
        search="0.3..0.95",
    ),
    "epsilon_start": core.hyperparameter(1.0, core.fraction, "First chance of a random action."),
    "epsilon_end": core.hyperparameter(
        0.05, core.fraction, "Last chance of a random action.", search="log:0.005..0.2"
    ),
    "epsilon_decay": core.hyperparameter(
        0.2,
        core.positive,
        "The share of training over which the chance of a random action falls.",
        search="0.05..0.5",
    ),
}

# The metrics that the report draws.
CHARTS = {
    "td_loss": {"title": "TD loss", "log": True},
    "q_value": {"title": "Q-value"},
    "epsilon": {"title": "Chance of a random action"},
}
# The shapes of those curves that the report warns about. See ppo.py for examples.
SIGNS: list[Any] = []
