"""Observations, actions and `info`, between a simulator's own form and arrays by row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium import spaces as gym

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.environments.foreign_info import numbers
from purejaxppo.environments.host.simulators import Simulators


def stack(tree: PyTree, values: Sequence[Any]) -> PyTree:
    """One observation from each simulator, as new arrays in their stored dtypes."""
    if isinstance(tree, dict):
        return {key: stack(part, [x[key] for x in values]) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(stack(part, [x[i] for x in values]) for i, part in enumerate(tree))
    return _checked(tree, np.array(values, spaces.dtype_of(tree)))


def as_stored(tree: PyTree, batch: Any) -> PyTree:
    """A vector environment's observations, likewise. It may go on to overwrite its own."""
    if isinstance(tree, dict):
        return {key: as_stored(part, batch[key]) for key, part in tree.items()}
    if isinstance(tree, tuple):
        return tuple(as_stored(part, batch[i]) for i, part in enumerate(tree))
    return _checked(tree, np.array(batch, spaces.dtype_of(tree)))


def in_own_dtypes(tree: PyTree, actions: PyTree) -> PyTree:
    if isinstance(actions, np.ndarray):
        own = np.array(actions, tree.dtype)
        is_wide = isinstance(tree, gym.Box) and own.dtype.itemsize > 4
        return own.clip(tree.low, tree.high) if is_wide else own  # for bounds that float32 lacks
    return jax.tree.map(in_own_dtypes, tree, actions)


def unstack(batch: PyTree) -> Sequence[Any]:
    if isinstance(batch, np.ndarray):
        return batch  # type: ignore[return-value]
    leaves, structure = jax.tree.flatten(batch)
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def flat_numbers(info: Any, prefix: str = "") -> dict[str, Any]:
    """The numbers and arrays in `info`. Tables within tables get names such as `reward/height`."""
    flat: dict[str, Any] = {}
    for name, value in numbers(info).items():
        # Gymnasium's own episode statistics, and a vector environment's flags of presence.
        if name == "episode" or (name.startswith("_") and name[1:] in info):
            continue
        is_table = isinstance(value, Mapping)
        flat |= flat_numbers(value, f"{prefix}{name}/") if is_table else {prefix + name: value}
    return flat


def mask_length(action_space: Any) -> int:
    """A flag for each choice of each discrete element."""
    parts = jax.tree.leaves(spaces.as_tree(action_space, "action_space"))
    return sum(int(spaces.choice_counts(x).sum()) for x in parts if not isinstance(x, gym.Box))


def flat_mask(mask: Any) -> np.ndarray:
    """Gymnasium gives the mask of a `MultiDiscrete` as a tuple, and of a `Dict` as a dict."""
    if isinstance(mask, np.ndarray):
        return mask.ravel() != 0
    return np.concatenate([np.ravel(part) for part in jax.tree.leaves(mask)]) != 0


def shows_mask(obs_space: Any) -> bool:
    return isinstance(obs_space, gym.Dict) and spaces.MASK_KEY in obs_space.spaces


def takes_mask(obs_space: Any, action_space: Any, mask: Any) -> bool:
    """Whether `mask` names the legal actions, and the observation doesn't already."""
    if mask is None or shows_mask(obs_space):
        return False
    return len(flat_mask(mask)) == mask_length(action_space)


def mask_faults(obs_space: Any, action_space: Any, mask: Any) -> list[str]:
    if mask is None or shows_mask(obs_space) or takes_mask(obs_space, action_space, mask):
        return []
    return [
        f"The action mask has {len(flat_mask(mask))} flags, but {action_space} needs shape "
        f"({mask_length(action_space)},): one for each choice of each discrete element, so for a "
        "bit, whether it may be 0 and 1."
    ]


LATE_MASK = f"step's info has an {spaces.MASK_KEY}, but reset's has none. Give it there too."


def with_mask_space(obs_space: Any, action_space: Any) -> gym.Dict:
    parts = obs_space.spaces if isinstance(obs_space, gym.Dict) else {spaces.BARE_KEY: obs_space}
    return gym.Dict({**parts, spaces.MASK_KEY: gym.MultiBinary(mask_length(action_space))})


def with_mask(obs: PyTree, mask: Any) -> PyTree:
    parts = obs if isinstance(obs, Mapping) else {spaces.BARE_KEY: obs}
    return {**parts, spaces.MASK_KEY: np.asarray(mask, np.int8)}


class RandomActions:
    """Legal actions at random, to try a simulator out or to keep a spare one going."""

    def __init__(self, action_space: Any) -> None:
        self._tree = spaces.as_tree(action_space, "action_space")
        self._rng = np.random.default_rng(0)

    def __call__(self, obs: PyTree, count: int) -> PyTree:
        mask = obs.get(spaces.MASK_KEY) if isinstance(obs, dict) else None
        flags = [np.reshape(x, (count, -1)) for x in jax.tree.leaves(mask)]
        allowed, used = np.concatenate(flags, 1) != 0 if flags else None, 0

        def draw(part: Any) -> np.ndarray:
            nonlocal used
            if isinstance(part, gym.Box):
                drawn = self._rng.uniform(*spaces.finite_range(part), (count, *part.shape))
                return drawn.clip(part.low, part.high).astype(part.dtype)
            choices = []
            for n in spaces.choice_counts(part):
                liking = self._rng.random((count, n))
                if allowed is not None:
                    liking += allowed[:, used : used + n]
                choices.append(liking.argmax(1))
                used += n
            drawn = np.stack(choices, 1).reshape(count, *part.shape) + spaces.bounds(part)[0]
            return drawn.astype(part.dtype)

        return jax.tree.map(draw, self._tree)


def _checked(part: Any, batch: np.ndarray) -> np.ndarray:
    if batch.shape[1:] != part.shape:
        raise UsageError(
            f"An observation has shape {batch.shape[1:]}, but its space has {part.shape}: {part}."
        )
    return batch


def play_briefly(
    simulators: Simulators, actions: Callable[[PyTree, int], PyTree], seed: int
) -> None:
    """A few steps, whose number depends on the seed, so that two plays end in different states."""
    obs = simulators.reset([seed + row for row in range(simulators.size)])
    for _ in range(2 + seed):
        stepped = simulators.step(actions(obs, simulators.size), None)
        obs = simulators.restart(stepped.ended)
