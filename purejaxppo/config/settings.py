"""Parsers, which check and tidy a setting's value, and the tables that settings come in.

A *table* is TOML's word for a dict of names and values. A *reference* names code in text, as in
`file.py:Name`.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from purejaxppo.config.errors import UsageError, unknown_name
from purejaxppo.config.references import is_reference

# A parser takes a setting's name and a value. It returns the value in its standard form, or raises
# a `UsageError` that names the setting.
Parser = Callable[[str, Any], Any]

_LARGEST_COUNT = 2**31 - 1  # JAX counts in int32
_DEEPEST = 32  # how deep lists and tables may be nested
_SCIENTIFIC = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # as in 3e-4
WIDEST_LAYER = 2**24


class Table(dict[str, Any]):
    """A dict that is hashable and read-only, so that a `Config` can hold one."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (dict(self),)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("Settings are read-only: use replace().")

    __setitem__ = __delitem__ = update = pop = popitem = clear = setdefault = _refuse


def as_number(value: Any) -> Any:
    """Text such as "3e-4" as a float, since YAML 1.1 reads it as text. Other values stay."""
    if isinstance(value, str) and _SCIENTIFIC.fullmatch(value):
        return float(value)
    return value


def without_arrays(value: Any) -> Any:
    """An array as a Python number or as lists. Any other value comes back as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_sequence(value: Any) -> bool:
    """Whether it is a list, a tuple, or the like, such as Hydra's. Text and named tuples aren't."""
    is_one_thing = isinstance(value, str | bytes) or hasattr(type(value), "_fields")
    return isinstance(value, Sequence) and not is_one_thing


def check_depth(name: str, value: Any, levels_left: int = _DEEPEST) -> None:
    """Refuse lists or tables that are nested so deep that reading them would overflow the stack."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if not is_sequence(value):
        return
    for entry in value:
        if levels_left == 0:
            raise too_deep(name)
        check_depth(name, entry, levels_left - 1)


def too_deep(name: str) -> UsageError:
    return UsageError(f"{name} nests lists or tables more than {_DEEPEST} deep. Flatten them.")


def freeze(value: Any) -> Any:
    """A hashable, read-only copy: each dict within becomes a `Table`, and each list a tuple."""
    if isinstance(value, Mapping):
        return Table({name: freeze(entry) for name, entry in value.items()})
    if is_sequence(value):
        return tuple(freeze(entry) for entry in value)
    return value


def dotted(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten nested tables into one, with names such as `policies.sender.lr`."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            for inner_name, entry in dotted(value).items():
                flat[f"{name}.{inner_name}"] = entry
        else:
            flat[name] = value
    return flat


def values_in(value: Any) -> list[Any]:
    """All single values that the lists and tables in `value` hold, however deep."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if not is_sequence(value):
        return [value]
    values = []
    for entry in value:
        values += values_in(entry)
    return values


def without_policy_prefix(name: str) -> str:
    """A dotted name without any policy: both `lr` and `policies.sender.lr` give `lr`."""
    return name.split(".", 2)[-1] if name.startswith("policies.") else name


def plain(value: Any) -> Any:
    """`value` in JSON's types. NaN becomes None, infinity "inf", and code its name."""
    if isinstance(value, Mapping):
        return {key: plain(entry) for key, entry in value.items()}
    if isinstance(value, tuple) or is_sequence(value):
        return [plain(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, str | int | float | None):
        return value
    return getattr(value, "__name__", type(value).__name__)


def invalid(name: str, value: Any, wanted: str) -> UsageError:
    """The error for a value that the setting `name` can't take. `wanted` says what it can."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?[\d.]+(e-?\d+)?|true|false", value):
        wanted += ", without quotes"
    return UsageError(f"{name} = {value!r} is not valid: use {wanted}.")


def whole(minimum: int, maximum: int = _LARGEST_COUNT) -> Parser:
    """A parser of whole numbers in a range. One may be written as a float, such as 1e7."""

    def parse(name: str, value: Any) -> int:
        value = as_number(value)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if is_number and minimum <= value <= maximum and float(value).is_integer():
            return int(value)
        # A huge maximum is mentioned only to someone who has exceeded it.
        is_too_large = is_number and value > maximum
        if maximum < 2**20 or is_too_large:
            raise invalid(name, value, f"a whole number {minimum} to {maximum}")
        raise invalid(name, value, f"a whole number of at least {minimum}")

    return taking_whole_numbers(parse)


def takes_whole_numbers(parse: Parser) -> bool:
    """Whether this parser is marked as one of whole numbers, by `taking_whole_numbers`."""
    return getattr(parse, "is_whole", False)


def taking_whole_numbers(parse: Any) -> Parser:
    """Mark a parser, so that a sweep draws only whole numbers from a range for its setting."""
    parse.is_whole = True
    return parse


def number(wanted: str, accepts: Callable[[Any], Any]) -> Parser:
    """A parser of a real number, or an array of them. A traced value can't be checked, and passes.

    Args:
        wanted: What is valid, for messages, as in "a number from 0 to 1".
        accepts: From a NumPy array, it says for each element whether that is valid.
    """

    def parse(name: str, value: Any) -> Any:
        import jax  # here, so that reading runs needn't wait for it

        if isinstance(value, jax.core.Tracer):
            return value
        if callable(value) or is_reference(value):
            raise UsageError(
                f"{name} must be a number. To change it over the run, give schedule.{name} a list "
                "such as [3e-4, 0], or a function of the progress, which rises from 0 to 1."
            )
        value = as_number(value)
        is_array = isinstance(value, jax.Array | np.ndarray)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not ((is_array or is_number) and np.all(accepts(np.asarray(value, np.float64)))):
            raise invalid(name, value, wanted)
        return value if is_array else float(value)

    return parse


fraction = number("a number from 0 to 1", lambda x: (x >= 0) & (x <= 1))
non_negative = number("a finite number of at least 0", lambda x: (x >= 0) & (x < math.inf))
positive = number("a finite number above 0", lambda x: (x > 0) & (x < math.inf))
limit = number("a number above 0, or inf for no limit", lambda x: x > 0)


def switch(name: str, value: Any) -> bool:
    """Parse true or false."""
    if not isinstance(value, bool | np.bool_):
        raise invalid(name, value, "true or false")
    return bool(value)


@taking_whole_numbers
def widths(name: str, value: Any) -> tuple[int, ...]:
    """Parse the widths of layers, such as [64, 64]. One number stands for one layer."""
    entries = value if is_sequence(value) else [value]
    try:
        return tuple(whole(1, WIDEST_LAYER)(name, entry) for entry in entries)
    except UsageError:
        raise invalid(name, value, f"widths of 1 to {WIDEST_LAYER}, such as [64, 64]") from None


def table(name: str, value: Any) -> Table:
    """Parse a table of names and values."""
    if not isinstance(value, Mapping):
        raise invalid(name, value, "a table of names and values")
    return freeze(value)


def choice(options: Collection[str]) -> Parser:
    """A parser of one of the names in `options`."""

    def parse(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in options:
            raise unknown_name(name, value, options)
        return value

    return parse


def code(options: Collection[str] = ()) -> Parser:
    """A parser of a function or class, a reference to one, or one of the names in `options`."""

    def parse(name: str, value: Any) -> Any:
        if callable(value) or is_reference(value):
            return value
        if options:
            return choice(options)(name, value)
        raise invalid(name, value, "a function or class, or its place, as in file.py:Name")

    return parse


def optional(parse: Parser) -> Parser:
    """A parser that also takes None. TOML has no null, so "none" stands for it."""

    def unless_none(name: str, value: Any) -> Any:
        if value is None or value == "none":
            return None
        return parse(name, value)

    return taking_whole_numbers(unless_none) if takes_whole_numbers(parse) else unless_none
