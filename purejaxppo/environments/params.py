"""An environment's parameters, changed by dotted name."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from purejaxppo.config import PyTree, settings, unknown_name
from purejaxppo.environments.spaces import named_parts


def with_parts(params: PyTree, changes: Mapping[str, Any]) -> PyTree:
    """`params` with some leaves replaced. `changes` names each by its path, as in `pole.mass`."""
    if not changes:
        return params
    leaves = [changes.get(name, leaf) for name, leaf in named_parts(params).items()]
    return jax.tree.unflatten(jax.tree.structure(params), leaves)


def checked_changes(setting: str, defaults: PyTree, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Check a user's changes to the parameters, and convert them to arrays.

    Args:
        setting: The setting that they came from, such as `env_params`, for messages.
        defaults: The environment's default parameters.
        changes: The new values by dotted name. Each must have the shape of its default.
    """
    params = named_parts(defaults)
    checked = {}
    for name, value in changes.items():
        if name not in params:
            raise unknown_name(f"parameter in {setting}:", name, params)
        old = np.asarray(params[name])
        new = np.asarray(settings.as_number(value))
        if not is_numeric(new) or new.shape != old.shape or np.isnan(new).any():
            wanted = f"numbers of shape {old.shape}" if old.shape else "a number"
            raise settings.invalid(f"{setting}.{name}", value, wanted)
        # A default written as a whole number, such as `gravity = 10`, may still become 9.8.
        keeps_type = old.dtype.kind == "f" or np.all(new % 1 == 0)
        checked[name] = new.astype(old.dtype) if keeps_type else new
    return checked


def scale_to_range(uniform: jax.Array, low: float, high: float, is_log: bool) -> jax.Array:
    """Turn uniform draws from [0, 1) into uniform or log-uniform draws from [low, high)."""
    if is_log:
        return low * (high / low) ** uniform
    return low + uniform * (high - low)


def is_numeric(value: Any) -> bool:
    """Whether `value` is a boolean, an integer or a float, or an array of them."""
    return np.asarray(value).dtype.kind in "biuf"
