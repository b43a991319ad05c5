"""A kernel as one of JAX's primitives, with its rules for `vmap`, derivatives and lowering."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from purejaxppo.kernels.compiler.analysis.plan import Plan
from purejaxppo.kernels.compiler.analysis.tiling import threads_for
from purejaxppo.kernels.compiler.cpu import machine_code
from purejaxppo.kernels.compiler.cpu.handler import with_handler
from purejaxppo.kernels.compiler.cpu.processor import Processor
from purejaxppo.kernels.compiler.kernel import Kernel
from purejaxppo.kernels.compiler.program import Block, Variable


@dataclass(frozen=True, eq=False)
class Call:
    """`plain` and the kernel compute the same results, of the types `avals`.

    Each enclosing `vmap` adds a leading axis to all results, and to the arguments that it maps.
    """

    plain: Callable[..., list[Any]]
    avals: list[Any]
    plan: Plan
    kernel: Kernel
    processor: Processor
    cores: int
    # For each `vmap`, outermost first: its size, and which arguments it maps.
    vmaps: tuple[tuple[int, tuple[bool, ...]], ...] = ()

    def __repr__(self) -> str:
        return f"Call({self.plan.rows} rows)"

    def mapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for size, is_mapped in reversed(self.vmaps):
            axes = tuple(0 if flag else None for flag in is_mapped)
            function = jax.vmap(function, axes, axis_size=size)
        return function


kernel_p = Primitive("kernel")
kernel_p.multiple_results = True


def _with_kernel(*arrays: Any, call: Call) -> list[Any]:
    plan, values = call.plan, dict(zip(call.plan.inputs, arrays, strict=True))
    _evaluate(plan.before, values)
    arguments = [_as_words(_read(x, values)) for x in plan.kernel.inputs]
    results = _kernel_call(call)(*arguments)
    for variable, result in zip([*call.kernel.outputs, *call.kernel.sums], results, strict=True):
        if variable in call.kernel.sums:
            shape, order = call.kernel.sums[variable]
            result = result.reshape(shape).transpose(order).reshape(variable.shape)
        values[variable] = result
    return _evaluate(plan.after, values)


def _evaluate(block: Block, values: dict[Variable, Any]) -> list[Any]:
    for operation in block.operations:
        results = operation.in_jax(*(_read(x, values) for x in operation.inputs))
        values.update(zip(operation.outputs, results, strict=True))
    return [_read(x, values) for x in block.outputs]


def _read(variable: Variable, values: dict[Variable, Any]) -> Any:
    return values.get(variable, variable.constant)


def _as_words(x: Any) -> jax.Array:
    is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(x) if is_key else jnp.asarray(x)


def _kernel_call(call: Call) -> Callable[..., list[Any]]:
    """The members of all `vmap`s go into one call. What they all share is passed once."""

    @jax.custom_batching.custom_vmap
    def over_members(*arguments: jax.Array) -> list[jax.Array]:
        return _call_xla(call, arguments)

    @over_members.def_vmap
    def _(size: int, is_mapped: list[bool], *arguments: jax.Array) -> tuple[Any, Any]:
        pairs = zip(arguments, is_mapped, strict=True)
        arrays = [x if flag else x[None] for x, flag in pairs]
        inner = max(x.shape[1] for x in arrays)
        for i, x in enumerate(arrays):
            if x.shape[:2] != (1, 1):
                x = jnp.broadcast_to(x, (size, inner, *x.shape[2:]))
            arrays[i] = x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])
        results = [x.reshape(size, inner, *x.shape[1:]) for x in over_members(*arrays)]
        return results, [True] * len(results)

    def for_one(*arguments: jax.Array) -> list[Any]:
        results = [x[0] for x in over_members(*(x[None] for x in arguments))]
        for i, variable in enumerate(call.kernel.outputs):
            if variable.is_key:
                results[i] = jax.random.wrap_key_data(results[i], impl="threefry2x32")
        return results

    return for_one


def _call_xla(call: Call, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    kernel, members = call.kernel, max((len(x) for x in arguments), default=1)
    threads = threads_for(members * kernel.tiles * kernel.work, call.cores)
    # A member is cut into parts until the threads' shares are even, or nearly so.
    even, nearly_even = threads // math.gcd(threads, members), math.ceil(4 * threads / members)
    parts = min(even, nearly_even, kernel.tiles)
    threads = min(threads, members * parts)

    types = [jax.ShapeDtypeStruct((threads, kernel.scratch_bytes), np.uint8)]
    for x in kernel.outputs:
        shape, dtype = ((*x.shape, 2), np.uint32) if x.is_key else (x.shape, x.dtype)
        types.append(jax.ShapeDtypeStruct((members, *shape), dtype))
    for x in kernel.sums:
        types.append(jax.ShapeDtypeStruct((members * parts, x.size), np.float32))

    module = with_handler(kernel.text, kernel.tiles, kernel.scratch_bytes)
    function = jax.ffi.ffi_call(machine_code.register(module, call.processor), types)
    _, *results = function(np.array([members, parts, threads], np.int32), *arguments)
    for i in range(len(kernel.outputs), len(results)):
        by_part = results[i].reshape(members, parts, results[i].shape[1])
        results[i] = reduce(jnp.add, jnp.unstack(by_part, axis=1))
    return results


def _batch(arrays: Sequence[Any], axes: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    is_mapped = tuple(axis is not None for axis in axes)
    pairs = zip(arrays, axes, strict=True)
    moved = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    size = len(moved[is_mapped.index(True)])
    avals = [unmapped_aval(size, 0, aval) for aval in call.avals]
    call = replace(call, avals=avals, vmaps=((size, is_mapped), *call.vmaps))
    return kernel_p.bind(*moved, call=call), [0] * len(avals)


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    """By the plain function. A constant gets no tangent of zeros, which might meet an infinity."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def plain(*arrays: Any) -> list[Any]:
        given = dict(enumerate(primals)) | dict(zip(moving, arrays, strict=True))
        return call.mapped(call.plain)(*given.values())

    return jax.jvp(plain, [primals[i] for i in moving], [tangents[i] for i in moving])


def _lower_for_cpu(context: Any, *operands: Any, call: Call) -> Any:
    """An exported program must run in a process that doesn't have the kernel."""
    is_exported = context.module_context.lowering_parameters.for_export
    function = _run_plain if is_exported else _run_kernel
    return mlir.lower_fun(function)(context, *operands, call=call)


def _run_kernel(*arrays: Any, call: Call) -> list[Any]:
    return call.mapped(partial(_with_kernel, call=call))(*arrays)


def _run_plain(*arrays: Any, call: Call) -> list[Any]:
    return call.mapped(call.plain)(*arrays)


kernel_p.def_impl(lambda *arrays, call: jax.jit(partial(kernel_p.bind, call=call))(*arrays))
kernel_p.def_abstract_eval(lambda *avals, call: call.avals)
batching.primitive_batchers[kernel_p] = _batch
ad.primitive_jvps[kernel_p] = _differentiate
mlir.register_lowering(kernel_p, mlir.lower_fun(_run_plain))
mlir.register_lowering(kernel_p, _lower_for_cpu, platform="cpu")
