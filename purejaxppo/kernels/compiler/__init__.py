"""A compiler from a JAX function of independent rows to one kernel for a CPU.

It knows JAX's primitives, and no layer, loss or simulator. docs/compiler.md explains it.
"""

from collections.abc import Callable, Sequence
from functools import partial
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
        function: It reads its arrays as a closure. Each result has rows, is made of sums over
            them, or doesn't depend on them.
        rows: Some of those arrays, whose first axis is the rows. Without them, each array's first
            axis is tried, the longest first, and one that proves to be independent is taken.
        cores: How many threads may share the work.

    Raises:
        DeclinedError: If the function mixes rows, or uses something that has no rule.
    """
    host = processor.host()
    handler.interface_version()
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    if closed.effects:
        raise DeclinedError("it has an effect, such as a callback or a print")
    jaxpr, is_used, _ = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.out_avals))
    arrays = [x for x, flag in zip(closed.consts, is_used, strict=True) if flag]

    if rows is None:
        plan = _plan_for_any_rows(jaxpr, arrays)
    else:
        places = [i for i, x in enumerate(arrays) if any(x is each for each in rows)]
        if not places:  # as with a reset that is the same every time
            return function()
        plan = _plan(jaxpr, arrays, places)
    kernel = write_kernel(plan, host, cores)
    call = Call(partial(_evaluate, jaxpr), closed.out_avals, plan, kernel, host, cores)
    return jax.tree.unflatten(jax.tree.structure(shapes), kernel_p.bind(*arrays, call=call))


def _plan(jaxpr: Any, arrays: list[Any], places: list[int]) -> Plan:
    block = as_block(jaxpr, arrays)
    return make_plan(block, [block.inputs[i] for i in places])


def _plan_for_any_rows(jaxpr: Any, arrays: list[Any]) -> Plan:
    """A gradient has the shape of its parameter, so an array of a result's shape isn't tried."""
    results = {x.aval.shape for x in jaxpr.outvars}
    shapes = {i: x.shape for i, x in enumerate(arrays) if x.ndim and len(x) > 1}
    reasons = []
    for place in sorted(shapes, key=lambda i: -shapes[i][0]):
        try:
            if shapes[place] not in results:
                return _plan(jaxpr, arrays, [place])
        except DeclinedError as error:
            reasons.append(error)
    raise reasons[0] if reasons else DeclinedError("it has no rows")


def _evaluate(jaxpr: Any, *arrays: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, arrays)
