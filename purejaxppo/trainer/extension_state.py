"""Where an extension's state is stored.

An extension sees its state as one pytree. If that is a dict, two keys are stored apart from the
rest, which is in `LearnerState.extensions`:

- `params` is with the network's parameters, so that the optimiser trains it.
- `rows` is in `TrainState.extension_rows`, so that it is split over devices with the environments.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName, PyTree
from purejaxppo.core import LearnerState
from purejaxppo.trainer import answers

ExtensionId = tuple[str, str]  # a policy's name, and the name of one of its extensions
States = dict[str, LearnerState]  # by policy


def read(state: LearnerState, name: str) -> PyTree:
    """The state of the extension `name`, with its `params`. It is None if there is none."""
    extension_state = state.extensions.get(name)
    params = state.params.get("extensions", {})
    if extension_state is not None and name in params:
        return extension_state | {"params": params[name]}
    return extension_state


def write(
    state: LearnerState, name: str, new: PyTree, owner: str, axis_name: AxisName
) -> LearnerState:
    """Check the `new` state of the extension `name`, and store it in the policy's `state`.

    `owner` names the method that returned it, for error messages.
    """

    def synchronise_if_changed(old_leaf: jax.Array, new_leaf: jax.Array) -> jax.Array:
        if new_leaf is old_leaf:
            return old_leaf
        return answers.synchronised(new_leaf, axis_name)

    old = read(state, name)
    new = answers.checked_like(owner, "state", old, new)
    if name not in state.extensions:
        return state

    # All devices must hold the same state, except for `rows`, of which each has its own.
    stored = jax.tree.map(synchronise_if_changed, old, new)
    if _has_key(new, "rows"):
        stored = stored | {"rows": new["rows"]}
    if _has_key(stored, "params"):
        params = state.params["extensions"] | {name: stored.pop("params")}
        state = state.replace(params=state.params | {"extensions": params})
    return state.replace(extensions=state.extensions | {name: stored})


def with_rows(states: States, rows: Mapping[str, PyTree]) -> States:
    """Put `rows`, which is by policy and then by extension, back into the extensions' states."""
    states = dict(states)
    for policy, rows_by_extension in rows.items():
        extensions = dict(states[policy].extensions)
        for name, extension_rows in rows_by_extension.items():
            extensions[name] = extensions[name] | {"rows": extension_rows}
        states[policy] = states[policy].replace(extensions=extensions)
    return states


def without_rows(states: States) -> tuple[States, dict[str, PyTree]]:
    """Take `rows` out of the extensions' states. This is the reverse of `with_rows`."""
    stripped = dict(states)
    rows = {}
    for policy, state in states.items():
        extensions = dict(state.extensions)
        rows_by_extension = {}
        for name, extension_state in state.extensions.items():
            if _has_key(extension_state, "rows"):
                extensions[name] = dict(extension_state)
                rows_by_extension[name] = extensions[name].pop("rows")
        if rows_by_extension:
            rows[policy] = rows_by_extension
            stripped[policy] = state.replace(extensions=extensions)
    return stripped, rows


def copy_to_duplicates(states: States, duplicates: Mapping[ExtensionId, ExtensionId]) -> States:
    """Where several policies list one extension, copy its state from the first to the others.

    `duplicates` maps each later listing to the first, which is the only one that is called.
    """
    states = dict(states)
    for (policy, name), (original_policy, original_name) in duplicates.items():
        extensions = states[policy].extensions
        if name not in extensions:
            continue
        original = states[original_policy].extensions.get(original_name)
        # A state whose shapes follow from the policy's own spaces can't be shared.
        if jax.tree.map(jnp.shape, extensions[name]) == jax.tree.map(jnp.shape, original):
            states[policy] = states[policy].replace(extensions=extensions | {name: original})
    return states


def _has_key(state: PyTree, key: str) -> bool:
    return isinstance(state, dict) and key in state
