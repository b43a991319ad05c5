"""Reductions within a row."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array
from purejaxppo.kernels.compiler.cpu.code import Cell, Index
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value, folded, joined
from purejaxppo.kernels.compiler.program import Variable
from purejaxppo.kernels.compiler.rules.elementwise import maximum, minimum

COMBINERS: dict[str, Callable[[Value, Value], Value]] = {
    "and": operator.and_,
    "max": maximum,
    "min": minimum,
    "or": operator.or_,
    "prod": operator.mul,
    "sum": operator.add,
}


def reduction(name: str, tile: Tile, out: Variable, x: Array, *, axes: Sequence[int]) -> Array:
    return _reduce(name, tile, x, axes)


def _reduce(name: str, tile: Tile, x: Array, axes: Sequence[int]) -> Array:
    axes = sorted(map(int, axes))
    if all(x.shape[axis] == 1 for axis in axes):
        return tile.reshape(x, tuple(n for axis, n in enumerate(x.shape) if axis not in axes))
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape, terms = tuple(x.shape[axis] for axis in kept), [x.shape[axis] for axis in axes]
    combine, identity = COMBINERS[name], tile.constant(_identity(name, x.dtype), x.dtype)
    unrolled = tile.unrolls(math.prod(x.shape), [x])
    x = x if unrolled else tile.for_loops(x)
    result = tile.empty(shape, x.dtype, in_registers=unrolled or math.prod(shape) == 1)

    def read(index: Sequence[Index], term: Sequence[Index], count: int = 1) -> Value:
        by_axis = dict(zip([*kept, *axes], [*index, *term], strict=True))
        return x.read([by_axis[axis] for axis in range(len(x.shape))], count)

    def total(parts: list[Value]) -> Value:
        # As in XLA, a sum of zeros of any sign is +0.
        return reduce(combine, [identity, *parts] if name == "sum" or not parts else parts)

    code, length = tile.code, x.shape[-1]
    count = tile.elements_at_once(length)
    if unrolled:
        for index in np.ndindex(shape):
            result.write(index, total([read(index, term) for term in np.ndindex(*terms)]))
    elif len(x.shape) - 1 in axes:  # several partial results, so that no step waits for the last
        for index in code.indices(shape):
            wide, rest = Cell(joined([identity] * count)), Cell(identity)
            for outer in code.indices(terms[:-1]):
                for last in code.loop(length - length % count, step=count):
                    wide.set(combine(wide.get(), read(index, [*outer, last], count)))
                for last in code.loop(length, start=length - length % count):
                    rest.set(combine(rest.get(), read(index, [*outer, last])))
            result.write(index, combine(folded(wide.get(), tile.lanes, combine), rest.get()))
    else:  # several results at once
        for outer in code.indices(shape[:-1]):
            for last in code.runs(length, count):
                wide = Cell(joined([identity] * count))
                for term in code.indices(terms):
                    wide.set(combine(wide.get(), read([*outer, last], term, count)))
                result.write([*outer, last], wide.get())
    return result


def any_row(tile: Tile, out: Variable, flags: Array) -> Array:
    """It looks at this tile's rows alone, which is all that `only_if_any` needs."""
    return tile.filled((), any_element(tile, flags).splat(tile.lanes))


def any_element(tile: Tile, flags: Array) -> Value:
    """One flag for the whole tile."""
    return _reduce("or", tile, flags, range(len(flags.shape))).read(()).any()


def _identity(name: str, dtype: np.dtype) -> Any:
    if name in ("sum", "or", "prod"):
        return int(name == "prod")
    if name == "and":
        return ~dtype.type(0)
    if dtype.kind == "b":
        return name == "min"
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return high if name == "min" else low
