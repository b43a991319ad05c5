"""The spaces of gymnax, JaxMARL and their forks, as Gymnasium's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purejaxppo.config import PyTree, UsageError


def as_gymnasium_space(space: Any, example: PyTree = None) -> spaces.Space:
    """The Gymnasium space for another library's `space`, which is recognised by its attributes.

    `example` is a value of that space. Some Boxes declare whole numbers though their values are
    floats, and then the example's dtype is used.
    """
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "spaces"):
        if isinstance(space.spaces, dict):
            examples = example if isinstance(example, dict) else {}
            parts = {
                key: as_gymnasium_space(part, examples.get(key))
                for key, part in space.spaces.items()
            }
            return spaces.Dict(parts)
        return spaces.Tuple([as_gymnasium_space(part) for part in space.spaces])
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "num_categories"):
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    if not hasattr(space, "low"):
        raise UsageError(f"The space {space!r} has no counterpart in gymnasium.spaces.")

    emits_floats = jnp.issubdtype(getattr(example, "dtype", int), jnp.floating)
    dtype = np.dtype(np.float32 if emits_floats else space.dtype)
    shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
    low = np.broadcast_to(np.asarray(space.low), shape)
    high = np.broadcast_to(np.asarray(space.high), shape)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        dtype = np.dtype(np.float32)
    return spaces.Box(low.astype(dtype), high.astype(dtype), shape, dtype.type)


def unbounded_like(example: jax.ShapeDtypeStruct | dict[str, Any]) -> spaces.Space:
    """A Box of floats without bounds in the shape of `example`, or a Dict of such Boxes."""
    if isinstance(example, dict):
        return spaces.Dict({key: unbounded_like(part) for key, part in example.items()})
    return spaces.Box(-np.inf, np.inf, example.shape, np.float32)
