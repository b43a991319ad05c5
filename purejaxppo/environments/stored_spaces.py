"""A tree of spaces as JSON, and back.

A tree is a Gymnasium space whose Dicts and Tuples have become Python's dicts and tuples.
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from purejaxppo.config import PyTree
from purejaxppo.environments.spaces import Flags, Grid

_BOXES = {"Flags": Flags, "Grid": Grid, "Box": Box}  # a subclass comes before its base


def space_to_json(tree: PyTree) -> Any:
    """A tree of spaces, or None, as dicts and lists that `json` can write."""
    if tree is None:
        return None
    if isinstance(tree, dict):
        # A list of pairs keeps the order of the keys.
        return {"type": "Dict", "parts": [[key, space_to_json(part)] for key, part in tree.items()]}
    if isinstance(tree, tuple):
        return {"type": "Tuple", "parts": [space_to_json(part) for part in tree]}
    if isinstance(tree, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(tree.n).tolist()}
    dtype = str(tree.dtype)
    start = np.asarray(getattr(tree, "start", 0)).tolist()
    if isinstance(tree, Discrete):
        return {"type": "Discrete", "n": int(tree.n), "start": start, "dtype": dtype}
    if isinstance(tree, MultiDiscrete):
        return {"type": "MultiDiscrete", "n": tree.nvec.tolist(), "start": start, "dtype": dtype}
    return {
        "type": next(name for name, kind in _BOXES.items() if isinstance(tree, kind)),
        "shape": list(tree.shape),
        "dtype": dtype,
        "low": _bound_to_json(tree.low),
        "high": _bound_to_json(tree.high),
    }


def space_from_json(stored: Any) -> PyTree:
    """The inverse of `space_to_json`."""
    if stored is None:
        return None
    match stored["type"]:
        case "Dict":
            return {key: space_from_json(part) for key, part in stored["parts"]}
        case "Tuple":
            return tuple(space_from_json(part) for part in stored["parts"])
        case "MultiBinary":
            return MultiBinary(stored["n"])
        case "Discrete":
            discrete: Any = Discrete(stored["n"], start=stored["start"])
            discrete.dtype = np.dtype(stored["dtype"])  # older versions take no such argument
            return discrete
        case "MultiDiscrete":
            return MultiDiscrete(stored["n"], stored["dtype"], start=stored["start"])
    shape = tuple(stored["shape"])
    dtype = np.dtype(stored["dtype"])
    low = np.full(shape, np.array(stored["low"], dtype))
    high = np.full(shape, np.array(stored["high"], dtype))
    box_class = _BOXES[stored["type"]]
    return box_class(low, high, shape, dtype.type)


def _bound_to_json(bound: np.ndarray) -> Any:
    """A Box's lower or upper bound for JSON. If all elements are equal, it is a single value.

    Floats are written as text, since JSON has no infinity.
    """
    values = np.unique(bound)
    kept = values[0] if len(values) == 1 else bound
    if bound.dtype.kind == "f":
        kept = kept.astype(str)
    return kept.tolist()
