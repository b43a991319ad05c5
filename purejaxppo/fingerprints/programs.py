"""The fingerprint of a traced JAX program, which shows all that the program computes and reads.

A fingerprint is a dict of hashes (*digests*), by which a run tells whether something has changed. A
jaxpr is JAX's list of the operations in a traced function.
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from purejaxppo.fingerprints.digests import Digest

# These primitives call code outside JAX, so a jaxpr doesn't show what they compute.
_EXTERNAL_CALLS = ("pure_callback", "io_callback", "ffi_call", "pallas_call")


class _ExternalCallError(Exception):
    """The program has one of the `_EXTERNAL_CALLS`."""


def program_fingerprint(*programs: core.ClosedJaxpr) -> dict[str, Any] | None:
    """One entry for the programs' `operations`, and one for their `constants`.

    The result is None if a program calls code outside JAX.
    """
    hasher = _ProgramHasher()
    try:
        for program in programs:
            hasher.add_program(program)
    except _ExternalCallError:
        return None
    return {"operations": hasher.operations.entry(), "constants": hasher.constants.entry()}


class _ProgramHasher:
    """Goes through jaxprs, and adds their structure and their numbers to two separate digests."""

    def __init__(self) -> None:
        self.operations = Digest()
        self.constants = Digest()
        # Programs are only comparable if the same version of JAX traced them.
        self.operations.add_text(jax.__version__)

    def add_program(self, program: Any) -> None:
        """Add a `Jaxpr` or a `ClosedJaxpr`."""
        for constant in getattr(program, "consts", ()):
            self._add_constant(constant)
        jaxpr = getattr(program, "jaxpr", program)
        # Variables have no names, so they are numbered in the order of their definitions.
        numbers = {variable: i for i, variable in enumerate([*jaxpr.constvars, *jaxpr.invars])}
        for equation in jaxpr.eqns:
            if equation.primitive.name in _EXTERNAL_CALLS:
                raise _ExternalCallError
            self.operations.add_text(equation.primitive.name)
            self._add_operands(equation.invars, numbers)
            for name, parameter in sorted(equation.params.items()):
                if name != "name":  # Renaming a function changes nothing that it computes.
                    self._add_parameter(parameter)
            for variable in equation.outvars:
                numbers[variable] = len(numbers)
        self._add_operands(jaxpr.outvars, numbers)

    def _add_operands(self, operands: Sequence[Any], numbers: dict[Any, int]) -> None:
        """Hash what an operation reads: each variable by its number, and each constant by value."""
        for operand in operands:
            if isinstance(operand, core.Literal):
                self._add_constant(operand.val)
                self.operations.add_text(operand.aval.str_short())
            else:
                self.operations.add_text(str(numbers[operand]))

    def _add_parameter(self, parameter: Any) -> None:
        """Hash one of an operation's fixed options, such as an axis or the body of a loop."""
        if isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
            self.add_program(parameter)
        elif isinstance(parameter, tuple | list):
            self.operations.add_text(str(len(parameter)))
            for element in parameter:
                self._add_parameter(element)
        else:
            without_addresses = re.sub("0x[0-9a-f]+", "", repr(parameter))
            self.operations.add_text(without_addresses)

    def _add_constant(self, constant: Any) -> None:
        """Hash a constant. JAX's floats are added in a way that tolerates rounding."""
        if jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
        array = np.asarray(constant)
        if isinstance(constant, jax.Array) and jax.dtypes.issubdtype(array.dtype, np.floating):
            self.constants.add_rounded_array(array)
        else:
            self.constants.add_array(array)
