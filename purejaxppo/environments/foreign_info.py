"""Another library's `info`, as the numbers that are worth logging."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

# What libraries and their wrappers pass to a trainer, and ours works out by itself.
_BOOKKEEPING = frozenset(
    {
        *("discount", "terminated", "truncated", "truncation", "done", "timestep"),
        *("final_observation", "final_obs", "terminal_observation", "final_info"),
        *("returned_episode", "returned_episode_valid"),
        *("returned_episode_returns", "returned_episode_lengths"),
    }
)


def numbers(info: Any) -> dict[str, Any]:
    """The entries that are arrays or numbers, and the tables that hold some."""
    kept: dict[str, Any] = {}
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if name in _BOOKKEEPING:
            continue
        if _is_number(value):
            kept[str(name)] = value
        elif table := numbers(value):
            kept[str(name)] = table
    return kept


def _is_number(value: Any) -> bool:
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        return isinstance(value, int | float)
    kinds = np.bool_, np.integer, np.floating
    return any(jax.dtypes.issubdtype(value.dtype, kind) for kind in kinds)
