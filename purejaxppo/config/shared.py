"""The settings that algorithms share. Each algorithm's file declares its own beside these."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from purejaxppo.config import algorithms, parsers
from purejaxppo.config import settings as kind
from purejaxppo.config.declarations import Settings, hyperparameter, setting
from purejaxppo.config.parsers import ENCODERS, EXTENSIONS
from purejaxppo.config.types import Number

ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu", "swish", "leaky_relu")
DISTRIBUTIONS = ("normal", "tanh_normal", "beta")
MEMORIES = ("gru", "lstm", "mingru", "transformer")

_run_wide = partial(setting, is_run_wide=True)
_of_games = partial(_run_wide, is_for_games=True)
_options = partial(setting, kind.Table(), kind.table, is_table=True)


class NetworkConfig(Settings):
    """What a policy's network is built from."""

    algorithm: str = _run_wide(
        algorithms.DEFAULT,
        algorithms.parse,
        f"How the agent learns: {', '.join(algorithms.BUILT_IN)}, or a Python file of your own.",
    )
    hidden: tuple[int, ...] = setting(
        (64, 64), kind.widths, "Widths of the dense layers.", aliases=("net_arch",)
    )
    critic_hidden: tuple[int, ...] | None = setting(
        None, kind.optional(kind.widths), "Widths of the critic's dense layers. Without it, hidden."
    )
    critic_network: Any = setting(
        None,
        kind.optional(kind.code()),
        "A Flax module in place of the critic's dense layers, from one vector to features.",
    )
    activation: str | Callable[..., Any] = setting(
        "tanh",
        kind.code(ACTIVATIONS),
        f"The function after each dense layer: {', '.join(ACTIVATIONS)}.",
        changes_meaning=True,
        aliases=("activation_fn",),
    )
    layer_norm: bool = setting(False, kind.switch, "Apply LayerNorm before each activation.")
    shared: bool = setting(False, kind.switch, "Actor and critic share all but their last layers.")
    central_critic: bool = setting(
        False, kind.switch, "The critic also sees every agent's observation, as in MAPPO."
    )
    initial_std: float = setting(
        1.0,
        kind.positive,
        "First standard deviation of Box actions, in half-widths of the Box.",
        is_first_value=True,
    )
    distribution: str | Callable[..., Any] = setting(
        "normal",
        kind.code(DISTRIBUTIONS),
        f"The distribution of Box actions: {', '.join(DISTRIBUTIONS)}. Or for any actions, a "
        "function from the network's outputs to a distrax distribution.",
        changes_meaning=True,
    )
    distribution_outputs: int | None = setting(
        None,
        kind.optional(kind.whole(1, kind.WIDEST_LAYER)),
        "How many outputs your distribution's function gets. Without it, one for each choice, and "
        "two for each Box element, or one if that is enough to give an action.",
    )
    state_dependent_std: bool = setting(
        False, kind.switch, "The network gives the standard deviation, beside the mean."
    )
    encoder: Any = setting(
        None,
        kind.optional(parsers.encoder),
        f"What turns observations into features: {', '.join(ENCODERS)}, a Flax module, or a "
        "table of those by part. Without it, each part's space decides.",
        is_table=True,
    )
    encoder_options: Mapping[str, Any] = _options("Arguments of an encoder's class.")
    network: Any = setting(
        None,
        kind.optional(kind.code()),
        "A Flax module (Linen or NNX) in place of the encoder and dense layers: file.py:Class.",
    )
    network_options: Mapping[str, Any] = _options("Arguments of a network's class.")
    memory: Any = setting(
        None,
        kind.optional(kind.code(MEMORIES)),
        f"A recurrent layer: {', '.join(MEMORIES)}, or a Flax cell.",
    )
    memory_options: Mapping[str, Any] = _options(
        "Arguments of a cell's class, or the transformer's layers and heads."
    )
    memory_size: int = setting(64, kind.whole(1, kind.WIDEST_LAYER), "Width of that layer.")
    window: int | None = setting(
        None,
        kind.optional(kind.whole(1)),
        "Steps that gradients flow back through memory, and that the transformer attends over. "
        "Without it, the whole rollout.",
    )
    history: int = _run_wide(
        1,
        kind.whole(1, 1024),
        "How many of the latest observations the network reads. With action_delay, it also reads "
        "as many of its own actions.",
        changes_meaning=True,
        aliases=("frame_stack", "n_stack"),
    )
    action_delay: int | str | tuple[int, ...] = _run_wide(
        0,
        parsers.action_delay,
        "Steps of the environment before an action reaches it. From a list, or a range such as "
        "0..3, each episode draws its own.",
    )
    normalize_obs: bool = setting(
        True, kind.switch, "Standardise observations, except flags, categories and pixels."
    )
    scaling: Mapping[str, Any] = setting(
        kind.Table(),
        parsers.scaling,
        "How an older run's `ScalingRules` differ from today's.",
        is_stored_only=True,
        changes_meaning=True,
    )
    compute_dtype: str = setting(
        "float32",
        kind.choice(("float32", "bfloat16")),
        "Precision of the built-in hidden layers: float32 or bfloat16. Parameters stay float32.",
    )
    kernels: str = setting(
        "auto",
        parsers.kernels,
        "auto: on a CPU, the rollout and the update run as compiled kernels. plain: JAX alone.",
        may_change=True,
    )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """An algorithm's own settings."""


class TrainingConfig(Settings):
    """How experience is gathered and learned from."""

    total_steps: int = _run_wide(
        500_000,
        kind.whole(1, 2**62),
        "Environment steps for each member, rounded down to whole rollouts.",
        may_change=True,
        aliases=("total_timesteps",),
    )
    planned_steps: int | None = _run_wide(
        None,
        kind.optional(kind.whole(0, 2**62)),
        "The total_steps that a run began with, which its defaults follow even if it is extended. "
        "It is 0 for a run from before defaults followed total_steps.",
        is_stored_only=True,
    )
    num_envs: int = _run_wide(
        16,
        kind.whole(1),
        "Environments stepped in parallel for each member. PPO's default grows with total_steps.",
        aliases=("n_envs",),
    )
    rollout_steps: int = _run_wide(
        64,
        kind.whole(1),
        "Steps in each environment between updates.",
        aliases=("n_steps", "num_steps"),
    )
    epochs: int = setting(
        4, kind.whole(1, 2**20), "Passes over each rollout.", aliases=("n_epochs",)
    )
    minibatches: int = setting(
        4,
        kind.whole(1),
        "Gradient steps in each pass. PPO's default grows with the rollout's size.",
    )
    optimizer: str | Callable[..., Any] = setting(
        "adam", parsers.optimizer, "An optax optimiser's name, or a function of the learning rate."
    )
    anneal_lr: bool = setting(True, kind.switch, "Lower the learning rate linearly towards 0.")
    normalize_reward: bool = setting(
        True, kind.switch, "Divide rewards by the standard deviation of the discounted return."
    )
    bootstrap_truncation: bool = setting(
        True, kind.switch, "Bootstrap at time limits. Turn off if the horizon is part of the task."
    )
    noise_steps: int = setting(
        1,
        kind.whole(1),
        "Steps of a rollout that share one draw of the actions' noise. More explore further.",
    )
    stagger: bool = _run_wide(
        False,
        kind.switch,
        "Cut the first episodes to unequal lengths, so that short rollouts see all parts of one.",
    )
    reset_pool: int | None = _run_wide(
        None,
        kind.optional(kind.whole(1, 2**30)),
        "For costly resets: each rollout draws this many starts, and restarts its episodes from "
        "them. Without it, each episode has its own.",
    )
    action_repeat: int = _run_wide(
        1,
        kind.whole(1, 1024),
        "Steps of the environment that each action is held for. Their rewards are summed.",
        aliases=("frame_skip", "decimation"),
    )
    obs_noise: Any = _run_wide(
        None,
        kind.optional(parsers.obs_noise),
        "Standard deviation of the noise on what the actor sees: a number, a list by element, a "
        "range that each episode draws from, or a table of those by part.",
        is_table=True,
    )
    physics: str = _run_wide(
        "auto",
        parsers.physics,
        "auto: on a CPU, a JAX environment is compiled into the kernels. vmap: it stays in JAX.",
        may_change=True,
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
    schedule: Mapping[str, Any] = _run_wide(
        kind.Table(),
        parsers.schedule,
        "How a hyperparameter or env_params.NAME changes over the run: a list of values to pass "
        "through, or a function of the progress.",
        is_table=True,
    )
    randomize: Any = _run_wide(
        None,
        kind.optional(parsers.randomize),
        "Draws env_params for each episode: a table of ranges and lists, or f(key, params).",
        is_table=True,
    )
    policy_of: str | Mapping[str, str] | Callable[[str], str] = _run_wide(
        "separate",
        parsers.policy_of,
        "Which policy each agent follows: separate, shared, a table by agent, or a function.",
        is_table=True,
    )
    policies: Mapping[str, Mapping[str, Any]] = _options(
        "Settings for single policies, by policy name.", is_run_wide=True
    )
    frozen: bool = setting(False, kind.switch, "The policy acts but doesn't learn.")
    opponent: Any = _of_games(
        "random",
        parsers.opponent,
        "In a game in turns, who evaluation plays against: random, a run's folder, a policy's "
        "file, or a policy.",
    )
    self_play: bool = _of_games(
        True, kind.switch, "Train against the policy and its past selves, and not the opponent."
    )
    opponent_pool: int = _of_games(
        16, kind.whole(1, 4096), "How many past selves are kept.", needs="self_play"
    )
    past_share: float = _of_games(
        0.5, kind.fraction, "The share of training games against a past self.", needs="self_play"
    )


class SharedHyper(Settings):
    lr: Number = hyperparameter(
        1e-3,
        kind.non_negative,
        "Learning rate.",
        aliases=("learning_rate",),
        search="log:1e-4..1e-2",
    )
    gamma: Number = hyperparameter(
        0.99,
        kind.fraction,
        "Discount factor.",
        is_near_one=True,
        search=[0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    )
    max_grad_norm: Number = hyperparameter(
        0.5, kind.limit, "Gradients are scaled down to this norm."
    )
    reward_clip: Number = hyperparameter(
        10.0, kind.limit, "Bound on rewards once they are scaled.", needs="normalize_reward"
    )
    extra: Mapping[str, Number] = hyperparameter(
        {},
        parsers.extra,
        "Hyperparameters of your own, by name, for extensions and your other functions.",
        is_table=True,
    )


SETTINGS = TrainingConfig.declared() | NetworkConfig.declared() | SharedHyper.declared()
