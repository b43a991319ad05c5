"""A network's *layout*: what each of its inputs and outputs stands for.

Two networks can have weights of the same shapes, and yet other bounds for their actions or another
encoding of their observations. A run records the layout, so that such weights aren't mixed up.
"""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from purejaxppo.environments import spaces
from purejaxppo.networks import Model
from purejaxppo.networks.actions import centre_and_half_width

Layout = dict[str, dict[str, Any]]  # for "obs" and "action", an entry for each part by path


def layout_of(model: Model) -> Layout:
    """The layout of `model`, in JSON's types."""
    obs = {path: _describe_obs(model, path, part) for path, part in model.obs_parts().items()}
    action_parts = spaces.named_parts(model.actions.tree)
    action = {path: _describe_action(part) for path, part in action_parts.items()}
    return {"obs": obs, "action": action}


def differences(old: Layout, new: Layout) -> Iterator[tuple[str, Any, Any]]:
    """The name, the old entry and the new entry of each part that differs.

    Parts are matched by their positions, so a part may be renamed, but not moved.
    """
    for side in old:
        old_entries = old[side].values()
        for old_entry, (path, new_entry) in zip(old_entries, new[side].items(), strict=False):
            if old_entry != new_entry:
                yield f"{side}.{path}".rstrip("."), old_entry, new_entry


def _describe_obs(model: Model, path: str, part: Any) -> str:
    """How the network scales and encodes one part of the observation."""
    encoder = model.plan[path]
    scaling: Any = model.scaling(path)
    if encoder == "one_hot":
        low, high = spaces.bounds(part)
        return f"one_hot from {_numbers_as_text(low)} to {_numbers_as_text(high)}"
    if np.ndim(scaling.divisor) > 0:
        scaling = f"divided by {_numbers_as_text(scaling.divisor)}"
    if not isinstance(encoder, str):
        encoder = "a module"
    return f"{scaling}, {encoder}"


def _describe_action(part: Any) -> dict[str, Any]:
    """One part of the action: a Box's centre and half-width, or else its first and last choices."""
    if isinstance(part, Box):
        centre, half_width = centre_and_half_width(part)
        return {"centre": centre.tolist(), "half_width": half_width.tolist()}
    low, high = spaces.bounds(part)
    return {"first": low.ravel().astype(int).tolist(), "last": high.ravel().astype(int).tolist()}


def _numbers_as_text(numbers: Any) -> str:
    """Up to 8 numbers as text, and more as their count and a checksum."""
    flat = np.ravel(numbers).astype("<f8")
    if len(flat) > 8:
        return f"{len(flat)} numbers (CRC {zlib.crc32(flat.tobytes()):08x})"
    return " ".join(f"{number:.10g}" for number in flat)
