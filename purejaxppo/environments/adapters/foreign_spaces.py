"""The spaces of gymnax, JaxMARL and their forks, as Gymnasium's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purejaxppo.config import PyTree, UsageError


def convert(space: Any, example: PyTree = None) -> spaces.Space:
    """Where a Box claims whole numbers but `example` holds floats, the floats are right."""
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, dict):
            examples = example if isinstance(example, dict) else {}
            return spaces.Dict({k: convert(s, examples.get(k)) for k, s in space.spaces.items()})
        return spaces.Tuple([convert(part) for part in space.spaces])
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    if not hasattr(space, "low"):
        raise UsageError(f"The space {space!r} has no counterpart in gymnasium.spaces.")

    emits_floats = jnp.issubdtype(getattr(example, "dtype", int), jnp.floating)
    dtype = np.dtype(np.float32 if emits_floats else space.dtype)
    shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
    low, high = (np.broadcast_to(np.asarray(b), shape) for b in (space.low, space.high))
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        dtype = np.dtype(np.float32)
    return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype.type)


def unbounded_like(example: jax.ShapeDtypeStruct | dict[str, Any]) -> spaces.Space:
    if isinstance(example, dict):
        return spaces.Dict({key: unbounded_like(part) for key, part in example.items()})
    return spaces.Box(-np.inf, np.inf, example.shape, np.float32)
