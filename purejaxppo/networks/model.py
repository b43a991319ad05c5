"""One policy's network, joined to the spaces it reads and acts in."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete, MultiDiscrete

from purejaxppo.config import (
    DISTRIBUTIONS,
    ENCODERS,
    MEMORIES,
    NetworkConfig,
    PyTree,
    UsageError,
    algorithms,
    resolve,
)
from purejaxppo.config.errors import place_of
from purejaxppo.environments import spaces
from purejaxppo.kernels import history
from purejaxppo.kernels.accelerators.scan import Deferred
from purejaxppo.networks.actions import ActionDistribution, ActionSpace
from purejaxppo.networks.custom import as_linen
from purejaxppo.networks.dense import activation_of
from purejaxppo.networks.distributions import LOG_STD_RANGE
from purejaxppo.networks.encoders import Encoder, plan_encoders
from purejaxppo.networks.heads import Head
from purejaxppo.networks.history import history_of
from purejaxppo.networks.memory import memory_layer
from purejaxppo.networks.network import Network, has_critic_shape
from purejaxppo.networks.own_distribution import OwnActionSpace
from purejaxppo.networks.scaling import Scaling, ScalingRules, as_read, choose_scaling

_MAY_BE_CODE = ("network", "critic_network", "encoder", "memory", "activation", "distribution")


class Inputs(NamedTuple):
    """An observation, sorted by who may see what. It holds values or spaces."""

    actor: PyTree  # the critic sees it too
    critic: PyTree  # for the critic alone, or None
    mask: PyTree  # for the action distribution, or None


class Outputs(NamedTuple):
    """What the network gives for each sample.

    Attributes:
        distribution: The policy, with `log_prob(action)`, `entropy()` and `mode()`.
        value: Of the observation, in units of scaled reward. None if the algorithm has none.
        features: The actor's last layer before its head, which comes after any memory.
        heads: The outputs of each of the algorithm's heads, by name.
    """

    carry: PyTree  # memory after the last step
    distribution: ActionDistribution
    value: jax.Array
    features: jax.Array
    heads: dict[str, jax.Array]


def sort_inputs(obs: PyTree, joint_obs: PyTree = None) -> Inputs:
    """`joint_obs` holds all agents' observations, for a central critic."""
    critic = {}
    if joint_obs is not None:
        critic["agents"] = {agent: sort_inputs(seen).actor for agent, seen in joint_obs.items()}
    if not isinstance(obs, dict):
        return Inputs(obs, critic or None, None)
    actor = dict(obs)
    if spaces.CRITIC_KEY in actor:
        critic[spaces.CRITIC_KEY] = actor.pop(spaces.CRITIC_KEY)
    mask = actor.pop(spaces.MASK_KEY, None)
    is_bare = mask is not None and list(actor) == [spaces.BARE_KEY]
    return Inputs(actor[spaces.BARE_KEY] if is_bare else actor, critic or None, mask)


class Model:
    """Holds no parameters: `init` makes them and `apply` takes them."""

    def __init__(
        self, config: NetworkConfig, obs_space: PyTree, action_space: PyTree, joint_space: PyTree
    ) -> None:
        self.config, self.rules = config, ScalingRules(**config.scaling)
        self.raw_obs_space, self.history = obs_space, history_of(config, obs_space, action_space)
        self.obs_space = self.history.space if self.history else obs_space
        self.joint_space = joint_space
        self.spaces = sort_inputs(self.obs_space, joint_space)
        self.actions = _action_space(config, action_space)
        self.memory: Any = memory_layer(config)
        if not jax.tree.leaves(self.spaces.actor) or not self.actions.parts:
            raise UsageError(
                "The actor needs at least one observation part (besides action_mask and critic) "
                "and one action part."
            )
        self.algorithm = algorithm = algorithms.load(config.algorithm)
        self._interpret = algorithms.function(config.algorithm, algorithm, "interpret")
        self.heads = algorithms.function(config.algorithm, algorithm, "heads")(config, self.actions)
        _check_heads(self.heads, algorithm.heads)
        body, self.plan, critic_encoder = _bodies(config, self.spaces)
        self.network = Network(
            config=config,
            activation=activation_of(config),
            body=body,
            critic_obs_encoder=critic_encoder,
            make_memory=self.memory and self.memory.copy,
            heads=tuple(self.heads.items()),
            num_stds=self.actions.num_stds * ("actor" in self.heads),
            critic_body=self._plain_encoder()
            if config.network and has_critic_shape(config)
            else None,
        )
        # As it is now, since a file may be edited.
        self.code = {name: _resolved(getattr(config, name)) for name in _MAY_BE_CODE}
        self._identity = algorithm, config, self.code, _exact_spaces(self.__reduce__()[1][1:])
        # Tracing once here brings a wrong mask or network to light before any compilation.
        self.actions.part_masks(jax.tree.map(_host_zeros, self.spaces.mask), ())
        self.param_shapes = jax.eval_shape(lambda: self.init(jax.random.key(0)))
        modules = config.network, config.critic_network, config.encoder
        if any(x is not None for x in modules) or self._has_own_cell:
            # Dropout shows only here, since `init` lends it a key.
            jax.eval_shape(
                lambda p: self.network.apply({"params": p}, *self._example())[0], self.param_shapes
            )

    def init(self, key: jax.Array) -> PyTree:
        return self.network.init(key, *self._example())["params"]

    def blank_carry(self, rows: int) -> PyTree:
        roles = ["actor", "critic"] if self.network.has_two_trunks else ["actor"]
        return {role: self.memory.blank_carry(rows) if self.memory else () for role in roles}

    def recorded(self, carry: PyTree) -> PyTree:
        """What a rollout keeps of a step's carry. Of a transformer's, that is the newest entry."""
        return history.newest(carry) if self.config.memory == "transformer" else carry

    def replayed(self, start: PyTree, before: PyTree, after: PyTree) -> tuple[PyTree, PyTree]:
        """The carries before and after each step, from the first one and those `recorded`."""
        is_queue = self.config.memory == "transformer"
        return history.before_and_after(start, after) if is_queue else (before, after)

    def apply(self, params: PyTree, carry: PyTree, inputs: Inputs, first: jax.Array) -> Outputs:
        """Run `inputs` [rows, steps, ...] from `carry`. `first` marks the start of an episode."""

        def as_batch(part: Any, x: jax.Array) -> jax.Array:
            # A rollout may keep an observation in fewer bits than its space has.
            is_narrowed = spaces.is_real(part) and not spaces.is_real(x)
            x = x.reshape(first.size, *x.shape[2:])
            return x.astype(spaces.dtype_of(part)) if is_narrowed else x

        obs, critic_obs, _ = jax.tree.map(as_batch, self.spaces, inputs)
        carry = carry.get() if isinstance(carry, Deferred) else carry
        result: Any = self.network.apply({"params": params}, carry, obs, critic_obs, first)
        carry, heads = result
        distribution, value = self.interpret(heads, inputs.mask)
        own = {name: heads[name] for name in self.heads}
        return Outputs(carry, distribution, value, heads["features"], own)

    def interpret(self, heads: dict[str, jax.Array], mask: PyTree) -> tuple[Any, Any]:
        answer, shape = (
            self._interpret(self.config, heads, self.actions, mask),
            heads["features"].shape,
        )
        is_pair = isinstance(answer, tuple) and len(answer) == 2
        is_pair = is_pair and hasattr(answer[0], "sample") and hasattr(answer[0], "mode")
        if not is_pair or not (answer[1] is None or jnp.shape(answer[1]) == shape[:-1]):
            raise UsageError(
                f"{place_of(self._interpret)} must return a distribution over actions, and None or "
                f"a value for each sample, of shape {shape[:-1]}."
            )
        return answer

    def constrained(self, params: PyTree, before: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        """`params` after an update, with the deviation within its range. It is also a metric."""
        if "log_std" not in params:
            return params, {}
        low, high = LOG_STD_RANGE
        # It may have begun outside the range.
        bounds = jnp.minimum(before["log_std"], low), jnp.maximum(before["log_std"], high)
        log_std = jnp.clip(params["log_std"], *bounds)
        return params | {"log_std": log_std}, {"action_std": jnp.exp(log_std).mean()}

    def is_for_critic_alone(self, layer: str) -> bool:
        """For the name of one of the network's layers."""
        head = self.heads.get(layer.removesuffix("_head")) if layer.endswith("_head") else None
        return layer.startswith("critic_") if head is None else head.trunk == "critic"

    def flatten_obs(self, obs: PyTree, role: str = "actor") -> jax.Array:
        """The normalised parts [..., *shape] of one of `Inputs` as vectors, through no weights."""
        parts = spaces.named_parts(getattr(self.spaces, role))
        is_category = [isinstance(part, Discrete | MultiDiscrete) for part in parts.values()]
        plan = tuple("one_hot" if each else "flatten" for each in is_category)
        encoder = Encoder(tuple(parts.values()), plan, tuple(map(self.scaling, parts)))
        pairs = [*zip(parts.values(), jax.tree.leaves(obs), strict=True)]
        flat: Any = encoder.apply({}, [x.reshape(-1, *part.shape) for part, x in pairs])
        part, x = pairs[0]
        return flat.reshape(*x.shape[: x.ndim - len(part.shape)], -1)

    def normalised_parts(self) -> Inputs:
        """For each part, whether it is standardised on its way in."""

        def flags(tree: PyTree) -> PyTree:
            found = [self.scaling(path).is_standardised for path in spaces.named_parts(tree)]
            return jax.tree.unflatten(jax.tree.structure(tree), found)

        actor, critic, mask = self.spaces
        return Inputs(flags(actor), flags(critic), jax.tree.map(lambda _: False, mask))

    def obs_parts(self) -> dict[str, Any]:
        """The spaces of all that the network reads, by path."""
        return spaces.named_parts(self.spaces.actor) | spaces.named_parts(self.spaces.critic)

    def scaling(self, path: str) -> Scaling:
        return choose_scaling(self.obs_parts()[path], self.plan[path], self.config)

    def unused_settings(self) -> set[str]:
        """Those that the network would read if it had the layers that they describe."""
        unused = set() if self.config.memory else {"memory_size"}
        unused |= set() if self.actions.has_std else {"initial_std"}
        if not (self.actions.has_box or isinstance(self.actions, OwnActionSpace)):
            unused |= {"distribution", "state_dependent_std"}
        if self.config.network is None or self.spaces.critic is not None:
            return unused
        return (
            unused
            | {"hidden"}
            | (set() if self.config.critic_hidden else {"activation", "layer_norm"})
        )

    @property
    def _has_own_cell(self) -> bool:
        return self.config.memory not in (None, *MEMORIES)

    def _plain_encoder(self) -> Encoder:
        """A built-in one for the actor's parts, which come scaled for the user's network."""
        parts = spaces.named_parts(self.spaces.actor)
        plan = plan_encoders(self.spaces.actor, None, self.config)
        read = tuple(as_read(part, self.config) for part in parts.values())
        scalings = tuple(map(self.scaling, parts))
        return Encoder(read, tuple(plan.values()), scalings, self.config.compute_dtype, True)

    def _example(self) -> tuple[PyTree, ...]:
        # Two rows, so that a network which loses the batch axis is caught.
        obs, critic_obs, _ = spaces.zeros(self.spaces, (2,))
        return self.blank_carry(2), obs, critic_obs, jnp.ones((2, 1), bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.config, self.raw_obs_space, self.actions.tree, self.joint_space)

    def __eq__(self, other: object) -> bool:
        """Policies of equal trainers have one structure as pytrees, and share compiled programs."""
        with suppress(ValueError):  # arrays among a module's options
            return self is other or (isinstance(other, Model) and self._identity == other._identity)
        return False

    def __hash__(self) -> int:
        return hash(self.config.hidden)


def _resolved(code: Any) -> Any:
    if isinstance(code, Mapping):
        return {part: resolve(each) for part, each in code.items()}
    return resolve(code)


def _exact_spaces(trees: PyTree) -> list[Any]:
    """A Box's `==` overlooks a small difference in its bounds."""
    return [
        (path, type(part), part.shape, part.dtype, *(x.tobytes() for x in spaces.bounds(part)))
        for path, part in spaces.named_parts(trees).items()
    ]


def _check_heads(heads: Any, source: Any) -> None:
    def is_sound(name: Any, head: Any) -> bool:
        is_free = isinstance(name, str) and name not in ("features", "log_std")
        return is_free and isinstance(head, Head) and head.trunk in ("actor", "critic")

    if not (isinstance(heads, dict) and all(map(is_sound, heads, heads.values()))):
        raise UsageError(
            f'{place_of(source)} must give a dict from names to `Head`s, on the trunk "actor" or '
            '"critic". The names features and log_std are taken.'
        )


def _action_space(config: NetworkConfig, tree: PyTree) -> ActionSpace:
    is_own = config.distribution not in DISTRIBUTIONS
    if config.distribution_outputs and not is_own:
        raise UsageError("distribution_outputs has no effect without a function in distribution.")
    if config.state_dependent_std and (is_own or config.distribution == "beta"):
        raise UsageError("state_dependent_std is for the distributions normal and tanh_normal.")
    if is_own:
        return OwnActionSpace(tree, resolve(config.distribution), config.distribution_outputs)
    initial_std = config.initial_std if config.state_dependent_std else None
    return ActionSpace(tree, str(config.distribution), initial_std)


def _host_zeros(part: Any) -> Any:
    return spaces.bounds(part)[0]


def _bodies(
    config: NetworkConfig, inputs: Inputs
) -> tuple[nn.Module, dict[str, Any], Encoder | None]:
    """The module that reads the actor's parts, what reads each path, and the critic's encoder."""
    if config.network is not None and config.encoder is not None:
        raise UsageError("network replaces the encoder too: set network or encoder, not both.")
    if config.critic_hidden is not None and config.critic_network is not None:
        raise UsageError("critic_network replaces the critic's dense layers: drop critic_hidden.")
    for name in ("network", "encoder"):
        if getattr(config, f"{name}_options") and getattr(config, name) in (None, *ENCODERS):
            raise UsageError(f"{name}_options has no effect without a class in {name}.")

    def built_in(tree: PyTree, plan: dict[str, Any]) -> Encoder:
        parts, choices = tuple(jax.tree.leaves(tree)), tuple(plan.values())
        scalings = (choose_scaling(*pair, config) for pair in zip(parts, choices, strict=True))
        read = tuple(as_read(part, config) for part in parts)
        is_balanced = ScalingRules(**config.scaling).balances_parts
        return Encoder(read, choices, tuple(scalings), config.compute_dtype, is_balanced)

    actor_wishes = critic_wishes = config.encoder
    if isinstance(config.encoder, Mapping):
        critic_paths = spaces.named_parts(inputs.critic)
        actor_wishes = {p: w for p, w in config.encoder.items() if p not in critic_paths}
        critic_wishes = {p: w for p, w in config.encoder.items() if p in critic_paths}

    if config.network is not None:
        body = as_linen(config.network, config.network_options, "network")
        plan = dict.fromkeys(spaces.named_parts(inputs.actor), body)
    elif isinstance(config.encoder, Mapping) or config.encoder in (None, *ENCODERS):
        plan = plan_encoders(inputs.actor, actor_wishes, config)
        body = built_in(inputs.actor, plan)
    else:
        body, critic_wishes = as_linen(config.encoder, config.encoder_options, "encoder"), None
        plan = dict.fromkeys(spaces.named_parts(inputs.actor), body)

    if inputs.critic is None:
        return body, plan, None
    critic_plan = plan_encoders(inputs.critic, critic_wishes, config)
    return body, plan | critic_plan, built_in(inputs.critic, critic_plan)
