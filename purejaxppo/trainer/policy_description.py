"""A policy's network and spaces as JSON, and the `Model` that is built from that again.

A run's folder and a policy's file hold the same description. Building executes no code that the
description names: the caller passes any code of the user's own.

A *fingerprint* is a set of hashes of some code and its data, by which an edit is noticed.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import SETTINGS, NetworkConfig, UsageError, algorithms, local_path
from purejaxppo.config import settings as kind
from purejaxppo.config.references import code_name, is_object_placeholder, names_code
from purejaxppo.environments.stored_spaces import space_from_json, space_to_json
from purejaxppo.fingerprints import Fingerprint, differences
from purejaxppo.fingerprints.objects import without_changing_data
from purejaxppo.fingerprints.settings import (
    FOR_ACTING,
    algorithm_fingerprint,
    holds_code,
    setting_fingerprint,
)
from purejaxppo.networks import Model
from purejaxppo.trainer.layouts import layout_of


def describe_network(model: Model, agents: tuple[str, ...], scales_rewards: bool) -> dict[str, Any]:
    """All that `build_model` needs, in JSON's types.

    Args:
        model: The policy's network.
        agents: The agents that follow the policy.
        scales_rewards: Whether its values are in scaled rewards, so that `return_stats` applies.
    """
    settings = vars(model.config)
    return {
        "agents": list(agents),
        "settings": {name: _as_json(value) for name, value in settings.items()},
        "code": _stable_fingerprints(model),
        "observation_space": space_to_json(model.raw_obs_space),
        "action_space": space_to_json(model.actions.tree),
        "joint_space": space_to_json(model.joint_space),
        "layout": layout_of(model),
        "scales_rewards": scales_rewards,
    }


def own_code(described: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a policy's description that name the user's own code, with their values."""
    settings = described["settings"]
    names = [name for name in NetworkConfig.declared() if holds_code(settings.get(name))]
    return {name: settings[name] for name in names}


def build_model(described: Mapping[str, Any], given: Mapping[str, Any], use_edits: bool) -> Model:
    """The network that a description stands for.

    Args:
        described: From `describe_network`.
        given: A value for each of the settings in `own_code(described)`.
        use_edits: Don't check that this code is what the policy was trained with.
    """
    settings = {name: kind.freeze(value) for name, value in described["settings"].items()}
    for name, stored in own_code(described).items():
        if name not in given or _lacks_an_object(given[name]):
            raise UsageError(
                f"The policy's {name} is code of your own ({_code_names(stored)}), which is never "
                f"loaded unasked. Give it again, as in pj.load_policy(path, {name}=...) or "
                f"pj.load(path, {name}=...)."
            )
        settings[name] = given[name]
    for name in NetworkConfig.declared().keys() & settings.keys():
        settings[name] = SETTINGS[name].parse(name, settings[name])
    model = Model(
        NetworkConfig.unchecked(settings),
        space_from_json(described["observation_space"]),
        space_from_json(described["action_space"]),
        space_from_json(described["joint_space"]),
    )
    if not use_edits:
        _refuse_edited_code(described["code"], model)
    return model


def _fingerprints(model: Model) -> dict[str, Fingerprint]:
    """A fingerprint of each of the network's settings that holds code of the user's own."""
    algorithm = model.config.algorithm
    fingerprints = {}
    for name in NetworkConfig.declared():
        value = model.code.get(name, getattr(model.config, name))
        if name == "algorithm" and algorithm not in algorithms.BUILT_IN:
            fingerprints[name] = algorithm_fingerprint(algorithm, model.algorithm, FOR_ACTING)
        elif holds_code(value):
            fingerprints[name] = setting_fingerprint(value)
    return fingerprints


def _stable_fingerprints(model: Model) -> dict[str, Fingerprint]:
    """`_fingerprints`, without the data that calling the network changes, such as a counter."""
    before = _fingerprints(model)
    if not before:
        return {}
    jax.eval_shape(lambda: model.init(jax.random.key(0)))
    after = _fingerprints(model)
    return {name: without_changing_data(before[name], after[name]) for name in before}


def _refuse_edited_code(stored: Mapping[str, Fingerprint], model: Model) -> None:
    """Refuse a `model` whose code has other fingerprints than the `stored` ones."""
    current = _fingerprints(model)
    for name, fingerprint in stored.items():
        if name in current:
            changes = differences(fingerprint, current[name])
        else:
            changes = ["that it is a built-in one"]
        if changes:
            raise UsageError(
                f"This {name} isn't the one that the policy was trained with. What differs: "
                f"{', '.join(changes[:5])}. Restore it, or add use_edits=True or --use-edits."
            )


def _as_json(value: Any) -> Any:
    """A setting in JSON's types. Code becomes `/whole/path.py:Name`, or else `<object: Name>`."""
    if isinstance(value, Mapping):
        return {str(name): _as_json(entry) for name, entry in value.items()}
    if kind.is_sequence(value):
        return [_as_json(entry) for entry in value]
    if isinstance(value, str) and ".py:" in value:
        file, _, name = value.rpartition(":")
        return f"{local_path(file).resolve()}:{name}"
    if isinstance(value, np.generic | jnp.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, str | int | float | None):
        return value
    return f"<object: {kind.plain(value)}>"


def _lacks_an_object(value: Any) -> bool:
    """Whether `value` holds the text `<object: Name>`, where it should hold that object."""
    return any(is_object_placeholder(entry) for entry in kind.values_in(value))


def _code_names(stored: Any) -> str:
    """The names of the code in a stored setting, with commas between them."""
    return ", ".join(code_name(entry) for entry in kind.values_in(stored) if names_code(entry))
