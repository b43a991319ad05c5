"""Converting observations, actions and `info` between a simulator's form and arrays by row.

A *row* is one simulator. A `tree` is a space as nested dicts and tuples, whose leaves (*parts*) are
spaces of one array. Its *stored* dtypes are its own, narrowed to at most 32 bits. An action *mask*
has one flag for each choice, which says whether that choice is legal.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium import spaces as gym

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.environments.foreign_info import numeric_entries
from purejaxppo.environments.host.simulators import Simulators


def stack(tree: PyTree, values: Sequence[Any]) -> PyTree:
    """One observation from each simulator, as new arrays in their stored dtypes."""
    if isinstance(tree, dict):
        return {key: stack(part, _entries(values, key)) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(stack(part, _entries(values, i)) for i, part in enumerate(tree))
    return _with_checked_shape(tree, np.array(values, spaces.dtype_of(tree)))


def as_stored(tree: PyTree, batch: Any) -> PyTree:
    """A copy of a vector environment's observations, which it may overwrite, in stored dtypes."""
    if isinstance(tree, dict):
        return {key: as_stored(part, batch[key]) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(as_stored(part, batch[i]) for i, part in enumerate(tree))
    return _with_checked_shape(tree, np.array(batch, spaces.dtype_of(tree)))


def in_simulators_dtypes(tree: PyTree, actions: PyTree) -> PyTree:
    """A copy of `actions` in the dtypes of their space, which may be wider than JAX's."""
    if not isinstance(actions, np.ndarray):
        return jax.tree.map(in_simulators_dtypes, tree, actions)
    converted = np.array(actions, tree.dtype)
    if isinstance(tree, gym.Box) and converted.dtype.itemsize > 4:
        # An action at a bound was rounded to float32, and so may lie just beyond that bound.
        return converted.clip(tree.low, tree.high)
    return converted


def unstack(batch: PyTree) -> Sequence[Any]:
    """One value for each row of `batch`."""
    if isinstance(batch, np.ndarray):
        return batch  # type: ignore[return-value]
    leaves, structure = jax.tree.flatten(batch)
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def flat_numbers(info: Any, prefix: str = "") -> dict[str, Any]:
    """The numbers and arrays in `info`. A nested entry gets a name such as `reward/height`."""
    flat: dict[str, Any] = {}
    for name, value in numeric_entries(info).items():
        # "episode" has Gymnasium's own statistics, and "_NAME" says which rows have NAME.
        if name == "episode" or (name.startswith("_") and name[1:] in info):
            continue
        if isinstance(value, Mapping):
            flat |= flat_numbers(value, f"{prefix}{name}/")
        else:
            flat[prefix + name] = value
    return flat


def mask_length(action_space: Any) -> int:
    """The number of flags in an action mask: one for each choice of each discrete element."""
    length = 0
    for part in jax.tree.leaves(spaces.as_tree(action_space, "action_space")):
        if not isinstance(part, gym.Box):
            length += int(spaces.choice_counts(part).sum())
    return length


def flat_mask(mask: Any) -> np.ndarray:
    """A mask as one vector of booleans. Gymnasium may give it as a tuple or a dict of arrays."""
    if isinstance(mask, np.ndarray):
        return mask.ravel() != 0
    return np.concatenate([np.ravel(part) for part in jax.tree.leaves(mask)]) != 0


def has_mask(obs_space: Any) -> bool:
    """Whether the observation already has an action mask."""
    return isinstance(obs_space, gym.Dict) and spaces.MASK_KEY in obs_space.spaces


def should_add_mask(obs_space: Any, action_space: Any, mask: Any) -> bool:
    """Whether `mask` fits the actions, and the observation doesn't have a mask yet."""
    if mask is None or has_mask(obs_space):
        return False
    return len(flat_mask(mask)) == mask_length(action_space)


def mask_faults(obs_space: Any, action_space: Any, mask: Any) -> list[str]:
    """A message if `mask` is needed but doesn't fit the actions, and otherwise none."""
    if mask is None or has_mask(obs_space) or should_add_mask(obs_space, action_space, mask):
        return []
    return [
        f"The action mask has {len(flat_mask(mask))} flags, but {action_space} needs shape "
        f"({mask_length(action_space)},): one for each choice of each discrete element, so for a "
        "bit, whether it may be 0 and 1."
    ]


MASK_MISSING_FROM_RESET = (
    f"step's info has an {spaces.MASK_KEY}, but reset's has none. Give it there too."
)


def with_mask_space(obs_space: Any, action_space: Any) -> gym.Dict:
    """The space of the observations that `with_mask` gives."""
    parts = obs_space.spaces if isinstance(obs_space, gym.Dict) else {spaces.BARE_KEY: obs_space}
    return gym.Dict({**parts, spaces.MASK_KEY: gym.MultiBinary(mask_length(action_space))})


def with_mask(obs: PyTree, mask: Any) -> PyTree:
    """`obs` as a dict that also has the action mask."""
    parts = obs if isinstance(obs, Mapping) else {spaces.BARE_KEY: obs}
    return {**parts, spaces.MASK_KEY: np.asarray(mask, np.int8)}


class RandomActions:
    """Legal actions at random, to try a simulator out or to keep a spare one going."""

    def __init__(self, action_space: Any) -> None:
        self._tree = spaces.as_tree(action_space, "action_space")
        self._rng = np.random.default_rng(0)

    def __call__(self, obs: PyTree, count: int) -> PyTree:
        """Actions [count, ...] for the observations [count, ...], whose mask they obey."""
        is_legal = _legal_choices(obs, count)
        flags_used = 0

        def draw(part: Any) -> np.ndarray:
            nonlocal flags_used
            if isinstance(part, gym.Box):
                low, high = spaces.finite_range(part)
                drawn = self._rng.uniform(low, high, (count, *part.shape))
                return drawn.clip(part.low, part.high).astype(part.dtype)
            choices = []
            for options in spaces.choice_counts(part):
                # The scores lie in [0, 1), so with 1 added, every legal choice beats the others.
                scores = self._rng.random((count, options))
                if is_legal is not None:
                    scores += is_legal[:, flags_used : flags_used + options]
                choices.append(scores.argmax(1))
                flags_used += options
            first_choice, _ = spaces.bounds(part)
            drawn = np.stack(choices, 1).reshape(count, *part.shape) + first_choice
            return drawn.astype(part.dtype)

        return jax.tree.map(draw, self._tree)


def _legal_choices(obs: PyTree, count: int) -> np.ndarray | None:
    """The observations' masks as booleans [count, flags], or None if they have none."""
    mask = obs.get(spaces.MASK_KEY) if isinstance(obs, dict) else None
    parts = [np.reshape(part, (count, -1)) for part in jax.tree.leaves(mask)]
    if not parts:
        return None
    return np.concatenate(parts, axis=1) != 0


def _entries(values: Sequence[Any], key: Any) -> list[Any]:
    return [value[key] for value in values]


def _with_checked_shape(part: Any, batch: np.ndarray) -> np.ndarray:
    if batch.shape[1:] != part.shape:
        raise UsageError(
            f"An observation has shape {batch.shape[1:]}, but its space has {part.shape}: {part}."
        )
    return batch


def play_briefly(
    simulators: Simulators, actions: Callable[[PyTree, int], PyTree], seed: int
) -> None:
    """Play a few steps. Their number depends on the seed, so that even step counters differ."""
    obs = simulators.reset([seed + row for row in range(simulators.size)])
    for _ in range(2 + seed):
        stepped = simulators.step(actions(obs, simulators.size), None)
        obs = simulators.restart(stepped.ended)
