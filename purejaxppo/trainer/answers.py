"""The checks of what an extension's or an algorithm's functions return.

Throughout, `owner` names that function for error messages, as in "RND.on_rollout".
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName, PyTree, UsageError, blaming
from purejaxppo.core import Metrics, Rollout
from purejaxppo.environments import spaces
from purejaxppo.environments.vector import same_structure

# The runner adds these columns to the table of metrics, so no metric may have their names.
_RESERVED_COLUMNS = ("member", "seed", "step", "seconds", "eval_return")


def copy_containers(tree: PyTree) -> PyTree:
    """The same arrays in new dicts and lists, so that a change in place can't escape the checks."""
    return jax.tree.map(lambda leaf: leaf, tree)


def check_params(name: str, state: PyTree) -> None:
    """Check that the parameters in the first state of the extension `name` can be trained."""
    if not isinstance(state, Mapping):
        if hasattr(state, "params"):
            raise UsageError(
                f"{name}.init gave a {type(state).__name__}, whose params nothing would train. "
                "Return a dict with the key 'params'."
            )
        return
    if any(leaf.dtype != jnp.float32 for leaf in jax.tree.leaves(state.get("params"))):
        raise UsageError(
            f"{name}.init must give float32 arrays as 'params', since they are trained."
        )


def unpack(owner: str, answer: Any, wanted: str) -> tuple[Any, ...]:
    """`answer`, if it is a tuple with an entry for each name in `wanted`, as "state, metrics"."""
    if type(answer) is not tuple or len(answer) != len(wanted.split()):
        raise UsageError(f"{owner} must return ({wanted}). The metrics may be {{}}.")
    return answer


def checked_like(
    owner: str, what: str, old: PyTree, new: PyTree, same_types: bool = True
) -> PyTree:
    """`new`, if it has the structure and the shapes of `old`.

    Args:
        owner: The function that was given `old` and returned `new`.
        what: Their name in messages, such as "state".
        old: What the function was given.
        new: What it returned.
        same_types: Cast each array to the dtype that it has in `old`.
    """

    def check_leaf(path: Any, before: jax.Array, after: Any) -> jax.Array:
        if after is before:
            return before
        after = jnp.asarray(after)
        name = f"{what}{jax.tree_util.keystr(path)}"
        if after.shape != before.shape:
            raise UsageError(
                f"{owner} changed the shape of {name} from {before.shape} to {after.shape}."
            )
        if not same_types or after.dtype == before.dtype:
            return after
        was_float = jnp.issubdtype(before.dtype, jnp.floating)
        if jnp.issubdtype(after.dtype, jnp.floating) and not was_float:
            raise UsageError(f"{owner} made {name} a float. Begin it as one in init: 0.0, not 0.")
        return after.astype(before.dtype)

    if not same_structure(old, new):
        raise UsageError(
            f"{owner} must return {what} in the structure that it was given, "
            f"{jax.tree.structure(old)}, not {jax.tree.structure(new)}."
        )
    return jax.tree.map_with_path(check_leaf, old, new)


def checked_losses(owner: str, losses: Any, count: int) -> jax.Array:
    """`losses` as float32, if it has the shape [count]: one loss for each sample."""
    if getattr(losses, "shape", None) != (count,):
        raise UsageError(
            f"{owner} returned shape {getattr(losses, 'shape', ())}, but must give one loss for "
            f"each sample, {(count,)}. Leave the averaging to the trainer."
        )
    return losses.astype(jnp.float32)


def checked_metrics(owner: str, metrics: Any, shape: tuple[int, ...]) -> dict[str, jax.Array]:
    """`metrics` as float32 arrays, if each is a scalar or has the samples' `shape`."""
    if not (isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics)):
        raise UsageError(f"{owner} must give its metrics as a dict from names to numbers.")
    with blaming(f"A metric of {owner}"):
        arrays = {name: jnp.asarray(value, jnp.float32) for name, value in metrics.items()}
    for name, array in arrays.items():
        if array.shape not in ((), shape):
            allowed = "one number"
            if shape:
                allowed += f", or one for each sample, {shape}"
            raise UsageError(
                f"{owner} gave the metric {name!r} the shape {array.shape}. It must be {allowed}."
            )
    return arrays


def checked_rollout(owner: str, stored: Rollout, shown: Rollout, changed: Any) -> Rollout:
    """The rollout to go on with, after a user's function has changed it.

    Args:
        owner: That function.
        stored: The rollout as the trainer stores it, whose observations may have narrower dtypes.
        shown: The same rollout as the function was given it.
        changed: What the function returned.

    Returns:
        `stored`, with the arrays that the function has replaced or added.
    """

    def choose_leaf(path: Any, stored_leaf: jax.Array, shown_leaf: jax.Array, new: Any) -> Any:
        """The `new` array if the function replaced this one, and else the stored array."""
        if jnp.shape(new) != shown_leaf.shape:
            raise UsageError(
                f"{owner} changed the shape of rollout{jax.tree_util.keystr(path)} "
                f"from {shown_leaf.shape} to {jnp.shape(new)}."
            )
        if new is shown_leaf:
            return stored_leaf
        return jnp.asarray(new, shown_leaf.dtype)

    if shown.added_advantage is None and getattr(changed, "added_advantage", None) is not None:
        raise UsageError(f"{owner} sets added_advantage, but this algorithm has no advantages.")
    is_rollout = isinstance(changed, Rollout) and isinstance(changed.extra, dict)
    if not (is_rollout and same_structure(changed.replace(extra={}), shown.replace(extra={}))):
        raise UsageError(
            f"{owner} must return the rollout, as in rollout.replace(reward=...). "
            "Arrays of your own go into the dict rollout.extra."
        )
    for name, array in spaces.named_parts(changed.extra).items():
        if jnp.shape(array)[:2] != shown.valid.shape:
            raise UsageError(
                f"{owner} gave rollout.extra[{name!r}] the shape {jnp.shape(array)}, but it must "
                f"begin with the steps and rows, {shown.valid.shape}."
            )

    # `extra` is joined apart from the rest, since the function may have added entries to it.
    rollout = jax.tree.map_with_path(
        choose_leaf, stored.replace(extra={}), shown.replace(extra={}), changed.replace(extra={})
    )
    extra = stored.extra | jax.tree.map(jnp.asarray, changed.extra)
    return rollout.replace(reward=jnp.where(rollout.valid, rollout.reward, 0.0), extra=extra)


def merge_metrics(metrics: Metrics, reports: Mapping[str, Metrics]) -> Metrics:
    """`metrics` and each owner's metrics in one dict. No name may be used twice."""
    merged = dict(metrics)
    for owner, reported in reports.items():
        for name in sorted(reported):
            if name in merged or name in _RESERVED_COLUMNS:
                raise UsageError(
                    f"{owner} gives the metric {name!r}, but that name is taken. Rename it."
                )
        merged |= reported
    return merged


def synchronised(tree: PyTree, axis_name: AxisName) -> PyTree:
    """Make `tree` equal on all devices: floats get their mean, and the rest device 0's value."""

    def synchronise(array: jax.Array) -> jax.Array:
        by_device = jax.lax.all_gather(array, axis_name)
        if not jnp.issubdtype(array.dtype, jnp.floating):
            return by_device[0]
        # Values that are equal already stay as they are, since their mean could be rounded.
        are_equal = (by_device == by_device[:1]).all(0)
        return jnp.where(are_equal, by_device[0], by_device.mean(0))

    if not axis_name:
        return tree
    return jax.tree.map(synchronise, tree)
