"""Fitting a checkpoint to the current `TrainState`, which may have gained parts since then.

A part is one array of the state, named by its dotted path. A group is the members that share one
`Trainer`.
"""

from collections.abc import Sequence

import jax

from purejaxppo.config import PyTree, UsageError
from purejaxppo.core.state import TrainState
from purejaxppo.environments.spaces import named_parts
from purejaxppo.experiment.groups import MemberGroup
from purejaxppo.kernels.keys import without_key_type
from purejaxppo.runner import transfer
from purejaxppo.runs import migrate
from purejaxppo.runs.checkpoints import Arrays, stack_members
from purejaxppo.trainer.policy import POLICY_PARTS


def complete(
    arrays: Arrays, abstract_state: TrainState, group: MemberGroup, rows: Sequence[int]
) -> Arrays:
    """Add to a checkpoint each part of the state that it lacks, with its value from `init`.

    Args:
        arrays: The checkpoint's arrays, each [members, ...].
        abstract_state: The shapes of the state that is needed, each with a leading batch axis.
        group: The members' group.
        rows: Each member's row in that group.

    Raises:
        UsageError: If a part has the wrong shape, or if one is missing that only training could
            have made, such as a network's weights.
    """
    stored = transfer.under("state", arrays)
    essential = _essential_parts(abstract_state)
    for policy, learner in abstract_state.learners.items():
        # A built-in extension may have gained parameters since. They start from `init`, and the
        # optimiser's state gets zeros for them.
        params = named_parts(learner.params)
        stored_params = transfer.under(f"learners.{policy}.params", stored)
        new_params = []
        for name in params:
            if name.startswith("extensions.") and name not in stored_params:
                new_params.append(name)
        if new_params:
            essential = [name for name in essential if not name.endswith(tuple(new_params))]
            prefix = f"learners.{policy}.opt_state."
            opt_state = {name: array for name, array in stored.items() if name.startswith(prefix)}
            stored |= migrate.with_room_for(new_params, params, opt_state)
    arrays = arrays | transfer.with_prefix("state", stored)

    missing = []
    for name, expected in named_parts(abstract_state).items():
        if expected.size == 0:
            continue
        if group.trainer.envs.on_host and name.startswith("episodes."):
            continue  # The simulators weren't saved, so their episodes start again.
        needed_shape = jax.eval_shape(without_key_type, expected).shape[1:]
        stored_shape = stored[name].shape[1:] if name in stored else None
        if stored_shape is None and name not in essential:
            missing.append(name)
        elif stored_shape != needed_shape:
            raise UsageError(
                f"The checkpoint doesn't fit the code as it is now: {name} needs shape "
                f"{needed_shape}, but has {stored_shape}. Restore the environment and network "
                "that it was trained with."
            )
    if not missing:
        return arrays
    return arrays | transfer.with_prefix("state", _initial_values(missing, group, rows))


def _essential_parts(state: TrainState) -> list[str]:
    """The names of the parts that a checkpoint must have, since only training can make them."""
    parts = transfer.learner_parts(state.learners, (*POLICY_PARTS, "opt_state"))
    parts |= {"key": state.key, "iteration": state.iteration, "carries": state.carries}
    if state.episodes is not None:
        parts["episodes"] = {"env_state": state.episodes.env_state, "obs": state.episodes.obs}
    # Older checkpoints lack the observation without noise that a teacher sees. That does no harm,
    # since the next step writes it again.
    return [name for name in named_parts(parts) if ".kept.noiseless_obs." not in name]


def _initial_values(names: Sequence[str], group: MemberGroup, rows: Sequence[int]) -> Arrays:
    """The named parts [members, ...] of the state that `init` gives these `rows` of the group."""

    @jax.jit
    def initial_parts(inputs: PyTree) -> dict[str, jax.Array]:
        parts = named_parts(group.init(*inputs))
        return {name: without_key_type(parts[name]) for name in names}

    parts_by_member = [jax.device_get(initial_parts(group.inputs_of(row))) for row in rows]
    group.trainer.envs.release_all()  # On the host, `init` has opened simulators.
    return stack_members(parts_by_member)
