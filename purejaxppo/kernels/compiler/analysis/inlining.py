"""From a jaxpr to a `Block`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from purejaxppo.kernels.compiler.analysis import decompositions
from purejaxppo.kernels.compiler.program import KEY, Block, Operation, Variable

# By each kind of call, the parameter that holds its function. A custom derivative can be dropped,
# since a kernel is never differentiated.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_IDENTITIES = {"copy", "device_put", "name", "optimization_barrier", "reshard", "stop_gradient"}
# These parameters don't change a result on one CPU.
_IGNORED = {"sharding", "out_sharding", "weak_type", "indices_are_sorted", "unique_indices"}


def as_block(jaxpr: Any, arrays: Sequence[Any]) -> Block:
    """The block's inputs are the `arrays` that the function read as a closure."""
    block = Block([_variable(x.aval) for x in jaxpr.constvars], [], [])
    for variable, array in zip(block.inputs, arrays, strict=True):
        if _is_concrete(array):
            variable.constant = np.asarray(array, variable.dtype)
    block.outputs = _equations(jaxpr, block.inputs, block.operations)
    block.prune()
    return block


def _block(function: Any, captured: Sequence[Variable], inputs: list[Variable]) -> Block:
    operations: list[Operation] = []
    outputs = _inline(function, [*captured, *inputs], operations)
    return Block(inputs, operations, outputs)


def _inline(function: Any, inputs: list[Variable], operations: list[Operation]) -> list[Variable]:
    """Append the operations of a jaxpr, open or closed, and return its outputs."""
    jaxpr = getattr(function, "jaxpr", function)
    pairs = zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True)
    constants = [_constant(name.aval, value, operations) for name, value in pairs]
    return _equations(jaxpr, constants + inputs, operations)


def _equations(jaxpr: Any, inputs: list[Variable], operations: list[Operation]) -> list[Variable]:
    variables = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> Variable:
        if isinstance(atom, Literal):
            return _constant(atom.aval, atom.val, operations)
        return variables[atom]

    for equation in jaxpr.eqns:
        results = _equation(equation, [read(x) for x in equation.invars], operations)
        variables.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _equation(equation: Any, inputs: list[Variable], operations: list[Operation]) -> list[Variable]:
    name, params = equation.primitive.name, equation.params
    if name in _IDENTITIES:
        return inputs
    if name in _CALLS:
        return _inline(params[_CALLS[name]], inputs, operations)
    if name == "cond" and params.get("branches_platforms"):
        for branch, platforms in zip(params["branches"], params["branches_platforms"], strict=True):
            if platforms is None or "cpu" in platforms:
                return _inline(branch, inputs[1:], operations)

    given = {key: x for key, x in params.items() if x is not None and key not in _IGNORED}
    if simpler := decompositions.find(name, [x.aval for x in equation.invars], given):
        return _inline(simpler, inputs, operations)
    outputs = [_variable(x.aval) for x in equation.outvars]
    operation = Operation(name, inputs, outputs, given, partial(_bind, equation))
    if name == "scan":
        _add_scan_body(operation)
    elif name == "while":
        _add_while_bodies(operation)
    elif name == "cond":
        operation.bodies = [_block(branch, inputs[1:], []) for branch in params["branches"]]
        operation.params = {}
    operations.append(operation)
    return outputs


def _add_scan_body(operation: Operation) -> None:
    params, body = operation.params, operation.params["jaxpr"]

    # What is stacked has one more axis outside than inside. Versions of JAX count it differently.
    def count_stacked(outside: list[Variable], inside: Sequence[Any]) -> int:
        return sum(len(x.shape) > aval.ndim for x, aval in zip(outside, inside, strict=True))

    carried = len(operation.outputs) - count_stacked(operation.outputs, body.out_avals)
    captured = len(operation.inputs) - count_stacked(operation.inputs, body.in_avals) - carried
    inputs = [_variable(aval) for aval in body.in_avals[captured:]]
    operation.bodies = [_block(body, operation.inputs[:captured], inputs)]
    operation.params = {"carried": carried, "length": params["length"]}
    operation.params["reverse"] = params["reverse"]


def _add_while_bodies(operation: Operation) -> None:
    params, carried = operation.params, len(operation.outputs)
    captured = operation.inputs[: len(operation.inputs) - carried]
    split = params["cond_nconsts"]
    for name, own in [("body_jaxpr", captured[split:]), ("cond_jaxpr", captured[:split])]:
        carry = [_variable(aval) for aval in params[name].in_avals[len(own) :]]
        operation.bodies.append(_block(params[name], own, carry))
    operation.params = {"carried": carried}


def _variable(aval: Any) -> Variable:
    if str(aval.dtype) == "key<fry>":
        return Variable(aval.shape, KEY, is_key=True)
    return Variable(aval.shape, aval.dtype)


def _constant(aval: Any, value: Any, operations: list[Operation]) -> Variable:
    variable = _variable(aval)
    if _is_concrete(value):
        variable.constant = np.asarray(value, aval.dtype)
    else:
        operations.append(Operation("constant", [], [variable], {}, lambda: [value]))
    return variable


def _is_concrete(value: Any) -> bool:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(
        value.dtype, jax.dtypes.extended
    )
    return not is_key and not isinstance(value, jax.core.Tracer)


def _bind(equation: Any, *arrays: Any) -> list[Any]:
    primitive = equation.primitive
    result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]
