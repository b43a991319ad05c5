"""`Config.schedule`: hyperparameters and environment parameters that follow the run's progress.

The *progress* rises from 0 in the first iteration to 1 in the last.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config import (
    Config,
    Hyper,
    PyTree,
    UsageError,
    blaming,
    resolve,
    settings_of,
    unknown_name,
)
from purejaxppo.config.extra import Extra, Reads
from purejaxppo.config.settings import without_policy_prefix
from purejaxppo.environments.params import with_parts
from purejaxppo.environments.spaces import named_parts

LEARNING_RATES = ("lr", "critic_lr")
_PARAMS_PREFIX = "env_params."


class Schedule:
    """All entries of `Config.schedule`. Each is a tuple of points, or a function of the progress.

    Args:
        config: The run's settings.
        params: The environment's default parameters.
        policies: The policies' names.

    Attributes:
        faults: A message for each function that seems to be written for another library.
    """

    def __init__(self, config: Config, params: PyTree, policies: Sequence[str]) -> None:
        self.faults: list[str] = []
        self._entries = {name: resolve(entry) for name, entry in config.schedule.items()}
        self._params = {_PARAMS_PREFIX + name: x for name, x in named_parts(params).items()}

        # A hyperparameter is named for all policies, as `lr`, or for one, as `policies.sender.lr`.
        prefixes = [""] + [f"policies.{policy}." for policy in policies]
        extra_prefixes = tuple(f"{prefix}extra." for prefix in prefixes)
        hyperparameters = {}
        for prefix in prefixes:
            for name, setting in settings_of(config.algorithm).items():
                if setting.is_traced and not setting.is_table:
                    hyperparameters[prefix + name] = setting

        for name, entry in self._entries.items():
            is_known = name in hyperparameters or name in self._params
            if not (is_known or name.startswith(extra_prefixes)):
                for_all = [known for known in hyperparameters if not known.startswith("policies.")]
                choices = [*for_all, *self._params, *hyperparameters]
                raise unknown_name("hyperparameter in schedule:", name, choices)
            if isinstance(entry, tuple):
                self._check_shape(name, np.shape(entry)[1:])
                if name in hyperparameters:
                    for point in entry:
                        hyperparameters[name].parse(f"schedule.{name}", point)
            elif not _takes_hyper(entry):
                self.faults += _argument_faults(name, entry)

    @property
    def written_params(self) -> dict[str, str]:
        """The names of the environment's scheduled parameters, each mapped to "schedule"."""
        names = [name for name in self._entries if name in self._params]
        return {name.removeprefix(_PARAMS_PREFIX): "schedule" for name in names}

    def values(
        self, progress: jax.Array, share_done: jax.Array, hyper: Hyper
    ) -> dict[str, jax.Array]:
        """The value of each entry in one iteration.

        Args:
            progress: From 0 to 1. It never falls, even when a run is extended.
            share_done: The share of `total_steps` that is done, which falls when a run is extended.
                A learning rate follows this, as in annealing, or the new steps would learn nothing.
            hyper: For the functions that take it.
        """
        values = {}
        for name in self._entries:
            is_rate = without_policy_prefix(name) in LEARNING_RATES
            values[name] = self._value(name, share_done if is_rate else progress, hyper)
        return values

    def final_params(self, params: PyTree, hyper: Hyper) -> PyTree:
        """`params` at the end of their schedules, which is the task that evaluation plays."""
        if not self.written_params:
            return params
        hyper = hyper.with_values(extra=Extra(hyper.extra, Reads()))
        end = jnp.ones((), jnp.float32)
        return scheduled_params(params, self.values(end, end, hyper))

    def _value(self, name: str, progress: jax.Array, hyper: Hyper) -> jax.Array:
        """The value of the entry `name` at this `progress`, from its points or its function."""
        entry = self._entries[name]
        if isinstance(entry, tuple):
            value = _interpolate(np.asarray(entry, np.float32), progress)
            # A parameter that is a whole number stays one, if all the points are whole.
            dtype = jnp.asarray(self._params.get(name, 0.0)).dtype
            if not jnp.issubdtype(dtype, jnp.floating) and np.all(np.mod(entry, 1) == 0):
                return jnp.round(value).astype(dtype)
            return value

        with blaming(f"The schedule of {name}"):
            value = entry(progress, hyper=hyper) if _takes_hyper(entry) else entry(progress)
            value = jnp.asarray(value)
        self._check_shape(name, value.shape)
        return value if name in self._params else value.astype(jnp.float32)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        wanted = np.shape(self._params.get(name, 0.0))
        if shape != wanted:
            raise UsageError(f"The schedule of {name} gives values of shape {shape}, not {wanted}.")


def scheduled_hyper(hyper: Hyper, values: Mapping[str, jax.Array]) -> Hyper:
    """`hyper`, with those of `Schedule.values` that are hyperparameters."""
    for name, value in values.items():
        if not name.startswith(_PARAMS_PREFIX):
            field, *path = name.split(".")
            hyper = hyper.with_values(**{field: _with_value(getattr(hyper, field), path, value)})
    return hyper


def scheduled_params(params: PyTree, values: Mapping[str, jax.Array]) -> PyTree:
    """`params`, with those of `Schedule.values` that are the environment's parameters."""
    changes = {}
    for name, value in values.items():
        if name.startswith(_PARAMS_PREFIX):
            changes[name.removeprefix(_PARAMS_PREFIX)] = value
    return with_parts(params, changes)


def _takes_hyper(function: Callable[..., Any]) -> bool:
    return "hyper" in inspect.signature(function).parameters


def _argument_faults(name: str, function: Callable[..., Any]) -> list[str]:
    """A list with one message if `function` seems not to take the progress, or else an empty one.

    Stable-Baselines3 passes the progress that remains, and optax the number of gradient steps.
    """
    argument = next(iter(inspect.signature(function).parameters), "")
    probes = [0, *np.logspace(0, 10, 11)]  # 0, 1, 10, 100, ..., 1e10
    try:
        values = [float(function(jnp.float32(probe))) for probe in probes]
    except Exception:
        return []  # if it fails within the run too, tracing will report the cause
    at_0, at_1 = values[:2]
    at_1e9, at_1e10 = values[-2:]

    rises_from_zero = at_0 == 0 and 0 < at_1 < at_1e9 < at_1e10
    # A function of steps makes only a small share of its change between 0 and 1, and then settles.
    small_share = 0.2 if argument in ("count", "step", "steps") else 0.01
    if "remaining" in argument or (without_policy_prefix(name) == "lr" and rises_from_zero):
        fault = "seems to take the progress that remains, as in Stable-Baselines3"
    elif at_1e9 == at_1e10 and abs(at_1 - at_0) < small_share * np.ptp(values):
        fault = "seems to count steps, and would hardly move"
    else:
        return []
    return [
        f"The schedule of {name} {fault}. Ours get the progress, which rises from 0 to 1: "
        "write [3e-4, 0], `lambda progress: 3e-4 * (1 - progress)`, or "
        "optax.cosine_decay_schedule(3e-4, decay_steps=1)."
    ]


def _with_value(nested: Any, path: Sequence[str], value: jax.Array) -> Any:
    """A copy of the nested `nested`, with `value` under the keys in `path`."""
    if not path:
        return value
    key, *rest = path
    if not rest:
        # This must not look up the old value, which would count as a read of a name in `extra`.
        return nested | {key: value}
    return nested | {key: _with_value(nested.get(key, {}), rest, value)}


def _interpolate(points: np.ndarray, progress: jax.Array) -> jax.Array:
    """Interpolate linearly between `points` [n, ...], which are evenly spaced from 0 to 1."""
    position = progress * (len(points) - 1)
    distances = jnp.abs(position - np.arange(len(points), dtype=np.float32))
    weights = jnp.maximum(1 - distances, 0.0)  # only the two nearest points have any
    new_axes = (1,) * (points.ndim - 1)
    return (weights.reshape(-1, *new_axes) * points).sum(0)
