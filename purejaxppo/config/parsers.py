"""The checks of those settings that are more than a number, a switch or a choice."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from purejaxppo.config import settings as kind
from purejaxppo.config.errors import UsageError
from purejaxppo.config.extra import Extra
from purejaxppo.config.paths import local_path
from purejaxppo.config.ranges import is_range, read_range
from purejaxppo.config.references import is_object, is_reference
from purejaxppo.config.settings import Table

ENCODERS = ("flatten", "one_hot", "cnn", "cnn_channels_first", "cnn_channels_last", "nature_cnn")
EXTENSIONS = {
    "atari": "purejaxppo.extensions:Atari",
    "rnd": "purejaxppo.extensions:RND",
    "lagrangian": "purejaxppo.extensions:Lagrangian",
    "distillation": "purejaxppo.extensions:Distillation",
    "amp": "purejaxppo.extensions:AMP",
    "prediction": "purejaxppo.extensions:Prediction",
    "curriculum": "purejaxppo.extensions:Curriculum",
    "level_replay": "purejaxppo.extensions:LevelReplay",
    "learnability": "purejaxppo.extensions:Learnability",
}
_LONGEST_DELAY = 1024
_any_number = kind.number("a number", lambda x: x == x)


def encoder(name: str, value: Any) -> Any:
    parse = kind.code(ENCODERS)
    if isinstance(value, Mapping):
        by_path = kind.dotted(value).items()
        return Table({part: parse(f"{name}.{part}", entry) for part, entry in by_path})
    return parse(name, value)


def scaling(name: str, value: Any) -> Table:
    if isinstance(value, str):
        raise UsageError("scaling is no setting any more: a stored run keeps its own. Drop it.")
    return kind.table(name, value)


def physics(name: str, value: Any) -> str:
    if isinstance(value, str) and value == "lanes":  # stored runs and files may still say so
        return "auto"
    return kind.choice(("auto", "vmap"))(name, value)


def kernels(name: str, value: Any) -> str:
    if isinstance(value, str) and value == "fused":  # stored runs and files may still say so
        return "auto"
    return kind.choice(("auto", "plain"))(name, value)


def optimizer(name: str, value: Any) -> Any:
    if not (isinstance(value, str) or callable(value)):
        raise UsageError(
            f"{name} must be a name such as 'adam', or a function of the learning rate, which "
            "comes from lr: pass optax.adamw or `lambda lr: optax.adamw(lr, b1=0.8)`, "
            f"not a {type(value).__name__}."
        )
    return value


def policy_of(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        if not all(isinstance(policy, str) for policy in value.values()):
            raise kind.invalid(name, value, "a policy's name for each agent")
        return kind.freeze(value)
    return kind.code(("separate", "shared"))(name, "separate" if value is None else value)


def opponent(name: str, value: Any) -> Any:
    if isinstance(value, str) and value == "random":
        return value
    if not (hasattr(value, "act") or isinstance(value, str | os.PathLike)):
        raise kind.invalid(name, value, "random, a run's folder, a policy's file, or a policy")
    return _absolute(value)


def extensions(name: str, value: Any) -> tuple[Any, ...]:
    if value is None or value == "none":
        return ()
    is_typed_list = isinstance(value, str) and "," in value
    entries = [x.strip() for x in value.split(",")] if is_typed_list else value
    return tuple(map(_extension, entries if kind.is_sequence(entries) else [entries]))


def schedule(name: str, value: Any) -> Table:
    def line(path: str, entry: Any) -> Any:
        if callable(entry) or is_reference(entry):
            return entry
        return _numbers(path, entry, "a list of numbers, such as [0.05, 0], or a function")

    by_name = kind.dotted(kind.table(name, value)).items()
    return Table({n: line(f"{name}.{n}", x) for n, x in by_name if not _is_unset(x)})


def randomize(name: str, value: Any) -> Any:
    def draws(path: str, entry: Any) -> Any:
        if isinstance(entry, str):
            read_range(path, entry)
            return entry
        return _numbers(path, entry, 'a list of values, or a range such as "0.5..2"')

    if not isinstance(value, Mapping):
        return kind.code()(name, value)
    by_name = kind.dotted(value).items()
    return Table({n: draws(f"{name}.{n}", x) for n, x in by_name if not _is_unset(x)}) or None


@kind.taking_whole_numbers
def action_delay(name: str, value: Any) -> Any:
    steps = kind.whole(0, _LONGEST_DELAY)
    if is_range(value):
        low, high, log, _ = read_range(name, value, whole=True)
        if log or low < 0 or high > _LONGEST_DELAY:
            raise kind.invalid(name, value, f"an even range within 0..{_LONGEST_DELAY}")
        return value
    if not kind.is_sequence(value):
        return steps(name, value)
    if not value:
        raise kind.invalid(name, value, "a number of steps, a list of them, or a range")
    delays = tuple(steps(name, each) for each in value)
    return delays if any(delays) else 0


def possible_delays(value: Any) -> list[int]:
    """What an episode draws from, given a checked `action_delay`."""
    if not isinstance(value, str):
        return np.ravel(value).tolist()
    low, high, *_ = read_range("action_delay", value)
    return [*range(int(low), int(high) + 1)]


def obs_noise(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        by_part = kind.dotted(value).items()
        return Table({n: _deviation(f"{name}.{n}", x) for n, x in by_part if not _is_unset(x)})
    return _deviation(name, value)


def extra(name: str, value: Any) -> Mapping[str, Any]:
    if isinstance(value, Extra):
        return value
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise kind.invalid(name, value, "a table of names and numbers")
    return {key: _any_number(f"{name}.{key}", number) for key, number in value.items()}


def has_teacher(extension: Any) -> bool:
    """For an entry of `extensions`."""
    is_table = isinstance(extension, Mapping)
    return is_table and extension["name"] == "distillation" and "teacher" in extension


def _absolute(value: Any) -> Any:
    """A path becomes absolute, so that it means the same from any working directory."""
    if isinstance(value, str | os.PathLike) and not is_object(value):
        return str(local_path(value).absolute())
    return value


def _extension(entry: Any) -> Any:
    if isinstance(entry, str):
        return kind.code([*EXTENSIONS])("extension", entry)
    if not isinstance(entry, Mapping):
        return entry
    if "name" not in entry:
        raise kind.invalid("extensions", entry, 'a table with a name, as in {name = "rnd"}')
    options = {**entry, "name": _extension(entry["name"])}
    if has_teacher(entry):
        options["teacher"] = _absolute(entry["teacher"])
    if options["name"] == "amp" and "demonstrations" in options:
        options["demonstrations"] = _absolute(entry["demonstrations"])
    return kind.freeze(options)


def _deviation(name: str, value: Any) -> Any:
    wanted = 'a deviation of at least 0, a list with one for each element, or a range like "0..0.1"'
    if is_range(value):
        lowest = read_range(name, value).low
    elif kind.is_sequence(value) or np.ndim(value):
        value = _numbers(name, value, wanted)
        lowest = np.min(value)
    else:
        lowest = value = float(kind.non_negative(name, value))
    if lowest < 0:
        raise kind.invalid(name, value, wanted)
    return value


def _is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value == "none")


def _numbers(name: str, value: Any, wanted: str) -> tuple[Any, ...]:
    try:
        array = np.asarray([*map(kind.as_number, value)] if kind.is_sequence(value) else value)
    except (ValueError, TypeError):
        raise kind.invalid(name, value, wanted) from None
    if not (array.dtype.kind in "biuf" and array.ndim and array.size and np.isfinite(array).all()):
        raise kind.invalid(name, value, wanted)
    return kind.freeze(array.tolist())
