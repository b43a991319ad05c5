"""The network: encoder, dense layers, memory and heads, for the actor and for the critic.

The *body* turns an observation into features. A *trunk* is the dense layers and any memory after
it. A *head* is a last layer on a trunk. A *carry* is the state of the memory.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from purejaxppo.config import NetworkConfig, PyTree, UsageError
from purejaxppo.kernels.accelerators import twins
from purejaxppo.networks.custom import apply_custom, as_features
from purejaxppo.networks.dense import critic_network_features, hidden_layers, orthogonal_dense
from purejaxppo.networks.heads import BoundHead, Head


def has_critic_settings(config: NetworkConfig) -> bool:
    """Whether the settings give the critic layers that differ from the actor's."""
    return config.critic_hidden is not None or config.critic_network is not None


class Trunk(nn.Module):
    """Dense layers and then any memory, on features [rows × steps, n].

    `role` is "actor" or "critic", and the layers' names begin with it.
    """

    config: NetworkConfig
    activation: Callable[[jax.Array], jax.Array]
    role: str
    hidden: tuple[int, ...]
    make_memory: Callable[..., nn.Module] | None

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, first: jax.Array) -> tuple[PyTree, jax.Array]:
        if self.role == "critic" and self.config.critic_network is not None:
            x = critic_network_features(x, self.config)
        else:
            x = hidden_layers(x, self.config, self.hidden, self.activation, self.role)
        if self.make_memory:
            layer = self.make_memory(name=f"{self.role}_memory")
            carry, x = layer(carry, x.reshape(*first.shape, -1), first)
        return carry, x.reshape(first.size, -1)


class Network(nn.Module):
    """The whole network: a body that reads the observation, one or two trunks, and the heads.

        separate:   obs → body → actor's trunk  → actor's heads
                    obs → body → critic's trunk → critic's heads
        shared:     obs → body → actor's trunk  → all heads

    Attributes:
        config: The network's settings.
        activation: That of the dense layers.
        body: An encoder, or the user's module from the setting `network`.
        critic_obs_encoder: Encodes the parts that only the critic sees, if there are any.
        make_memory: Makes a trunk's memory layer, if there is one.
        heads: The algorithm's heads, with their names.
        num_stds: The length of the parameter `log_std`.
        critic_body: A critic with layers of its own doesn't copy the user's `network`. It reads
            the observation through this encoder.
    """

    config: NetworkConfig
    activation: Callable[[jax.Array], jax.Array]
    body: nn.Module
    critic_obs_encoder: nn.Module | None
    make_memory: Callable[..., nn.Module] | None
    heads: tuple[tuple[str, Head], ...]
    num_stds: int
    critic_body: nn.Module | None = None

    @property
    def has_two_trunks(self) -> bool:
        """Whether the actor and the critic are separate networks."""
        return not self.config.shared and self._has_critic_head

    @property
    def _has_critic_head(self) -> bool:
        return any(head.trunk == "critic" for _, head in self.heads)

    @nn.compact
    def __call__(
        self, carry: dict[str, PyTree], obs: PyTree, critic_obs: PyTree, first: jax.Array
    ) -> tuple[dict[str, PyTree], dict[str, jax.Array]]:
        """Run the network along sequences.

        Args:
            carry: Each trunk's memory before the first step, [rows, ...].
            obs: The parts that the actor sees, [rows × steps, ...].
            critic_obs: Those that only the critic sees, in the same form, or None.
            first: Where a step begins an episode, [rows, steps].

        Returns:
            The memory after the last step, and a dict of outputs. That has each head's outputs
            [rows, steps, size], the `features` that the actor's heads read, and `log_std`.
        """
        encoded = apply_custom(self.body, obs, name="actor_body")
        if self.config.network is not None and isinstance(encoded, tuple):
            outputs = self._user_heads(encoded, first.size)
        else:
            x = self._features(encoded, first)
            if self.has_two_trunks:
                carry, actor_x, critic_x = self._separate_trunks(carry, x, obs, critic_obs, first)
            else:
                carry, actor_x, critic_x = self._shared_trunk(carry, x, critic_obs, first)
            outputs = {"features": actor_x.astype(jnp.float32)}
            for name, head in self.heads:
                features = critic_x if head.trunk == "critic" else actor_x
                outputs[name] = self._head(name, head, features)

        outputs = jax.tree.map(lambda x: x.reshape(*first.shape, x.shape[-1]), outputs)
        return carry, outputs | {"log_std": self._log_std()}

    @nn.nowrap
    def _log_std(self) -> jax.Array:
        """The parameter that holds the log of each Gaussian's deviation. It may be empty."""
        if self.num_stds == 0:
            return jnp.zeros(0)
        initial = nn.initializers.constant(math.log(self.config.initial_std), jnp.float32)
        return self.param("log_std", initial, (self.num_stds,))

    @nn.nowrap
    def _head(self, name: str, head: Head, features: jax.Array) -> Any:
        """A linear head's outputs for `features`, or a function if the head has its own module."""
        if head.module is None:
            return orthogonal_dense(head.size, head.gain, f"{name}_head")(features)

        # A head with its own module takes further inputs, such as an action. The algorithm gives
        # those later, so this returns a function.
        module = head.module
        features = features.astype(jnp.float32)

        def initial_params(key: jax.Array) -> PyTree:
            return module.init(key, features, jnp.zeros((len(features), head.inputs)))["params"]

        params = self.param(f"{name}_head", initial_params)
        return BoundHead(features, partial(module.apply, {"params": params}))  # type: ignore[arg-type]

    @nn.nowrap
    def _shared_trunk(
        self, carry: PyTree, x: jax.Array, critic_obs: PyTree, first: jax.Array
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        """Run one trunk for both. Returns the next carry, the actor's features and the critic's."""
        actor_carry, actor_x = self._run(self._trunk("actor"), carry["actor"], x, first)
        critic_x = actor_x
        # A critic with observations or layers of its own adds dense layers to the shared trunk.
        has_own_layers = self.critic_obs_encoder or has_critic_settings(self.config)
        if has_own_layers and self._has_critic_head:
            if self.critic_obs_encoder:
                critic_x = self._with_critic_obs(critic_x, critic_obs)
            dense_layers = self._trunk("critic").clone(make_memory=None)
            _, critic_x = self._run(dense_layers, (), critic_x, first)
        return {"actor": actor_carry}, actor_x, critic_x

    @nn.nowrap
    def _separate_trunks(
        self, carry: PyTree, x: jax.Array, obs: PyTree, critic_obs: PyTree, first: jax.Array
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        """Run both trunks. Returns the next carry, the actor's features and the critic's."""
        critic_x = x
        if self.critic_body:
            critic_x = self.critic_body.copy(name="critic_plain_body")(obs)
        elif self.has_variable("params", "actor_body"):  # an encoder that learns isn't shared
            critic_x = self._features(apply_custom(self.body, obs, name="critic_body"), first)
        if self.critic_obs_encoder:
            critic_x = self._with_critic_obs(critic_x, critic_obs)

        # On an accelerator, two trunks of one shape can be faster as one stacked computation.
        actor_arguments = (self._trunk_variables("actor"), carry["actor"], x, first)
        critic_arguments = (self._trunk_variables("critic"), carry["critic"], critic_x, first)
        are_alike = not has_critic_settings(self.config)
        if are_alike and twins.are_worth_stacking(actor_arguments, critic_arguments, first.size):
            apply = self._trunk("actor").apply
            actor_result, critic_result = twins.stacked(apply, actor_arguments, critic_arguments)
        else:
            actor_result = self._run(self._trunk("actor"), carry["actor"], x, first)
            critic_result = self._run(self._trunk("critic"), carry["critic"], critic_x, first)

        actor_carry, actor_x = actor_result
        critic_carry, critic_x = critic_result
        return {"actor": actor_carry, "critic": critic_carry}, actor_x, critic_x

    @nn.nowrap
    def _trunk(self, role: str) -> Trunk:
        """Build the trunk of the `role` "actor" or "critic", with the widths that it needs."""
        config = self.config
        is_critic = role == "critic"
        if is_critic and config.critic_hidden is not None:
            hidden = config.critic_hidden
        elif config.network is None or (is_critic and self.critic_obs_encoder):
            hidden = config.hidden
        else:
            hidden = ()  # the user's network takes the place of the dense layers

        # Flax would copy an activation that has parameters into each trunk. Hidden in a function,
        # it stays one module, whose parameters belong to this network.
        activation = self.activation
        return Trunk(config, lambda x: activation(x), role, hidden, self.make_memory, parent=None)

    @nn.nowrap
    def _run(self, trunk: Trunk, *inputs: Any) -> tuple[PyTree, jax.Array]:
        """Run a trunk. Its parameters are stored at this network's top level, as in older runs."""
        trunk = trunk.copy(name=f"{trunk.role}_trunk")
        nn.share_scope(self, trunk)
        return trunk(*inputs)

    @nn.nowrap
    def _trunk_variables(self, role: str) -> PyTree:
        """A trunk's parameters, renamed as the actor's, so that one function can run both."""
        params = {}
        for name, layer in self.variables.get("params", {}).items():
            if re.fullmatch(rf"{role}_(\d+|norm_\d+|memory)", name):
                params[name.replace(role, "actor")] = layer
        return {"params": params}

    @nn.nowrap
    def _features(self, encoded: Any, first: jax.Array) -> jax.Array:
        """Check what the body returned, and flatten it to [rows × steps, n]."""
        setting = "encoder" if self.config.network is None else "network"
        return as_features(encoded, first.size, setting)

    @nn.nowrap
    def _with_critic_obs(self, x: jax.Array, critic_obs: PyTree) -> jax.Array:
        """The features `x`, joined with those of the observations that only the critic sees."""
        assert self.critic_obs_encoder
        encoded = self.critic_obs_encoder.copy(name="critic_encoder")(critic_obs)
        return jnp.concatenate([x.astype(encoded.dtype), encoded], axis=-1)

    @nn.nowrap
    def _user_heads(self, result: tuple[Any, ...], batch: int) -> dict[str, jax.Array]:
        """Check and name the outputs of a user's network that computes the heads itself."""
        if self.config.memory or self.critic_obs_encoder or has_critic_settings(self.config):
            raise UsageError(
                "A network that returns (policy outputs, value) leaves no place for memory, or "
                "for the critic's own observations or layers. Return features instead."
            )
        shapes = [getattr(entry, "shape", type(entry).__name__) for entry in result]
        wanted = {name: (batch, head.size) for name, head in self.heads}
        # A head of size 1, such as a value, may come without its last axis.
        with_last_axis = [(batch, 1) if shape == (batch,) else shape for shape in shapes]
        if with_last_axis != list(wanted.values()):
            raise UsageError(
                f"network returned {shapes} for a batch of {batch}. Return features, or the "
                f"outputs of the heads, with the shapes {wanted}."
            )
        outputs = {}
        for name, entry in zip(wanted, result, strict=True):
            outputs[name] = entry.reshape(batch, -1).astype(jnp.float32)
        outputs["features"] = jnp.zeros((batch, 0))
        return outputs
