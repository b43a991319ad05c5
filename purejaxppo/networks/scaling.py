"""How each part of an observation is brought to a size that a network can learn from."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import NetworkConfig
from purejaxppo.environments import spaces

_SMALLEST_IMAGE_SIDE = 5
LARGEST_GRID_SIDE = 12  # beyond it, an image's elements are pixels and not cells
_FEATURES_OF_A_PART = 16  # what each counts as, unless all are narrower
_PIXEL_RANGES = ((0, 255), (0, 1), (-1, 1))


class ScalingRules(NamedTuple):
    """The defaults are today's. A stored run has its own, so that its policy acts as it did."""

    balances_parts: bool = True  # each part has its say, whatever its width
    reads_stacks: bool = True  # (84, 84, 3, 4) is an image
    reads_grids: bool = True  # so is a `Grid`, however few its rows
    standardises_counts: bool = True  # or else a part's largest bound divides it
    guards_constants: bool = True  # an input that has never varied isn't amplified
    resolution: float = 1e-6  # a spread below this share of the mean is float32's rounding
    least_variance: float = 1e-30
    least_share_of_return: float = 0.2  # of the mean return, as the divisor of rewards


class Scaling(NamedTuple):
    is_standardised: bool = False  # each element, by its running mean and deviation
    divisor: float | np.ndarray = 1.0  # for all elements, or for each

    def __str__(self) -> str:
        if self.is_standardised:
            return "standardised"
        if np.ndim(self.divisor):
            return "each element divided by its bound"
        return "as it is" if self.divisor == 1 else f"divided by {self.divisor:g}"


def choose_scaling(part: Any, encoder: Any, config: NetworkConfig) -> Scaling:
    """`encoder` is a built-in one's name, or a user's module."""
    part = as_read(part, config)
    is_real_vector = spaces.is_real(part) and not is_image(part)
    if is_real_vector or encoder == "one_hot" or not isinstance(encoder, str):
        # A user's module may look whole numbers up, or scale pixels itself.
        return Scaling(is_real_vector and config.normalize_obs)
    bounds = np.abs(spaces.finite_range(part)).max(0)
    if not ScalingRules(**config.scaling).standardises_counts:
        return Scaling(divisor=float(bounds.max()))
    if config.normalize_obs and not (_holds_flags(part) or _holds_pixels(part)):
        return Scaling(is_standardised=True)
    return Scaling(divisor=float(bounds.max()) if bounds.min() == bounds.max() else bounds)


def part_weights(widths: Sequence[int]) -> list[float]:
    """Factors on the features of parts that are read together, given how many each has in use.

    A layer hears each feature alike, so a wide part would drown out a narrow one.
    """
    each = min(max(widths), _FEATURES_OF_A_PART)
    return [math.sqrt(each / width) for width in widths]


def as_read(part: Any, config: NetworkConfig) -> Any:
    """The part as the encoders take it."""
    rules = ScalingRules(**config.scaling)
    if isinstance(part, spaces.Grid) and not rules.reads_grids:
        return Box(part.low, part.high)
    if rules.reads_stacks and isinstance(part, Box) and _has_stack_last(part.shape):
        low, high = (bound.reshape(*part.shape[:2], -1) for bound in (part.low, part.high))
        return spaces.Grid(low, high, dtype=low.dtype.type)
    return part


def _has_stack_last(shape: tuple[int, ...]) -> bool:
    """Height and width, and then both colours and frames, as in (84, 84, 3, 4)."""
    return len(shape) == 4 and min(shape[:2]) > max(*shape[2:], _SMALLEST_IMAGE_SIDE - 1)


def is_image(part: Any) -> bool:
    if isinstance(part, spaces.Grid):
        return True
    if not isinstance(part, Box) or len(part.shape) < (2 if part.dtype == np.uint8 else 3):
        return False
    return shorter_side(part.shape) >= _SMALLEST_IMAGE_SIDE


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Two equal neighbouring axes are the sides; failing that, the shorter end is the channels."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return first != middle and (middle == last or first < last)


def shorter_side(shape: tuple[int, ...]) -> int:
    return min(shape[-2:] if len(shape) == 2 or has_channels_first(shape) else shape[-3:-1])


def _holds_flags(part: Any) -> bool:
    low, high = spaces.bounds(part)
    is_whole = isinstance(part, spaces.Flags) or not spaces.is_real(part)
    return is_whole and low.min() >= -1 and high.max() <= 1


def _holds_pixels(part: Any) -> bool:
    """A large image's pixels share one scale, which its filters rely on."""
    if not (is_image(part) and shorter_side(part.shape) > LARGEST_GRID_SIDE):
        return False
    return any((part.low == low).all() and (part.high == high).all() for low, high in _PIXEL_RANGES)
