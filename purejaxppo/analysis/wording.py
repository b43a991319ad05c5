"""Values and names as they stand in a label or a sentence."""

from collections.abc import Iterable
from typing import Any

import numpy as np

ABSENT = "–"


def as_text(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < 1e15
        return ABSENT if np.isnan(value) else str(int(value)) if is_whole else f"{value:.5g}"
    return str(value)


def listed(names: Iterable[str], most: int = 4) -> str:
    """Such as "a, b, c, d and 3 more"."""
    distinct = [*dict.fromkeys(names)]
    more = len(distinct) - most
    *others, last = [*distinct[:most], *[f"{more} more"] * (more > 0)] or [""]
    return f"{', '.join(others)} and {last}" if others else last


def quoted(names: Iterable[str], most: int = 4) -> str:
    return listed((f"“{name}”" for name in names), most)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
