"""`Config.schedule`: hyperparameters and environment parameters that follow the run's progress."""

import inspect
from collections.abc import Mapping, Sequence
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
from purejaxppo.config.settings import own_name
from purejaxppo.environments.params import with_parts
from purejaxppo.environments.spaces import named_parts

LEARNING_RATES = ("lr", "critic_lr")
_PARAMS = "env_params."


class Schedule:
    def __init__(self, config: Config, params: PyTree, policies: Sequence[str]) -> None:
        self.faults: list[str] = []
        self._lines = {name: resolve(line) for name, line in config.schedule.items()}
        declared = settings_of(config.algorithm)
        self._params = {_PARAMS + name: x for name, x in named_parts(params).items()}
        numbers = [name for name, x in declared.items() if x.is_traced and not x.is_table]
        owners = ["", *(f"policies.{policy}." for policy in policies)]
        known = {owner + name: name for owner in owners for name in numbers}
        for name, line in self._lines.items():
            is_extra = name.startswith(tuple(f"{owner}extra." for owner in owners))
            if not (name in known or name in self._params or is_extra):
                raise unknown_name(
                    "hyperparameter in schedule:", name, [*numbers, *self._params, *known]
                )
            if isinstance(line, tuple):
                self._check_shape(name, np.shape(line)[1:])
                for value in line if name in known else ():
                    declared[known[name]].parse(f"schedule.{name}", value)
            elif "hyper" not in inspect.signature(line).parameters:
                self.faults += _argument_faults(name, line)

    @property
    def written_params(self) -> dict[str, str]:
        return {
            name.removeprefix(_PARAMS): "schedule" for name in self._lines if name in self._params
        }

    def values(self, progress: jax.Array, share: jax.Array, hyper: Hyper) -> dict[str, jax.Array]:
        """`share` is how much of `total_steps` is done. It falls back when a run is extended.

        A learning rate follows it, as annealing does, or the further steps would learn nothing.
        """
        values = {}
        for name in self._lines:
            is_rate = own_name(name) in LEARNING_RATES
            values[name] = self._value(name, share if is_rate else progress, hyper)
        return values

    def final_params(self, params: PyTree, hyper: Hyper) -> PyTree:
        """What evaluation plays with: one yardstick for the whole run."""
        hyper, end = hyper.with_values(extra=Extra(hyper.extra, Reads())), jnp.ones((), jnp.float32)
        if not self.written_params:
            return params
        return scheduled_params(params, self.values(end, end, hyper))

    def _value(self, name: str, progress: jax.Array, hyper: Hyper) -> jax.Array:
        line = self._lines[name]
        if isinstance(line, tuple):
            value = _interpolate(np.asarray(line, np.float32), progress)
            default = jnp.asarray(self._params.get(name, 0.0))
            is_whole = not jnp.issubdtype(default.dtype, jnp.floating) and not np.any(
                np.mod(line, 1)
            )
            return jnp.round(value).astype(default.dtype) if is_whole else value
        with blaming(f"The schedule of {name}"):
            wants_hyper = "hyper" in inspect.signature(line).parameters
            value = jnp.asarray(line(progress, **({"hyper": hyper} if wants_hyper else {})))
        self._check_shape(name, value.shape)
        return value if name in self._params else value.astype(jnp.float32)

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        wanted = np.shape(self._params.get(name, 0.0))
        if shape != wanted:
            raise UsageError(f"The schedule of {name} gives values of shape {shape}, not {wanted}.")


def _argument_faults(name: str, line: Any) -> list[str]:
    """Other libraries count down the progress that remains, or count up gradient steps."""
    argument = next(iter(inspect.signature(line).parameters), "")
    try:
        values = [float(line(jnp.float32(x))) for x in (0, *np.logspace(0, 10, 11))]
    # Tracing it will name the cause, if it fails within the run too.
    except Exception:
        return []
    first, last, *_, far, farther = values
    is_slow = 0.2 if argument in ("count", "step", "steps") else 0.01
    fault = None
    if "remaining" in argument or (own_name(name) == "lr" and first == 0 < last < far < farther):
        fault = "seems to take the progress that remains, as in Stable-Baselines3"
    elif far == farther and abs(last - first) < is_slow * np.ptp(values):
        fault = "seems to count steps, and would hardly move"
    if fault is None:
        return []
    return [
        f"The schedule of {name} {fault}. Ours get the progress, which rises from 0 to 1: "
        "write [3e-4, 0], `lambda progress: 3e-4 * (1 - progress)`, or "
        "optax.cosine_decay_schedule(3e-4, decay_steps=1)."
    ]


def scheduled_hyper(hyper: Hyper, values: Mapping[str, jax.Array]) -> Hyper:
    for name, value in values.items():
        if not name.startswith(_PARAMS):
            first, *path = name.split(".")
            hyper = hyper.with_values(**{first: _put(getattr(hyper, first), path, value)})
    return hyper


def scheduled_params(params: PyTree, values: Mapping[str, jax.Array]) -> PyTree:
    own = {n.removeprefix(_PARAMS): x for n, x in values.items() if n.startswith(_PARAMS)}
    return with_parts(params, own)


def _put(table: Any, path: Sequence[str], value: jax.Array) -> Any:
    if not path:
        return value
    return table | {path[0]: _put(table.get(path[0], {}) if path[1:] else {}, path[1:], value)}


def _interpolate(points: Any, progress: jax.Array) -> jax.Array:
    """Straight lines through `points` [n, ...], which are evenly spaced from 0 to 1."""
    distances = jnp.abs(progress * (len(points) - 1) - np.arange(len(points), dtype=np.float32))
    weights = jnp.maximum(1 - distances, 0.0)
    return (weights.reshape(-1, *[1] * (points.ndim - 1)) * points).sum(0)
