"""Demonstrations, checked against a policy's spaces.

A *table* is a dict of arrays [steps, ...] by dotted name, such as `obs.position`. A *field* is the
first word of such a name, and a *part* is one array of a field.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import PyTree, UsageError
from purejaxppo.core.episode_files import Table, as_table
from purejaxppo.environments import spaces

_ANY_NUMBER = Box(-np.inf, np.inf, ())
# Rounding may take an action beyond its bounds by this share of the distance between them.
_BOUNDS_TOLERANCE = 1e-4


class Demonstrations(NamedTuple):
    """Steps of episodes, one episode after another. Every leaf is a NumPy array [steps, ...].

    Attributes:
        obs: The observations, in the containers and dtypes of their space. An optional part
            that the data lacks, such as `critic`, is None.
        action: The actions, in those of their space, or None if no action space was given.
        reward: The rewards, or None if the data has none.
        next_obs: The actor's parts of the observation that each step led to. If the data has no
            `next_obs`, it is the next step's `obs`.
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
    """Read episodes and check them against the spaces. An error names the part that doesn't fit.

    Args:
        source: A file or a list of episodes, as `pj.load_episodes` takes.
        observation_space: One agent's, before any `history`. The data may lack its `critic` part.
        action_space: Without it, actions aren't read, and the data may lack the `action_mask`.
    """
    table = as_table(source)
    obs_space = spaces.as_tree(observation_space, "obs")
    critic_and_mask = [spaces.CRITIC_KEY, spaces.MASK_KEY]
    optional = critic_and_mask if action_space is None else [spaces.CRITIC_KEY]
    obs = _read_observations(table, "obs", obs_space, optional)
    terminated = table["terminated"]
    truncated = table["truncated"]

    if _names_under(table, "next_obs"):
        # `sensed` keeps the actor's parts: it drops the action mask and the critic's part.
        next_obs = spaces.sensed(_read_observations(table, "next_obs", obs_space, critic_and_mask))
        has_next_obs = np.ones_like(terminated)
    else:
        next_obs = jax.tree.map(lambda x: np.roll(x, -1, axis=0), spaces.sensed(obs))
        has_next_obs = ~(terminated | truncated)

    action = None
    if action_space is not None:
        action = _read_field(table, "action", spaces.as_tree(action_space, "action"))
    reward = None
    if "reward" in table:
        reward = _read_field(table, "reward", _ANY_NUMBER)
    return Demonstrations(obs, action, reward, next_obs, has_next_obs, terminated, truncated)


def _names_under(table: Table, path: str) -> list[str]:
    """The table's names that are `path` itself or one of its parts, such as `obs.position`."""
    return [name for name in table if name == path or name.startswith(f"{path}.")]


def _read_observations(table: Table, field: str, space: PyTree, optional: list[str]) -> PyTree:
    """Read `obs` or `next_obs`, with None for each `optional` part that the table lacks."""
    if not isinstance(space, dict):
        return _read_field(table, field, space)
    space = dict(space)
    table = dict(table)
    for part in optional:
        if part in space and not _names_under(table, f"{field}.{part}"):
            space[part] = None
    # An adapter may put a simulator's single array into a Dict, beside a mask or a critic's part.
    # Data that was recorded from the simulator itself has just the array.
    if field in table and spaces.sensed(space).keys() == {spaces.BARE_KEY}:
        table[f"{field}.{spaces.BARE_KEY}"] = table.pop(field)
    return _read_field(table, field, space)


def _read_field(table: Table, field: str, space: PyTree) -> PyTree:
    """Read all the parts of one field, such as `action`, into the containers of its space."""
    parts = spaces.named_parts({field: space})
    stored_names = _names_under(table, field)
    for name in parts:
        if name not in stored_names:
            message = f"{name} is missing from the demonstrations."
            if stored_names:
                message += f" They have {', '.join(stored_names)}."
            raise UsageError(message)
    for name in stored_names:
        if name not in parts:
            raise UsageError(
                f"The demonstrations have {name}, but the space has only {', '.join(parts)}."
            )
    arrays = [_checked_part(table[name], part, name) for name, part in parts.items()]
    return jax.tree.unflatten(jax.tree.structure(space), arrays)


def _checked_part(values: np.ndarray, part: Any, name: str) -> np.ndarray:
    """Check one array [steps, ...] against its space `part`, and give it that space's dtype."""
    label = f"{name} in the demonstrations"
    steps = len(values)
    shapes_of_one_number = [(), (1,)]
    if values.shape[1:] in shapes_of_one_number and part.shape in shapes_of_one_number:
        values = values.reshape(steps, *part.shape)
    if values.shape[1:] != part.shape:
        raise UsageError(
            f"{label} has shape {values.shape}, but its space needs {(steps, *part.shape)}."
        )

    def refuse_where(is_wrong: np.ndarray, reason: str) -> None:
        if is_wrong.any():
            place = tuple(np.argwhere(is_wrong)[0])
            raise UsageError(f"{label} is {values[place]} at step {place[0]:,}, {reason}")

    is_float = values.dtype.kind == "f"
    if is_float:
        fits_float32 = np.abs(values) <= np.finfo(np.float32).max  # false for a NaN too
        refuse_where(~fits_float32, "but must be finite as a float32.")
    if is_float and not spaces.is_real(part):
        refuse_where(values != np.round(values), f"but its space holds whole numbers: {part}.")

    # Noise may take a real-valued observation beyond its bounds, so those aren't checked. An action
    # or a whole number beyond its bounds shows that the data has another scale.
    is_real = is_float and spaces.is_real(part)
    is_action = name.partition(".")[0] == "action"
    if is_action or not is_real:
        low, high = spaces.bounds(part)
        finite_low, finite_high = spaces.finite_range(part)
        margin = _BOUNDS_TOLERANCE * (finite_high - finite_low) if is_real else 0
        is_outside = (values < low - margin) | (values > high + margin)
        refuse_where(is_outside, f"outside its space, {part}. Rescale it, or clip it.")
    return values.astype(spaces.dtype_of(part))
