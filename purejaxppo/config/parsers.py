"""The parsers of those settings that are more than a number, a switch or a choice.

Each parser is named after its setting, and takes that `name`, for messages, and the user's `value`.
It returns the value in its standard form, or raises a `UsageError`.

A *table* is TOML's word for a dict of names and values. `kind` is the module of basic parsers.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from purejaxppo.config import settings as kind
from purejaxppo.config.errors import UsageError
from purejaxppo.config.extra import Extra
from purejaxppo.config.paths import local_path
from purejaxppo.config.ranges import is_range, read_range
from purejaxppo.config.references import is_object_placeholder, is_reference
from purejaxppo.config.settings import Parser, Table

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
# The option of a built-in extension that may be a path, by the extension's name.
_PATH_OPTIONS = {"distillation": "teacher", "amp": "demonstrations"}
_LONGEST_DELAY = 1024
_any_number = kind.number("a number", lambda x: ~np.isnan(x))


def encoder(name: str, value: Any) -> Any:
    """One encoder for the whole observation, or a table with one for each of its parts."""
    parse = kind.code(ENCODERS)
    if not isinstance(value, Mapping):
        return parse(name, value)
    by_part = kind.dotted(value)
    return Table({part: parse(f"{name}.{part}", entry) for part, entry in by_part.items()})


def scaling(name: str, value: Any) -> Table:
    """Parse how a stored run scales its inputs. Text is refused: users no longer choose this."""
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
    """A name, or a function from the learning rate to an optax optimiser."""
    if not (isinstance(value, str) or callable(value)):
        raise UsageError(
            f"{name} must be a name such as 'adam', or a function of the learning rate, which "
            "comes from lr: pass optax.adamw or `lambda lr: optax.adamw(lr, b1=0.8)`, "
            f"not a {type(value).__name__}."
        )
    return value


def policy_of(name: str, value: Any) -> Any:
    """Each agent's policy: "separate", "shared", a table by agent, or a function of the agent."""
    if isinstance(value, Mapping):
        if not all(isinstance(policy, str) for policy in value.values()):
            raise kind.invalid(name, value, "a policy's name for each agent")
        return kind.freeze(value)
    if value is None:
        return "separate"
    return kind.code(("separate", "shared"))(name, value)


def opponent(name: str, value: Any) -> Any:
    """The word "random", a policy, or the path of a run or of a policy's file."""
    if isinstance(value, str) and value == "random":
        return value
    if not (hasattr(value, "act") or isinstance(value, str | os.PathLike)):
        raise kind.invalid(name, value, "random, a run's folder, a policy's file, or a policy")
    return _absolute(value)


def extensions(name: str, value: Any) -> tuple[Any, ...]:
    """One extension, a list of them, or their names with commas between, as in a flag."""
    if value is None or value == "none":
        return ()
    if isinstance(value, str) and "," in value:
        entries = [entry.strip() for entry in value.split(",")]
    elif kind.is_sequence(value):
        entries = value
    else:
        entries = [value]
    return tuple(_extension(entry) for entry in entries)


def schedule(name: str, value: Any) -> Table:
    """A table with a list of points, or a function of the progress, for each scheduled name."""
    return _parse_entries(name, kind.table(name, value), _schedule_entry)


def randomize(name: str, value: Any) -> Any:
    """A function that draws the parameters, or a table with a list or a range for each."""
    if not isinstance(value, Mapping):
        return kind.code()(name, value)
    return _parse_entries(name, value, _randomize_entry) or None


@kind.taking_whole_numbers
def action_delay(name: str, value: Any) -> Any:
    """A number of steps, or a list or a range from which each episode draws one."""
    parse_steps = kind.whole(0, _LONGEST_DELAY)
    if is_range(value):
        bounds = read_range(name, value, whole=True)
        if bounds.log or bounds.low < 0 or bounds.high > _LONGEST_DELAY:
            raise kind.invalid(name, value, f"an even range within 0..{_LONGEST_DELAY}")
        return value
    if not kind.is_sequence(value):
        return parse_steps(name, value)
    if not value:
        raise kind.invalid(name, value, "a number of steps, a list of them, or a range")
    delays = tuple(parse_steps(name, delay) for delay in value)
    return delays if any(delays) else 0


def possible_delays(value: Any) -> list[int]:
    """The delays from which an episode draws, given a parsed `action_delay`."""
    if not isinstance(value, str):
        return np.ravel(value).tolist()
    bounds = read_range("action_delay", value)
    return list(range(int(bounds.low), int(bounds.high) + 1))


def obs_noise(name: str, value: Any) -> Any:
    """One standard deviation for the whole observation, or a table with one for each part."""
    if isinstance(value, Mapping):
        return _parse_entries(name, value, _deviation)
    return _deviation(name, value)


def extra(name: str, value: Any) -> Mapping[str, Any]:
    """A table of numbers, which extensions and users' functions read from `hyper.extra`."""
    if isinstance(value, Extra):  # it was parsed before, and reading it here would count as a use
        return value
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise kind.invalid(name, value, "a table of names and numbers")
    return {key: _any_number(f"{name}.{key}", number) for key, number in value.items()}


def _parse_entries(name: str, table: Mapping[str, Any], parse: Parser) -> Table:
    """Flatten `table` to dotted names, and parse each entry. An entry that is "none" is dropped."""
    parsed = {}
    for key, entry in kind.dotted(table).items():
        is_none = entry is None or (isinstance(entry, str) and entry == "none")
        if not is_none:
            parsed[key] = parse(f"{name}.{key}", entry)
    return Table(parsed)


def _schedule_entry(name: str, value: Any) -> Any:
    """Parse one schedule: a function, its place as `file.py:name`, or a list of numbers."""
    if callable(value) or is_reference(value):
        return value
    return _numbers(name, value, "a list of numbers, such as [0.05, 0], or a function")


def _randomize_entry(name: str, value: Any) -> Any:
    """Parse what one parameter is drawn from: a range such as "0.5..2", or a list of values."""
    if isinstance(value, str):
        read_range(name, value)  # only to check it
        return value
    return _numbers(name, value, 'a list of values, or a range such as "0.5..2"')


def _absolute(value: Any) -> Any:
    """Make a path absolute, so that it works from any directory. Other values stay as they are."""
    if isinstance(value, str | os.PathLike) and not is_object_placeholder(value):
        return str(local_path(value).absolute())
    return value


def _extension(entry: Any) -> Any:
    """Parse one extension: a name, an object, or a table with a `name` and its arguments."""
    if isinstance(entry, str):
        return kind.code([*EXTENSIONS])("extension", entry)
    if not isinstance(entry, Mapping):
        return entry
    if "name" not in entry:
        raise kind.invalid("extensions", entry, 'a table with a name, as in {name = "rnd"}')
    options = {**entry, "name": _extension(entry["name"])}
    for extension, option in _PATH_OPTIONS.items():
        if options["name"] == extension and option in options:
            options[option] = _absolute(options[option])
    return kind.freeze(options)


def _deviation(name: str, value: Any) -> Any:
    """Parse a standard deviation of noise: a number, a list or a range, with nothing below 0."""
    wanted = 'a deviation of at least 0, a list with one for each element, or a range like "0..0.1"'
    if is_range(value):
        lowest = read_range(name, value).low
    elif kind.is_sequence(value) or np.ndim(value):
        value = _numbers(name, value, wanted)
        lowest = np.min(value)
    else:
        value = float(kind.non_negative(name, value))
        lowest = value
    if lowest < 0:
        raise kind.invalid(name, value, wanted)
    return value


def _numbers(name: str, value: Any, wanted: str) -> tuple[Any, ...]:
    """Parse a list or an array of finite numbers, which may have several axes."""
    try:
        if kind.is_sequence(value):
            array = np.asarray([kind.as_number(entry) for entry in value])
        else:
            array = np.asarray(value)
    except (ValueError, TypeError):
        raise kind.invalid(name, value, wanted) from None
    is_numeric = array.dtype.kind in "biuf"  # boolean, integer, unsigned or float
    if not (is_numeric and array.ndim > 0 and array.size > 0 and np.isfinite(array).all()):
        raise kind.invalid(name, value, wanted)
    return kind.freeze(array.tolist())
