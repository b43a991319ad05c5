"""Which operation made a NaN or an infinity, found by running a jaxpr one equation at a time.

Each bad number remembers where it was made. So a NaN that `jnp.where` throws away raises no false
alarm, as it does with JAX's own `jax_debug_nans`.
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

# By each kind of call, the parameter that holds its function.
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
    file: str
    number: int
    function: str

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    @property
    def is_installed(self) -> bool:
        return any(Path(self.file).is_relative_to(folder) for folder in _INSTALLED)


class Origin(NamedTuple):
    """An operation whose result wasn't finite, though its inputs were.

    Attributes:
        operation: JAX's name for it, such as `sqrt`.
        inputs: Its inputs. For an operation on each element, those of the first bad one.
        lines: The calls that led to it, innermost first, without JAX's and ours.
        passes: For each loop around it, outermost first, the pass that it was in, from 0.
    """

    operation: str
    inputs: list[np.ndarray]
    lines: tuple[Line, ...]
    passes: tuple[int, ...]


class _Value(NamedTuple):
    array: Any
    origin: Origin | None = None  # of its bad numbers, if an operation made them


class _Place(NamedTuple):
    lines: tuple[Line, ...] = ()
    passes: tuple[int, ...] = ()


def find_origins(
    function: Callable[..., PyTree], *arguments: PyTree
) -> tuple[PyTree, dict[str, Origin]]:
    """The result of `function`, and by the name of each part of it, where its bad numbers arose."""
    jaxpr, result = jax.make_jaxpr(function, return_shape=True)(*arguments)
    values = _run(jaxpr, [_Value(x) for x in jax.tree.leaves(arguments)], _Place())
    origins = {}
    for name, value in zip(named_parts(result), values, strict=True):
        if value.origin is not None:
            origins[name] = value.origin
    return jax.tree.unflatten(jax.tree.structure(result), [x.array for x in values]), origins


def is_bad(array: Any) -> np.ndarray:
    """Where `array` holds a NaN or an infinity."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return np.zeros(np.shape(array), bool)
    return ~np.isfinite(np.asarray(array))


def _run(jaxpr: Any, inputs: Sequence[_Value], place: _Place) -> list[_Value]:
    constants = [_Value(jnp.asarray(x)) for x in getattr(jaxpr, "consts", ())]
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any) -> _Value:
        if isinstance(variable, Literal):
            aval: Any = variable.aval
            return _Value(np.asarray(variable.val, aval.dtype))
        return values[variable]

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(x) for x in equation.invars], place)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(x) for x in jaxpr.outvars]


def _apply(equation: Any, inputs: list[_Value], place: _Place) -> list[_Value]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return _run(params[_CALLS[name]], inputs, _inside(equation, place))
    if name == "cond":
        return _run(params["branches"][int(inputs[0].array)], inputs[1:], _inside(equation, place))
    if name == "while":
        return _while(equation, inputs, _inside(equation, place))
    if name == "scan" and params["length"] > 0:
        return _scan(equation, inputs, _inside(equation, place))

    primitive = equation.primitive
    results = primitive.bind(*[x.array for x in inputs], **primitive.get_bind_params(params))
    if not primitive.multiple_results:
        results = [results]
    return [_Value(x, _origin_of(x, equation, inputs, place)) for x in results]


def _origin_of(result: Any, equation: Any, inputs: list[_Value], place: _Place) -> Origin | None:
    bad = is_bad(result)
    if not bad.any():
        return None
    name, index = equation.primitive.name, np.unravel_index(bad.argmax(), bad.shape)

    def at_first_bad_element(array: Any) -> np.ndarray:
        return np.asarray(array)[index] if np.shape(array) == bad.shape else np.asarray(array)

    if name == "select_n":
        return inputs[1 + int(at_first_bad_element(inputs[0].array))].origin
    floats = [x for x in inputs if jnp.issubdtype(x.array.dtype, jnp.floating)]
    bad_inputs = [x for x in floats if is_bad(x.array).any()]
    same_element = [x for x in bad_inputs if is_bad(at_first_bad_element(x.array)).any()]
    for value in same_element or bad_inputs:
        if value.origin is not None:
            return value.origin
    # An infinity that was written in the code, such as a bound, is at fault only if it gives NaN.
    had_nan = any(np.isnan(value.array).any() for value in bad_inputs)
    if had_nan or (bad_inputs and not np.isnan(result).any()):
        return None
    shown = [at_first_bad_element(value.array) for value in floats]
    return Origin(name, shown, *_inside(equation, place))


def _while(equation: Any, inputs: list[_Value], place: _Place) -> list[_Value]:
    params = equation.params
    body_start = params["cond_nconsts"]
    carry_start = body_start + params["body_nconsts"]
    carry, count = inputs[carry_start:], 0
    while _run(params["cond_jaxpr"], inputs[:body_start] + carry, place)[0].array:
        within = place._replace(passes=(*place.passes, count))
        carry = _run(params["body_jaxpr"], inputs[body_start:carry_start] + carry, within)
        count += 1
    return carry


def _scan(equation: Any, inputs: list[_Value], place: _Place) -> list[_Value]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    # What is scanned over, or stacked, has one axis more outside the body than inside.
    num_whole = _count_equal_ranks(equation.invars, body.in_avals)
    num_carried = _count_equal_ranks(equation.outvars, body.out_avals)
    constants = inputs[: num_whole - num_carried]
    carry, scanned = inputs[num_whole - num_carried : num_whole], inputs[num_whole:]

    steps = reversed(range(length)) if equation.params["reverse"] else range(length)
    outputs = {}
    for count, step in enumerate(steps):
        slices = [_Value(x.array[step], x.origin) for x in scanned]
        within = place._replace(passes=(*place.passes, count))
        results = _run(body, constants + carry + slices, within)
        carry, outputs[step] = results[:num_carried], results[num_carried:]

    stacked = []
    for i in range(len(equation.outvars) - num_carried):
        origins = [values[i].origin for values in outputs.values() if values[i].origin]
        array = jnp.stack([outputs[step][i].array for step in range(length)])
        stacked.append(_Value(array, origins[0] if origins else None))
    return carry + stacked


def _count_equal_ranks(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(x.aval.ndim == aval.ndim for x, aval in zip(outside, inside, strict=True))


def _inside(equation: Any, place: _Place) -> _Place:
    """`place`, with the lines that led to `equation` since."""
    traceback, lines = equation.source_info.traceback, []
    for frame in traceback.frames if traceback else ():
        line = Line(frame.file_name, frame.line_num, frame.function_name)
        is_hidden = any(Path(line.file).is_relative_to(folder) for folder in _OURS_AND_JAXS)
        if not is_hidden and line not in place.lines:
            lines.append(line)
    return place._replace(lines=(*lines, *place.lines))
