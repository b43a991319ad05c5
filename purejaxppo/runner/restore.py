"""Fitting a checkpoint to the state of today's code, which may have gained parts since."""

from collections.abc import Collection, Sequence

import jax
import numpy as np

from purejaxppo.config import PyTree, UsageError
from purejaxppo.core.state import TrainState
from purejaxppo.environments.spaces import named_parts
from purejaxppo.experiment.groups import MemberGroup
from purejaxppo.kernels.keys import without_key_type
from purejaxppo.runner import transfer
from purejaxppo.runs import migrate
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.trainer.policy import POLICY_PARTS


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
            opt_state = {n: x for n, x in stored.items() if n.startswith(f"{prefix}opt_state.")}
            stored |= migrate.with_room_for(new, parts, opt_state)
    arrays = arrays | transfer.with_prefix("state", stored)
    for name, like in named_parts(abstract_state).items():
        # On the host, episodes begin anew.
        if not like.size or (group.trainer.envs.on_host and name.startswith("episodes.")):
            continue
        needed = jax.eval_shape(without_key_type, like).shape[1:]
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


def _essential(state: TrainState) -> Collection[str]:
    """The parts that no default can stand in for."""
    parts = transfer.learner_parts(state.learners, (*POLICY_PARTS, "opt_state"))
    parts |= {"key": state.key, "iteration": state.iteration, "carries": state.carries}
    if state.episodes is not None:
        parts["episodes"] = {"env_state": state.episodes.env_state, "obs": state.episodes.obs}
    # An older checkpoint lacks a teacher's view, which the next step writes anew.
    return [name for name in named_parts(parts) if ".kept.noiseless_obs." not in name]


def _initial_values(names: Sequence[str], group: MemberGroup, rows: Sequence[int]) -> Arrays:
    @jax.jit
    def initial(inputs: PyTree) -> dict[str, jax.Array]:
        parts = named_parts(group.init(*inputs))
        return {name: without_key_type(parts[name]) for name in names}

    each = [jax.device_get(initial(group.inputs_of(row))) for row in rows]
    group.trainer.envs.release_all()  # `init` has opened a host environment's simulators
    return {name: np.stack([values[name] for values in each]) for name in names}
