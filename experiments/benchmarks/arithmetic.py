"""The arithmetic that a traced function's products and convolutions need."""

import math
from typing import Any

from jax.extend.core import jaxprs_in_params


def count_multiply_adds(jaxpr: Any) -> int:
    """A scan counts for each trip, a `while` for one, and a `cond` for its costliest branch."""
    total = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        inner = [count_multiply_adds(each) for each in jaxprs_in_params(equation.params)]
        if name == "dot_general":
            total += _of_product(equation)
        elif name == "conv_general_dilated":
            total += _of_convolution(equation)
        elif name == "scan":
            total += equation.params["length"] * sum(inner)
        elif name == "cond":
            total += max(inner)
        else:
            total += sum(inner)
    return total


def _of_product(equation: Any) -> int:
    (contracted, _), _ = equation.params["dimension_numbers"]
    left, result = equation.invars[0].aval, equation.outvars[0].aval
    return result.size * math.prod(left.shape[axis] for axis in contracted)


def _of_convolution(equation: Any) -> int:
    kernel, result = equation.invars[1].aval, equation.outvars[0].aval
    channels_out = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
    # The gradient of a strided convolution spreads its input out with zeros, which need no work.
    spread = math.prod(equation.params["lhs_dilation"])
    return result.size * (kernel.size // channels_out) // spread
