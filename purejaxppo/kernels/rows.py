"""Running a function of independent rows as one kernel if possible, and recording if it was.

A *row* is one environment or sample. A *kernel* is machine code for a CPU, which our own compiler
writes. If the compiler *declines* a function, that function runs in plain JAX.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import jaxprs_in_params

from purejaxppo.config import PyTree
from purejaxppo.kernels import hardware, target
from purejaxppo.kernels.compiler import DeclinedError, run_as_kernel

T = TypeVar("T")

# The outcome for each function is written into the trace, as a named scope such as "kernel for the
# rollout: compiled". So it is still there when `jit` reuses a trace, and it shows in a profile.
_SCOPE_PREFIX = "kernel for "
COMPILED = "compiled"


def over_rows(
    name: str, function: Callable[[], T], rows: PyTree, otherwise: Callable[[], T] | None = None
) -> T:
    """`function()`. On a CPU it runs as one kernel, unless the compiler declines it.

    Args:
        name: What `purejaxppo benchmark` calls the function, such as "the rollout".
        function: A plain JAX function, which reads its arrays from its closure.
        rows: Some of those arrays, whose first axis holds the rows. With None, the compiler finds
            the rows itself. With an empty tree, or a single row, no kernel is tried.
        otherwise: What to call if there is no kernel. By default it is `function`.
    """
    if otherwise is None:
        otherwise = function
    row_arrays = None
    if rows is not None:
        row_arrays = jax.tree.leaves(rows)
        if len(row_arrays) == 0 or len(row_arrays[0]) <= 1:
            return otherwise()
    if not _may_compile():
        return otherwise()

    def traced_for_kernel() -> T:
        with target.compiling_for("kernel"):
            return function()

    try:
        with jax.named_scope(f"{_SCOPE_PREFIX}{name}: {COMPILED}"):
            return run_as_kernel(traced_for_kernel, row_arrays, _cores_per_device())
    except DeclinedError as error:
        reason = str(error)
    except Exception as error:  # If the function itself is at fault, `otherwise` raises it again.
        reason = f"the compiler failed with {error!r}"
    with jax.named_scope(f"{_SCOPE_PREFIX}{name}: {reason}"):
        return otherwise()


def outcomes(jaxpr: Any) -> set[tuple[str, str]]:
    """For each kernel that a trace tried, its name, and `COMPILED` or why it was declined."""
    found = set()
    for equation in jaxpr.eqns:
        for scope in equation.source_info.name_stack.stack:
            if scope.name.startswith(_SCOPE_PREFIX):
                name, _, outcome = scope.name.removeprefix(_SCOPE_PREFIX).partition(": ")
                found.add((name, outcome))
        for inner in jaxprs_in_params(equation.params):
            found |= outcomes(inner)
    return found


def _may_compile() -> bool:
    """Whether kernels are allowed here: on a CPU, with the compiler on and JAX's debugging off."""
    if not (target.on_cpu() and target.current().compiles):
        return False
    # A machine with an accelerator traces the CPU's branch too, but seldom runs it.
    if jax.default_backend() != "cpu":
        return False
    # JAX's debugging tools can't look inside a kernel.
    return not (jax.config.values["jax_debug_nans"] or jax.config.values["jax_disable_jit"])


def _cores_per_device() -> int:
    """How many of the CPU's cores one JAX device may use.

    Inside a `shard_map`, this process's devices run at the same time, and share its cores.
    """
    all_devices = max(jax.sharding.get_abstract_mesh().size, 1)
    local_devices = math.ceil(all_devices / jax.process_count())
    return max(hardware.count_cores() // local_devices, 1)
