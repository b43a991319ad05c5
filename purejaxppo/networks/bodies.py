"""Choosing a network's *body*: the first module, which turns an observation into features.

The body is a built-in `Encoder`, or the user's module from the setting `encoder` or `network`.

A *part* is one array of an observation, and a *plan* says which encoder reads each part.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax

from purejaxppo.config import ENCODERS, NetworkConfig, PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.networks.custom import as_linen
from purejaxppo.networks.encoders import Encoder, plan_encoders
from purejaxppo.networks.inputs import Inputs
from purejaxppo.networks.scaling import ScalingRules, as_read, choose_scaling


class Bodies(NamedTuple):
    """The modules that read an observation."""

    body: nn.Module  # reads the actor's parts
    critic_obs_encoder: Encoder | None  # reads the parts that only the critic sees, if any
    plan: dict[str, Any]  # by each part's path: the built-in encoder's name, or the user's module


def choose_bodies(config: NetworkConfig, inputs: Inputs) -> Bodies:
    """The modules that the settings ask for, given the spaces of the network's `inputs`."""
    _check_settings(config)
    actor_paths = spaces.named_parts(inputs.actor)
    actor_request, critic_request = _split_encoder_setting(config.encoder, inputs)

    if config.network is not None:
        body = as_linen(config.network, config.network_options, "network")
        plan = dict.fromkeys(actor_paths, body)
    elif isinstance(config.encoder, Mapping) or config.encoder in (None, *ENCODERS):
        plan = plan_encoders(inputs.actor, actor_request, config)
        body = _built_in_encoder(inputs.actor, plan, config)
    else:
        # One module of the user's reads all the actor's parts. The critic's get the defaults.
        body = as_linen(config.encoder, config.encoder_options, "encoder")
        plan = dict.fromkeys(actor_paths, body)
        critic_request = None

    if inputs.critic is None:
        return Bodies(body, None, plan)
    critic_plan = plan_encoders(inputs.critic, critic_request, config)
    return Bodies(body, _built_in_encoder(inputs.critic, critic_plan, config), plan | critic_plan)


def _check_settings(config: NetworkConfig) -> None:
    """Refuse settings for the encoder and the network that conflict, or that have no effect."""
    if config.network is not None and config.encoder is not None:
        raise UsageError("network replaces the encoder too: set network or encoder, not both.")
    if config.critic_hidden is not None and config.critic_network is not None:
        raise UsageError("critic_network replaces the critic's dense layers: drop critic_hidden.")
    for name in ("network", "encoder"):
        if getattr(config, f"{name}_options") and getattr(config, name) in (None, *ENCODERS):
            raise UsageError(f"{name}_options has no effect without a class in {name}.")


def _split_encoder_setting(encoder: Any, inputs: Inputs) -> tuple[Any, Any]:
    """What the setting `encoder` asks for the actor's parts, and for the critic's own."""
    if not isinstance(encoder, Mapping):
        return encoder, encoder
    critic_paths = spaces.named_parts(inputs.critic)
    for_actor = {}
    for_critic = {}
    for path, choice in encoder.items():
        if path in critic_paths:
            for_critic[path] = choice
        else:
            for_actor[path] = choice
    return for_actor, for_critic


def _built_in_encoder(tree: PyTree, plan: dict[str, Any], config: NetworkConfig) -> Encoder:
    parts = []
    scalings = []
    for part, choice in zip(jax.tree.leaves(tree), plan.values(), strict=True):
        parts.append(as_read(part, config))
        scalings.append(choose_scaling(part, choice, config))
    return Encoder(
        parts=tuple(parts),
        plan=tuple(plan.values()),
        scalings=tuple(scalings),
        dtype=config.compute_dtype,
        is_balanced=ScalingRules(**config.scaling).balances_parts,
    )
