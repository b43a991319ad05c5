"""Which operation made a NaN or an infinity, found by running a jaxpr one equation at a time.

Each array that holds such a number carries a record of where it was made, and passes that record
on to the results that it spoils. So a NaN that `jnp.where` discards isn't reported, as it is by
JAX's own `jax_debug_nans`.

A jaxpr is JAX's list of the operations, or equations, in a traced function. A *bad* number is a NaN
or an infinity.
"""

import linecache
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from purejaxppo.config import PyTree
from purejaxppo.environments.spaces import named_parts

# These primitives call another jaxpr. Each is listed with the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
_OURS_AND_JAXS = (Path(__file__).parents[1], Path(jax.__path__[0]))
_INSTALLED = tuple(Path(sysconfig.get_path(name)) for name in ("purelib", "platlib", "stdlib"))


class Line(NamedTuple):
    """A line of source code."""

    file: str
    number: int
    function: str

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    @property
    def is_installed(self) -> bool:
        """Whether the line is in Python itself or in an installed library."""
        return any(Path(self.file).is_relative_to(folder) for folder in _INSTALLED)


class Origin(NamedTuple):
    """An operation whose result wasn't finite, though its inputs were.

    Attributes:
        operation: JAX's name for it, such as `sqrt`.
        inputs: Its inputs. For an operation on each element, those of the first bad one.
        lines: The calls that led to it, innermost first, without JAX's and ours.
        passes: For each loop around it, outermost first, how many passes had been completed.
    """

    operation: str
    inputs: list[np.ndarray]
    lines: tuple[Line, ...]
    passes: tuple[int, ...]


class _Value(NamedTuple):
    """The value of one of a jaxpr's variables."""

    array: Any
    origin: Origin | None = None  # where its NaNs or infinities were made, if known


class _Place(NamedTuple):
    """The calls and loops that the interpreter is within. The fields are as in `Origin`."""

    lines: tuple[Line, ...] = ()
    passes: tuple[int, ...] = ()


def find_origins(
    function: Callable[..., PyTree], *arguments: PyTree
) -> tuple[PyTree, dict[str, Origin]]:
    """Run `function(*arguments)`, and trace each NaN or infinity in its result to its origin.

    Returns:
        The result, and the origins by the dotted name of the result's leaf. A leaf has none if it
        is finite, or if its bad numbers came from an argument or a constant.
    """
    jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    inputs = [_Value(leaf) for leaf in jax.tree.leaves(arguments)]
    outputs = _run(jaxpr, inputs, _Place())
    origins = {}
    for name, output in zip(named_parts(result_shapes), outputs, strict=True):
        if output.origin is not None:
            origins[name] = output.origin
    arrays = [output.array for output in outputs]
    return jax.tree.unflatten(jax.tree.structure(result_shapes), arrays), origins


def is_bad(array: Any) -> np.ndarray:
    """Where `array` holds a NaN or an infinity."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return np.zeros(np.shape(array), bool)
    return ~np.isfinite(np.asarray(array))


def _run(jaxpr: Any, inputs: Sequence[_Value], place: _Place) -> list[_Value]:
    """Interpret a jaxpr, which may be a closed one that holds its constants."""
    constants = [_Value(jnp.asarray(constant)) for constant in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*constants, *inputs], strict=True))

    def read(variable: Any) -> _Value:
        if isinstance(variable, Literal):
            aval: Any = variable.aval
            return _Value(np.asarray(variable.val, aval.dtype))
        return values[variable]

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(variable) for variable in equation.invars], place)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(equation: Any, inputs: list[_Value], place: _Place) -> list[_Value]:
    """The results of one equation. Calls, branches and loops are interpreted too."""
    primitive = equation.primitive
    params = equation.params
    if primitive.name in _CALLS:
        called = params[_CALLS[primitive.name]]
        return _run(called, inputs, _place_of(equation, place))
    if primitive.name == "cond":
        index, *operands = inputs
        branch = params["branches"][int(index.array)]
        return _run(branch, operands, _place_of(equation, place))
    if primitive.name == "while":
        return _run_while(equation, inputs, _place_of(equation, place))
    if primitive.name == "scan" and params["length"] > 0:
        return _run_scan(equation, inputs, _place_of(equation, place))

    arrays = [value.array for value in inputs]
    results = primitive.bind(*arrays, **primitive.get_bind_params(params))
    if not primitive.multiple_results:
        results = [results]
    return [_Value(result, _origin_of(result, equation, inputs, place)) for result in results]


def _origin_of(result: Any, equation: Any, inputs: list[_Value], place: _Place) -> Origin | None:
    """Where the bad numbers in `result` were made: in this equation, or in one before it."""
    bad = is_bad(result)
    if not bad.any():
        return None
    name = equation.primitive.name
    first_bad = np.unravel_index(bad.argmax(), bad.shape)

    def at_first_bad(array: Any) -> np.ndarray:
        """The matching element of an input that has the result's shape, or else the whole input."""
        array = np.asarray(array)
        return array[first_bad] if array.shape == bad.shape else array

    if name == "select_n":  # as `jnp.where` is traced. Only the case that was chosen matters.
        which, *cases = inputs
        return cases[int(at_first_bad(which.array))].origin

    floats = [value for value in inputs if jnp.issubdtype(value.array.dtype, jnp.floating)]
    bad_inputs = [value for value in floats if is_bad(value.array).any()]
    bad_at_same_element = [value for value in bad_inputs if is_bad(at_first_bad(value.array)).any()]
    for value in bad_at_same_element or bad_inputs:
        if value.origin is not None:
            return value.origin

    # Any bad input came from an argument or a constant. An infinity there may be meant, as a bound
    # is. So this equation is at fault only if it has turned that infinity into a NaN.
    if bad_inputs:
        had_nan = any(np.isnan(value.array).any() for value in bad_inputs)
        if had_nan or not np.isnan(result).any():
            return None
    lines, passes = _place_of(equation, place)
    return Origin(name, [at_first_bad(value.array) for value in floats], lines, passes)


def _run_while(equation: Any, inputs: list[_Value], place: _Place) -> list[_Value]:
    """Interpret a `lax.while_loop` as a Python loop, and return its final carry."""
    params = equation.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    condition_constants = inputs[:body_start]
    body_constants = inputs[body_start:carry_start]
    carry = inputs[carry_start:]

    count = 0
    while _run(params["cond_jaxpr"], condition_constants + carry, place)[0].array:
        within = place._replace(passes=(*place.passes, count))
        carry = _run(params["body_jaxpr"], body_constants + carry, within)
        count += 1
    return carry


def _run_scan(equation: Any, inputs: list[_Value], place: _Place) -> list[_Value]:
    """Interpret a `lax.scan` as a Python loop. Return its final carry, then its stacked outputs."""
    body = equation.params["jaxpr"]
    length = equation.params["length"]
    # The inputs are the constants, the carry, and the arrays that are scanned over. The outputs are
    # the carry and the stacked arrays. Only the last kind of each has an axis that the body lacks.
    scanned_start = _count_unstacked(equation.invars, body.in_avals)
    num_carried = _count_unstacked(equation.outvars, body.out_avals)
    carry_start = scanned_start - num_carried
    constants = inputs[:carry_start]
    carry = inputs[carry_start:scanned_start]
    scanned = inputs[scanned_start:]

    steps = reversed(range(length)) if equation.params["reverse"] else range(length)
    outputs = {}  # by step, in the order in which the steps ran
    for count, step in enumerate(steps):
        slices = [_Value(value.array[step], value.origin) for value in scanned]
        within = place._replace(passes=(*place.passes, count))
        results = _run(body, constants + carry + slices, within)
        carry = results[:num_carried]
        outputs[step] = results[num_carried:]

    stacked = []
    for i in range(len(equation.outvars) - num_carried):
        origins = [values[i].origin for values in outputs.values() if values[i].origin]
        array = jnp.stack([outputs[step][i].array for step in range(length)])
        stacked.append(_Value(array, origins[0] if origins else None))
    return carry + stacked


def _count_unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    """How many variables have as many axes outside a scan as within its body."""
    return sum(var.aval.ndim == aval.ndim for var, aval in zip(outside, inside, strict=True))


def _place_of(equation: Any, place: _Place) -> _Place:
    """`place`, with the further lines of source code that lead from there to `equation`."""
    traceback = equation.source_info.traceback
    frames = traceback.frames if traceback else ()
    lines = []
    for frame in frames:
        line = Line(frame.file_name, frame.line_num, frame.function_name)
        is_hidden = any(Path(line.file).is_relative_to(folder) for folder in _OURS_AND_JAXS)
        if not is_hidden and line not in place.lines:
            lines.append(line)
    return place._replace(lines=(*lines, *place.lines))
