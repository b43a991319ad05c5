"""Running a function of independent rows as one kernel where that is possible, and saying where."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import jaxprs_in_params

from purejaxppo.config import PyTree
from purejaxppo.kernels import hardware, target
from purejaxppo.kernels.compiler import DeclinedError, run_as_kernel

T = TypeVar("T")

# What became of each function is written into the trace as a named scope, which outlives `jit`'s
# cache, and shows in a profile.
_MARK = "kernel for "
COMPILED = "compiled"


def over_rows(
    name: str, function: Callable[[], T], rows: PyTree, otherwise: Callable[[], T] | None = None
) -> T:
    """`function()`, as one kernel on a CPU unless the compiler declines it.

    Args:
        name: What `purejaxppo benchmark` calls it.
        function: The plain function, which is also the fallback and the source of derivatives.
        rows: Arrays that it reads, whose first axis is the rows. With None, the compiler looks.
        otherwise: Another way to the same result, for plain JAX.
    """
    otherwise = otherwise or function
    leaves = None if rows is None else jax.tree.leaves(rows)
    is_worth_trying = leaves is None or (len(leaves) > 0 and len(leaves[0]) > 1)
    if not (is_worth_trying and _may_compile()):
        return otherwise()
    try:
        with jax.named_scope(f"{_MARK}{name}: {COMPILED}"):
            return run_as_kernel(target.compiling_for("kernel")(function), leaves, _own_cores())
    except DeclinedError as error:
        reason = str(error)
    except Exception as error:  # if it is the function's own, the fallback raises it again
        reason = f"the compiler failed with {error!r}"
    with jax.named_scope(f"{_MARK}{name}: {reason}"):
        return otherwise()


def outcomes(jaxpr: Any) -> set[tuple[str, str]]:
    """Each function's name in a trace, with `COMPILED` or the reason why it was declined."""
    found = set()
    for equation in jaxpr.eqns:
        for scope in equation.source_info.name_stack.stack:
            if scope.name.startswith(_MARK):
                name, _, outcome = scope.name.removeprefix(_MARK).partition(": ")
                found.add((name, outcome))
        for inner in jaxprs_in_params(equation.params):
            found |= outcomes(inner)
    return found


def _may_compile() -> bool:
    """A machine with an accelerator traces the CPU's branch too, but seldom runs it."""
    is_debugging = jax.config.values["jax_debug_nans"] or jax.config.values["jax_disable_jit"]
    is_wanted = target.on_cpu() and target.current().compiles
    return is_wanted and jax.default_backend() == "cpu" and not is_debugging


def _own_cores() -> int:
    """The devices of a `shard_map` share the cores."""
    devices = math.ceil(max(jax.sharding.get_abstract_mesh().size, 1) / jax.process_count())
    return max(hardware.count_cores() // devices, 1)
