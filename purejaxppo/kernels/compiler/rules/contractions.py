"""Matrix products and convolutions, each as a `Product` of two views."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT
from purejaxppo.kernels.compiler.program import DeclinedError, Variable
from purejaxppo.kernels.compiler.rules.moves import padded
from purejaxppo.kernels.compiler.rules.products import Product


def dot_general(
    tile: Tile,
    out: Variable,
    x: Array,
    y: Array,
    *,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Product:
    x, y = _in_result_type(tile, out, x, y, precision)
    contracted, batch = dimension_numbers
    sides = []
    for side, operand in enumerate((x, y)):
        named = [*batch[side], *contracted[side]]
        own = [axis for axis in range(len(operand.shape)) if axis not in named]
        sides.append(tile.computed(operand).transposed([*batch[side], *own, *contracted[side]]))
    return Product(sides[0], sides[1], len(batch[0]), len(contracted[0]), range(len(out.shape)))


def convolution(
    tile: Tile,
    out: Variable,
    x: Array,
    filters: Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Product:
    """A product of the filters with the image's patches, which are only a view of it."""
    x, filters = _in_result_type(tile, out, x, filters, precision)
    if feature_group_count != 1 or batch_group_count != 1:
        raise DeclinedError("a grouped convolution has no rule")
    image_axes, filter_axes, out_axes = dimension_numbers
    config = [(0, 0, 0)] * len(x.shape)
    for axis, (before, after), dilation in zip(image_axes[2:], padding, lhs_dilation, strict=True):
        config[axis] = before, after, dilation - 1
    zero = tile.filled((), tile.constant(0, x.dtype))
    image = padded(tile, x, zero, config).transposed(image_axes)
    # Both get the axes of a window, and then the input's channels, as their terms.
    filters = tile.computed(filters).transposed([filter_axes[0], *filter_axes[2:], filter_axes[1]])
    places = [out.shape[axis] for axis in out_axes[2:]]
    moves = np.multiply(image.strides[2:], window_strides).tolist()
    within = np.multiply(image.strides[2:], rhs_dilation).tolist()
    patches = image.view(
        (image.shape[0], *places, *filters.shape[1:]),
        (image.strides[0], *moves, *within, image.strides[1]),
    )
    order = np.argsort([out_axes[0], *out_axes[2:], out_axes[1]]).tolist()
    return Product(patches, filters, 0, len(filters.shape) - 1, order)


def _in_result_type(tile: Tile, out: Variable, x: Array, y: Array, precision: Any) -> list[Array]:
    if not isinstance(precision, tuple | None):  # a pair of precisions changes nothing on a CPU
        raise DeclinedError(f"a product by the algorithm {precision} has no rule")
    dtypes = {x.dtype, y.dtype}
    if out.dtype not in dtypes or out.dtype == BOOL or (FLOAT in dtypes and out.dtype != FLOAT):
        raise DeclinedError(f"a product of {x.dtype} and {y.dtype} as {out.dtype} has no rule")

    def converted(each: Array) -> Array:
        if each.dtype == out.dtype:
            return each
        return tile.map(lambda number: number.to(out.dtype), [each], each.shape, out.dtype)

    return [converted(x), converted(y)]
