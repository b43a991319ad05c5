"""A model in words."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

from purejaxppo.environments import spaces
from purejaxppo.networks.custom import NnxModule
from purejaxppo.networks.encoders import Encoder
from purejaxppo.networks.model import Model
from purejaxppo.networks.network import has_critic_shape
from purejaxppo.networks.scaling import Scaling, as_read

_OVER_A_BOX = {"normal": "Gaussian, clipped", "tanh_normal": "Gaussian, squashed", "beta": "Beta"}


def describe_model(model: Model) -> str:
    config, inputs = model.config, model.spaces
    lines = []
    for audience, tree in ("", inputs.actor), (", critic only", inputs.critic):
        for path, part in spaces.named_parts(tree).items():
            scaling = "" if model.plan[path] == "one_hot" else f"{model.scaling(path)}, "
            reader = _encoder(as_read(part, config), model.plan[path])
            lines.append(f"{_name('obs', path)}: {_space(part)} -> {scaling}{reader}{audience}")
    if inputs.mask is not None:
        lines.append(f"obs.{spaces.MASK_KEY}: masks actions")

    layers = [f"dense {list(config.hidden)}"] if config.network is None else ["the network"]
    if model.memory:
        layers.append(getattr(model.memory, "label", f"{config.memory} {config.memory_size}"))
    has_both = model.network.has_two_trunks and "critic_head" in model.param_shapes
    owners = f"actor and critic ({'separate' if has_both else 'shared'})"
    has_critic = any(head.trunk == "critic" for head in model.heads.values())
    lines.append(f"{owners if has_critic else 'network'}: {', '.join(layers)}")
    if has_critic_shape(config):
        own = (
            "its network" if config.critic_hidden is None else f"dense {list(config.critic_hidden)}"
        )
        lines.append(f"the critic's own layers: {own}")
    for path, part in spaces.named_parts(model.actions.tree).items():
        kind = _OVER_A_BOX[model.actions.kind] if isinstance(part, Box) else "categorical"
        kind = getattr(model.actions, "label", kind)
        lines.append(f"{_name('action', path)}: {_space(part)} <- {kind}")
    lines.append(f"parameters: {sum(x.size for x in jax.tree.leaves(model.param_shapes)):,}")
    return "\n".join(lines)


def _name(root: str, path: str) -> str:
    return f"{root}.{path}" if path else root


def _space(part: Any) -> str:
    return f"Box{part.shape} {part.dtype}" if isinstance(part, Box) else str(part)


def _encoder(part: Any, choice: Any) -> str:
    if not isinstance(choice, str):
        return choice.label if isinstance(choice, NnxModule) else type(choice).__name__
    encoder = Encoder((part,), (choice,), (Scaling(),))
    example = jax.ShapeDtypeStruct((1, *part.shape), jnp.dtype(spaces.dtype_of(part)))
    features, _ = jax.eval_shape(lambda x: encoder.init_with_output(jax.random.key(0), x), example)
    return f"{choice}, {features.shape[1]} features"
