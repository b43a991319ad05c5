"""A description of a model in words: how it reads, what layers it has, and how it acts."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

from purejaxppo.environments import spaces
from purejaxppo.networks.custom import NnxModule
from purejaxppo.networks.encoders import Encoder
from purejaxppo.networks.model import Model
from purejaxppo.networks.own_distribution import OwnActionSpace
from purejaxppo.networks.scaling import Scaling, as_read

_OVER_A_BOX = {"normal": "Gaussian, clipped", "tanh_normal": "Gaussian, squashed", "beta": "Beta"}


def describe_model(model: Model) -> str:
    """A line for each part of the observation and of the action, and lines for the layers."""
    parameters = sum(leaf.size for leaf in jax.tree.leaves(model.param_shapes))
    lines = _observation_lines(model) + _layer_lines(model) + _action_lines(model)
    lines.append(f"parameters: {parameters:,}")
    return "\n".join(lines)


def _observation_lines(model: Model) -> list[str]:
    lines = []
    for path, part in spaces.named_parts(model.spaces.actor).items():
        lines.append(_part_line(model, path, part))
    for path, part in spaces.named_parts(model.spaces.critic).items():
        lines.append(f"{_part_line(model, path, part)}, critic only")
    if model.spaces.mask is not None:
        lines.append(f"obs.{spaces.MASK_KEY}: masks actions")
    return lines


def _part_line(model: Model, path: str, part: Any) -> str:
    reading = _encoder_text(as_read(part, model.config), model.plan[path])
    if model.plan[path] != "one_hot":
        reading = f"{model.scaling(path)}, {reading}"
    return f"{_dotted_name('obs', path)}: {_space_text(part)} -> {reading}"


def _layer_lines(model: Model) -> list[str]:
    """Lines that list the hidden layers, and say whether the actor and the critic share them."""
    config = model.config
    layers = [f"dense {list(config.hidden)}"] if config.network is None else ["the network"]
    if model.memory:
        layers.append(getattr(model.memory, "label", f"{config.memory} {config.memory_size}"))

    if not any(head.trunk == "critic" for head in model.heads.values()):
        owner = "network"
    elif model.network.has_two_trunks and "critic_head" in model.param_shapes:
        owner = "actor and critic (separate)"
    else:
        owner = "actor and critic (shared)"
    lines = [f"{owner}: {', '.join(layers)}"]

    if config.critic_hidden is not None:
        lines.append(f"the critic's own layers: dense {list(config.critic_hidden)}")
    elif config.critic_network is not None:
        lines.append("the critic's own layers: its network")
    return lines


def _action_lines(model: Model) -> list[str]:
    actions = model.actions
    lines = []
    for path, part in spaces.named_parts(actions.tree).items():
        if isinstance(actions, OwnActionSpace):
            kind = actions.label
        elif isinstance(part, Box):
            kind = _OVER_A_BOX[actions.kind]
        else:
            kind = "categorical"
        lines.append(f"{_dotted_name('action', path)}: {_space_text(part)} <- {kind}")
    return lines


def _dotted_name(root: str, path: str) -> str:
    return f"{root}.{path}" if path else root


def _space_text(part: Any) -> str:
    return f"Box{part.shape} {part.dtype}" if isinstance(part, Box) else str(part)


def _encoder_text(part: Any, choice: Any) -> str:
    """The name of the encoder `choice`, and for a built-in one, how many features it gives."""
    if not isinstance(choice, str):
        return choice.label if isinstance(choice, NnxModule) else type(choice).__name__
    encoder = Encoder((part,), (choice,), (Scaling(),))
    example = jax.ShapeDtypeStruct((1, *part.shape), jnp.dtype(spaces.dtype_of(part)))
    features, _ = jax.eval_shape(lambda x: encoder.init_with_output(jax.random.key(0), x), example)
    return f"{choice}, {features.shape[1]} features"
