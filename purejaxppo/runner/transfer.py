"""Pytrees on the devices as named host arrays [members, ...], and back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from purejaxppo.config import PyTree
from purejaxppo.core.state import TrainState
from purejaxppo.environments import spaces
from purejaxppo.kernels.keys import is_key, without_key_type
from purejaxppo.runner import pieces, processes
from purejaxppo.runs.checkpoints import Arrays, StateArrays
from purejaxppo.runs.large_arrays import LargeArray, as_large
from purejaxppo.trainer.policy import POLICY_PARTS

_LARGE_BYTES = 2**17  # for each member


def fetch(tree: PyTree, members: int) -> Arrays:
    """Without the slots that pad the members, and without empty arrays."""
    return {
        name: processes.gather(without_key_type(x))[:members]
        for name, x in spaces.named_parts(tree).items()
        if x.size
    }


def fetch_state(state: TrainState, members: int) -> StateArrays:
    """As `fetch`, but large arrays stay on the devices, and must be read before it trains on."""
    large, arrays = large_parts(state), dict[str, Any]()
    for name, x in spaces.named_parts(state).items():
        if name not in large:
            arrays |= fetch({name: x}, members)
        elif x.is_fully_addressable:
            arrays[name] = pieces.reader(x, members)
        else:  # every process must take part, though only the first will read the pieces
            arrays[name] = as_large(processes.gather(x)[:members])
    return arrays


def large_parts(state: TrainState) -> set[str]:
    """The names of the large arrays that algorithms, extensions and self-play fill over time."""
    kept = learner_parts(state.learners, ("algorithm", "extensions"))
    names = set()
    for name, x in spaces.named_parts(kept | {"past_selves": state.past_selves}).items():
        is_plain = not is_key(x) and (x.dtype.kind in "biuf" or x.dtype.name == "bfloat16")
        if is_plain and math.prod(x.shape[1:]) * x.dtype.itemsize > _LARGE_BYTES:
            names.add(name)
    return names


def place(arrays: Mapping[str, Any], abstract_state: PyTree) -> PyTree:
    """The pytree that `abstract_state` describes. Copies of the last member fill spare slots."""
    leaves = []
    for name, like in spaces.named_parts(abstract_state).items():
        leaves.append(_place_array(arrays[name] if like.size else None, like))
    return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves)


def overwritten(array: jax.Array, values: Any, rows: Sequence[int], members: int) -> jax.Array:
    """`array` with `values` in these `rows` of its `members`. It can't be used again."""
    if isinstance(values, LargeArray):
        return _write_pieces(array, values, rows, members)
    on_host = processes.gather(without_key_type(array))[:members]
    on_host[list(rows)] = values
    like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    return _place_array(on_host, like)


def _place_array(found: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    if isinstance(found, LargeArray):
        return _write_pieces(pieces.zeros(like), found, range(len(found)), len(found))
    plain = jax.eval_shape(without_key_type, like) if is_key(like) else like
    if found is None:
        found = np.zeros(plain.shape)
    rows = np.minimum(np.arange(like.shape[0]), len(found) - 1)
    filled = found[rows].astype(plain.dtype, copy=False)
    placed = jax.make_array_from_callback(filled.shape, like.sharding, lambda at: filled[at])
    return jax.random.wrap_key_data(placed, dtype=like.dtype) if is_key(like) else placed


def _write_pieces(
    array: jax.Array, values: LargeArray, rows: Sequence[int], members: int
) -> jax.Array:
    by_slot = dict(zip(rows, values.rows, strict=True))
    if members - 1 in by_slot:
        by_slot |= dict.fromkeys(range(members, len(array)), by_slot[members - 1])
    return pieces.overwritten(array, by_slot)


def learner_parts(
    learners: Mapping[str, PyTree], parts: Sequence[str] = POLICY_PARTS
) -> dict[str, PyTree]:
    """With the names that they have in the whole state."""
    return {"learners": {name: {p: getattr(x, p) for p in parts} for name, x in learners.items()}}


def for_playing(state: TrainState) -> TrainState:
    """Without what only training reads, which is large, and may change with a library's version."""
    learners = {
        name: own.replace(
            params={part: x for part, x in own.params.items() if part != "extensions"},
            opt_state=None,
            algorithm=None,
            extensions={},
        )
        for name, own in state.learners.items()
    }
    return state.replace(learners=learners, past_selves={}, **dict.fromkeys(TrainState.BY_ENV))


def with_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}
