"""Pytrees on the devices as named host arrays [members, ...], and back."""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from purejaxppo.config import PyTree
from purejaxppo.core.state import TrainState
from purejaxppo.environments import spaces
from purejaxppo.runner import processes
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.trainer.policy import POLICY_PARTS


def fetch(tree: PyTree, members: int) -> Arrays:
    """Without the slots that pad the members, and without empty arrays."""
    return {
        name: processes.gather(without_key_type(x))[:members]
        for name, x in spaces.named_parts(tree).items()
        if x.size
    }


def place(arrays: Mapping[str, np.ndarray], abstract_state: PyTree) -> PyTree:
    """The pytree that `abstract_state` describes. Copies of the last member fill spare slots."""

    def build(name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        plain = jax.eval_shape(without_key_type, like) if _is_key(like) else like
        found = arrays[name] if like.size else np.zeros(plain.shape)
        rows = np.minimum(np.arange(like.shape[0]), len(found) - 1)
        filled = found[rows].astype(plain.dtype, copy=False)
        placed = jax.make_array_from_callback(filled.shape, like.sharding, lambda at: filled[at])
        return jax.random.wrap_key_data(placed, dtype=like.dtype) if _is_key(like) else placed

    leaves = [build(name, like) for name, like in spaces.named_parts(abstract_state).items()]
    return jax.tree.unflatten(jax.tree.structure(abstract_state), leaves)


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


def without_key_type(array: jax.Array) -> jax.Array:
    return jax.random.key_data(array) if _is_key(array) else array


def with_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    start = f"{prefix}."
    return {name.removeprefix(start): x for name, x in arrays.items() if name.startswith(start)}


def _is_key(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
