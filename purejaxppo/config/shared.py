"""The settings that algorithms share. Each algorithm's file declares its own beside these."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from purejaxppo.config import algorithms, parsers
from purejaxppo.config import settings as kind
from purejaxppo.config.declarations import Settings, hyperparameter, setting
from purejaxppo.config.parsers import ENCODERS, EXTENSIONS
from purejaxppo.config.types import Number

ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu", "swish", "leaky_relu")
DISTRIBUTIONS = ("normal", "tanh_normal", "beta")
MEMORIES = ("gru", "lstm", "mingru", "transformer")


class NetworkConfig(Settings):
    """What a policy's network is built from."""

    algorithm: str = setting(
        algorithms.DEFAULT,
        algorithms.parse,
        f"The learning algorithm: {', '.join(algorithms.BUILT_IN)}, or a Python file of your own.",
        is_run_wide=True,
    )
    hidden: tuple[int, ...] = setting(
        (64, 64),
        kind.widths,
        "The width of each dense layer.",
        aliases=("net_arch",),
    )
    critic_hidden: tuple[int, ...] | None = setting(
        None,
        kind.optional(kind.widths),
        "The width of each of the critic's dense layers. If unset, it uses hidden.",
    )
    critic_network: Any = setting(
        None,
        kind.optional(kind.code()),
        "A Flax module that replaces the critic's dense layers. It maps one vector to features.",
    )
    activation: str | Callable[..., Any] = setting(
        "tanh",
        kind.code(ACTIVATIONS),
        f"The activation function after each dense layer: {', '.join(ACTIVATIONS)}.",
        changes_meaning=True,
        aliases=("activation_fn",),
    )
    layer_norm: bool = setting(
        False,
        kind.switch,
        "Apply LayerNorm before each activation.",
    )
    shared: bool = setting(
        False,
        kind.switch,
        "The actor and the critic share all layers but their last ones.",
    )
    central_critic: bool = setting(
        False,
        kind.switch,
        "The critic also sees every agent's observation, as in MAPPO.",
    )
    initial_std: float = setting(
        1.0,
        kind.positive,
        "The initial standard deviation of Box actions. A value of 1 is half the Box's width.",
        is_first_value=True,
    )
    distribution: str | Callable[..., Any] = setting(
        "normal",
        kind.code(DISTRIBUTIONS),
        f"The distribution of Box actions: {', '.join(DISTRIBUTIONS)}. For any kind of action, it "
        "can also be a function from the network's outputs to a distrax distribution.",
        changes_meaning=True,
    )
    distribution_outputs: int | None = setting(
        None,
        kind.optional(kind.whole(1, kind.WIDEST_LAYER)),
        "How many network outputs your own distribution function gets. If unset, it gets one for "
        "each discrete choice and two for each Box element, or one if that is enough to give an "
        "action.",
    )
    state_dependent_std: bool = setting(
        False,
        kind.switch,
        "The network outputs the actions' standard deviation as well as their mean.",
    )
    encoder: Any = setting(
        None,
        kind.optional(parsers.encoder),
        f"What turns observations into features: {', '.join(ENCODERS)}, a Flax module, or a table "
        "with one of those for each part of the observation. If unset, each part's space "
        "decides.",
        is_table=True,
    )
    encoder_options: Mapping[str, Any] = setting(
        kind.Table(),
        kind.table,
        "The arguments for the encoder's class.",
        is_table=True,
    )
    network: Any = setting(
        None,
        kind.optional(kind.code()),
        "A Flax module (Linen or NNX) that replaces the encoder and the dense layers, written as "
        "file.py:Class.",
    )
    network_options: Mapping[str, Any] = setting(
        kind.Table(),
        kind.table,
        "The arguments for the network's class.",
        is_table=True,
    )
    memory: Any = setting(
        None,
        kind.optional(kind.code(MEMORIES)),
        f"A layer that remembers earlier steps: {', '.join(MEMORIES)}, or a Flax cell.",
    )
    memory_options: Mapping[str, Any] = setting(
        kind.Table(),
        kind.table,
        "The arguments for the memory cell's class, or the transformer's layers and heads.",
        is_table=True,
    )
    memory_size: int = setting(
        64,
        kind.whole(1, kind.WIDEST_LAYER),
        "The width of the memory layer.",
    )
    window: int | None = setting(
        None,
        kind.optional(kind.whole(1)),
        "How many steps gradients flow back through the memory, and the transformer attends "
        "over. If unset, it is the whole rollout.",
    )
    history: int = setting(
        1,
        kind.whole(1, 1024),
        "How many of the latest observations the network reads. With action_delay, it also reads "
        "as many of its own actions.",
        is_run_wide=True,
        changes_meaning=True,
        aliases=("frame_stack", "n_stack"),
    )
    action_delay: int | str | tuple[int, ...] = setting(
        0,
        parsers.action_delay,
        "How many environment steps pass before an action takes effect. Given a list, or a range "
        "such as 0..3, each episode draws its own delay.",
        is_run_wide=True,
    )
    normalize_obs: bool = setting(
        True,
        kind.switch,
        "Standardise observations, except flags, categories and pixels.",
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
        "The precision of the built-in hidden layers: float32 or bfloat16. The parameters stay "
        "in float32.",
    )
    kernels: str = setting(
        "auto",
        parsers.kernels,
        "With auto, the rollout and the update run as compiled kernels on a CPU. With plain, "
        "they run as ordinary JAX.",
        may_change=True,
    )

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """This tells type checkers that an algorithm's own settings are attributes too."""


class TrainingConfig(Settings):
    """How experience is gathered and learned from."""

    total_steps: int = setting(
        500_000,
        kind.whole(1, 2**62),
        "How many environment steps each member trains for, rounded down to whole rollouts.",
        is_run_wide=True,
        may_change=True,
        aliases=("total_timesteps",),
    )
    planned_steps: int | None = setting(
        None,
        kind.optional(kind.whole(0, 2**62)),
        "The total_steps that a run began with. Its defaults follow this even if the run is "
        "extended. It is 0 for a run from before defaults followed total_steps.",
        is_run_wide=True,
        is_stored_only=True,
    )
    num_envs: int = setting(
        16,
        kind.whole(1),
        "How many environments each member steps in parallel. PPO's default grows with "
        "total_steps.",
        is_run_wide=True,
        aliases=("n_envs",),
    )
    rollout_steps: int = setting(
        64,
        kind.whole(1),
        "How many steps each environment takes between updates.",
        is_run_wide=True,
        aliases=("n_steps", "num_steps"),
    )
    epochs: int = setting(
        4,
        kind.whole(1, 2**20),
        "How many passes the update makes over each rollout.",
        aliases=("n_epochs",),
    )
    minibatches: int = setting(
        4,
        kind.whole(1),
        "How many gradient steps each pass takes. PPO's default grows with the rollout's size.",
    )
    optimizer: str | Callable[..., Any] = setting(
        "adam",
        parsers.optimizer,
        "The name of an optax optimiser, or a function that builds one from the learning rate.",
    )
    anneal_lr: bool = setting(
        True,
        kind.switch,
        "Lower the learning rate linearly towards 0.",
    )
    normalize_reward: bool = setting(
        True,
        kind.switch,
        "Divide rewards by the standard deviation of the discounted return.",
    )
    bootstrap_truncation: bool = setting(
        True,
        kind.switch,
        "Bootstrap from the critic's value when a time limit ends an episode. Turn it off if the "
        "time limit is part of the task.",
    )
    noise_steps: int = setting(
        1,
        kind.whole(1),
        "How many consecutive steps of a rollout share one draw of the action noise. Larger "
        "values explore further.",
    )
    stagger: bool = setting(
        False,
        kind.switch,
        "Cut the first episodes to unequal lengths, so that even a short rollout has steps from "
        "all stages of an episode.",
        is_run_wide=True,
    )
    reset_pool: int | None = setting(
        None,
        kind.optional(kind.whole(1, 2**30)),
        "If resets are costly, each rollout can draw this many initial states, and restart its "
        "episodes from them. If unset, each episode draws its own.",
        is_run_wide=True,
    )
    action_repeat: int = setting(
        1,
        kind.whole(1, 1024),
        "How many environment steps each action is repeated for. Their rewards are summed.",
        is_run_wide=True,
        aliases=("frame_skip", "decimation"),
    )
    obs_noise: Any = setting(
        None,
        kind.optional(parsers.obs_noise),
        "The standard deviation of noise added to the actor's observations. It is a number, a "
        "list with one for each element, a range that each episode draws from, or a table with "
        "one of those for each part.",
        is_run_wide=True,
        is_table=True,
    )
    physics: str = setting(
        "auto",
        parsers.physics,
        "With auto, a JAX environment is compiled into the kernels on a CPU. With vmap, it runs "
        "as ordinary JAX.",
        is_run_wide=True,
        may_change=True,
    )
    postprocess: str | Callable[..., Any] | None = setting(
        None,
        kind.optional(kind.code()),
        "A pure function that changes each rollout before its rewards are scaled, written as "
        "file.py:function.",
    )
    extensions: Sequence[Any] = setting(
        (),
        parsers.extensions,
        f"Additions to the algorithm: {', '.join(EXTENSIONS)}, or file.py:Class. To give one "
        "arguments, write it as a table with its `name`.",
    )
    schedule: Mapping[str, Any] = setting(
        kind.Table(),
        parsers.schedule,
        "How a hyperparameter or env_params.NAME changes over the run. Give a list of values to "
        "pass through, or a function of the progress from 0 to 1.",
        is_run_wide=True,
        is_table=True,
    )
    randomize: Any = setting(
        None,
        kind.optional(parsers.randomize),
        "Draw new env_params for each episode, from a table of ranges and lists or with a "
        "function f(key, params).",
        is_run_wide=True,
        is_table=True,
    )
    policy_of: str | Mapping[str, str] | Callable[[str], str] = setting(
        "separate",
        parsers.policy_of,
        "Which policy each agent follows: separate, shared, a table by agent, or a function.",
        is_run_wide=True,
        is_table=True,
    )
    policies: Mapping[str, Mapping[str, Any]] = setting(
        kind.Table(),
        kind.table,
        "Settings that apply to a single policy, by the policy's name.",
        is_table=True,
        is_run_wide=True,
    )
    frozen: bool = setting(
        False,
        kind.switch,
        "The policy acts but doesn't learn.",
    )
    opponent: Any = setting(
        "random",
        parsers.opponent,
        "The opponent that evaluation plays against in a turn-based game: random, a run's "
        "folder, a policy's file, or a policy.",
        is_run_wide=True,
        is_for_games=True,
    )
    self_play: bool = setting(
        True,
        kind.switch,
        "Train against the policy itself and its past versions, instead of the opponent.",
        is_run_wide=True,
        is_for_games=True,
    )
    opponent_pool: int = setting(
        16,
        kind.whole(1, 4096),
        "How many past versions of the policy are kept for self-play.",
        is_run_wide=True,
        is_for_games=True,
        needs="self_play",
    )
    past_share: float = setting(
        0.5,
        kind.fraction,
        "The share of training games that are played against a past version.",
        is_run_wide=True,
        is_for_games=True,
        needs="self_play",
    )


class SharedHyper(Settings):
    """The hyperparameters that algorithms share."""

    lr: Number = hyperparameter(
        1e-3,
        kind.non_negative,
        "The learning rate.",
        aliases=("learning_rate",),
        search="log:1e-4..1e-2",
    )
    gamma: Number = hyperparameter(
        0.99,
        kind.fraction,
        "The discount factor.",
        is_near_one=True,
        search=[0.9, 0.95, 0.98, 0.99, 0.995, 0.999],
    )
    max_grad_norm: Number = hyperparameter(
        0.5,
        kind.limit,
        "A gradient with a larger norm is scaled down to this norm.",
    )
    reward_clip: Number = hyperparameter(
        10.0,
        kind.limit,
        "Rewards are clipped to plus or minus this value after they are scaled.",
        needs="normalize_reward",
    )
    extra: Mapping[str, Number] = hyperparameter(
        {},
        parsers.extra,
        "Your own hyperparameters, by name. Extensions and your other functions can read them.",
        is_table=True,
    )


SETTINGS = TrainingConfig.declared() | NetworkConfig.declared() | SharedHyper.declared()
