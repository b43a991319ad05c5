"""The network: encoder, dense layers, memory and heads, for the actor and for the critic."""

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


def has_critic_shape(config: NetworkConfig) -> bool:
    return config.critic_hidden is not None or config.critic_network is not None


class Trunk(nn.Module):
    """Dense layers and then memory, on features [rows × steps, n]. Names begin with `role`."""

    config: NetworkConfig
    activation: Callable[[jax.Array], jax.Array]
    role: str
    hidden: tuple[int, ...]
    make_memory: Callable[..., nn.Module] | None

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, first: jax.Array) -> tuple[PyTree, jax.Array]:
        config, role = self.config, self.role
        if role == "critic" and config.critic_network is not None:
            x = critic_network_features(x, config)
        else:
            x = hidden_layers(x, config, self.hidden, self.activation, role)
        if self.make_memory:
            layer = self.make_memory(name=f"{role}_memory")
            carry, x = layer(carry, x.reshape(*first.shape, -1), first)
        return carry, x.reshape(first.size, -1)


class Network(nn.Module):
    """Maps observations [rows × steps, ...] to each head's outputs [rows, steps, size].

    Beside them stand `features`, which the actor's heads read, and `log_std`. The critic alone
    reads `critic_obs`. `body` is an encoder, or with `config.network`, the user's network. A critic
    with a shape of its own doesn't copy that network, and reads through `critic_body` instead.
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
        return not self.config.shared and any(head.trunk == "critic" for _, head in self.heads)

    @nn.compact
    def __call__(
        self, carry: dict[str, PyTree], obs: PyTree, critic_obs: PyTree, first: jax.Array
    ) -> tuple[dict[str, PyTree], dict[str, jax.Array]]:
        encoded = apply_custom(self.body, obs, name="actor_body")
        if self.config.network is not None and isinstance(encoded, tuple):
            found = self._own_heads(encoded, first.size)
        else:
            trunks = self._separate_trunks if self.has_two_trunks else self._shared_trunk
            carry, actor, critic = trunks(
                carry, self._features(encoded, first), obs, critic_obs, first
            )
            found = {"features": actor.astype(jnp.float32)}
            for name, head in self.heads:
                found[name] = self._head(name, head, critic if head.trunk == "critic" else actor)
        found = jax.tree.map(lambda x: x.reshape(*first.shape, x.shape[-1]), found)
        if not self.num_stds:
            return carry, found | {"log_std": jnp.zeros(0)}
        initial = nn.initializers.constant(math.log(self.config.initial_std), jnp.float32)
        return carry, found | {"log_std": self.param("log_std", initial, (self.num_stds,))}

    @nn.nowrap
    def _head(self, name: str, head: Head, features: jax.Array) -> Any:
        if head.module is None:
            return orthogonal_dense(head.size, head.gain, f"{name}_head")(features)
        module, features = head.module, features.astype(jnp.float32)

        def first_params(key: jax.Array) -> PyTree:
            return module.init(key, features, jnp.zeros((len(features), head.inputs)))["params"]

        params = self.param(f"{name}_head", first_params)
        return BoundHead(features, partial(module.apply, {"params": params}))  # type: ignore[arg-type]

    @nn.nowrap
    def _shared_trunk(
        self, carry: PyTree, x: jax.Array, obs: PyTree, critic_obs: PyTree, first: jax.Array
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        carry, actor = self._run(self._trunk("actor"), carry["actor"], x, first)
        critic = actor
        has_own_layers = self.critic_obs_encoder or has_critic_shape(self.config)
        if has_own_layers and any(head.trunk == "critic" for _, head in self.heads):
            if self.critic_obs_encoder:
                critic = self._with_critic_obs(critic, critic_obs)
            _, critic = self._run(self._trunk("critic").clone(make_memory=None), (), critic, first)
        return {"actor": carry}, actor, critic

    @nn.nowrap
    def _separate_trunks(
        self, carry: PyTree, x: jax.Array, obs: PyTree, critic_obs: PyTree, first: jax.Array
    ) -> tuple[PyTree, jax.Array, jax.Array]:
        critic_x = x
        if self.critic_body:
            critic_x = self.critic_body.copy(name="critic_plain_body")(obs)
        elif self.has_variable("params", "actor_body"):  # an encoder that learns isn't shared
            critic_x = self._features(apply_custom(self.body, obs, name="critic_body"), first)
        if self.critic_obs_encoder:
            critic_x = self._with_critic_obs(critic_x, critic_obs)

        actor = self._trunk_variables("actor"), carry["actor"], x, first
        critic = self._trunk_variables("critic"), carry["critic"], critic_x, first
        if not has_critic_shape(self.config) and twins.are_worth_stacking(
            actor, critic, first.size
        ):
            results = twins.stacked(self._trunk("actor").apply, actor, critic)
        else:
            results = (
                self._run(self._trunk("actor"), *actor[1:]),
                self._run(self._trunk("critic"), *critic[1:]),
            )
        (actor_carry, actor_x), (critic_carry, critic_x) = results
        return {"actor": actor_carry, "critic": critic_carry}, actor_x, critic_x

    @nn.nowrap
    def _trunk(self, role: str) -> Trunk:
        """A user's network takes the place of the dense layers, but for the critic's own parts."""
        config = self.config
        has_layers = config.network is None or (role == "critic" and self.critic_obs_encoder)
        hidden = config.hidden if has_layers else ()
        if role == "critic" and config.critic_hidden is not None:
            hidden = config.critic_hidden
        # Behind a function, an activation with parameters stays one module, which is this one's.
        activation = self.activation
        return Trunk(config, lambda x: activation(x), role, hidden, self.make_memory, parent=None)

    @nn.nowrap
    def _run(self, trunk: Trunk, *inputs: Any) -> tuple[PyTree, jax.Array]:
        """Its parameters stand beside the heads', where stored runs have them."""
        trunk = trunk.copy(name=f"{trunk.role}_trunk")
        nn.share_scope(self, trunk)
        return trunk(*inputs)

    @nn.nowrap
    def _trunk_variables(self, role: str) -> PyTree:
        """A trunk's parameters, under the names that the actor's have."""
        named = self.variables.get("params", {}).items()
        pattern = rf"{role}_(\d+|norm_\d+|memory)"
        own = {name.replace(role, "actor"): x for name, x in named if re.fullmatch(pattern, name)}
        return {"params": own}

    @nn.nowrap
    def _features(self, encoded: Any, first: jax.Array) -> jax.Array:
        return as_features(
            encoded, first.size, "encoder" if self.config.network is None else "network"
        )

    @nn.nowrap
    def _with_critic_obs(self, x: jax.Array, critic_obs: PyTree) -> jax.Array:
        assert self.critic_obs_encoder
        encoded = self.critic_obs_encoder.copy(name="critic_encoder")(critic_obs)
        return jnp.concatenate([x.astype(encoded.dtype), encoded], axis=-1)

    @nn.nowrap
    def _own_heads(self, result: tuple[Any, ...], batch: int) -> dict[str, jax.Array]:
        if self.config.memory or self.critic_obs_encoder or has_critic_shape(self.config):
            raise UsageError(
                "A network that returns (policy outputs, value) leaves no place for memory, or "
                "for the critic's own observations or layers. Return features instead."
            )
        shapes = [getattr(entry, "shape", type(entry).__name__) for entry in result]
        wanted = {name: (batch, head.size) for name, head in self.heads}
        if [(batch, 1) if x == (batch,) else x for x in shapes] != [*wanted.values()]:
            raise UsageError(
                f"network returned {shapes} for a batch of {batch}. Return features, or the "
                f"outputs of the heads, with the shapes {wanted}."
            )
        own = (x.reshape(batch, -1).astype(jnp.float32) for x in result)
        return dict(zip(wanted, own, strict=True)) | {"features": jnp.zeros((batch, 0))}
