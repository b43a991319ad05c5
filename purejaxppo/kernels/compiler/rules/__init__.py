"""A rule for each primitive, which writes the code that computes it for one tile of rows.

A rule takes the tile, the output's `Variable`, the operands, and the primitive's parameters. It
names each parameter that it knows, so that one which nobody foresaw is declined.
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
    "any_row": reductions.any_row,
    "broadcast_in_dim": moves.broadcast_in_dim,
    "concatenate": moves.concatenate,
    "conv_general_dilated": contractions.convolution,
    "dot_general": contractions.dot_general,
    "gather": indexing.gather,
    "iota": moves.iota,
    "pad": moves.pad,
    "random_unwrap": moves.random_unwrap,
    "random_wrap": moves.random_wrap,
    "reshape": moves.reshape,
    "rev": moves.rev,
    "scatter": partial(indexing.scatter, None),
    "scatter-add": partial(indexing.scatter, operator.add),
    "scatter-max": partial(indexing.scatter, elementwise.maximum),
    "scatter-min": partial(indexing.scatter, elementwise.minimum),
    "scatter-mul": partial(indexing.scatter, operator.mul),
    "slice": moves.slice_,
    "squeeze": moves.squeeze,
    "transpose": moves.transpose,
    **{f"reduce_{name}": partial(reductions.reduction, name) for name in reductions.COMBINERS},
    **elementwise.ELEMENTWISE,
}


def objection(operation: Operation) -> str | None:
    """Why no rule covers the operation, if none does."""
    for x in operation.inputs + operation.outputs:
        if not is_supported(x.dtype):
            return f"{operation.name} on {x.dtype} has no rule"
    if operation.bodies:
        return None
    if operation.name not in RULES:
        return f"{operation.name} has no rule"
    if unknown := operation.params.keys() - _parameters(operation.name):
        return f"{operation.name} with {', '.join(sorted(unknown))} has no rule"
    return None


def is_supported(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "biu" or dtype == np.float32)


@cache
def _parameters(name: str) -> set[str]:
    parameters = inspect.signature(RULES[name]).parameters
    return {name for name, each in parameters.items() if each.kind == each.KEYWORD_ONLY}
