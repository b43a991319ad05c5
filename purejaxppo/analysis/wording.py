"""Values and names as they stand in a label or a sentence."""

import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

ABSENT = "–"  # A table shows this where there is no value.
_DELETE_INVISIBLE = str.maketrans("", "", "\u00ad\u200b\u200e\u200f\u2060\ufeff")
_Item = TypeVar("_Item", bound=Hashable)


def clean_name(name: str) -> str:
    """One spelling for all forms of `name` that look alike, whatever their spaces and accents."""
    name = name.translate(_DELETE_INVISIBLE)
    name = name.replace("\N{NON-BREAKING HYPHEN}", "-")
    return unicodedata.normalize("NFC", " ".join(name.split()))


def as_text(value: Any) -> str:
    """A setting's `value` as it stands in a label."""
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if value is None:
        return ABSENT
    if not isinstance(value, float):
        return str(value)
    if np.isnan(value):
        return ABSENT
    if value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    # A number that a person typed keeps all its digits. One that was drawn at random is rounded.
    text = f"{value:.8g}"
    if float(text) == value:
        return text
    return f"{value:.5g}"


def as_steps(steps: Iterable[int]) -> str:
    """The range of `steps`, such as "2,048 steps" or "2,048 to 4,096 steps"."""
    ordered = sorted(set(steps))
    if not ordered:
        return "an unknown number of steps"
    if len(ordered) == 1:
        return counted(ordered[0], "step")
    return f"{ordered[0]:,} to {ordered[-1]:,} steps"


def unique(items: Iterable[_Item]) -> list[_Item]:
    """The `items` without repeats, in the order in which they first come."""
    return list(dict.fromkeys(items))


def listed(names: Iterable[str], most: int = 4, last: str = "and") -> str:
    """Join some names, as in "a, b, c, d and 3 more".

    Args:
        names: The names. Repeats are dropped.
        most: How many to spell out. The rest are counted.
        last: The word before the last one.
    """
    distinct = unique(names)
    if len(distinct) > most:
        distinct = [*distinct[:most], f"{len(distinct) - most} more"]
    if len(distinct) < 2:
        return "".join(distinct)
    return f"{', '.join(distinct[:-1])} {last} {distinct[-1]}"


def quoted(names: Iterable[str], most: int = 4) -> str:
    """Like `listed`, with each of the `names` in quotation marks."""
    return listed([f"“{name}”" for name in names], most)


def counted(count: int, noun: str) -> str:
    """The `count` with its `noun`, such as "1 seed" or "2,000 seeds"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
