"""The checks of what an extension's or an algorithm's functions return. `owner` names the one."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import AxisName, PyTree, UsageError, blaming
from purejaxppo.core import Metrics, Rollout
from purejaxppo.environments import spaces
from purejaxppo.environments.vector import same_structure

_COLUMNS = ("member", "seed", "step", "seconds", "eval_return")


def check_params(name: str, state: PyTree) -> None:
    if not isinstance(state, Mapping) and hasattr(state, "params"):
        raise UsageError(
            f"{name}.init gave a {type(state).__name__}, whose params nothing would train. "
            "Return a dict with the key 'params'."
        )
    trained = state.get("params") if isinstance(state, Mapping) else None
    if any(x.dtype != jnp.float32 for x in jax.tree.leaves(trained)):
        raise UsageError(
            f"{name}.init must give float32 arrays as 'params', since they are trained."
        )


def unpack(owner: str, answer: Any, wanted: str) -> tuple[Any, ...]:
    if type(answer) is not tuple or len(answer) != len(wanted.split()):
        raise UsageError(f"{owner} must return ({wanted}). The metrics may be {{}}.")
    return answer


def alike(owner: str, what: str, old: PyTree, new: PyTree, same_types: bool = True) -> PyTree:
    """`new`, if it has the structure and shapes of `old`."""

    def leaf(path: Any, before: jax.Array, after: Any) -> jax.Array:
        if after is before:
            return before
        after, name = jnp.asarray(after), f"{what}{jax.tree_util.keystr(path)}"
        if after.shape != before.shape:
            raise UsageError(
                f"{owner} changed the shape of {name} from {before.shape} to {after.shape}."
            )
        if not same_types or after.dtype == before.dtype:
            return after
        if jnp.issubdtype(after.dtype, jnp.floating) > jnp.issubdtype(before.dtype, jnp.floating):
            raise UsageError(f"{owner} made {name} a float. Begin it as one in init: 0.0, not 0.")
        return after.astype(before.dtype)

    if not same_structure(old, new):
        raise UsageError(
            f"{owner} must return {what} in the structure that it was given, "
            f"{jax.tree.structure(old)}, not {jax.tree.structure(new)}."
        )
    return jax.tree.map_with_path(leaf, old, new)


def losses(owner: str, given: Any, count: int) -> jax.Array:
    if getattr(given, "shape", None) != (count,):
        raise UsageError(
            f"{owner} returned shape {getattr(given, 'shape', ())}, but must give one loss for "
            f"each sample, {(count,)}. Leave the averaging to the trainer."
        )
    return given.astype(jnp.float32)


def metrics(owner: str, given: Any, shape: tuple[int, ...]) -> dict[str, jax.Array]:
    if not (isinstance(given, Mapping) and all(isinstance(name, str) for name in given)):
        raise UsageError(f"{owner} must give its metrics as a dict from names to numbers.")
    with blaming(f"A metric of {owner}"):
        found = {name: jnp.asarray(x, jnp.float32) for name, x in given.items()}
    for name, x in found.items():
        if x.shape not in ((), shape):
            raise UsageError(
                f"{owner} gave the metric {name!r} the shape {x.shape}. It must be one number"
                + f", or one for each sample, {shape}" * bool(shape)
                + "."
            )
    return found


def changed_rollout(owner: str, stored: Rollout, shown: Rollout, changed: Any) -> Rollout:
    """What a user's function made of the rollout that it was `shown`."""

    def leaf(path: Any, stored: jax.Array, shown: jax.Array, new: Any) -> jax.Array:
        if jnp.shape(new) != shown.shape:
            raise UsageError(
                f"{owner} changed the shape of rollout{jax.tree_util.keystr(path)} "
                f"from {shown.shape} to {jnp.shape(new)}."
            )
        return stored if new is shown else jnp.asarray(new, shown.dtype)

    if shown.added_advantage is None and getattr(changed, "added_advantage", None) is not None:
        raise UsageError(f"{owner} sets added_advantage, but this algorithm has no advantages.")
    is_rollout = isinstance(changed, Rollout) and isinstance(changed.extra, dict)
    if not (is_rollout and same_structure(changed.replace(extra={}), shown.replace(extra={}))):
        raise UsageError(
            f"{owner} must return the rollout, as in rollout.replace(reward=...). "
            "Arrays of your own go into the dict rollout.extra."
        )
    for name, x in spaces.named_parts(changed.extra).items():
        if jnp.shape(x)[:2] != shown.valid.shape:
            raise UsageError(
                f"{owner} gave rollout.extra[{name!r}] the shape {jnp.shape(x)}, but it must "
                f"begin with the steps and rows, {shown.valid.shape}."
            )
    own = jax.tree.map_with_path(leaf, *(x.replace(extra={}) for x in (stored, shown, changed)))
    extra = stored.extra | jax.tree.map(jnp.asarray, changed.extra)
    return own.replace(reward=jnp.where(own.valid, own.reward, 0.0), extra=extra)


def merged(ours: Metrics, reports: Mapping[str, Metrics]) -> Metrics:
    named = dict(ours)
    for owner, own in reports.items():
        for name in sorted(own.keys() & {*named, *_COLUMNS}):
            raise UsageError(
                f"{owner} gives the metric {name!r}, but that name is taken. Rename it."
            )
        named |= own
    return named


def agreed(tree: PyTree, axis_name: AxisName) -> PyTree:
    """One value for all of a member's devices: the mean of floats, and else the first device's."""

    def agree(x: jax.Array) -> jax.Array:
        each = jax.lax.all_gather(x, axis_name)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return each[0]
        return jnp.where((each == each[:1]).all(0), each[0], each.mean(0))

    return jax.tree.map(agree, tree) if axis_name else tree
