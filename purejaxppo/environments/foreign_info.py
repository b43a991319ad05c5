"""Another library's `info`, as the numbers that are worth logging."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

# Libraries and their wrappers add these entries for a trainer. Ours computes them by itself.
_BOOKKEEPING = frozenset(
    {
        "discount",
        "terminated",
        "truncated",
        "truncation",
        "done",
        "timestep",
        "final_observation",
        "final_obs",
        "terminal_observation",
        "final_info",
        "returned_episode",
        "returned_episode_valid",
        "returned_episode_returns",
        "returned_episode_lengths",
    }
)


def numeric_entries(info: Any) -> dict[str, Any]:
    """The entries of `info` that are arrays or numbers, and the nested dicts that hold some."""
    if not isinstance(info, Mapping):
        return {}
    kept: dict[str, Any] = {}
    for name, value in info.items():
        if name in _BOOKKEEPING:
            continue
        if _is_number(value):
            kept[str(name)] = value
        else:
            nested = numeric_entries(value)
            if nested:
                kept[str(name)] = nested
    return kept


def _is_number(value: Any) -> bool:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return isinstance(value, int | float)
    kinds = np.bool_, np.integer, np.floating
    return any(jax.dtypes.issubdtype(value.dtype, kind) for kind in kinds)
