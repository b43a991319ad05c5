"""Building extensions from their entries in the settings, and checking how they are written."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError, blaming, check_options, resolve
from purejaxppo.config.declarations import Setting
from purejaxppo.config.parsers import EXTENSIONS
from purejaxppo.core import Learner, Rollout
from purejaxppo.core.extension import Context, Spaces
from purejaxppo.environments import spaces
from purejaxppo.environments.info import of_agent
from purejaxppo.environments.vector import VectorEnv

# An extension needs at least one of these methods, and may also have `init`.
_HOOKS = ("env_params", "choose_levels", "on_rollout", "loss", "on_update")
_METHODS = ("init", *_HOOKS)


class Postprocess:
    """The function that the setting `postprocess` names, as an extension."""

    def __init__(self, function: Callable[..., Rollout]) -> None:
        self._function = function

    def on_rollout(self, state: None, rollout: Rollout, context: Context) -> tuple[Any, ...]:
        if "hyper" in inspect.signature(self._function).parameters:
            return state, self._function(rollout, hyper=context.hyper), {}
        return state, self._function(rollout), {}


def build_extensions(entries: Sequence[Any]) -> dict[str, Any]:
    """An extension for each entry of `Config.extensions`, under the name of its class.

    A second one of the same class gets its position too, as in "RND_1". Checkpoints store these
    names, so they must not change.
    """
    extensions = {}
    for position, entry in enumerate(entries):
        extension = _build(entry)
        name = type(extension).__name__
        if name in extensions:
            name = f"{name}_{position}"
        extensions[name] = extension
    return extensions


def declared_extras(extensions: Mapping[str, Any]) -> dict[str, list[Setting]]:
    """The extensions' own hyperparameters from their `EXTRA`: all declarations of each name."""
    declarations: dict[str, list[Setting]] = {}
    for owner, extension in extensions.items():
        extra = getattr(extension, "EXTRA", {})
        if not isinstance(extra, Mapping):
            raise UsageError(f"{owner}.EXTRA must be a dict, with a core.hyperparameter by name.")
        for name, declaration in extra.items():
            place = f"{owner}.EXTRA[{name!r}]"
            if not (isinstance(declaration, Setting) and declaration.is_traced):
                raise UsageError(f"{place} must be a core.hyperparameter(default, range, help).")
            if declaration.default is not None:
                declaration.parse(f"The default of {place}", declaration.default)
            declarations.setdefault(name, []).append(declaration)
            if declaration.default != declarations[name][0].default:
                raise UsageError(
                    f"{place} has another default than an earlier extension gives that name. "
                    "Rename one, or give both one default."
                )
    return declarations


def spaces_for_init(learner: Learner, policy: str, envs: VectorEnv) -> Spaces:
    """What an extension's `init` is told about the policy's spaces and its network's widths."""
    model = learner.model
    agent = learner.agents[0]

    def example_vectors(params: PyTree) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A flat observation, a flat action and the features, of which only the widths matter."""
        inputs = spaces.zeros(model.spaces, (1, 1))
        first = jnp.ones((1, 1), bool)
        outputs = model.apply(params, model.blank_carry(1), inputs, first)
        action = model.actions.as_vectors(spaces.zeros(model.actions.tree))
        return model.flatten_obs(inputs.actor), action, outputs.features

    observation_space = envs.env.observation_space
    action_space = envs.env.action_space
    if envs.is_multi_agent:
        observation_space = observation_space[agent]
        action_space = action_space[agent]
    info_shapes = {name: entry.shape for name, entry in of_agent(envs.info_types, agent).items()}
    obs, action, features = jax.eval_shape(example_vectors, model.param_shapes)
    return Spaces(
        policy,
        observation_space,
        action_space,
        info_shapes,
        obs.shape[-1],
        action.shape[-1],
        features.shape[-1],
    )


def _build(entry: Any) -> Any:
    """The extension for one entry of the setting `extensions`.

    The entry is a name, a class or an object. Or it is a dict with one of those under `name`, whose
    other keys are the class's arguments.
    """
    options = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
    source = options.pop("name")
    if isinstance(source, str):
        source = EXTENSIONS.get(source, source)
    extension = resolve(source)
    label = getattr(extension, "__name__", type(extension).__name__)
    if isinstance(extension, type):
        check_options(extension, options, f"the extension {label}")
        with blaming(f"The extension {label}"):
            extension = extension(**options)
    elif options:
        raise UsageError(f"The extension {label} is already built, so it takes no arguments.")
    _check_methods(extension, label)
    return extension


def _check_methods(extension: Any, label: str) -> None:
    """Refuse a method whose name seems misspelt, and an extension that would never be called."""
    missing = [method for method in _METHODS if not hasattr(extension, method)]
    for name in dir(type(extension)):
        if name in _METHODS or name.startswith("_"):
            continue
        if not callable(getattr(type(extension), name)):
            continue
        similar = get_close_matches(name.lower(), missing, n=1, cutoff=0.85)
        if similar:
            raise UsageError(f"{label}.{name} would never be called. Did you mean {similar[0]!r}?")
    if all(hook in missing for hook in _HOOKS):
        raise UsageError(
            f"The extension {label} does nothing. It must be a class, or an object of one, with "
            f"one of the methods {', '.join(_HOOKS)}."
        )
