"""A kernel as a JAX primitive, `kernel_p`, with its rules for `vmap`, derivatives and lowering.

The primitive stands for the whole function that was compiled. Only when JAX lowers it for a CPU
does it become the plan's three parts: some plain JAX, a custom call to the kernel, and some more
plain JAX. On any other platform, and for any derivative, it is the plain function.

A *kernel* is machine code that we write for a CPU. It takes a *tile* of a few rows (environments or
samples) at a time. A *primitive* is one of JAX's basic operations. To *lower* it is to hand it to
XLA, JAX's compiler. A *custom call* is how XLA calls code that it didn't compile.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir

from purejaxppo.kernels.compiler.analysis.plan import Plan
from purejaxppo.kernels.compiler.analysis.tiling import choose_threads
from purejaxppo.kernels.compiler.cpu import machine_code
from purejaxppo.kernels.compiler.cpu.handler import with_handler
from purejaxppo.kernels.compiler.cpu.processor import Processor
from purejaxppo.kernels.compiler.kernel import Kernel
from purejaxppo.kernels.compiler.program import Block, Variable

# With this many tasks for each thread, it matters little if some threads get one task more.
_ENOUGH_TASKS_PER_THREAD = 4


class _Vmap(NamedTuple):
    """A `vmap` around the primitive. `in_axes` is 0 for each argument that it maps, or None."""

    size: int
    in_axes: tuple[int | None, ...]


@dataclass(frozen=True, eq=False)
class Call:
    """The one parameter of `kernel_p`: a function, both in plain JAX and as a kernel.

    Attributes:
        plain: The function in plain JAX, from a flat list of arrays to a flat list of results.
        avals: The shapes and dtypes of the results. Each `vmap` has added a leading axis to them.
        vmaps: The `vmap`s around the primitive, outermost first.
    """

    plain: Callable[..., list[Any]]
    avals: list[Any]
    plan: Plan
    kernel: Kernel
    processor: Processor
    cores: int
    vmaps: tuple[_Vmap, ...] = ()

    def __repr__(self) -> str:
        return f"Call({self.plan.rows} rows)"

    def vmapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` inside the same `vmap`s as the primitive."""
        for vmap in reversed(self.vmaps):
            function = jax.vmap(function, vmap.in_axes, axis_size=vmap.size)
        return function


kernel_p = Primitive("kernel")
kernel_p.multiple_results = True


def _impl(*arrays: Any, call: Call) -> list[Any]:
    """Run the primitive outside any `jit`, by compiling it on its own."""
    return jax.jit(partial(kernel_p.bind, call=call))(*arrays)


def _abstract_eval(*avals: Any, call: Call) -> list[Any]:
    """The shapes and dtypes of the primitive's results, which JAX asks for while tracing."""
    return call.avals


def _batching_rule(arrays: Sequence[Any], axes: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    """The primitive under `vmap`: move each mapped axis to the front, and record the `vmap`."""
    arguments = []
    in_axes: list[int | None] = []
    for array, axis in zip(arrays, axes, strict=True):
        if axis is None:
            arguments.append(array)
            in_axes.append(None)
        else:
            arguments.append(jnp.moveaxis(array, axis, 0))
            in_axes.append(0)
    size = len(arguments[in_axes.index(0)])
    avals = [unmapped_aval(size, 0, aval) for aval in call.avals]
    call = replace(call, avals=avals, vmaps=(_Vmap(size, tuple(in_axes)), *call.vmaps))
    return kernel_p.bind(*arguments, call=call), [0] * len(avals)


def _jvp_rule(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> Any:
    """Differentiate the plain function, and only for the arguments that have a tangent.

    A tangent of zeros for the others could meet an infinite derivative, and give NaN.
    """
    varying = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def plain(*varying_arrays: Any) -> list[Any]:
        arrays = list(primals)
        for i, array in zip(varying, varying_arrays, strict=True):
            arrays[i] = array
        return _run_plain(*arrays, call=call)

    return jax.jvp(plain, [primals[i] for i in varying], [tangents[i] for i in varying])


def _lower_for_cpu(context: Any, *operands: Any, call: Call) -> Any:
    """Tell XLA how to compute the primitive on a CPU, which is normally by the kernel.

    An exported program gets the plain function, since another process won't have the kernel.
    """
    is_exported = context.module_context.lowering_parameters.for_export
    function = _run_plain if is_exported else _run_kernel
    return mlir.lower_fun(function)(context, *operands, call=call)


def _run_plain(*arrays: Any, call: Call) -> list[Any]:
    return call.vmapped(call.plain)(*arrays)


def _run_kernel(*arrays: Any, call: Call) -> list[Any]:
    return call.vmapped(partial(_run_plan, call=call))(*arrays)


kernel_p.def_impl(_impl)
kernel_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[kernel_p] = _batching_rule
ad.primitive_jvps[kernel_p] = _jvp_rule
mlir.register_lowering(kernel_p, mlir.lower_fun(_run_plain))
mlir.register_lowering(kernel_p, _lower_for_cpu, platform="cpu")


def _run_plan(*arrays: Any, call: Call) -> list[Any]:
    """For one member: run the part before the kernel, the kernel, and the part after it."""
    plan = call.plan
    kernel = call.kernel
    env = dict(zip(plan.inputs, arrays, strict=True))
    _run_in_jax(plan.before, env)

    # The kernel takes and gives a leading axis of members, which has size 1 here.
    arguments = [_unwrap_keys(_read(variable, env)) for variable in plan.kernel.inputs]
    arguments = [argument[None] for argument in arguments]
    results = [result[0] for result in _kernel_over_members(call)(*arguments)]

    for variable, result in zip([*kernel.outputs, *kernel.sums], results, strict=True):
        if variable.is_key:
            result = jax.random.wrap_key_data(result, impl="threefry2x32")
        elif variable in kernel.sums:
            stored_shape, permutation = kernel.sums[variable]
            result = result.reshape(stored_shape).transpose(permutation).reshape(variable.shape)
        env[variable] = result
    return _run_in_jax(plan.after, env)


def _run_in_jax(block: Block, env: dict[Variable, Any]) -> list[Any]:
    """Evaluate a block with JAX, add its variables to `env`, and return its outputs."""
    for operation in block.operations:
        operands = [_read(variable, env) for variable in operation.inputs]
        results = operation.run_in_jax(*operands)
        env.update(zip(operation.outputs, results, strict=True))
    return [_read(variable, env) for variable in block.outputs]


def _read(variable: Variable, env: dict[Variable, Any]) -> Any:
    """The variable's array: the one computed so far in `env`, or else its constant value."""
    return env.get(variable, variable.constant)


def _unwrap_keys(array: Any) -> jax.Array:
    """The array as plain numbers for a custom call. A random key becomes two integers."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else jnp.asarray(array)


def _kernel_over_members(call: Call) -> Callable[..., list[jax.Array]]:
    """The kernel as a function of arrays [members, ...]. One that all members share is [1, ...].

    Under `vmap`, the mapped axis is merged into the members, so there is still only one call.
    """

    @jax.custom_batching.custom_vmap
    def over_members(*arguments: jax.Array) -> list[jax.Array]:
        return _custom_call(call, arguments)

    @over_members.def_vmap
    def merge_into_members(size: int, are_mapped: list[bool], *arguments: jax.Array) -> Any:
        arrays = []  # Each is [size or 1, members or 1, ...].
        for argument, is_mapped in zip(arguments, are_mapped, strict=True):
            arrays.append(argument if is_mapped else argument[None])
        members = max(array.shape[1] for array in arrays)

        merged = []
        for array in arrays:
            is_shared_by_all = array.shape[:2] == (1, 1)
            if not is_shared_by_all:
                array = jnp.broadcast_to(array, (size, members, *array.shape[2:]))
            merged.append(array.reshape(array.shape[0] * array.shape[1], *array.shape[2:]))

        results = over_members(*merged)
        results = [result.reshape(size, members, *result.shape[1:]) for result in results]
        return results, [True] * len(results)

    return over_members


def _custom_call(call: Call, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """Compile the kernel, and call it through XLA's foreign function interface."""
    kernel = call.kernel
    members = max((len(argument) for argument in arguments), default=1)
    parts, threads = _divide_work(kernel, members, call.cores)

    # The first result is only scratch memory for the threads.
    result_types = [jax.ShapeDtypeStruct((threads, kernel.scratch_bytes), np.uint8)]
    for variable in kernel.outputs:
        if variable.is_key:
            result_types.append(jax.ShapeDtypeStruct((members, *variable.shape, 2), np.uint32))
        else:
            result_types.append(jax.ShapeDtypeStruct((members, *variable.shape), variable.dtype))
    for variable in kernel.sums:
        result_types.append(jax.ShapeDtypeStruct((members * parts, variable.size), np.float32))

    module = with_handler(kernel.text, kernel.tiles, kernel.scratch_bytes)
    handler = jax.ffi.ffi_call(machine_code.register(module, call.processor), result_types)
    _scratch, *results = handler(np.array([members, parts, threads], np.int32), *arguments)

    # Each part of a member has sums of its own. They are added in a fixed order.
    outputs = results[: len(kernel.outputs)]
    sums = []
    for task_sums in results[len(kernel.outputs) :]:
        by_part = task_sums.reshape(members, parts, task_sums.shape[1])
        sums.append(reduce(jnp.add, jnp.unstack(by_part, axis=1)))
    return outputs + sums


def _divide_work(kernel: Kernel, members: int, cores: int) -> tuple[int, int]:
    """Into how many parts each member's tiles are cut, and how many threads share those tasks."""
    threads = choose_threads(members * kernel.tiles * kernel.work_per_tile, cores)
    parts_for_equal_shares = threads // math.gcd(threads, members)
    parts_for_enough_tasks = math.ceil(_ENOUGH_TASKS_PER_THREAD * threads / members)
    parts = min(parts_for_equal_shares, parts_for_enough_tasks, kernel.tiles)
    return parts, min(threads, members * parts)
