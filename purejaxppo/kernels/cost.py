"""A rough measure of what a traced function costs, without compiling it.

A jaxpr is JAX's list of the basic operations (*primitives*) in a traced function.
"""

from typing import Any

from jax.extend.core import jaxprs_in_params


def count_operations(jaxpr: Any) -> int:
    """How many primitives a jaxpr runs, whatever their sizes. A scan's body counts at each step."""
    total = 0
    for equation in jaxpr.eqns:
        count = sum(count_operations(inner) for inner in jaxprs_in_params(equation.params))
        if equation.primitive.name == "scan":
            count *= equation.params["length"]
        total += max(count, 1)  # An equation with nothing inside it counts as one.
    return total
