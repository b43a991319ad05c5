"""The checks of an extension and of what its methods return. Each message names the method."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError, blaming, check_options, resolve
from purejaxppo.config.parsers import EXTENSIONS
from purejaxppo.environments.vector import same_structure

_METHODS = ("init", "on_rollout", "loss", "env_params")
_COLUMNS = ("member", "seed", "step", "seconds", "eval_return")


def build(entry: Any) -> Any:
    """An extension from an entry of `Config.extensions`."""
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    source = options.pop("name")
    extension = resolve(EXTENSIONS.get(source, source) if isinstance(source, str) else source)
    label = getattr(extension, "__name__", type(extension).__name__)
    if isinstance(extension, type):
        check_options(extension, options, f"the extension {label}")
        with blaming(f"The extension {label}"):
            extension = extension(**options)
    elif options:
        raise UsageError(f"The extension {label} is already built, so it takes no arguments.")

    missing = [method for method in _METHODS if not hasattr(extension, method)]
    for name in (x for x in dir(type(extension)) if x not in _METHODS and x[0] != "_"):
        if callable(getattr(type(extension), name)):
            for meant in get_close_matches(name.lower(), missing, n=1, cutoff=0.85):
                raise UsageError(f"{label}.{name} would never be called. Did you mean {meant!r}?")
    if not set(_METHODS[1:]) - set(missing):
        raise UsageError(
            f"The extension {label} does nothing. It must be a class, or an object of one, with a "
            "method on_rollout, loss or env_params."
        )
    return extension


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
                f"{owner} gave the metric {name!r} the shape {x.shape}. It must be one number, "
                f"or one for each sample, {shape}."
            )
    return found


def named_freely(found: Mapping[str, jax.Array], prefix: str) -> dict[str, jax.Array]:
    """A policy's metrics, with those that stand as `prefix`OWNER:NAME under their NAME."""
    named = {name: x for name, x in found.items() if not name.startswith(prefix)}
    for key in sorted(found.keys() - named.keys()):
        owner, name = key.removeprefix(prefix).split(":", 1)
        if name in named or name in _COLUMNS:
            raise UsageError(
                f"{owner} gives the metric {name!r}, but that name is taken. Rename it."
            )
        named[name] = found[key]
    return named
