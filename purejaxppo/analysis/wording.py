"""Values and names as they stand in a label or a sentence."""

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np

ABSENT = "–"
_INVISIBLE = str.maketrans("", "", "\u00ad\u200b\u200e\u200f\u2060\ufeff")


def clean_name(name: str) -> str:
    """Names that look alike become equal, however their spaces and accents were typed."""
    words = name.translate(_INVISIBLE).replace("\u2011", "-").split()
    return unicodedata.normalize("NFC", " ".join(words))


def as_text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return ABSENT
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < 1e15
        if is_whole:
            return str(int(value))
        # A number that was typed keeps all its digits, and one that was drawn is rounded.
        return f"{value:.8g}" if float(f"{value:.8g}") == value else f"{value:.5g}"
    return str(value)


def as_steps(steps: Iterable[int]) -> str:
    """Such as "2,048 steps", or "2,048 to 4,096 steps"."""
    ordered = sorted(set(steps))
    if len(ordered) == 1:
        return counted(ordered[0], "step")
    return f"{ordered[0]:,} to {ordered[-1]:,} steps"


def listed(names: Iterable[str], most: int = 4, last: str = "and") -> str:
    """Such as "a, b, c, d and 3 more"."""
    distinct = list(dict.fromkeys(names))
    if len(distinct) > most:
        distinct = [*distinct[:most], f"{len(distinct) - most} more"]
    if len(distinct) < 2:
        return "".join(distinct)
    return f"{', '.join(distinct[:-1])} {last} {distinct[-1]}"


def quoted(names: Iterable[str], most: int = 4) -> str:
    return listed((f"“{name}”" for name in names), most)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
