"""The points of a sweep: its whole grid, or random draws from its lists and ranges."""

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
from purejaxppo.config.references import code_name, is_object

_MOST_REDRAWS = 100


class Choice(NamedTuple):
    value: Any
    label: Any  # a table cell to group by: a number, or else text


Point = dict[str, Choice]  # by dotted name


@dataclass(frozen=True)
class Range:
    """An axis that is drawn from: its `Bounds`, and how they were written."""

    text: str
    low: float
    high: float
    log: bool
    whole: bool

    def at(self, share: float) -> Choice:
        """The value that `share` of all draws lie below."""
        low, high = self.low, self.high + self.whole
        value = low * (high / low) ** share if self.log else low + share * (high - low)
        return self.choice(math.floor(value) if self.whole else value)

    def choice(self, value: float) -> Choice:
        # Rounded, it reads well, and is the same whatever library computed the power.
        value = value if self.whole else min(max(float(f"{value:.5g}"), self.low), self.high)
        return Choice(value, value)


Axis = list[Choice] | Range


def read_sweep(sweep: Any, known: Mapping[str, Setting]) -> dict[str, Axis]:
    axes: dict[str, Axis] = {}
    for name, values in kind.dotted(kind.table("sweep", sweep)).items():
        if name in ("seed", "seeds"):
            raise UsageError("Seeds aren't swept. List them instead, as in seeds = [1, 2, 3].")
        if is_list(values):
            listed = distinct(f"sweep.{name}", values)
            axes[name] = [*map(Choice, listed, _labels(listed))]
        else:
            declared = known.get(kind.own_name(name))
            whole = bool(declared and kind.takes_whole_numbers(declared.parse))
            axes[name] = Range(values, *read_range(f"sweep.{name}", values, whole))
    return axes


def as_written(axis: Axis) -> Any:
    return axis.text if isinstance(axis, Range) else [choice.value for choice in axis]


def count_points(sweep: Mapping[str, Axis], samples: int | None) -> int:
    """The size of the grid, or else `samples`, checked without building either."""
    if samples is not None:
        if not sweep:
            raise UsageError(f"samples = {samples} needs a sweep to draw from.")
        return samples
    for name, axis in sweep.items():
        if isinstance(axis, Range):
            raise UsageError(f"sweep.{name} is a range. Say how many points to draw: samples = 16.")
    return math.prod(len(axis) for axis in sweep.values() if isinstance(axis, list))


def grid(sweep: Mapping[str, Any]) -> list[Point]:
    """The last setting varies fastest."""
    return [dict(zip(sweep, point, strict=True)) for point in itertools.product(*sweep.values())]


def draw(sweep: Mapping[str, Axis], samples: int, seed: int) -> list[Point]:
    """Distinct points. Stored runs rely on the order of these draws, which Python keeps stable."""
    generator = random.Random(seed)
    points: dict[Any, Point] = {}
    for _ in range(_MOST_REDRAWS * samples):
        point = {name: _pick(axis, generator.random()) for name, axis in sweep.items()}
        points.setdefault(tuple(choice.label for choice in point.values()), point)
        if len(points) == samples:
            return list(points.values())
    raise UsageError(
        f"samples = {samples}, but the sweep gave only {len(points)} different points. "
        "Lower samples, or widen the sweep."
    )


def is_list(value: Any) -> bool:
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar


def distinct(name: str, values: Any) -> list[Any]:
    """A repeated value would train the same member twice, and pass for a second sample."""
    listed = [kind.freeze(x.tolist() if hasattr(x, "tolist") else x) for x in values]
    listed = [*map(kind.as_number, listed)]
    if not listed:
        raise kind.invalid(name, [], "at least one value")
    # A stored run has only the class's name of each Python object, which may well have differed.
    for value, count in Counter(repr(x) for x in listed if not is_object(x)).items():
        if count > 1:
            raise UsageError(f"{name} lists {value} more than once. Remove the repeat.")
    return listed


def _pick(axis: Axis, share: float) -> Choice:
    return axis.at(share) if isinstance(axis, Range) else axis[int(share * len(axis))]


def _labels(values: list[Any]) -> list[Any]:
    if all(isinstance(value, int | float) for value in values):
        mixed = len({type(value) for value in values}) > 1
        return [float(value) if mixed else value for value in values]
    shown = (code_name(x) if str(x).endswith(".py") else kind.plain(x) for x in values)
    labels = ["none" if value is None else str(value) for value in shown]
    counts = Counter(labels)
    return [f"{label} #{i}" if counts[label] > 1 else label for i, label in enumerate(labels)]
