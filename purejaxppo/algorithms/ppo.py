"""Proximal Policy Optimization. Schulman et al. 2017, arXiv:1707.06347.

In each iteration, the trainer collects a rollout with `act`, and hands it to `learn`. Each
function is pure, and sees one policy of one seed. Seeds, sweeps and devices are added around it.

The trainer calls `heads`, `interpret`, `init`, `act`, `learn` and `unused`, and reads the tables at
the end. `learner` is what is fixed about the policy, `state` what it has learned, and `hyper` this
iteration's hyperparameters. A row is one agent in one environment. See docs/own_algorithm.md.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo import core
from purejaxppo.core import Config, Hyper, Learner, LearnerState, Metrics, PyTree, Rollout
from purejaxppo.networks import ActionDistribution, ActionSpace, Head, Outputs


def heads(config: Config, actions: ActionSpace) -> dict[str, Head]:
    """The network's last layers. A small gain starts the policy near uniform."""
    return {
        "actor": Head(actions.num_outputs, gain=0.01),
        "critic": Head(1, trunk="critic", is_value=True),
    }


def interpret(
    config: Config, heads: dict[str, jax.Array], actions: ActionSpace, mask: PyTree
) -> tuple[ActionDistribution, jax.Array]:
    """What the heads' outputs stand for: the policy π(· | s), and the value V(s).

    The network adds `log_std`, the learned deviation of a Box action, beside the head named actor.
    """
    return actions.distribution(heads["actor"], heads["log_std"], mask), heads["critic"][..., 0]


def init(learner: Learner, state: LearnerState, key: jax.Array) -> PyTree:
    """The first `state.algorithm`: the factors that `adapt_to_kl` puts on `lr` and `kl_coef`.

    They are factors, so that a schedule or population-based training can still move those two.
    """
    return {"lr_multiplier": 1.0, "kl_multiplier": 1.0}


def act(learner: Learner, outputs: Outputs, hyper: Hyper) -> ActionDistribution:
    """The distribution that a rollout draws its actions from: the policy itself."""
    return outputs.distribution


class Sample(NamedTuple):
    """What the loss reads of a step. The distribution and the value are those of the rollout."""

    action: PyTree
    distribution: ActionDistribution
    log_prob: jax.Array
    value: jax.Array
    advantage: jax.Array
    target: jax.Array
    valid: jax.Array


def learn(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper, key: jax.Array
) -> tuple[LearnerState, Metrics]:
    """Train the network on a rollout [steps, rows]. Algorithm 1 of the paper."""
    config = learner.config
    multipliers = state.algorithm
    hyper = hyper.replace(
        lr=hyper.lr * multipliers["lr_multiplier"],
        kl_coef=hyper.kl_coef * multipliers["kl_multiplier"],
    )

    rollout = rollout.replace(reward=learner.scale_rewards(state, rollout.reward, hyper))
    advantage, target = core.lambda_returns(rollout, hyper.gamma, hyper.gae_lambda)
    advantage += learner.added_advantage(state, rollout)  # from extensions, if there are any

    recorded = rollout.action, rollout.distribution, rollout.log_prob, rollout.value
    samples = Sample(*recorded, advantage, target, rollout.valid)
    params_before = state.params
    state, metrics = core.run_epochs(
        learner,
        state,
        rollout,
        samples,
        partial(loss, config),
        hyper,
        key,
        standardise=("advantage",) if config.normalize_advantage else (),
        stop=has_moved_too_far if config.kl_stop else None,
        critic_lr=hyper.critic_lr,
    )
    if "log_std" in state.params:
        # Noise often costs reward at once, and would vanish before it has found a distant goal.
        is_warming_up = learner.progress < hyper.std_warmup
        log_std = jnp.where(is_warming_up, params_before["log_std"], state.params["log_std"])
        state = state.replace(params=state.params | {"log_std": log_std})
        metrics["action_std"] = jnp.exp(log_std).mean()

    state, adapted = adapt_to_kl(learner, state, rollout, hyper)
    fit = core.explained_variance(target - rollout.value, target, rollout.valid, learner.axis_name)
    return state, metrics | adapted | {"lr": hyper.lr, "explained_variance": fit}


def loss(
    config: Config, params: PyTree, outputs: Outputs, sample: Sample, hyper: Hyper
) -> tuple[jax.Array, Metrics]:
    """objective + value_coef · ½(V − target)² − entropy_coef · entropy, for each sample.

    That is equation 9 of the paper, with its sign turned, since it is minimised. A further term
    keeps a Gaussian's mean within the action's bounds. `outputs` are those of the network with
    `params`, which a copy of this file may want for a penalty on weights.

    Each array is [windows, steps]. A window is a single step, unless the network has memory.
    """
    log_prob = outputs.distribution.log_prob(sample.action)
    log_ratio = jnp.where(sample.valid, log_prob - sample.log_prob, 0.0)
    ratio = jnp.exp(log_ratio)
    entropy = outputs.distribution.entropy()
    kl = sample.distribution.kl_divergence(outputs.distribution)
    terms = Terms(ratio, log_ratio, log_prob, sample.advantage, kl, entropy)
    policy_loss = objective_of(config)(terms, hyper)

    # By default `value_clip` is infinite, and this is the plain squared error.
    value = outputs.value
    target = sample.target
    clipped = jnp.clip(value, sample.value - hyper.value_clip, sample.value + hyper.value_clip)
    value_loss = 0.5 * jnp.maximum((value - target) ** 2, (clipped - target) ** 2)

    # Far beyond a bound, all actions are clipped alike, and nothing else would bring the mean back.
    bounds_loss = outputs.distribution.distance_beyond_bounds()

    total = policy_loss + hyper.value_coef * value_loss - hyper.entropy_coef * entropy
    return total + hyper.bounds_coef * bounds_loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": ratio - 1 - log_ratio,  # estimates KL(π_old ‖ π), and is never below 0
        "clip_fraction": jnp.abs(ratio - 1) > hyper.clip,
    }


class Terms(NamedTuple):
    """What an objective gets. It gives one loss for each sample, to be minimised."""

    ratio: jax.Array  # r = π(a|s) / π_old(a|s)
    log_ratio: jax.Array
    log_prob: jax.Array  # log π(a|s)
    advantage: jax.Array  # A
    kl: jax.Array  # the exact KL(π_old ‖ π), which costs nothing unless it is used
    entropy: jax.Array


def clip(terms: Terms, hyper: Hyper) -> jax.Array:
    """−min(r·A, clip(r, 1−ε, 1+ε)·A). Equation 7 of the paper."""
    clipped = jnp.clip(terms.ratio, 1 - hyper.clip, 1 + hyper.clip)
    return -jnp.minimum(terms.ratio * terms.advantage, clipped * terms.advantage)


def adaptive_kl(terms: Terms, hyper: Hyper) -> jax.Array:
    """−r·A + β·KL. Equation 8 of the paper."""
    return -terms.ratio * terms.advantage + hyper.kl_coef * terms.kl


def clip_kl(terms: Terms, hyper: Hyper) -> jax.Array:
    """The clipped loss and the KL penalty together, as in RLlib."""
    return clip(terms, hyper) + hyper.kl_coef * terms.kl


def a2c(terms: Terms, hyper: Hyper) -> jax.Array:
    """−log π·A. Mnih et al. 2016, arXiv:1602.01783. Sound for one epoch of one minibatch."""
    return -terms.log_prob * terms.advantage


def dpo(terms: Terms, hyper: Hyper) -> jax.Array:
    """Discovered Policy Optimisation. Lu et al. 2022, arXiv:2210.05639.

    −r·A + relu(x − c·tanh(x/c)), with x, c = (r−1)·A, 2 where A ≥ 0, and else log r·A, 0.6.
    """
    gains = terms.advantage >= 0
    x = jnp.where(gains, terms.ratio - 1, terms.log_ratio) * terms.advantage
    c = jnp.where(gains, 2.0, 0.6)
    return -terms.ratio * terms.advantage + jax.nn.relu(x - c * jnp.tanh(x / c))


def spo(terms: Terms, hyper: Hyper) -> jax.Array:
    """Simple Policy Optimization: −r·A + |A|·(r−1)² / 2ε. Xie et al. 2025, arXiv:2401.16025."""
    penalty = jnp.abs(terms.advantage) * (terms.ratio - 1) ** 2 / (2 * hyper.clip)
    return -terms.ratio * terms.advantage + penalty


OBJECTIVES = {
    "clip": clip,
    "adaptive_kl": adaptive_kl,
    "clip_kl": clip_kl,
    "a2c": a2c,
    "dpo": dpo,
    "spo": spo,
}


def objective_of(config: Config) -> Any:
    """The function that the setting `objective` names, or the user's own."""
    if isinstance(config.objective, str):
        return OBJECTIVES[config.objective]
    return config.objective


def has_kl_penalty(config: Config) -> bool:
    """Whether the objective has a KL penalty. A user's own says so with `adapts_kl = True`."""
    objective = objective_of(config)
    return objective in (adaptive_kl, clip_kl) or getattr(objective, "adapts_kl", False)


def has_moved_too_far(metrics: Metrics, hyper: Hyper) -> jax.Array:
    """Whether the KL is above 1.5 × `kl_target`, or NaN. Spinning Up stops the epochs there."""
    return ~(metrics["approx_kl"] <= 1.5 * hyper.kl_target)


class Rule(NamedTuple):
    """How a multiplier follows the KL.

    It is multiplied by `if_high` when the KL is above `band` × its target, and by `if_low` when the
    KL is below its target / `band`.
    """

    band: float
    if_high: float
    if_low: float
    reach: float  # the multiplier stays within 1/reach and reach, so that it can always come back

    def adapt(self, multiplier: jax.Array, kl: jax.Array, target: jax.Array) -> jax.Array:
        factor = jnp.where(kl < target / self.band, self.if_low, 1.0)
        factor = jnp.where(kl > target * self.band, self.if_high, factor)
        return jnp.clip(multiplier * factor, 1 / self.reach, self.reach)


KL_COEF_RULES = {"paper": Rule(1.5, 2.0, 0.5, 1e6), "rllib": Rule(2.0, 1.5, 0.5, 1e6)}
LR_RULE = Rule(2.0, 1 / 1.5, 1.5, 100.0)


def adapt_to_kl(
    learner: Learner, state: LearnerState, rollout: Rollout, hyper: Hyper
) -> tuple[LearnerState, Metrics]:
    """Adapt the multipliers of `kl_coef` and `lr` to the update's KL. Section 4 of the paper."""
    config = learner.config
    if not (has_kl_penalty(config) or config.kl_lr):
        return state, {}

    def kl_from_old(outputs: Outputs, old: ActionDistribution) -> jax.Array:
        return old.kl_divergence(outputs.distribution)

    kl = core.mean_over_rollout(learner, state, rollout, rollout.distribution, kl_from_old)
    metrics = {"kl": kl}
    multipliers = dict(state.algorithm)
    if has_kl_penalty(config):
        metrics["kl_coef"] = hyper.kl_coef
        rule = KL_COEF_RULES[config.kl_rule]
        multipliers["kl_multiplier"] = rule.adapt(multipliers["kl_multiplier"], kl, hyper.kl_target)
    if config.kl_lr:
        multipliers["lr_multiplier"] = LR_RULE.adapt(
            multipliers["lr_multiplier"], kl, hyper.kl_target
        )
    return state.replace(algorithm=multipliers), metrics


def unused(config: Config) -> set[str]:
    """The settings that would change nothing, so that a sweep over them is refused."""
    if has_kl_penalty(config):
        return set()
    if callable(config.objective) or config.extensions:  # these may read any hyperparameter
        return {"kl_rule"}
    if config.kl_stop or config.kl_lr:
        return {"kl_rule", "kl_coef"}
    return {"kl_rule", "kl_coef", "kl_target"}


def batch_defaults(total_steps: int, rollout_steps: int, num_envs: int | None) -> dict[str, int]:
    """`num_envs` and `minibatches` for a budget of steps. A longer run affords larger batches.

    The environments double from 16 to at most 1,024, as long as that leaves 400 iterations.
    The minibatches double from 4 to at most 16, as long as that leaves 512 steps in each.
    If the user has given `num_envs`, only the minibatches are chosen.
    """
    if num_envs is None:
        num_envs = 16
        while num_envs < 1024 and total_steps // (2 * num_envs * rollout_steps) >= 400:
            num_envs *= 2
    minibatches = 4
    for more in (8, 16):
        # With memory, a minibatch holds whole environments.
        if num_envs % more == 0 and num_envs * rollout_steps // more >= 512:
            minibatches = more
    return {"num_envs": num_envs, "minibatches": minibatches}


FAMILY = "ppo"  # a copy that keeps this gets PPO's presets
# Its defaults for the settings that all algorithms share, where they differ from the usual ones.
DEFAULTS = {"activation": "silu", "layer_norm": True, "lr": 3e-3, "gamma": 0.995}
# The shared settings and the features that it would ignore. A run that asks for one is refused.
LACKS = ()

# Its own settings. Each becomes a flag, a key in files, and a field of `config` or of `hyper`.
SETTINGS = {
    "objective": core.setting(
        "clip",
        core.code(OBJECTIVES),
        f"The policy's loss: {', '.join(OBJECTIVES)}, or file.py:function.",
        implies={"a2c": {"epochs": 1, "minibatches": 1}},  # nothing corrects its later steps
    ),
    "normalize_advantage": core.setting(
        True, core.switch, "Standardise advantages within each minibatch."
    ),
    "kl_rule": core.setting(
        "paper", core.choice(KL_COEF_RULES), "How the KL penalty's weight adapts: paper or rllib."
    ),
    "kl_stop": core.setting(
        False, core.switch, "End a rollout's updates once the KL passes 1.5 times kl_target."
    ),
    "kl_lr": core.setting(
        False, core.switch, "Raise and lower the learning rate to keep the KL near kl_target."
    ),
    "critic_lr": core.hyperparameter(
        None, core.optional(core.non_negative), "The critic's learning rate. Without it, lr."
    ),
    "entropy_coef": core.hyperparameter(
        0.002,
        core.non_negative,
        "Weight of the entropy bonus.",
        aliases=("ent_coef",),
        search="log:1e-4..5e-2",
    ),
    "gae_lambda": core.hyperparameter(
        0.97,
        core.fraction,
        "GAE's λ, which trades bias (0) for variance (1).",
        is_near_one=True,
        search="0.8..1",
    ),
    "clip": core.hyperparameter(
        0.2,
        core.positive,
        "How far the probability ratio may leave 1.",
        aliases=("clip_range",),
        search="0.1..0.4",
    ),
    "value_coef": core.hyperparameter(
        0.5, core.non_negative, "Weight of the value loss.", aliases=("vf_coef",)
    ),
    "bounds_coef": core.hyperparameter(
        0.1, core.non_negative, "Weight of the loss on a Gaussian's mean outside the action's Box."
    ),
    "std_warmup": core.hyperparameter(
        0.1,
        core.fraction,
        "The first share of the run, in which a Gaussian's deviation stays as it began. It has no "
        "effect with state_dependent_std.",
    ),
    "value_clip": core.hyperparameter(
        math.inf,
        core.limit,
        "How far a value may move from the rollout's. inf turns it off.",
        aliases=("clip_range_vf",),
    ),
    "kl_target": core.hyperparameter(
        0.01,
        core.positive,
        "The KL that a KL penalty, kl_stop and kl_lr aim for.",
        aliases=("target_kl",),
    ),
    "kl_coef": core.hyperparameter(1.0, core.non_negative, "First weight of the KL penalty."),
}

# The metrics that the report draws.
CHARTS = {
    "approx_kl": {"title": "KL of an update"},
    "kl_coef": {"title": "KL coefficient", "log": True},
    "clip_fraction": {"title": "Clip fraction"},
    "entropy": {"title": "Entropy"},
    "action_std": {"title": "Action noise"},
    "explained_variance": {"title": "Explained variance", "range": [-0.55, 1.05]},
}
# The shapes of those curves that the report warns about.
SIGNS = [
    {
        "metric": "entropy",
        "when": "collapses",
        "limit": 0.05,
        "unless_logged": "action_std",
        "says": "Entropy collapsed early in {who}, and the return hasn't risen.",
        "if_stuck": True,
        "advice": ["raise entropy_coef", "lower lr"],
    },
    {
        "metric": "action_std",
        "when": "collapses",
        "limit": 0.05,
        "says": "Action noise collapsed early in {who}, and the return hasn't risen.",
        "if_stuck": True,
        "advice": ["raise entropy_coef", "lower lr"],
    },
    {
        "metric": "approx_kl",
        "when": "median_above",
        "limit": 0.05,
        "says": "Updates are large in {who}: the KL is mostly above 0.05.",
        "advice": ["lower lr", "lower epochs"],
    },
    {
        "metric": "approx_kl",
        "when": "always_below",
        "limit": 1e-4,
        "says": "The policy hardly moves in {who}: the KL stays below 0.0001.",
        "if_stuck": True,
        "advice": ["raise lr"],
    },
    {
        "metric": "clip_fraction",
        "when": "median_above",
        "limit": 0.3,
        "says": "Over 30% of samples are clipped in {who}, and teach nothing.",
        "advice": ["lower lr", "lower epochs"],
    },
    {
        "metric": "kl_coef",
        "when": "runs_away",
        "limit": 1000,
        "advice": ["lower lr"],
        "says": "The KL coefficient has run away in {who}, and can't hold kl_target.",
    },
    {
        "metric": "explained_variance",
        "when": "always_below",
        "limit": 0.05,
        "if_stuck": True,
        "says": "The critic never predicts returns in {who}, and the return hasn't risen. Check "
        "normalize_reward and gamma, and that observations show what earns reward.",
    },
]
