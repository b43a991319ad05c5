"""Demonstrations, checked against a policy's spaces."""

from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import PyTree, UsageError
from purejaxppo.core.episode_files import Table, as_table
from purejaxppo.environments import spaces

_ANY_NUMBER = Box(-np.inf, np.inf, ())
_ROUNDING = 1e-4  # by which an action may pass its bounds, as a share of their distance


class Demonstrations(NamedTuple):
    """Steps of episodes, one episode after another. Every leaf is a NumPy array [steps, ...].

    Attributes:
        obs: In the containers and dtypes of its space. A part that may be left out is None then.
        action: Likewise, or None if it wasn't asked for.
        reward: None if the data has none.
        next_obs: What the actor sees of it. Where the data has none, it is the next step's `obs`.
        has_next_obs: False at an episode's last step, if the data has no `next_obs`.
        terminated: The task ended with this step.
        truncated: The episode was stopped after this step.
    """

    obs: PyTree
    action: PyTree
    reward: Any
    next_obs: PyTree
    has_next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def read_demonstrations(
    source: Any, observation_space: Any, action_space: Any = None
) -> Demonstrations:
    """Episodes as steps of these spaces, or an error that names the part that doesn't fit.

    Args:
        source: A file or a list of episodes, as `pj.load_episodes` takes.
        observation_space: One agent's, before any `history`. The data may lack its `critic` part.
        action_space: Without it, actions aren't read, and the data may lack the `action_mask`.
    """
    table = as_table(source)
    obs_space = spaces.as_tree(observation_space, "obs")
    unsensed = [spaces.CRITIC_KEY, spaces.MASK_KEY]
    optional = unsensed if action_space is None else [spaces.CRITIC_KEY]
    obs = _observations(table, "obs", obs_space, optional)
    terminated, truncated = table["terminated"], table["truncated"]

    if _names_under(table, "next_obs"):
        next_obs = spaces.sensed(_observations(table, "next_obs", obs_space, unsensed))
        has_next_obs = np.ones_like(terminated)
    else:
        next_obs = jax.tree.map(lambda x: np.roll(x, -1, axis=0), spaces.sensed(obs))
        has_next_obs = ~(terminated | truncated)

    action = reward = None
    if action_space is not None:
        action = _field(table, "action", spaces.as_tree(action_space, "action"))
    if "reward" in table:
        reward = _field(table, "reward", _ANY_NUMBER)
    return Demonstrations(obs, action, reward, next_obs, has_next_obs, terminated, truncated)


def _names_under(table: Table, path: str) -> list[str]:
    return [name for name in table if f"{name}.".startswith(f"{path}.")]


def _observations(table: Table, field: str, space: PyTree, optional: list[str]) -> PyTree:
    if not isinstance(space, dict):
        return _field(table, field, space)
    space, table = dict(space), dict(table)
    for part in optional:
        if part in space and not _names_under(table, f"{field}.{part}"):
            space[part] = None
    # An adapter has put such an observation into a Dict. The simulator itself gives one array.
    if field in table and spaces.sensed(space).keys() == {spaces.BARE_KEY}:
        table[f"{field}.{spaces.BARE_KEY}"] = table.pop(field)
    return _field(table, field, space)


def _field(table: Table, field: str, space: PyTree) -> PyTree:
    parts, given = spaces.named_parts({field: space}), _names_under(table, field)
    for name in parts:
        if name not in given:
            found = f"They have {', '.join(given)}." if given else ""
            raise UsageError(f"{name} is missing from the demonstrations. {found}".strip())
    for name in given:
        if name not in parts:
            raise UsageError(
                f"The demonstrations have {name}, but the space has only {', '.join(parts)}."
            )
    arrays = [_part(table[name], part, name) for name, part in parts.items()]
    return jax.tree.unflatten(jax.tree.structure(space), arrays)


def _part(values: np.ndarray, part: Any, name: str) -> np.ndarray:
    label, steps = f"{name} in the demonstrations", len(values)
    if {values.shape[1:], part.shape} == {(), (1,)}:  # one number, with or without an axis
        values = values.reshape(steps, *part.shape)
    if values.shape[1:] != part.shape:
        raise UsageError(
            f"{label} has shape {values.shape}, but its space needs {(steps, *part.shape)}."
        )

    def refuse(is_wrong: np.ndarray, reason: str) -> None:
        if is_wrong.any():
            place = tuple(np.argwhere(is_wrong)[0])
            raise UsageError(f"{label} is {values[place]} at step {place[0]:,}, {reason}")

    is_float = values.dtype.kind == "f"
    if is_float:
        refuse(~(np.abs(values) <= np.finfo(np.float32).max), "but must be finite as a float32.")
    if is_float and not spaces.is_real(part):
        refuse(values != np.round(values), f"but its space holds whole numbers: {part}.")

    # Noise may take a real observation beyond its bounds. For all else, they show a wrong scale.
    is_real = is_float and spaces.is_real(part)
    if name.partition(".")[0] == "action" or not is_real:
        low, high = spaces.bounds(part)
        finite_low, finite_high = spaces.finite_range(part)
        margin = _ROUNDING * (finite_high - finite_low) if is_real else 0
        is_outside = (values < low - margin) | (values > high + margin)
        refuse(is_outside, f"outside its space, {part}. Rescale it, or clip it.")
    return values.astype(spaces.dtype_of(part))
