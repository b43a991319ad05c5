"""The sizes of the arrays in a traced program, and the settings that make them large."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from purejaxppo.config import Config, Options, UsageError, settings_of
from purejaxppo.config.options import OPTION_FIELDS

# An iteration can't be stopped or saved half-way, and it stores the metrics of each update.
_MAX_UPDATES_PER_ITERATION = 2**20
# XLA may fuse other operations and never store their arrays. It does store the inputs and the
# outputs of these.
_UNFUSED_PRIMITIVES = ("scan", "while", "dot_general", "conv_general_dilated", "ffi_call")


class _IntegerSetting(NamedTuple):
    name: str
    value: int
    default: int

    def __str__(self) -> str:
        return f"{self.name} = {self.value:,}"


def count_bytes(arrays: Iterable[Any]) -> int:
    """The total size of these arrays. Each needs only a `shape` and a `dtype`."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def in_gigabytes(size: float) -> str:
    """A number of bytes as text, such as "0.41 GB" or "1,200 GB"."""
    gigabytes = size / 1e9
    return f"{gigabytes:.3g} GB" if gigabytes < 100 else f"{gigabytes:,.0f} GB"


def stored_arrays(jaxpr: Any) -> Iterator[Any]:
    """Yield the shape and dtype of each array that the program is sure to store at some time."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in _UNFUSED_PRIMITIVES:
            for variable in (*equation.invars, *equation.outvars):
                if isinstance(variable.aval, jax.core.ShapedArray):
                    yield variable.aval
        for inner_jaxpr in jaxprs_in_params(equation.params):
            yield from stored_arrays(inner_jaxpr)


def refuse_too_many_updates(config: Config) -> None:
    """Raise a `UsageError` if one iteration would take an unreasonable number of gradient steps."""
    updates = config.epochs * config.minibatches
    if updates > _MAX_UPDATES_PER_ITERATION:
        raise UsageError(
            f"epochs × minibatches = {updates:,} updates in each iteration, and the limit is "
            f"{_MAX_UPDATES_PER_ITERATION:,}. Lower either."
        )


def settings_behind(
    arrays: Sequence[Any], configs: Sequence[Config], options: Options
) -> list[str]:
    """The settings that are likely to have made the largest `arrays` large, as `name = value`.

    A setting is a suspect if the user has raised it above its default, and an axis of such an
    array equals it or is a multiple of it. The one raised most comes first. Without any suspect,
    the result is the settings that equal the longest axis.
    """
    largest = max(count_bytes([array]) for array in arrays)
    axis_lengths = set()
    for array in arrays:
        if count_bytes([array]) > largest / 10:
            axis_lengths.update(array.shape)

    settings = _integer_settings(configs, options)
    # An axis that equals no setting may be a product, such as num_envs × rollout_steps.
    products = axis_lengths - {setting.value for setting in settings}
    times_default: dict[str, float] = {}
    for setting in settings:
        is_factor = setting.value > 1 and any(length % setting.value == 0 for length in products)
        if setting.value > setting.default and (setting.value in axis_lengths or is_factor):
            times_default[str(setting)] = setting.value / max(setting.default, 1)
    if times_default:
        return sorted(times_default, key=lambda text: times_default[text], reverse=True)
    longest = max(axis_lengths, default=0)
    return sorted({str(setting) for setting in settings if setting.value == longest})


def _integer_settings(configs: Sequence[Config], options: Options) -> list[_IntegerSetting]:
    """Every whole number in the settings that could be the length of an axis."""
    default_episodes = OPTION_FIELDS["eval_episodes"].default
    settings = [_IntegerSetting("eval_episodes", options.eval_episodes, default_episodes)]
    for config in configs:
        for name, declared in settings_of(config.algorithm).items():
            if not declared.is_traced and name not in ("total_steps", "planned_steps", "policies"):
                settings.extend(_integers_in(name, getattr(config, name), declared.default))
    return settings


def _integers_in(name: str, value: Any, default: Any) -> Iterator[_IntegerSetting]:
    """The whole numbers in one setting, whose value may also be a tuple or a dict of them."""
    if isinstance(value, Mapping):
        for key, entry in value.items():
            yield from _integers_in(f"{name}.{key}", entry, None)
    elif isinstance(value, tuple):
        default_entry = default[0] if default else None
        for entry in value:
            yield from _integers_in(name, entry, default_entry)
    elif type(value) is int:  # `isinstance` would also accept True and False.
        yield _IntegerSetting(name, value, default if type(default) is int else 1)
