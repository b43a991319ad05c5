"""What a network's inputs and outputs stand for. Its weights mean something only with that.

A run records it, so that other bounds or another encoding can't pass for the same by their shapes.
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
    obs = {path: _read_as(model, path, part) for path, part in model.obs_parts().items()}
    actions = spaces.named_parts(model.actions.tree)
    return {"obs": obs, "action": {path: _acts_as(part) for path, part in actions.items()}}


def differences(old: Layout, new: Layout) -> Iterator[tuple[str, Any, Any]]:
    """Each part's name, and what it was and is. A part may be renamed, but not moved."""
    for side in old:
        for was, (path, now) in zip(old[side].values(), new[side].items(), strict=False):
            if was != now:
                yield f"{side}.{path}".rstrip("."), was, now


def _read_as(model: Model, path: str, part: Any) -> str:
    encoder, scaling = model.plan[path], model.scaling(path)
    if encoder == "one_hot":
        return f"one_hot from {_brief(spaces.bounds(part)[0])} to {_brief(spaces.bounds(part)[1])}"
    how = f"divided by {_brief(scaling.divisor)}" if np.ndim(scaling.divisor) else scaling
    return f"{how}, {encoder if isinstance(encoder, str) else 'a module'}"


def _acts_as(part: Any) -> dict[str, Any]:
    if isinstance(part, Box):
        centre, half_width = centre_and_half_width(part)
        return {"centre": centre.tolist(), "half_width": half_width.tolist()}
    low, high = spaces.bounds(part)
    return {"first": low.ravel().astype(int).tolist(), "last": high.ravel().astype(int).tolist()}


def _brief(numbers: Any) -> str:
    flat = np.ravel(numbers).astype("<f8")
    if len(flat) > 8:
        return f"{len(flat)} numbers (CRC {zlib.crc32(flat.tobytes()):08x})"
    return " ".join(f"{x:.10g}" for x in flat)
