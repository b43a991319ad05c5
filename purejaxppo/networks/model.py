"""One policy's network, joined to the spaces it reads and acts in.

A *part* is one array of an observation or an action. A *trunk* is the actor's or the critic's
hidden layers, and a *head* is a last layer on a trunk. A *carry* is the recurrent memory.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete, MultiDiscrete

from purejaxppo.config import (
    DISTRIBUTIONS,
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
from purejaxppo.networks.bodies import choose_bodies
from purejaxppo.networks.dense import activation_of
from purejaxppo.networks.distributions import LOG_STD_RANGE
from purejaxppo.networks.encoders import Encoder, plan_encoders
from purejaxppo.networks.heads import Head
from purejaxppo.networks.history import history_of
from purejaxppo.networks.inputs import Inputs, leading_shape, sort_inputs
from purejaxppo.networks.memory import memory_layer
from purejaxppo.networks.network import Network, has_critic_settings
from purejaxppo.networks.own_distribution import OwnActionSpace
from purejaxppo.networks.scaling import Scaling, ScalingRules, as_read, choose_scaling

# The settings that may name a function or a module of the user's.
_MAY_BE_CODE = ("network", "critic_network", "encoder", "memory", "activation", "distribution")


class Outputs(NamedTuple):
    """What the network gives for each sample.

    Attributes:
        distribution: The policy, with `log_prob(action)`, `entropy()` and `mode()`.
        value: V(s), in units of scaled reward. It is None if the algorithm has none.
        features: The actor's last layer before its head, which comes after any memory.
        heads: The outputs of each of the algorithm's heads, by name.
    """

    carry: PyTree  # memory after the last step
    distribution: ActionDistribution
    value: jax.Array
    features: jax.Array
    heads: dict[str, jax.Array]


class Model:
    """A policy's network, with the spaces that it reads and acts in.

    As in Flax, it holds no parameters: `init` makes them and `apply` takes them.

    Args:
        config: The network's settings.
        obs_space: One agent's observation space as a pytree of parts, before any `history`.
        action_space: Its action space, as such a pytree.
        joint_space: For a central critic, all agents' observation spaces by name. Otherwise None.
    """

    def __init__(
        self, config: NetworkConfig, obs_space: PyTree, action_space: PyTree, joint_space: PyTree
    ) -> None:
        self.config = config
        self.rules = ScalingRules(**config.scaling)
        self.raw_obs_space = obs_space
        self.history = history_of(config, obs_space, action_space)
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

        self.algorithm = algorithms.load(config.algorithm)
        self._interpret = algorithms.function(config.algorithm, self.algorithm, "interpret")
        make_heads = algorithms.function(config.algorithm, self.algorithm, "heads")
        self.heads = make_heads(config, self.actions)
        _check_heads(self.heads, self.algorithm.heads)

        body, critic_obs_encoder, self.plan = choose_bodies(config, self.spaces)
        needs_plain_encoder = config.network and has_critic_settings(config)
        self.network = Network(
            config=config,
            activation=activation_of(config),
            body=body,
            critic_obs_encoder=critic_obs_encoder,
            make_memory=self.memory.copy if self.memory else None,
            heads=tuple(self.heads.items()),
            num_stds=self.actions.num_stds if "actor" in self.heads else 0,
            critic_body=self._plain_encoder() if needs_plain_encoder else None,
        )

        # The user's code is loaded and kept now, since its file may be edited later.
        self.code = {name: _with_code_loaded(getattr(config, name)) for name in _MAY_BE_CODE}
        exact_spaces = _exact_spaces((obs_space, action_space, joint_space))
        self._identity = (self.algorithm, config, self.code, exact_spaces)

        # Tracing once here shows a wrong mask or network before any compilation.
        example_mask = jax.tree.map(lambda part: spaces.bounds(part)[0], self.spaces.mask)
        self.actions.part_masks(example_mask, ())
        self.param_shapes = jax.eval_shape(lambda: self.init(jax.random.key(0)))
        if self._has_user_module():
            # Dropout fails only in `apply`, since `init` lends it a random key.
            jax.eval_shape(self._apply_to_example, self.param_shapes)

    def init(self, key: jax.Array) -> PyTree:
        """New parameters, by layer."""
        return self.network.init(key, *self._example())["params"]

    def blank_carry(self, rows: int) -> PyTree:
        """The memory at the start of an episode, for each trunk. Its leaves are [rows, ...]."""
        roles = ["actor", "critic"] if self.network.has_two_trunks else ["actor"]
        return {role: self.memory.blank_carry(rows) if self.memory else () for role in roles}

    def recorded(self, carry: PyTree) -> PyTree:
        """The part of a carry that a rollout stores: a transformer's newest entry, or else all."""
        if self.config.memory == "transformer":
            return history.newest(carry)
        return carry

    def replayed(self, start: PyTree, before: PyTree, after: PyTree) -> tuple[PyTree, PyTree]:
        """Undo `recorded`: the whole carries before and after each step of a rollout.

        Args:
            start: The whole carry before the first step.
            before: What was recorded before each step, [steps, rows, ...].
            after: What was recorded after each step.
        """
        if self.config.memory == "transformer":
            return history.before_and_after(start, after)
        return before, after

    def apply(self, params: PyTree, carry: PyTree, inputs: Inputs, first: jax.Array) -> Outputs:
        """Run the network along sequences of observations.

        Args:
            params: The network's parameters.
            carry: The memory before the first step, [rows, ...].
            inputs: Normalised observations, [rows, steps, ...].
            first: Where a step begins an episode, [rows, steps].

        Returns:
            The outputs [rows, steps, ...], with the memory after the last step as `carry`.
        """

        def as_batch(part: Any, x: jax.Array) -> jax.Array:
            x = x.reshape(first.size, *x.shape[2:])
            # A rollout may store a real-valued observation as integers, to save memory.
            if spaces.is_real(part) and not spaces.is_real(x):
                return x.astype(spaces.dtype_of(part))
            return x

        batch = jax.tree.map(as_batch, self.spaces, inputs)
        if isinstance(carry, Deferred):
            carry = carry.get()
        result: Any = self.network.apply(
            {"params": params}, carry, batch.actor, batch.critic, first
        )
        carry, outputs = result
        distribution, value = self.interpret(outputs, inputs.mask)
        heads = {name: outputs[name] for name in self.heads}
        return Outputs(carry, distribution, value, outputs["features"], heads)

    def interpret(self, heads: dict[str, jax.Array], mask: PyTree) -> tuple[Any, Any]:
        """Call the algorithm's `interpret`, and check that it gives a policy and a value."""
        answer = self._interpret(self.config, heads, self.actions, mask)
        samples_shape = heads["features"].shape[:-1]
        if not _is_policy_and_value(answer, samples_shape):
            raise UsageError(
                f"{place_of(self._interpret)} must return a distribution over actions, and None or "
                f"a value for each sample, of shape {samples_shape}."
            )
        return answer

    def constrained(self, params: PyTree, before: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        """Clip the learned `log_std` to its range after an update.

        Args:
            params: The parameters after the update.
            before: Those before it. A `log_std` that began outside the range may stay where it was.

        Returns:
            The parameters, and the metric `action_std` if there is a `log_std`.
        """
        if "log_std" not in params:
            return params, {}
        low = jnp.minimum(before["log_std"], LOG_STD_RANGE[0])
        high = jnp.maximum(before["log_std"], LOG_STD_RANGE[1])
        log_std = jnp.clip(params["log_std"], low, high)
        return params | {"log_std": log_std}, {"action_std": jnp.exp(log_std).mean()}

    def is_for_critic_alone(self, layer: str) -> bool:
        """Whether only the critic uses the layer that has this name in the parameters."""
        for name, head in self.heads.items():
            if layer == f"{name}_head":
                return head.trunk == "critic"
        return layer.startswith("critic_")

    def flatten_obs(self, obs: PyTree, role: str = "actor") -> jax.Array:
        """Join normalised parts [..., *shape] into vectors [..., n], with categories one-hot.

        Args:
            obs: One field of an `Inputs`.
            role: Which field it is: "actor" or "critic".
        """
        tree = getattr(self.spaces, role)
        parts = spaces.named_parts(tree)
        plan = []
        batches = []
        for part, values in zip(parts.values(), jax.tree.leaves(obs), strict=True):
            plan.append("one_hot" if isinstance(part, Discrete | MultiDiscrete) else "flatten")
            batches.append(values.reshape(-1, *part.shape))

        scalings = tuple(self.scaling(path) for path in parts)
        encoder = Encoder(tuple(parts.values()), tuple(plan), scalings)
        vectors: Any = encoder.apply({}, batches)  # these two encoders have no parameters
        return vectors.reshape(*leading_shape(tree, obs), -1)

    def normalised_parts(self) -> Inputs:
        """For each part, whether it is standardised on its way in."""

        def flags(tree: PyTree) -> PyTree:
            leaves = [self.scaling(path).is_standardised for path in spaces.named_parts(tree)]
            return jax.tree.unflatten(jax.tree.structure(tree), leaves)

        actor, critic, mask = self.spaces
        return Inputs(flags(actor), flags(critic), jax.tree.map(lambda _: False, mask))

    def obs_parts(self) -> dict[str, Any]:
        """The spaces of all that the network reads, by path."""
        return spaces.named_parts(self.spaces.actor) | spaces.named_parts(self.spaces.critic)

    def scaling(self, path: str) -> Scaling:
        """How the observation's part at this dotted path is scaled."""
        return choose_scaling(self.obs_parts()[path], self.plan[path], self.config)

    def unused_settings(self) -> set[str]:
        """The settings that have no effect, since the network lacks what they describe."""
        unused = set()
        if not self.config.memory:
            unused.add("memory_size")
        if not self.actions.has_std:
            unused.add("initial_std")
        if not (self.actions.has_box or isinstance(self.actions, OwnActionSpace)):
            unused |= {"distribution", "state_dependent_std"}
        # A user's network replaces the dense layers, except those that read the critic's parts.
        if self.config.network is not None and self.spaces.critic is None:
            unused.add("hidden")
            if not self.config.critic_hidden:
                unused |= {"activation", "layer_norm"}
        return unused

    def _has_user_module(self) -> bool:
        config = self.config
        if config.memory not in (None, *MEMORIES):
            return True
        modules = (config.network, config.critic_network, config.encoder)
        return any(module is not None for module in modules)

    def _plain_encoder(self) -> Encoder:
        """A built-in encoder, for a critic with its own layers beside a user's `network`.

        The parts arrive scaled as for the user's network, so it takes that network's scalings.
        """
        parts = spaces.named_parts(self.spaces.actor)
        plan = plan_encoders(self.spaces.actor, None, self.config)
        return Encoder(
            parts=tuple(as_read(part, self.config) for part in parts.values()),
            plan=tuple(plan.values()),
            scalings=tuple(self.scaling(path) for path in parts),
            dtype=self.config.compute_dtype,
            is_balanced=True,
        )

    def _apply_to_example(self, params: PyTree) -> PyTree:
        """Run the network on zeros, to show any error that only `apply` raises."""
        carry, _ = self.network.apply({"params": params}, *self._example())
        return carry

    def _example(self) -> tuple[PyTree, ...]:
        """Zeros as arguments for the network. Two rows reveal a dropped batch axis."""
        obs, critic_obs, _ = spaces.zeros(self.spaces, (2,))
        return self.blank_carry(2), obs, critic_obs, jnp.ones((2, 1), bool)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self.config, self.raw_obs_space, self.actions.tree, self.joint_space)

    def __eq__(self, other: object) -> bool:
        """Models built from equal settings, code and spaces are equal, and so compile once."""
        if self is other:
            return True
        try:
            return isinstance(other, Model) and self._identity == other._identity
        except ValueError:  # a module's options hold arrays, which `==` can't reduce to one answer
            return False

    def __hash__(self) -> int:
        return hash(self.config.hidden)


def _with_code_loaded(code: Any) -> Any:
    """A setting's value, or a dict of them, with the object in place of each `file.py:Name`."""
    if isinstance(code, Mapping):
        return {path: resolve(encoder) for path, encoder in code.items()}
    return resolve(code)


def _exact_spaces(trees: PyTree) -> list[Any]:
    """The spaces as values that compare exactly. A Box's `==` overlooks a small difference."""
    described = []
    for path, part in spaces.named_parts(trees).items():
        low, high = spaces.bounds(part)
        described.append((path, type(part), part.shape, part.dtype, low.tobytes(), high.tobytes()))
    return described


def _is_policy_and_value(answer: Any, samples_shape: tuple[int, ...]) -> bool:
    if not isinstance(answer, tuple) or len(answer) != 2:
        return False
    policy, value = answer
    if not hasattr(policy, "sample") or not hasattr(policy, "mode"):
        return False
    return value is None or jnp.shape(value) == samples_shape


def _check_heads(heads: Any, source: Any) -> None:
    """Refuse `heads` unless it is a dict of valid `Head`s. The function `source` returned it."""

    def is_valid(name: Any, head: Any) -> bool:
        is_free = isinstance(name, str) and name not in ("features", "log_std")
        return is_free and isinstance(head, Head) and head.trunk in ("actor", "critic")

    if not isinstance(heads, dict) or not all(is_valid(name, heads[name]) for name in heads):
        raise UsageError(
            f'{place_of(source)} must give a dict from names to `Head`s, on the trunk "actor" or '
            '"critic". The names features and log_std are taken.'
        )


def _action_space(config: NetworkConfig, tree: PyTree) -> ActionSpace:
    """The action space, with the distribution that the settings ask for."""
    is_own = config.distribution not in DISTRIBUTIONS
    if config.distribution_outputs and not is_own:
        raise UsageError("distribution_outputs has no effect without a function in distribution.")
    if config.state_dependent_std and (is_own or config.distribution == "beta"):
        raise UsageError("state_dependent_std is for the distributions normal and tanh_normal.")
    if is_own:
        return OwnActionSpace(tree, resolve(config.distribution), config.distribution_outputs)
    initial_std = config.initial_std if config.state_dependent_std else None
    return ActionSpace(tree, str(config.distribution), initial_std)
