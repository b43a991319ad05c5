"""A compiler from a JAX function of independent rows to one kernel for a CPU.

A row is an environment, a sample or a parameter: one index along an axis on which the function does
the same work for each. A kernel is one function of machine code. It takes a tile of several rows
at a time, with each row in one lane of the processor's vectors.

The compiler knows JAX's primitives, and no layer, loss or simulator. `run_as_kernel` goes through
these steps, and docs/compiler.md follows an example through them.

| Step | File |
|---|---|
| Trace the function to a jaxpr, and turn that into one flat `Block` | `analysis/inlining.py` |
| Find the axis that holds the rows in each array | `analysis/rows.py` |
| Leave to JAX what can run before or after the kernel | `analysis/plan.py` |
| Choose how many rows a tile has | `analysis/tiling.py` |
| Write LLVM IR, with one rule for each primitive | `kernel.py`, `interpreter.py`, `rules/` |
| Compile the IR, and have XLA call it | `call.py`, `cpu/` |

A jaxpr is JAX's list of the operations (*primitives*) in a traced function. To *decline* a function
is to raise `DeclinedError`, after which it runs in plain JAX.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.interpreters.partial_eval import dce_jaxpr_consts

from purejaxppo.kernels.compiler.analysis.inlining import as_block
from purejaxppo.kernels.compiler.analysis.plan import Plan, make_plan
from purejaxppo.kernels.compiler.call import Call, kernel_p
from purejaxppo.kernels.compiler.cpu import handler, processor
from purejaxppo.kernels.compiler.kernel import write_kernel
from purejaxppo.kernels.compiler.program import DeclinedError

T = TypeVar("T")


def run_as_kernel(function: Callable[[], T], rows: Sequence[Any] | None, cores: int = 1) -> T:
    """`function()`, computed by one kernel.

    Args:
        function: It takes no arguments, and reads its arrays from its closure. Each result must
            have an axis of rows, be computed from sums over the rows, or not depend on the rows.
        rows: Some of the arrays that it reads, whose first axis holds the rows. With None, the
            compiler tries the first axis of each array, the longest first.
        cores: How many threads may share the work.

    Raises:
        DeclinedError: If the function mixes rows, or uses something that has no rule.
    """
    # These two decline on a machine that isn't supported, before any time is spent on tracing.
    host = processor.host()
    handler.interface_version()

    closed_jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)()
    if closed_jaxpr.effects:
        raise DeclinedError("it has an effect, such as a callback or a print")
    # What the function reads from its closure are the jaxpr's constants. Drop the unused ones.
    all_outputs = [True] * len(closed_jaxpr.out_avals)
    jaxpr, is_used, _ = dce_jaxpr_consts(closed_jaxpr.jaxpr, all_outputs)
    arrays = [array for array, used in zip(closed_jaxpr.consts, is_used, strict=True) if used]

    if rows is None:
        plan = _plan_with_unknown_rows(jaxpr, arrays)
    else:
        row_ids = {id(array) for array in rows}
        with_rows = [i for i, array in enumerate(arrays) if id(array) in row_ids]
        if not with_rows:
            return function()  # It reads no rows, like a reset that ignores its random keys.
        plan = _plan(jaxpr, arrays, with_rows)

    def in_plain_jax(*constants: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, constants)

    kernel = write_kernel(plan, host, cores)
    call = Call(in_plain_jax, closed_jaxpr.out_avals, plan, kernel, host, cores)
    results = kernel_p.bind(*arrays, call=call)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


def _plan(jaxpr: Any, arrays: list[Any], with_rows: list[int]) -> Plan:
    """Split the jaxpr into what runs before the kernel, in it, and after it.

    `with_rows` lists the positions in `arrays` of those whose first axis holds the rows.
    """
    block = as_block(jaxpr, arrays)
    return make_plan(block, [block.inputs[i] for i in with_rows])


def _plan_with_unknown_rows(jaxpr: Any, arrays: list[Any]) -> Plan:
    """A plan, if no rows were named. Try each array's first axis as the rows, the longest first."""
    result_shapes = {variable.aval.shape for variable in jaxpr.outvars}
    candidates = []
    for i, array in enumerate(arrays):
        # An array with the shape of a result is probably a parameter, and that result its gradient.
        if array.ndim > 0 and len(array) > 1 and array.shape not in result_shapes:
            candidates.append(i)
    candidates.sort(key=lambda i: len(arrays[i]), reverse=True)

    errors = []
    for i in candidates:
        try:
            return _plan(jaxpr, arrays, [i])
        except DeclinedError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise DeclinedError("it has no rows")
