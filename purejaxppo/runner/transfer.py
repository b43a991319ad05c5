"""Turning a pytree on the devices into NumPy arrays by name, and back.

A name is the array's dotted path in the pytree, such as `episodes.obs` or `hyper.lr`. On
the host an array has shape [members, ...]. On the devices it has shape [slots, ...], where copies
of the last member fill the slots that are left over.
"""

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

_LARGE_BYTES = 2**17  # An array is large if one member's row has more bytes than this.


def fetch(tree: PyTree, members: int) -> Arrays:
    """Copy the first `members` rows of each array to the host. Empty arrays are left out."""
    arrays = {}
    for name, array in spaces.named_parts(tree).items():
        if array.size > 0:
            arrays[name] = processes.gather(without_key_type(array))[:members]
    return arrays


def fetch_state(state: TrainState, members: int) -> StateArrays:
    """Like `fetch`, but large arrays stay on the devices until they are read.

    They must be read before the state trains any further.
    """
    large_names = large_parts(state)
    arrays: StateArrays = {}
    for name, array in spaces.named_parts(state).items():
        if name not in large_names:
            arrays |= fetch({name: array}, members)
        elif array.is_fully_addressable:
            arrays[name] = pieces.reader(array, members)
        else:
            # Only the first process will read the pieces, but all must take part in gathering.
            # So this array is gathered whole, now.
            arrays[name] = as_large(processes.gather(array)[:members])
    return arrays


def large_parts(state: TrainState) -> set[str]:
    """The names of the large arrays that algorithms, extensions and self-play fill over time."""
    candidates = learner_parts(state.learners, ("algorithm", "extensions"))
    candidates["past_selves"] = state.past_selves
    names = set()
    for name, array in spaces.named_parts(candidates).items():
        if is_key(array):
            continue
        # These kinds are bool, signed and unsigned integer, and float.
        is_numeric = array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"
        row_bytes = math.prod(array.shape[1:]) * array.dtype.itemsize
        if is_numeric and row_bytes > _LARGE_BYTES:
            names.add(name)
    return names


def place(arrays: Mapping[str, Any], abstract_state: PyTree) -> PyTree:
    """Put named `arrays` [members, ...] on the devices.

    `abstract_state` is a pytree of `jax.ShapeDtypeStruct`s [slots, ...]. The result has its
    structure, dtypes and shardings.
    """
    leaves = []
    for name, like in spaces.named_parts(abstract_state).items():
        values = arrays[name] if like.size > 0 else None  # `fetch` leaves out empty arrays.
        leaves.append(_place_array(values, like))
    return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves)


def overwritten(array: jax.Array, values: Any, rows: Sequence[int], members: int) -> jax.Array:
    """Return `array` with `values` in some of its rows. Don't use the old array again.

    Args:
        array: An array on the devices, with shape [slots, ...].
        values: A NumPy array or a `LargeArray`, with shape [len(rows), ...].
        rows: The rows to replace.
        members: How many of the slots hold members, and not copies.
    """
    if isinstance(values, LargeArray):
        return _write_pieces(array, values, rows, members)
    host_copy = processes.gather(without_key_type(array))[:members]
    host_copy[list(rows)] = values
    like = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    return _place_array(host_copy, like)


def _place_array(values: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Put one array [members, ...] on the devices, with the shape, dtype and sharding of `like`."""
    if isinstance(values, LargeArray):
        return _write_pieces(pieces.zeros(like), values, range(len(values)), len(values))
    # A random key is stored as its raw integers.
    raw = jax.eval_shape(without_key_type, like) if is_key(like) else like
    if values is None:
        values = np.zeros(raw.shape)
    member_of_slot = np.minimum(np.arange(like.shape[0]), len(values) - 1)
    padded = values[member_of_slot].astype(raw.dtype, copy=False)
    placed = jax.make_array_from_callback(padded.shape, like.sharding, lambda index: padded[index])
    if is_key(like):
        return jax.random.wrap_key_data(placed, dtype=like.dtype)
    return placed


def _write_pieces(
    array: jax.Array, values: LargeArray, rows: Sequence[int], members: int
) -> jax.Array:
    """Write a large array into these `rows` a piece at a time. Spare slots copy the last member."""
    reader_by_slot = dict(zip(rows, values.rows, strict=True))
    last_member = members - 1
    if last_member in reader_by_slot:
        for spare_slot in range(members, len(array)):
            reader_by_slot[spare_slot] = reader_by_slot[last_member]
    return pieces.overwritten(array, reader_by_slot)


def learner_parts(
    learners: Mapping[str, PyTree], parts: Sequence[str] = POLICY_PARTS
) -> dict[str, PyTree]:
    """The fields `parts` of each `LearnerState`, nested so that they keep their dotted names."""
    selected = {}
    for policy, learner in learners.items():
        selected[policy] = {part: getattr(learner, part) for part in parts}
    return {"learners": selected}


def for_playing(state: TrainState) -> TrainState:
    """The part of the state that a policy needs in order to act, without what only training needs.

    Training's parts are large, and their structure may change with the version of a library.
    """
    learners = {}
    for policy, learner in state.learners.items():
        params = {name: part for name, part in learner.params.items() if name != "extensions"}
        learners[policy] = learner.replace(
            params=params, opt_state=None, algorithm=None, extensions={}
        )
    without_episodes = dict.fromkeys(TrainState.BY_ENV, None)
    return state.replace(learners=learners, past_selves={}, **without_episodes)


def with_prefix(prefix: str, arrays: Arrays) -> Arrays:
    """The same arrays, each under the name `PREFIX.NAME`."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """The inverse of `with_prefix`: those arrays that are named `PREFIX.NAME`, under `NAME`."""
    selected = {}
    for name, array in arrays.items():
        if name.startswith(f"{prefix}."):
            selected[name.removeprefix(f"{prefix}.")] = array
    return selected
