"""Turning a jaxpr into a `Block`.

Calls are inlined, and primitives that have a decomposition are replaced by it. So the result is one
flat list of operations, in which only loops and branches have bodies.

A jaxpr is JAX's list of the equations in a traced function, and each applies one *primitive*, or
basic operation. A `Block` is our own form of that list. A *decomposition* rewrites a primitive as
simpler ones. An `aval` is a shape and a dtype.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from purejaxppo.kernels.compiler.analysis import decompositions
from purejaxppo.kernels.compiler.program import KEY, Block, Operation, Variable

# The primitives that call a function, each with the parameter that holds that function. A custom
# derivative can be dropped, since a kernel is never differentiated.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
# In a kernel, these primitives return their inputs unchanged.
_IDENTITIES = {"copy", "device_put", "name", "optimization_barrier", "reshard", "stop_gradient"}
# These parameters don't change a result on one CPU.
_IGNORED_PARAMS = {"sharding", "out_sharding", "weak_type", "indices_are_sorted", "unique_indices"}


def as_block(jaxpr: Any, arrays: Sequence[Any]) -> Block:
    """The jaxpr of a function without arguments, as a block.

    Args:
        arrays: The jaxpr's constants, which the function read from its closure. They become the
            block's inputs.
    """
    inputs = []
    for constvar, array in zip(jaxpr.constvars, arrays, strict=True):
        variable = _new_variable(constvar.aval)
        if _is_concrete(array):
            variable.constant = np.asarray(array, variable.dtype)
        inputs.append(variable)
    builder = _BlockBuilder()
    outputs = builder.add_equations(jaxpr, inputs)
    block = Block(inputs, builder.operations, outputs)
    block.eliminate_dead_code()
    return block


class _BlockBuilder:
    """Collects a block's operations. Each `add_` method returns the outputs of what it adds."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []

    def add_call(self, function: Any, arguments: list[Variable]) -> list[Variable]:
        """Inline a `Jaxpr` or a `ClosedJaxpr`."""
        jaxpr = getattr(function, "jaxpr", function)
        constants = []
        for constvar, value in zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True):
            constants.append(self._add_constant(constvar.aval, value))
        return self.add_equations(jaxpr, constants + arguments)

    def add_equations(self, jaxpr: Any, inputs: list[Variable]) -> list[Variable]:
        """Add all equations of a jaxpr, and return the variables that hold its outputs.

        `inputs` stand for the jaxpr's constants, and then for its arguments.
        """
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atom: Any) -> Variable:
            if isinstance(atom, Literal):
                return self._add_constant(atom.aval, atom.val)
            return env[atom]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, [read(atom) for atom in equation.invars])
            env.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _add_equation(self, equation: Any, inputs: list[Variable]) -> list[Variable]:
        """Add one equation: inline it if it is a call, skip it if it does nothing, or copy it."""
        name = equation.primitive.name
        if name in _IDENTITIES:
            return inputs
        if name in _CALLS:
            return self.add_call(equation.params[_CALLS[name]], inputs)
        if name == "cond":
            cpu_branch = _branch_for_cpu(equation.params)
            if cpu_branch is not None:
                return self.add_call(cpu_branch, inputs[1:])

        params = {}
        for key, value in equation.params.items():
            # A mode of accuracy chooses among a back end's versions of a function such as `exp`.
            # A kernel has only one version, as XLA has on a CPU. A numeric tolerance is kept.
            if isinstance(value, jax.lax.AccuracyMode):
                continue
            if value is not None and key not in _IGNORED_PARAMS:
                params[key] = value
        input_avals = [atom.aval for atom in equation.invars]
        decomposition = decompositions.decompose(name, input_avals, params)
        if decomposition is not None:
            return self.add_call(decomposition, inputs)

        outputs = [_new_variable(outvar.aval) for outvar in equation.outvars]
        operation = Operation(name, inputs, outputs, params, partial(_apply_in_jax, equation))
        if name == "scan":
            _convert_scan(operation)
        elif name == "while":
            _convert_while(operation)
        elif name == "cond":
            _convert_cond(operation)
        self.operations.append(operation)
        return outputs

    def _add_constant(self, aval: Any, value: Any) -> Variable:
        """A variable for a constant. If its value isn't known yet, an operation supplies it."""
        variable = _new_variable(aval)
        if _is_concrete(value):
            variable.constant = np.asarray(value, aval.dtype)
        else:
            # No rule has this name, so JAX runs it before the kernel, and passes the value in.
            self.operations.append(Operation("constant", [], [variable], {}, lambda: [value]))
        return variable


def _branch_for_cpu(cond_params: dict[str, Any]) -> Any:
    """The branch that a CPU takes if the cond comes from `lax.platform_dependent`, or else None."""
    platforms_of_branches = cond_params.get("branches_platforms")
    if not platforms_of_branches:
        return None
    for branch, platforms in zip(cond_params["branches"], platforms_of_branches, strict=True):
        is_default = platforms is None
        if is_default or "cpu" in platforms:
            return branch
    return None


def _convert_scan(scan: Operation) -> None:
    """Replace a scan's jaxpr by a body. Its inputs are the constants, the carry and then `xs`."""
    jaxpr = scan.params["jaxpr"]
    # Versions of JAX have different parameters for these counts, so they are found from the shapes.
    num_xs = _count_stacked(scan.inputs, jaxpr.in_avals)
    num_ys = _count_stacked(scan.outputs, jaxpr.out_avals)
    num_carry = len(scan.outputs) - num_ys
    num_consts = len(scan.inputs) - num_xs - num_carry
    scan.bodies = [_as_body(jaxpr, consts=scan.inputs[:num_consts])]
    scan.params = {
        "num_carry": num_carry,
        "length": scan.params["length"],
        "reverse": scan.params["reverse"],
    }


def _count_stacked(outside: list[Variable], inside: Sequence[Any]) -> int:
    """How many arrays have an axis of steps outside a scan, which they lack inside it."""
    pairs = zip(outside, inside, strict=True)
    return sum(len(variable.shape) > aval.ndim for variable, aval in pairs)


def _convert_while(loop: Operation) -> None:
    """Replace a while loop's jaxprs by bodies.

    Its inputs are the test's constants, the body's constants, and then the carry.
    """
    num_carry = len(loop.outputs)
    consts = loop.inputs[: len(loop.inputs) - num_carry]
    num_test_consts = loop.params["cond_nconsts"]
    loop.bodies = [
        _as_body(loop.params["body_jaxpr"], consts=consts[num_test_consts:]),
        _as_body(loop.params["cond_jaxpr"], consts=consts[:num_test_consts]),
    ]
    loop.params = {"num_carry": num_carry}


def _convert_cond(cond: Operation) -> None:
    """Replace a cond's jaxprs by bodies. Its inputs are a branch's index, then the operands."""
    cond.bodies = [_as_body(branch, consts=cond.inputs[1:]) for branch in cond.params["branches"]]
    cond.params = {}


def _as_body(jaxpr: Any, consts: list[Variable]) -> Block:
    """The jaxpr of a loop's body or of a branch, as a block.

    The jaxpr's first arguments are `consts`, read from outside. The others become inputs.
    """
    inputs = [_new_variable(aval) for aval in jaxpr.in_avals[len(consts) :]]
    builder = _BlockBuilder()
    outputs = builder.add_call(jaxpr, consts + inputs)
    return Block(inputs, builder.operations, outputs)


def _new_variable(aval: Any) -> Variable:
    """A variable of this shape and dtype. A random key is held as one 64-bit integer."""
    if str(aval.dtype) == "key<fry>":
        return Variable(aval.shape, KEY, is_key=True)
    return Variable(aval.shape, aval.dtype)


def _is_concrete(value: Any) -> bool:
    """Whether NumPy can read the value now. It can't read a tracer, or a random key."""
    if isinstance(value, jax.core.Tracer):
        return False
    if isinstance(value, jax.Array):
        return not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended)
    return True


def _apply_in_jax(equation: Any, *arrays: Any) -> list[Any]:
    """Apply the equation's primitive to JAX's arrays."""
    primitive = equation.primitive
    result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]
