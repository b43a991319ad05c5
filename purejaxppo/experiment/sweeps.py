"""The points of a sweep: its whole grid, or random draws from its lists and ranges.

A *point* is one value for each swept setting. An *axis* is one setting's list or range.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from purejaxppo.config import UsageError
from purejaxppo.config import settings as kind
from purejaxppo.config.declarations import Setting
from purejaxppo.config.ranges import read_range
from purejaxppo.config.references import code_name, is_object_placeholder

_MOST_REDRAWS = 100  # how often a point is drawn, on average, before we give up on a new one


class Choice(NamedTuple):
    """One value of a swept setting."""

    value: Any
    label: Any  # how tables show it: a number, or else text


Point = dict[str, Choice]  # one value for each swept setting, by its dotted name


@dataclass(frozen=True)
class Range:
    """A range from which a swept setting is drawn: the text that was written, and its `Bounds`."""

    text: str
    low: float
    high: float
    log: bool
    whole: bool

    def at(self, share: float) -> Choice:
        """The value at the quantile `share`, from 0 to 1, of the draws from this range."""
        # A whole number n stands for all from n to n + 1, so that the last is as likely as any.
        high = self.high + 1 if self.whole else self.high
        if self.log:
            value = self.low * (high / self.low) ** share
        else:
            value = self.low + share * (high - self.low)
        return self.choice(math.floor(value) if self.whole else value)

    def choice(self, value: float) -> Choice:
        """`value` as a `Choice`. A real number is rounded to 5 digits, within the range."""
        if not self.whole:
            # Once rounded, it reads well, and is the same whatever library computed the power.
            rounded = float(f"{value:.5g}")
            value = min(max(rounded, self.low), self.high)
        return Choice(value, value)


Axis = list[Choice] | Range  # all that a sweep may give one setting


def read_sweep(sweep: Any, known: Mapping[str, Setting]) -> dict[str, Axis]:
    """Parse the table `sweep` into an axis for each dotted name.

    Args:
        sweep: The table, with a list or a range for each setting.
        known: The settings' declarations, which say whether a range is of whole numbers.
    """
    axes: dict[str, Axis] = {}
    for name, written in kind.dotted(kind.table("sweep", sweep)).items():
        if name in ("seed", "seeds"):
            raise UsageError("Seeds aren't swept. List them instead, as in seeds = [1, 2, 3].")
        if is_list(written):
            values = distinct(f"sweep.{name}", written)
            labels = _labels(values)
            axes[name] = [Choice(value, label) for value, label in zip(values, labels, strict=True)]
        else:
            declaration = known.get(kind.without_policy_prefix(name))
            whole = declaration is not None and kind.takes_whole_numbers(declaration.parse)
            bounds = read_range(f"sweep.{name}", written, whole)
            axes[name] = Range(written, bounds.low, bounds.high, bounds.log, bounds.whole)
    return axes


def as_written(axis: Axis) -> Any:
    """An axis as a file holds it: the text of a range, or a list of values."""
    return axis.text if isinstance(axis, Range) else [choice.value for choice in axis]


def count_points(sweep: Mapping[str, Axis], samples: int | None) -> int:
    """How many points the sweep will have: `samples`, or else the size of its whole grid."""
    if samples is not None:
        if not sweep:
            raise UsageError(f"samples = {samples} needs a sweep to draw from.")
        return samples
    for name, axis in sweep.items():
        if isinstance(axis, Range):
            raise UsageError(f"sweep.{name} is a range. Say how many points to draw: samples = 16.")
    return math.prod(len(axis) for axis in sweep.values() if isinstance(axis, list))


def grid(sweep: Mapping[str, Any]) -> list[Point]:
    """Every combination of the sweep's lists. The last setting varies fastest."""
    combinations = itertools.product(*sweep.values())
    return [dict(zip(sweep, choices, strict=True)) for choices in combinations]


def draw(sweep: Mapping[str, Axis], samples: int, seed: int) -> list[Point]:
    """Draw `samples` different points at random.

    Stored runs rely on the order of these draws, which Python keeps the same between versions.
    """
    generator = random.Random(seed)
    points: dict[Any, Point] = {}
    for _ in range(_MOST_REDRAWS * samples):
        point = {name: _pick(axis, generator.random()) for name, axis in sweep.items()}
        labels = tuple(choice.label for choice in point.values())
        points.setdefault(labels, point)
        if len(points) == samples:
            return list(points.values())
    raise UsageError(
        f"samples = {samples}, but the sweep gave only {len(points)} different points. "
        "Lower samples, or widen the sweep."
    )


def is_list(value: Any) -> bool:
    """Whether `value` holds several values, as a list, an array or a generator does."""
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar


def distinct(name: str, values: Any) -> list[Any]:
    """`values` as a list, if it has no repeats.

    A repeated value would train the same member twice, and would pass for a second sample.
    """
    listed = []
    for value in values:
        frozen = kind.freeze(kind.without_arrays(value))
        listed.append(kind.as_number(frozen))
    if not listed:
        raise kind.invalid(name, [], "at least one value")
    # A stored run has only the class's name of each Python object, so those may look alike.
    counts = Counter(repr(value) for value in listed if not is_object_placeholder(value))
    for text, count in counts.items():
        if count > 1:
            raise UsageError(f"{name} lists {text} more than once. Remove the repeat.")
    return listed


def _pick(axis: Axis, share: float) -> Choice:
    """The choice for a uniform random number `share`, from 0 to 1."""
    return axis.at(share) if isinstance(axis, Range) else axis[int(share * len(axis))]


def _labels(values: list[Any]) -> list[Any]:
    """A different label for each value. They all have one type, so that they can share a column."""
    if all(isinstance(value, int | float) for value in values):
        if len({type(value) for value in values}) > 1:
            return [float(value) for value in values]
        return list(values)

    texts = [_as_text(value) for value in values]
    counts = Counter(texts)
    labels = []
    for position, text in enumerate(texts):
        labels.append(f"{text} #{position}" if counts[text] > 1 else text)
    return labels


def _as_text(value: Any) -> str:
    shown = code_name(value) if str(value).endswith(".py") else kind.plain(value)
    return "none" if shown is None else str(shown)
