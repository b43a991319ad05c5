"""Ranges of numbers as text, for sweeps and for domain randomisation."""

import math
import re
from typing import Any, NamedTuple

from purejaxppo.config.settings import invalid

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"\s*((?:(?:log|int)\s*:\s*)*)({_NUMBER})\s*\.\.\s*({_NUMBER})\s*")


class Bounds(NamedTuple):
    """Written `0.1..0.3`, `log:1e-4..1e-2` or `int:1..8`. Both ends are included."""

    low: float
    high: float
    log: bool
    whole: bool


def is_range(text: Any) -> bool:
    """Whether `text` is written as a range."""
    return isinstance(text, str) and bool(_RANGE.fullmatch(text))


def read_range(name: str, text: Any, whole: bool = False) -> Bounds:
    """Parse a range.

    Args:
        name: The setting's name, for messages.
        text: The range as it was written.
        whole: The setting takes only whole numbers, so the range needs no `int:`.
    """
    found = _RANGE.fullmatch(text) if isinstance(text, str) else None
    if not found:
        wanted = 'a list of values, or a range such as "0.1..0.3" or "log:1e-4..1e-2"'
        raise invalid(name, text, wanted)
    prefixes = found[1]
    low = float(found[2])
    high = float(found[3])
    log = "log" in prefixes
    whole = whole or "int" in prefixes
    floor = 0 if log else -math.inf
    if not floor < low < high < math.inf:
        raise invalid(name, text, "the lower end first, and with log, one above 0")
    if whole and not (low.is_integer() and high.is_integer()):
        raise invalid(name, text, "whole numbers at both ends")
    return Bounds(low, high, log, whole)
