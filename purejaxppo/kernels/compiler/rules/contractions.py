"""Rules for matrix products and convolutions. Each only describes its result, as a `Product`.

The interpreter then computes it with `products.py`, or with `row_sums.py` if it sums over the rows.

A *rule* writes the machine code for one kind of JAX operation. `tile` makes arrays for the few
*rows* (environments or samples) that the code takes at once, and `out` has the result's shape and
dtype. `tile.materialise` computes and stores an array whose computation was put off.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import BOOL, FLOAT
from purejaxppo.kernels.compiler.program import DeclinedError, Variable
from purejaxppo.kernels.compiler.rules.moves import pad_array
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
    """Describe a matrix product, with both operands transposed to [batch, free, contracted].

    Contracted axes are summed over, batch axes are shared by both operands, and the rest are free.
    """
    _check_supported(out, x, y, precision)
    x = _as_dtype(tile, x, out.dtype)
    y = _as_dtype(tile, y, out.dtype)
    (x_contracted, y_contracted), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(len(x.shape)) if axis not in (*x_batch, *x_contracted)]
    y_free = [axis for axis in range(len(y.shape)) if axis not in (*y_batch, *y_contracted)]
    return Product(
        left=tile.materialise(x).transpose([*x_batch, *x_free, *x_contracted]),
        right=tile.materialise(y).transpose([*y_batch, *y_free, *y_contracted]),
        batch_rank=len(x_batch),
        term_rank=len(x_contracted),
        permutation=range(len(out.shape)),
    )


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
    """Describe a convolution as the product of the image's patches with the filters.

    This is often called im2col. Here the patches aren't copied: they are a view of the image.
    """
    _check_supported(out, x, filters, precision)
    if feature_group_count != 1 or batch_group_count != 1:
        raise DeclinedError("a grouped convolution has no rule")
    x = _as_dtype(tile, x, out.dtype)
    filters = _as_dtype(tile, filters, out.dtype)
    image_axes, filter_axes, out_axes = dimension_numbers

    # Pad the image, and put its axes in the order [images, input channels, *spatial].
    amounts = [(0, 0, 0)] * len(x.shape)
    for axis, (before, after), dilation in zip(image_axes[2:], padding, lhs_dilation, strict=True):
        amounts[axis] = (before, after, dilation - 1)
    zero = tile.full((), tile.constant(0, x.dtype))
    image = pad_array(tile, x, zero, amounts).transpose(image_axes)

    # The filters become [output channels, *window, input channels].
    output_channel_axis, input_channel_axis, *window_axes = filter_axes
    filter_order = [output_channel_axis, *window_axes, input_channel_axis]
    filters = tile.materialise(filters).transpose(filter_order)

    # The patches are [images, *positions, *window, input channels].
    out_image_axis, out_channel_axis, *position_axes = out_axes
    positions = [out.shape[axis] for axis in position_axes]
    image_stride, channel_stride, *spatial_strides = image.strides
    strides_between_patches = np.multiply(spatial_strides, window_strides).tolist()
    strides_within_patch = np.multiply(spatial_strides, rhs_dilation).tolist()
    patches = image.view(
        shape=(image.shape[0], *positions, *filters.shape[1:]),
        strides=(image_stride, *strides_between_patches, *strides_within_patch, channel_stride),
    )

    # Their product is [images, *positions, output channels], which JAX may want in another order.
    permutation = np.argsort([out_image_axis, *position_axes, out_channel_axis]).tolist()
    term_rank = len(window_axes) + 1
    return Product(patches, filters, batch_rank=0, term_rank=term_rank, permutation=permutation)


def _check_supported(out: Variable, x: Array, y: Array, precision: Any) -> None:
    """Raise `DeclinedError` for a product with a special algorithm, or with unsupported dtypes."""
    # A pair of precisions changes nothing on a CPU. Anything else names a special algorithm.
    if not isinstance(precision, tuple | None):
        raise DeclinedError(f"a product by the algorithm {precision} has no rule")
    dtypes = {x.dtype, y.dtype}
    loses_fractions = FLOAT in dtypes and out.dtype != FLOAT
    if out.dtype not in dtypes or out.dtype == BOOL or loses_fractions:
        raise DeclinedError(f"a product of {x.dtype} and {y.dtype} as {out.dtype} has no rule")


def _as_dtype(tile: Tile, array: Array, dtype: np.dtype) -> Array:
    if array.dtype == dtype:
        return array
    return tile.map(lambda element: element.astype(dtype), [array], array.shape, dtype)
