"""An environment's parameters, changed by dotted name."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from purejaxppo.config import PyTree, settings, unknown_name
from purejaxppo.environments.spaces import named_parts


def with_parts(params: PyTree, changes: Mapping[str, Any]) -> PyTree:
    if not changes:
        return params
    leaves = [changes.get(name, x) for name, x in named_parts(params).items()]
    return jax.tree.unflatten(jax.tree.structure(params), leaves)


def checked_changes(setting: str, defaults: PyTree, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A user's `changes` as arrays that can stand in for those of `defaults`."""
    params, checked = named_parts(defaults), {}
    for name, value in changes.items():
        if name not in params:
            raise unknown_name(f"parameter in {setting}:", name, params)
        old, new = np.asarray(params[name]), np.asarray(settings.as_number(value))
        if new.dtype.kind not in "biuf" or new.shape != old.shape or np.isnan(new).any():
            wanted = f"numbers of shape {old.shape}" if old.shape else "a number"
            raise settings.invalid(f"{setting}.{name}", value, wanted)
        # A default written as a whole number, such as `gravity = 10`, may still become 9.8.
        keeps_type = old.dtype.kind == "f" or np.all(new % 1 == 0)
        checked[name] = new.astype(old.dtype) if keeps_type else new
    return checked
