"""Episodes as a *table*: arrays [steps, ...] by dotted name, with one episode after another.

A file of episodes is such a table in NumPy's `.npz`. See docs/demonstrations.md.
Throughout, `where` names the file or the episode that is being read, for error messages.
"""

import io
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from purejaxppo.config import UsageError, local_path
from purejaxppo.config.writing import write_output

Episode = dict[str, Any]
Table = dict[str, np.ndarray]

_FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "info")
_FIELDS_WITH_PARTS = ("obs", "action", "next_obs", "info")
_ENDINGS = ("terminated", "truncated")


def save_episodes(path: str | os.PathLike[str], episodes: Any) -> Path:
    """Write episodes to a NumPy file, for `clone` and the extension `amp`. It holds no pickle.

    Args:
        path: The file to write, such as `episodes.npz`.
        episodes: A list with a dict of arrays [steps, ...] for each episode, as `Run.episodes`
            gives. Each has `obs`, and may have `action`, `reward`, `next_obs`, `terminated`,
            `truncated` and `info`.

    Returns:
        The file's path.
    """
    file = local_path(path)
    content = io.BytesIO()
    arrays: dict[str, Any] = as_table(episodes)
    np.savez_compressed(content, **arrays)
    write_output(file, content.getvalue())
    return file


def load_episodes(source: Any) -> list[Episode]:
    """Read episodes, and check that their arrays belong together.

    Args:
        source: A file as `save_episodes` writes it, or its arrays as a dict, or a list of episodes.

    Returns:
        A dict of arrays [steps, ...] for each episode. The parts of a Dict or a Tuple come as one
        dict, by their dotted paths.
    """
    table = as_table(source)
    stops = np.flatnonzero(table["terminated"] | table["truncated"]) + 1
    starts = [0, *stops[:-1]]
    episodes = []
    for start, stop in zip(starts, stops, strict=True):
        episode: Episode = {}
        for name, values in table.items():
            field, _, part = name.partition(".")
            if part:
                episode.setdefault(field, {})[part] = values[start:stop]
            else:
                episode[field] = values[start:stop]
        episodes.append(episode)
    return episodes


def as_table(source: Any) -> Table:
    """Turn any source that `load_episodes` takes into a checked table.

    The table always has `terminated` and `truncated`, and one of them is true at its last step.
    """
    if isinstance(source, str | os.PathLike):
        return _from_arrays(_read_npz(local_path(source)), str(source))
    if isinstance(source, Mapping):
        return _from_arrays(source, "the demonstrations")
    if not isinstance(source, Sequence) or len(source) == 0:
        raise UsageError(
            "Demonstrations must be a .npz file, or a list of at least one episode, but these are "
            f"{repr(source)[:60]}."
        )
    tables = []
    for number, episode in enumerate(source):
        tables.append(_from_episode(episode, f"episode {number}"))
        _check_alike(tables[0], tables[-1], number)
    joined = {}
    for name in tables[0]:
        joined[name] = np.concatenate([table[name] for table in tables])
    return joined


def _read_npz(path: Path) -> Table:
    arrays = {}
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
            for name in stored:
                arrays[name] = _read_array(stored, name, path)
    except OSError as error:
        raise UsageError(f"Can't read the demonstrations in {path}: {error.strerror}.") from None
    except (BadZipFile, EOFError, zlib.error) as error:
        raise UsageError(
            f"{path} is damaged, or is no .npz file. Write it with pj.save_episodes or np.savez."
        ) from error
    return arrays


def _read_array(stored: Any, name: str, path: Path) -> np.ndarray:
    try:
        return stored[name]
    except ValueError as error:
        raise UsageError(
            f"{name} in {path} is damaged, or is a pickle of Python objects, which is never read. "
            "For dicts, or for episodes of unequal lengths, write the file with pj.save_episodes."
        ) from error


def _from_arrays(arrays: Mapping[str, Any], where: str) -> Table:
    """The table of a dict that holds many episodes. `where` names the dict in messages."""
    table = _checked_table(arrays, where)
    if "terminated" not in table and "truncated" not in table:
        raise UsageError(
            f"Nothing in {where} says where episodes end. Add terminated or truncated, with a flag "
            "for each step. Or give a list with a dict for each episode, as pj.save_episodes takes."
        )
    return _with_endings(table, where)


def _from_episode(episode: Any, where: str) -> Table:
    """The table of a dict that holds one episode, which may end only at its last step."""
    if not isinstance(episode, Mapping):
        kind = type(episode).__name__
        raise UsageError(f"{where} must be a dict of arrays, such as obs and action, not a {kind}.")
    table = _with_endings(_checked_table(episode, where), where)
    for name in _ENDINGS:
        if table[name][:-1].any():
            raise UsageError(
                f"{name} in {where} is true at step {table[name].argmax()}, before its last. For "
                "episodes that follow each other in one dict, give that dict without a list."
            )
    return table


def _checked_table(arrays: Mapping[str, Any], where: str) -> Table:
    """Check that all arrays hold numbers, have known names and are equally long."""
    table = {}
    for name, values in _flattened_by_dotted_name(arrays).items():
        field, _, part = name.partition(".")
        allowed_fields = _FIELDS_WITH_PARTS if part else _FIELDS
        if field not in allowed_fields:
            raise UsageError(
                f"{name} in {where} is none of {', '.join(_FIELDS)}. Rename it, or leave it out. "
                "A part of a Dict is named as obs.PART is, and an array of your own as info.NAME."
            )
        table[name] = _as_array(values, f"{name} in {where}")

    observed = [name for name in table if name.partition(".")[0] == "obs"]
    if len(observed) == 0:
        raise UsageError(f"obs is missing from {where}.")
    steps = len(table[observed[0]])
    for name, values in table.items():
        if len(values) != steps:
            fix = "Each array needs a row for each step."
            if len(values) == steps - 1:
                fix = "If obs has the final one too, give obs[:-1] as obs, and obs[1:] as next_obs."
            raise UsageError(
                f"{name} in {where} has {len(values)} steps, but {observed[0]} has {steps}. {fix}"
            )
    return table


def _flattened_by_dotted_name(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """Flatten nested dicts and tuples to dotted names. A list holds steps, so it stays whole."""
    by_path = {}
    for name, value in tree.items():
        if isinstance(value, tuple):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            for path, part in _flattened_by_dotted_name(value).items():
                by_path[f"{name}.{path}"] = part
        else:
            by_path[str(name)] = value
    return by_path


def _as_array(values: Any, label: str) -> np.ndarray:
    """`values` as an array of numbers [steps, ...]. `label` names it in error messages."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise UsageError(f"{label} has steps of unequal shapes.") from None
    if array.dtype.kind not in "biuf":  # booleans, signed and unsigned integers, and floats
        raise UsageError(
            f"{label} has dtype {array.dtype}, but must hold numbers. For a Dict, give one dict "
            "with an array [steps, ...] for each part."
        )
    if array.ndim == 0 or len(array) == 0:
        raise UsageError(f"{label} has shape {array.shape}, but needs a row for each step.")
    return array


def _with_endings(table: Table, where: str) -> Table:
    """The table with `terminated` and `truncated` as one boolean for each step.

    If the last step isn't terminated, it is marked as truncated.
    """
    table = dict(table)
    any_array = next(iter(table.values()))
    steps = len(any_array)
    for name in _ENDINGS:
        flags = table.get(name, np.zeros(steps))
        if flags.size != steps:
            raise UsageError(
                f"{name} in {where} has shape {flags.shape}, but needs one flag for each step. "
                "Lay episodes or environments end to end, along the first axis."
            )
        if not np.isin(flags, (0, 1)).all():
            raise UsageError(f"{name} in {where} must be true or false at each step, or 1 or 0.")
        table[name] = flags.reshape(steps).astype(bool)
    if not table["terminated"][-1]:
        table["truncated"][-1] = True
    return table


def _check_alike(first: Table, other: Table, number: int) -> None:
    """Check that episode `number` has the same arrays as the first, with steps of one shape."""
    for name in sorted(first.keys() | other.keys()):
        if name not in first or name not in other:
            raise UsageError(f"{name} is in only one of the episodes 0 and {number}.")
        if first[name].shape[1:] != other[name].shape[1:]:
            raise UsageError(
                f"A step of {name} has shape {first[name].shape[1:]} in episode 0, but "
                f"{other[name].shape[1:]} in episode {number}."
            )
