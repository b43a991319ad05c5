"""Gymnasium spaces as pytrees, and values checked against them.

A *part* is a space that holds one array, such as a Box. A *tree* is a space whose Dicts and Tuples
have become Python's dicts and tuples, so that `jax.tree.map` can pair each part with its value.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from purejaxppo.config import UsageError

Part = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

# These keys of a Dict observation have a special meaning.
MASK_KEY = "action_mask"  # which actions are legal
CRITIC_KEY = "critic"  # what only the critic sees
BARE_KEY = "observed"  # an observation that was no Dict until an adapter added one of the above
# Many environments write "unbounded" as the largest float or integer.
_LARGEST_REAL_BOUND = 1e8


class Flags(spaces.Box):
    """A Box of floats that its adapter knows to be 0 or 1. A rollout keeps each in one byte."""


class Grid(spaces.Box):
    """A Box that its adapter knows to be [rows, columns, channels], however few the rows."""


def as_tree(space: Any, path: str) -> Any:
    """A space as nested dicts and tuples of parts. `path` names the space in messages."""
    if isinstance(space, spaces.Dict):
        tree = {key: as_tree(part, f"{path}.{key}") for key, part in space.spaces.items()}
        # The key "a.b" would have the same dotted name as the key "b" within the key "a".
        if len(named_parts(tree)) < len(jax.tree.leaves(tree)):
            raise UsageError(f"Two parts of {path} have one dotted name. Rename a key with a dot.")
        return tree
    if isinstance(space, spaces.Tuple):
        return tuple(as_tree(part, f"{path}.{i}") for i, part in enumerate(space.spaces))
    if not isinstance(space, Part):
        raise UsageError(
            f"{path} is {space!r}, which isn't supported. Use Box, Discrete, MultiDiscrete, "
            "MultiBinary, Tuple or Dict from gymnasium.spaces."
        )
    return space


def as_space(tree: Any) -> Any:
    """The inverse of `as_tree`."""
    if isinstance(tree, dict):
        return spaces.Dict({key: as_space(part) for key, part in tree.items()})
    if isinstance(tree, tuple):
        return spaces.Tuple([as_space(part) for part in tree])
    return tree


def named_parts(tree: Any) -> dict[str, Any]:
    """The leaves of any pytree by dotted path, in JAX's order. A lone leaf has the path ""."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): part
        for path, part in jax.tree.leaves_with_path(tree)
    }


def sensed(obs: Any) -> Any:
    """An observation or its space, without the action mask and what only the critic sees."""
    if not isinstance(obs, dict):
        return obs
    return {name: part for name, part in obs.items() if name not in (MASK_KEY, CRITIC_KEY)}


def is_bare(tree: Any) -> bool:
    """Whether an adapter made this observation a Dict only to put the critic's input beside it."""
    return isinstance(tree, dict) and tree.keys() == {BARE_KEY, CRITIC_KEY}


def dtype_of(part: Any) -> np.dtype:
    """The dtype in which a part is stored: its own, at most 32 bits wide."""
    dtype = np.dtype(part.dtype)
    return np.dtype(f"{dtype.kind}4") if dtype.itemsize > 4 else dtype


def is_real(part: Any) -> bool:
    """Whether a part or an array holds floats."""
    return jnp.issubdtype(part.dtype, jnp.floating)


def bounds(part: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value of each element, both included."""
    if isinstance(part, spaces.Box):
        return part.low, part.high
    if isinstance(part, spaces.MultiBinary):
        return np.zeros(part.shape, int), np.ones(part.shape, int)
    counts = part.n if isinstance(part, spaces.Discrete) else part.nvec
    return np.asarray(part.start), np.asarray(part.start + counts - 1)


def choice_counts(part: Any) -> np.ndarray:
    """How many values each element of a discrete part can take, flattened."""
    low, high = bounds(part)
    return (high.astype(int) - low + 1).ravel()


def finite_range(part: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each element's bounds. If they are infinite or equal, it is a range of width 2 instead.

    That range is centred on 0, or on the bound that is nearest to 0.
    """
    low, high = (bound.astype(np.float64) for bound in bounds(part))
    usable = (np.maximum(-low, high) < _LARGEST_REAL_BOUND) & (low < high)
    centre = np.clip(0.0, low, high)
    return np.where(usable, low, centre - 1), np.where(usable, high, centre + 1)


def zeros(tree: Any, leading: tuple[int, ...] = ()) -> Any:
    """A value of zeros for a tree of spaces. Each array has the shape [*leading, *part.shape]."""
    return jax.tree.map(lambda part: jnp.zeros(leading + part.shape, dtype_of(part)), tree)


def conform(tree: Any, value: Any, path: str) -> Any:
    """`value` in the containers and dtypes of its space, or an error naming the wrong leaf."""
    if isinstance(tree, dict):
        if not isinstance(value, Mapping) or set(value) != set(tree):
            found = f"keys {list(value)}" if isinstance(value, Mapping) else _describe(value)
            raise UsageError(f"{path} has {found}, but its space is a Dict of {list(tree)}.")
        return {key: conform(tree[key], value[key], f"{path}.{key}") for key in tree}
    if isinstance(tree, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(tree):
            found = f"{len(value)} entries" if isinstance(value, tuple | list) else _describe(value)
            raise UsageError(f"{path} has {found}, but its space is a Tuple of {len(tree)}.")
        return tuple(conform(part, value[i], f"{path}.{i}") for i, part in enumerate(tree))

    array = as_array(value, path)
    if array.shape != tree.shape:
        raise UsageError(f"{path} has shape {array.shape}, but its space has {tree.shape}: {tree}.")
    if is_real(array) and not is_real(tree):
        raise UsageError(
            f"{path} has dtype {array.dtype}, but its space holds whole numbers: {tree}. "
            "Cast the value, or declare a float Box."
        )
    return array.astype(dtype_of(tree))


def as_array(value: Any, path: str) -> jax.Array:
    """`value` as a JAX array, or an error that names it by `path`."""
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError):
        raise UsageError(
            f"{path} has {_describe(value)}, but must be an array or a number."
        ) from None


def _describe(value: Any) -> str:
    """A few words on what `value` is, for an error message."""
    return "one array" if hasattr(value, "shape") else f"type {type(value).__name__}"
