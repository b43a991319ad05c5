"""Fitting a checkpoint to the state of today's code, which may have gained parts since."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments.spaces import named_parts
from purejaxppo.experiment.groups import MemberGroup
from purejaxppo.ppo.state import TrainState
from purejaxppo.runner import transfer
from purejaxppo.runs.checkpoints import Arrays, Checkpoint


def complete(
    arrays: Arrays, abstract_state: TrainState, group: MemberGroup, rows: Sequence[int]
) -> Arrays:
    """A checkpoint's `arrays` for these `rows` of the group, with all that the state needs.

    A part that is newer than the checkpoint gets its value from `init`. A part of another shape
    is refused, and so is a missing one that only training could have made.
    """
    stored, essential = transfer.under("state", arrays), _essential(abstract_state)
    missing = []
    params = {name: named_parts(own.params) for name, own in abstract_state.learners.items()}
    for policy, parts in params.items():
        prefix = f"learners.{policy}."
        # An extension of ours may have gained parameters since.
        new = [
            n for n in parts if n.startswith("extensions.") and f"{prefix}params.{n}" not in stored
        ]
        if new:
            essential = [name for name in essential if not name.endswith(tuple(new))]
            stored |= _with_room_for(new, parts, stored, f"{prefix}opt_state.")
    arrays = arrays | transfer.with_prefix("state", stored)
    for name, like in named_parts(abstract_state).items():
        # On the host, episodes begin anew.
        if not like.size or (group.ppo.envs.on_host and name.startswith("episodes.")):
            continue
        needed = jax.eval_shape(transfer.without_key_type, like).shape[1:]
        found = stored[name].shape[1:] if name in stored else None
        if found is None and name not in essential:
            missing.append(name)
        elif found != needed:
            raise UsageError(
                f"The checkpoint doesn't fit the code as it is now: {name} needs shape {needed}, "
                f"but has {found}. Restore the environment and network that it was trained with."
            )
    if not missing:
        return arrays
    return arrays | transfer.with_prefix("state", _initial_values(missing, group, rows))


def prng_impl(manifest: Mapping[str, Any], checkpoints: Iterable[Checkpoint | None]) -> str:
    """The random generator that a run or study began with, and so goes on with.

    Where the manifest doesn't name it, the size of a stored key tells.
    """
    if "prng_impl" in manifest:
        return manifest["prng_impl"]
    default = jax.config.jax_default_prng_impl
    saved = next(filter(None, checkpoints), None)
    if saved is None or "state.key" not in saved.arrays:
        return default

    def fits(name: str) -> bool:
        data = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=name)))
        return data.shape == saved.arrays["state.key"].shape[1:]

    return next(filter(fits, (default, "threefry2x32", "rbg")), default)


def _with_room_for(
    new: Sequence[str], parts: Mapping[str, Any], stored: Arrays, prefix: str
) -> Arrays:
    """The optimiser's vectors under `prefix`, with zeros in the places of the `new` parameters."""
    is_old = np.concatenate(
        [np.full(math.prod(x.shape[1:]), name not in new) for name, x in parts.items()]
    )
    widened = {}
    for name, x in stored.items():
        if name.startswith(prefix) and x.shape[1:] == (is_old.sum(),):
            widened[name] = np.zeros((len(x), len(is_old)), x.dtype)
            widened[name][:, is_old] = x
    return widened


def _essential(state: TrainState) -> Collection[str]:
    """The parts that no default can stand in for."""
    parts = transfer.learner_parts(state.learners, (*transfer.POLICY_PARTS, "opt_state"))
    parts |= {"key": state.key, "iteration": state.iteration, "carries": state.carries}
    if state.episodes is not None:
        parts["episodes"] = {"env_state": state.episodes.env_state, "obs": state.episodes.obs}
    return named_parts(parts)


def _initial_values(names: Sequence[str], group: MemberGroup, rows: Sequence[int]) -> Arrays:
    @jax.jit
    def initial(inputs: PyTree) -> dict[str, jax.Array]:
        parts = named_parts(group.init(*inputs))
        return {name: transfer.without_key_type(parts[name]) for name in names}

    each = [jax.device_get(initial(group.inputs_of(row))) for row in rows]
    group.ppo.envs.release_all()  # `init` has opened a host environment's simulators
    return {name: np.stack([values[name] for values in each]) for name in names}
