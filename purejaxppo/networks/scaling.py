"""How each part of an observation is brought to a size that a network can learn from.

A *part* is one array of an observation. A `Grid` is a Box that declares itself an image, with its
channels last. `Flags` is a Box of floats that are all 0 or 1.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import NetworkConfig
from purejaxppo.environments import spaces

_SMALLEST_IMAGE_SIDE = 5
LARGEST_GRID_SIDE = 12  # beyond it, an image's elements are pixels and not cells
_REFERENCE_WIDTH = 16  # see `part_weights`
_PIXEL_RANGES = ((0, 255), (0, 1), (-1, 1))


class ScalingRules(NamedTuple):
    """The rules of scaling that have changed between releases.

    A new run takes the defaults. A stored run keeps the rules that it trained with, so that its
    policy acts as it did.

    Attributes:
        balances_parts: Each part's features are weighted by `part_weights`.
        reads_stacks: A shape such as (84, 84, 3, 4) is an image, with colours and frames last.
        reads_grids: A `Grid` is an image, however few rows it has.
        standardises_counts: Whole numbers are standardised, unless they are flags or pixels.
            Without this rule, a part's largest bound divides them.
        guards_constants: An input that has never varied isn't divided by its tiny deviation.
        resolution: A deviation below this share of the mean is taken for float32's rounding.
        least_variance: This is added to a variance, so that a deviation is never 0.
        least_share_of_return: Rewards are divided by at least this share of the mean return.
    """

    balances_parts: bool = True
    reads_stacks: bool = True
    reads_grids: bool = True
    standardises_counts: bool = True
    guards_constants: bool = True
    resolution: float = 1e-6
    least_variance: float = 1e-30
    least_share_of_return: float = 0.2


class Scaling(NamedTuple):
    """How one part of an observation is scaled."""

    is_standardised: bool = False  # each element, by its running mean and deviation
    divisor: float | np.ndarray = 1.0  # for all elements, or for each

    def __str__(self) -> str:
        if self.is_standardised:
            return "standardised"
        if np.ndim(self.divisor):
            return "each element divided by its bound"
        return "as it is" if self.divisor == 1 else f"divided by {self.divisor:g}"


def choose_scaling(part: Any, encoder: Any, config: NetworkConfig) -> Scaling:
    """Decide how to scale one part of an observation.

    Args:
        part: The part's space.
        encoder: What reads it: the name of a built-in encoder, or a module of the user's.
        config: The network's settings.
    """
    part = as_read(part, config)
    if spaces.is_real(part) and not is_image(part):
        return Scaling(is_standardised=config.normalize_obs)
    if encoder == "one_hot" or not isinstance(encoder, str):
        # A user's module may look whole numbers up in a table, or scale pixels itself.
        return Scaling()

    largest_values = np.abs(spaces.finite_range(part)).max(0)  # for each element
    if not ScalingRules(**config.scaling).standardises_counts:
        return Scaling(divisor=float(largest_values.max()))
    if config.normalize_obs and not (_holds_flags(part) or _holds_pixels(part)):
        return Scaling(is_standardised=True)
    if largest_values.min() == largest_values.max():
        return Scaling(divisor=float(largest_values.max()))
    return Scaling(divisor=largest_values)


def part_weights(widths: Sequence[int]) -> list[float]:
    """A factor for the features of each part, given how many features each has in use.

    Each part is weighted by 1/√width, or a wide one would dominate the first layer. Every part then
    counts as much as `_REFERENCE_WIDTH` features, or as the widest part if that is narrower.
    """
    reference = min(max(widths), _REFERENCE_WIDTH)
    return [math.sqrt(reference / width) for width in widths]


def as_read(part: Any, config: NetworkConfig) -> Any:
    """A part's space as the encoders read it. A stack of colour images becomes one `Grid`."""
    rules = ScalingRules(**config.scaling)
    if isinstance(part, spaces.Grid) and not rules.reads_grids:
        return Box(part.low, part.high)
    if rules.reads_stacks and isinstance(part, Box) and _has_stack_last(part.shape):
        height, width = part.shape[:2]
        low = part.low.reshape(height, width, -1)
        high = part.high.reshape(height, width, -1)
        return spaces.Grid(low, high, dtype=low.dtype.type)
    return part


def _has_stack_last(shape: tuple[int, ...]) -> bool:
    """Whether a shape is height and width, and then colours and frames, as (84, 84, 3, 4) is."""
    if len(shape) != 4:
        return False
    side = min(shape[:2])
    return side >= _SMALLEST_IMAGE_SIDE and side > max(shape[2:])


def is_image(part: Any) -> bool:
    """Whether a part is an image, which a convolutional network reads by default."""
    if isinstance(part, spaces.Grid):
        return True
    if not isinstance(part, Box):
        return False
    # Two axes of bytes are a grey image, but two axes of other numbers are a table.
    fewest_axes = 2 if part.dtype == np.uint8 else 3
    return len(part.shape) >= fewest_axes and shorter_side(part.shape) >= _SMALLEST_IMAGE_SIDE


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image's shape ends in (channels, height, width).

    Two neighbouring axes of equal length are taken for the sides. If there are none, the shorter of
    the first and the last axis is taken for the channels.
    """
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return first != middle and (middle == last or first < last)


def shorter_side(shape: tuple[int, ...]) -> int:
    """The smaller of an image's height and width."""
    if len(shape) == 2 or has_channels_first(shape):
        return min(shape[-2:])
    return min(shape[-3:-1])


def _holds_flags(part: Any) -> bool:
    """Whether a part holds only whole numbers from −1 to 1, which need no scaling."""
    low, high = spaces.bounds(part)
    is_whole = isinstance(part, spaces.Flags) or not spaces.is_real(part)
    return is_whole and low.min() >= -1 and high.max() <= 1


def _holds_pixels(part: Any) -> bool:
    """Whether a part is a large image with a usual range. Its pixels must keep a common scale."""
    if not is_image(part) or shorter_side(part.shape) <= LARGEST_GRID_SIDE:
        return False
    return any((part.low == low).all() and (part.high == high).all() for low, high in _PIXEL_RANGES)
