"""The fingerprint of a traced JAX program. It shows all that the program computes and reads."""

import re
from typing import Any

import jax
import numpy as np
from jax.extend import core

from purejaxppo.fingerprints.digests import Digest

# What these compute isn't in the program.
_CALLS_OUT = re.compile("pure_callback|io_callback|ffi_call|pallas_call")


class _NotSelfContained(Exception):
    pass


def program_fingerprint(*programs: core.ClosedJaxpr) -> dict[str, Any] | None:
    """Digests of the `operations` and of their `constants`. None if a program calls out of JAX."""
    operations, constants = Digest(), Digest()
    operations.add_text(jax.__version__)
    try:
        for program in programs:
            _add_program(program, operations, constants)
    except _NotSelfContained:
        return None
    return {"operations": operations.entry(), "constants": constants.entry()}


def _add_program(program: Any, operations: Digest, constants: Digest) -> None:
    for constant in getattr(program, "consts", ()):
        _add_constant(constant, constants)
    jaxpr = getattr(program, "jaxpr", program)
    numbers = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def add_operands(operands: Any) -> None:
        for operand in operands:
            if isinstance(operand, core.Literal):
                _add_constant(operand.val, constants)
                operations.add_text(operand.aval.str_short())
            else:
                operations.add_text(str(numbers[operand]))

    for equation in jaxpr.eqns:
        if _CALLS_OUT.fullmatch(equation.primitive.name):
            raise _NotSelfContained
        operations.add_text(equation.primitive.name)
        add_operands(equation.invars)
        for name, parameter in sorted(equation.params.items()):
            if name != "name":
                _add_parameter(parameter, operations, constants)
        for variable in equation.outvars:
            numbers[variable] = len(numbers)
    add_operands(jaxpr.outvars)


def _add_parameter(parameter: Any, operations: Digest, constants: Digest) -> None:
    if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
        _add_program(parameter, operations, constants)
    elif isinstance(parameter, tuple | list):
        operations.add_text(str(len(parameter)))
        for each in parameter:
            _add_parameter(each, operations, constants)
    else:
        operations.add_text(re.sub("0x[0-9a-f]+", "", repr(parameter)))


def _add_constant(constant: Any, constants: Digest) -> None:
    if jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
        constant = jax.random.key_data(constant)
    array = np.asarray(constant)
    if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(array.dtype, np.floating):
        constants.add_rounded_array(array)
    else:
        constants.add_array(array)
