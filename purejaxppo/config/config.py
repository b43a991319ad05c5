"""Every setting: `Config` holds those that shape the program, `Hyper` the other numbers."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, Self

from purejaxppo.config import parsers
from purejaxppo.config import settings as kind
from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.config.extra import Extra
from purejaxppo.config.parsers import ENCODERS, EXTENSIONS
from purejaxppo.config.settings import setting
from purejaxppo.config.types import Number

ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu", "swish", "leaky_relu")
DISTRIBUTIONS = ("normal", "tanh_normal", "beta")
MEMORIES = ("gru", "lstm", "mingru", "transformer")
OBJECTIVES = ("clip", "adaptive_kl", "clip_kl", "a2c", "dpo", "spo")
# All policies act in the same environments, so none can have its own value of these.
RUN_WIDE = (
    "total_steps",
    "num_envs",
    "rollout_steps",
    "stagger",
    "reset_pool",
    "physics",
    "schedule",
    "randomize",
    "policy_of",
    "policies",
    "opponent",
    "self_play",
    "opponent_pool",
    "past_share",
)


def _overrides(name: str, value: Any, allowed: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    parsed: dict[str, dict[str, Any]] = {}
    for policy, own in kind.table(name, value).items():
        parsed[policy] = {}
        for key, entry in kind.table(f"{name}.{policy}", own).items():
            if key in RUN_WIDE:
                raise UsageError(f"{name}.{policy}.{key}: {key} is the same for all policies.")
            if key not in allowed:
                raise unknown_name(f"setting in {name}.{policy}:", key, allowed)
            parsed[policy][key] = allowed[key].metadata["parse"](f"{name}.{policy}.{key}", entry)
    return parsed


class _Settings:
    """Checks each field on construction, and answers an unknown one with the nearest."""

    def __new__(cls, *args: Any, **given: Any) -> Self:
        own = [each.name for each in fields(cls)]  # type: ignore[arg-type]
        for name in given:
            if name not in SETTINGS:
                raise unknown_name("setting", name, SETTINGS)
            if name not in own:
                home = "Hyper" if name in HYPER_FIELDS else "Config"
                raise UsageError(f"{name} belongs in {home}, not in {cls.__name__}.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for each in fields(self):  # type: ignore[arg-type]
            parsed = each.metadata["parse"](each.name, getattr(self, each.name))
            object.__setattr__(self, each.name, parsed)

    def replace(self, **changes: Any) -> Self:
        """A copy with some settings changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


@dataclass(frozen=True, kw_only=True)
class Config(_Settings):
    """Settings that change a shape or the program. Each distinct `Config` compiles once.

    It takes keywords alone, such as `Config(num_envs=64, hidden=(128, 128))`, checks them at once,
    and can't be changed afterwards. The settings reference lists them all.
    """

    total_steps: int = setting(
        500_000,
        kind.whole(1, 2**62),
        "Environment steps for each member, rounded down to whole rollouts.",
    )
    num_envs: int = setting(16, kind.whole(1), "Environments stepped in parallel for each member.")
    rollout_steps: int = setting(64, kind.whole(1), "Steps in each environment between updates.")
    epochs: int = setting(
        kind.Usual(4),
        kind.count_or_usual(2**20),
        "Passes over each rollout. For a2c, 1 unless set.",
    )
    minibatches: int = setting(
        kind.Usual(4), kind.count_or_usual(), "Gradient steps in each pass. For a2c, 1 unless set."
    )
    reset_pool: int | None = setting(
        None,
        kind.optional(kind.whole(1, 2**30)),
        "Each rollout restarts its episodes from this many starts, drawn anew for it. For costly "
        "resets. Without it, each episode has its own.",
    )
    kernels: str = setting(
        "auto",
        kind.choice(("auto", "plain", "fused")),
        "What runs the dense layers. auto: C++ on a CPU with a compiler, and otherwise plain JAX. "
        "plain: JAX everywhere. fused: one kernel for the update, on an NVIDIA GPU.",
    )
    physics: str = setting(
        "auto",
        kind.choice(("auto", "vmap", "lanes")),
        "How a JAX environment is batched. vmap: environments on the first axis. lanes: on the "
        "last. auto: lanes on a CPU, if the step is mostly arithmetic on short vectors.",
    )

    hidden: tuple[int, ...] = setting((64, 64), kind.widths, "Widths of the dense layers.")
    activation: str | Callable[..., Any] = setting(
        "tanh", kind.code(ACTIVATIONS), f"After each dense layer: {', '.join(ACTIVATIONS)}."
    )
    layer_norm: bool = setting(False, kind.switch, "LayerNorm before each of those activations.")
    compute_dtype: str = setting(
        "float32",
        kind.choice(("float32", "bfloat16")),
        "For the built-in hidden layers: float32 or bfloat16. Parameters and heads stay float32.",
    )
    shared: bool = setting(False, kind.switch, "Actor and critic share all but their heads.")
    initial_std: float = setting(
        1.0, kind.positive, "First standard deviation of Box actions, in half-widths of the Box."
    )
    distribution: str | Callable[..., Any] = setting(
        "normal",
        kind.code(DISTRIBUTIONS),
        f"Of Box actions: {', '.join(DISTRIBUTIONS)}. Or for any actions, a function from the "
        "network's outputs to a distrax distribution.",
    )
    distribution_outputs: int | None = setting(
        None,
        kind.optional(kind.whole(1, kind.WIDEST_LAYER)),
        "How many outputs that function gets. Without it, one for each choice, and two for each "
        "Box element, or one if it gives an action with no more.",
    )
    state_dependent_std: bool = setting(
        False, kind.switch, "The network gives the standard deviation, beside the mean."
    )
    encoder: Any = setting(
        None,
        kind.optional(parsers.encoder),
        f"What turns observations into features: {', '.join(ENCODERS)}, a Flax module, or a "
        "table of those by part. Without it, each part's space decides.",
    )
    encoder_options: Mapping[str, Any] = setting({}, kind.table, "Arguments of an encoder class.")
    network: Any = setting(
        None,
        kind.optional(kind.code()),
        "A Flax module (Linen or NNX) in place of the encoder and dense layers: file.py:Class.",
    )
    network_options: Mapping[str, Any] = setting({}, kind.table, "Arguments of a network class.")
    memory: Any = setting(
        None,
        kind.optional(kind.code(MEMORIES)),
        f"A recurrent layer: {', '.join(MEMORIES)}, or a Flax cell.",
    )
    memory_options: Mapping[str, Any] = setting(
        {}, kind.table, "Arguments of a cell's class, or the transformer's layers and heads."
    )
    memory_size: int = setting(
        64, kind.whole(1, kind.WIDEST_LAYER), "Width of the recurrent layer."
    )
    window: int | None = setting(
        None,
        kind.optional(kind.whole(1)),
        "Steps that gradients flow back through memory, and that the transformer attends over. "
        "Without it, the whole rollout.",
    )

    objective: str | Callable[..., Any] = setting(
        "clip", kind.code(OBJECTIVES), f"Policy loss: {', '.join(OBJECTIVES)}, or file.py:function."
    )
    kl_rule: str = setting(
        "paper", kind.choice(("paper", "rllib")), "How the KL coefficient adapts: paper or rllib."
    )
    kl_stop: bool = setting(
        False, kind.switch, "End a rollout's updates once the KL passes 1.5 times kl_target."
    )
    kl_lr: bool = setting(
        False, kind.switch, "Raise and lower the learning rate to keep the KL near kl_target."
    )
    optimizer: str | Callable[..., Any] = setting(
        "adam", parsers.optimizer, "An optax optimiser's name, or a function of the learning rate."
    )
    anneal_lr: bool = setting(True, kind.switch, "Lower the learning rate linearly towards 0.")

    normalize_obs: bool = setting(
        True, kind.switch, "Standardise observations, except flags, categories and pixels."
    )
    normalize_reward: bool = setting(
        True, kind.switch, "Divide rewards by the standard deviation of the discounted return."
    )
    scaling: str = setting(
        "by_part",
        kind.choice(("by_part", "by_values", "by_type")),
        "The rules of those two. Runs of formats 2 and 1 keep by_values and by_type.",
    )
    normalize_advantage: bool = setting(
        True, kind.switch, "Standardise advantages within each minibatch."
    )
    bootstrap_truncation: bool = setting(
        True, kind.switch, "Bootstrap at time limits. Turn off if the horizon is part of the task."
    )
    stagger: bool = setting(
        False,
        kind.switch,
        "Cut the first episodes to unequal lengths, so that short rollouts see all parts of one.",
    )
    postprocess: str | Callable[..., Any] | None = setting(
        None,
        kind.optional(kind.code()),
        "A pure function from rollout to rollout, applied before reward scaling: file.py:function.",
    )
    extensions: Sequence[Any] = setting(
        (),
        parsers.extensions,
        f"Additions to the algorithm: {', '.join(EXTENSIONS)}, or file.py:Class. One with "
        "arguments is a table with its `name`.",
    )
    schedule: Mapping[str, Any] = setting(
        {},
        parsers.schedule,
        "By the name of a number or of env_params.NAME: values to pass through over the run, or a "
        "function of progress.",
    )
    randomize: Any = setting(
        None,
        kind.optional(parsers.randomize),
        "Draws env_params for each episode: a table of ranges and lists, or f(key, params).",
    )

    policy_of: str | Mapping[str, str] | Callable[[str], str] = setting(
        "separate",
        parsers.policy_of,
        "Which policy each agent follows: separate, shared, a table by agent, or a function.",
    )
    policies: Mapping[str, Mapping[str, Any]] = setting(
        {},
        lambda name, value: kind.freeze(_overrides(name, value, SETTINGS)),
        "Settings for single policies, by policy name.",
    )
    central_critic: bool = setting(
        False, kind.switch, "The critic also sees every agent's observation (MAPPO)."
    )
    frozen: bool = setting(False, kind.switch, "The policy acts but doesn't learn.")

    opponent: Any = setting(
        "random",
        parsers.opponent,
        "In a game in turns, who evaluation plays against: random, a run's folder, or a policy.",
    )
    self_play: bool = setting(
        True, kind.switch, "Train against the policy and its past selves, and not that opponent."
    )
    opponent_pool: int = setting(16, kind.whole(1, 4096), "How many past selves are kept.")
    past_share: float = setting(
        0.5,
        kind.number("a number from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
        "The share of training games against one of those.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in "epochs", "minibatches":
            if isinstance(getattr(self, name), kind.Usual):  # nothing corrects a2c's later steps
                object.__setattr__(self, name, kind.Usual(1 if self.objective == "a2c" else 4))
        if self.total_steps < self.batch_steps:
            raise UsageError(
                f"total_steps = {self.total_steps} is less than one rollout: num_envs "
                f"{self.num_envs} × rollout_steps {self.rollout_steps} = {self.batch_steps}. "
                "Raise total_steps or shrink the rollout."
            )
        if self.batch_steps > 2**30:
            raise UsageError(
                f"num_envs × rollout_steps = {self.batch_steps:,}, and the limit is 2^30. "
                "Lower either."
            )
        if self.iterations >= 2**31:
            raise UsageError(
                f"total_steps = {self.total_steps} takes {self.iterations} iterations, and the "
                "limit is 2^31 - 1. Raise num_envs or rollout_steps."
            )
        if self.window is not None and self.window > self.rollout_steps:
            raise UsageError(
                f"window = {self.window} is longer than rollout_steps = {self.rollout_steps}. "
                "Shorten the window or lengthen the rollout."
            )

    @property
    def batch_steps(self) -> int:
        """Environment steps in one iteration."""
        return self.num_envs * self.rollout_steps

    @property
    def iterations(self) -> int:
        return self.total_steps // self.batch_steps


@dataclass(frozen=True, kw_only=True)
class Hyper(_Settings):
    """Numbers that are traced: change them or `vmap` over them without compiling again.

    It takes keywords alone, such as `Hyper(lr=3e-4, gamma=0.98)`, and is a pytree. The settings
    reference lists them all.
    """

    lr: Number = setting(1e-3, kind.non_negative, "Learning rate.")
    gamma: Number = setting(0.99, kind.fraction, "Discount.")
    gae_lambda: Number = setting(0.95, kind.fraction, "GAE's trade of bias (0) for variance (1).")
    clip: Number = setting(0.2, kind.positive, "How far the probability ratio may leave 1.")
    entropy_coef: Number = setting(0.01, kind.non_negative, "Weight of the entropy bonus.")
    value_coef: Number = setting(0.5, kind.non_negative, "Weight of the value loss.")
    max_grad_norm: Number = setting(0.5, kind.limit, "Gradients are scaled down to this norm.")
    kl_target: Number = setting(
        0.01, kind.positive, "The KL that adaptive_kl, clip_kl, kl_stop and kl_lr aim for."
    )
    kl_coef: Number = setting(1.0, kind.non_negative, "First weight of the KL penalty.")
    value_clip: Number = setting(
        math.inf, kind.limit, "How far a value may move from the rollout's. inf turns it off."
    )
    reward_clip: Number = setting(10.0, kind.limit, "Bound on rewards after normalize_reward.")
    extra: Mapping[str, Number] = setting(
        {}, parsers.extra, "Numbers of your own, by name, for extensions and your other functions."
    )
    policies: Mapping[str, Mapping[str, Number]] = setting(
        {},
        lambda name, value: _overrides(name, value, HYPER_FIELDS),
        "Values for single policies, by policy name.",
    )

    def __new__(cls, *args: Any, **given: Any) -> Self:
        _register_hyper()  # here, since unpickling calls nothing else
        return super().__new__(cls, *args, **given)


@cache
def _register_hyper() -> None:
    """Make `Hyper` a pytree. It waits for the first one, so that --help needn't import JAX."""
    import jax

    names = [each.name for each in fields(Hyper)]

    def flatten(hyper: Hyper) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(hyper, name)) for name in names], None

    def unflatten(_: None, values: Any) -> Hyper:
        # JAX rebuilds pytrees around placeholders, which must not meet the checks.
        hyper = object.__new__(Hyper)
        vars(hyper).update(zip(names, values, strict=True))
        return hyper

    jax.tree_util.register_pytree_with_keys(Hyper, flatten, unflatten)
    jax.tree_util.register_pytree_node_class(Extra)


CONFIG_FIELDS: dict[str, Any] = {each.name: each for each in fields(Config)}
HYPER_FIELDS: dict[str, Any] = {
    each.name: each for each in fields(Hyper) if each.name != "policies"
}
SETTINGS: dict[str, Any] = CONFIG_FIELDS | HYPER_FIELDS


def split_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Sort one flat set of settings into the static and the traced."""
    static = {name: value for name, value in given.items() if name not in HYPER_FIELDS}
    return static, {name: value for name, value in given.items() if name in HYPER_FIELDS}
