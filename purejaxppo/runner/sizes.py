"""How much memory a traced program needs at the least, and which settings make it so much."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from purejaxppo.config import Config, Options, UsageError, settings_of
from purejaxppo.config.options import OPTION_FIELDS

# An iteration can't be stopped or saved half-way, and it keeps the metrics of each update.
MOST_UPDATES = 2**20
# XLA may compute other operations' arrays in passing, but it stores what these read and give.
_STORING = ("scan", "while", "dot_general", "conv_general_dilated", "ffi_call")


def count_bytes(arrays: Iterable[Any]) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def in_gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if size < 1e11 else f"{size / 1e9:,.0f} GB"


def stored_arrays(jaxpr: Any) -> Iterator[Any]:
    """The shapes of the arrays that running it is sure to store, though not all at once."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in _STORING:
            for variable in (*equation.invars, *equation.outvars):
                if isinstance(variable.aval, jax.core.ShapedArray):
                    yield variable.aval
        for inner in jaxprs_in_params(equation.params):
            yield from stored_arrays(inner)


def refuse_too_many_updates(config: Config) -> None:
    if config.epochs * config.minibatches > MOST_UPDATES:
        raise UsageError(
            f"epochs × minibatches = {config.epochs * config.minibatches:,} updates in each "
            f"iteration, and the limit is {MOST_UPDATES:,}. Lower either."
        )


def settings_behind(
    arrays: Sequence[Any], configs: Sequence[Config], options: Options
) -> list[str]:
    """As `name = value`: those that the shapes of the largest `arrays` are multiples of.

    Where the user has raised some above their defaults, it names only those, the most raised first.
    """
    largest = max(count_bytes([x]) for x in arrays)
    lengths = {length for x in arrays if count_bytes([x]) > largest / 10 for length in x.shape}
    counts = [("eval_episodes", options.eval_episodes, OPTION_FIELDS["eval_episodes"].default)]
    for config in configs:
        for name, declared in settings_of(config.algorithm).items():
            if not declared.is_traced and name not in ("total_steps", "policies"):
                counts.extend(_counts(name, getattr(config, name), declared.default))

    unexplained = lengths - {value for _, value, _ in counts}
    raised: dict[str, float] = {}
    for name, value, default in counts:
        is_factor = value > 1 and any(length % value == 0 for length in unexplained)
        if value > default and (value in lengths or is_factor):
            raised[f"{name} = {value:,}"] = value / max(default, 1)
    if raised:
        return sorted(raised, key=raised.__getitem__, reverse=True)
    longest = max(lengths, default=0)
    return sorted({f"{name} = {value:,}" for name, value, _ in counts if value == longest})


def _counts(name: str, value: Any, default: Any) -> Iterator[tuple[str, int, int]]:
    """The whole numbers in a setting, which may be a list or a table, each with its default."""
    if isinstance(value, Mapping):
        for key, entry in value.items():
            yield from _counts(f"{name}.{key}", entry, None)
    elif isinstance(value, tuple):
        for entry in value:
            yield from _counts(name, entry, default[0] if default else None)
    elif type(value) is int:
        yield name, value, default if type(default) is int else 1
