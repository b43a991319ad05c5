"""The table of rules: for each of JAX's primitives, a function that writes its code for one tile.

A rule for an elementwise primitive is a function of `Value`s, such as `lambda x: x * x`. The
interpreter maps it over the elements of the operands. Any other rule works on whole arrays:

    def transpose(tile, out, x, *, permutation):
        return tile.materialise(x).transpose(permutation)

It gets the `Tile`, the output's `Variable`, the operands as `Array`s, and the primitive's
parameters as keywords. It returns the result as an `Array`, or as a `Product` still to be computed.

A rule names every parameter that it handles, even one that it doesn't read. If a later version of
JAX adds a parameter, the operation is then declined, and not compiled wrongly.

A *primitive* is one of JAX's basic operations. A *tile* is the few environments or samples that the
machine code takes at once, and a `Value` stands for a vector with one number for each.
"""

import inspect
import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.program import Operation
from purejaxppo.kernels.compiler.rules import contractions, elementwise, indexing, moves, reductions

RULES: dict[str, Callable[..., Any]] = {
    **elementwise.ELEMENTWISE,
    # These move or create elements.
    "broadcast_in_dim": moves.broadcast_in_dim,
    "concatenate": moves.concatenate,
    "iota": moves.iota,
    "pad": moves.pad,
    "random_unwrap": moves.random_unwrap,
    "random_wrap": moves.random_wrap,
    "reshape": moves.reshape,
    "rev": moves.rev,
    "slice": moves.slice_,
    "squeeze": moves.squeeze,
    "transpose": moves.transpose,
    # These read or write at indices that the kernel computes.
    "gather": indexing.gather,
    "scatter": partial(indexing.scatter, None),
    "scatter-add": partial(indexing.scatter, operator.add),
    "scatter-max": partial(indexing.scatter, elementwise.maximum),
    "scatter-min": partial(indexing.scatter, elementwise.minimum),
    "scatter-mul": partial(indexing.scatter, operator.mul),
    # These combine the elements along some axes.
    "any_row": reductions.any_row,
    "reduce_and": partial(reductions.reduction, "and"),
    "reduce_max": partial(reductions.reduction, "max"),
    "reduce_min": partial(reductions.reduction, "min"),
    "reduce_or": partial(reductions.reduction, "or"),
    "reduce_prod": partial(reductions.reduction, "prod"),
    "reduce_sum": partial(reductions.reduction, "sum"),
    # These are sums of products.
    "conv_general_dilated": contractions.convolution,
    "dot_general": contractions.dot_general,
}


def why_unsupported(operation: Operation) -> str | None:
    """The reason why no rule covers the operation, or None if one does."""
    for variable in operation.inputs + operation.outputs:
        if not _is_supported_dtype(variable.dtype):
            return f"{operation.name} on {variable.dtype} has no rule"
    if operation.bodies:
        return None  # The interpreter writes loops and branches itself.
    if operation.name not in RULES:
        return f"{operation.name} has no rule"
    unknown = operation.params.keys() - _known_parameters(operation.name)
    if unknown:
        return f"{operation.name} with {', '.join(sorted(unknown))} has no rule"
    return None


def _is_supported_dtype(dtype: Any) -> bool:
    """A kernel computes with booleans, signed and unsigned integers, and float32."""
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype == np.float32)


@cache
def _known_parameters(primitive: str) -> set[str]:
    """The keyword-only parameters of the primitive's rule."""
    parameters = inspect.signature(RULES[primitive]).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}
