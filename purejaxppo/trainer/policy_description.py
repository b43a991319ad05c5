"""A policy's network and spaces as JSON, and the `Model` that is built from that again.

A run's manifest and a policy's file hold the same description. Building executes no code
that the description names: the caller passes any code of the user's own.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import SETTINGS, NetworkConfig, UsageError, algorithms, local_path
from purejaxppo.config import settings as kind
from purejaxppo.config.references import code_name, is_object, names_code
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
    settings = vars(model.config)
    return {
        "agents": list(agents),
        "settings": {name: _as_json(value) for name, value in settings.items()},
        "code": _steady_fingerprints(model),
        "observation_space": space_to_json(model.raw_obs_space),
        "action_space": space_to_json(model.actions.tree),
        "joint_space": space_to_json(model.joint_space),
        "layout": layout_of(model),
        "scales_rewards": scales_rewards,
    }


def own_code(described: Mapping[str, Any]) -> dict[str, Any]:
    """Those of one policy's settings that name code of the user's own, as they were stored."""
    settings = described["settings"]
    return {x: settings[x] for x in NetworkConfig.declared() if holds_code(settings.get(x))}


def build_model(described: Mapping[str, Any], given: Mapping[str, Any], use_edits: bool) -> Model:
    """`given` must have a value for each setting in `own_code`, which is checked."""
    settings = {name: kind.freeze(value) for name, value in described["settings"].items()}
    for name, stored in own_code(described).items():
        if name not in given or _lacks_an_object(given[name]):
            raise UsageError(
                f"The policy's {name} is code of your own ({_brief(stored)}), which is never "
                f"loaded unasked. Give it again, as in pj.load_policy(path, {name}=...) or "
                f"pj.load(path, {name}=...)."
            )
        settings[name] = given[name]
    for name in NetworkConfig.declared().keys() & settings.keys():
        settings[name] = SETTINGS[name].parse(name, settings[name])
    spaces = [described[f"{x}_space"] for x in ("observation", "action", "joint")]
    model = Model(NetworkConfig.unchecked(settings), *map(space_from_json, spaces))
    if not use_edits:
        _check_code(described["code"], model)
    return model


def _fingerprints(model: Model) -> dict[str, Fingerprint]:
    found = {}
    for name in NetworkConfig.declared():
        value = model.code.get(name, getattr(model.config, name))
        if name == "algorithm" and model.config.algorithm not in algorithms.BUILT_IN:
            found[name] = algorithm_fingerprint(model.config.algorithm, model.algorithm, FOR_ACTING)
        elif holds_code(value):
            found[name] = setting_fingerprint(value)
    return found


def _steady_fingerprints(model: Model) -> dict[str, Fingerprint]:
    """Without what a call of the network changes, such as a counter."""
    before = _fingerprints(model)
    if not before:
        return {}
    jax.eval_shape(lambda: model.init(jax.random.key(0)))
    after = _fingerprints(model)
    return {name: without_changing_data(before[name], after[name]) for name in before}


def _check_code(stored: Mapping[str, Fingerprint], model: Model) -> None:
    now = _fingerprints(model)
    for name, old in stored.items():
        found = differences(old, now[name]) if name in now else ["that it is a built-in one"]
        if found:
            raise UsageError(
                f"This {name} isn't the one that the policy was trained with. What differs: "
                f"{', '.join(found[:5])}. Restore it, or add use_edits=True or --use-edits."
            )


def _as_json(value: Any) -> Any:
    """Code stands as the text that names it, with the whole path, or else as `<object: Name>`."""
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
    return any(map(is_object, kind.values_in(value)))


def _brief(stored: Any) -> str:
    return ", ".join(code_name(x) for x in kind.values_in(stored) if names_code(x))
