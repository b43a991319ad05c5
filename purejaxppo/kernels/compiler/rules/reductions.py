"""Reductions within a row."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from purejaxppo.kernels.compiler.cpu.arrays import Array, is_unrolled
from purejaxppo.kernels.compiler.cpu.code import Cell, Index
from purejaxppo.kernels.compiler.cpu.tile import Tile
from purejaxppo.kernels.compiler.cpu.values import Value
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
_CHAINS = 4  # partial results, so that no addition waits for the one before it


def reduction(name: str, tile: Tile, out: Variable, x: Array, *, axes: Sequence[int]) -> Array:
    axes = sorted(map(int, axes))
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape, terms = tuple(x.shape[axis] for axis in kept), [x.shape[axis] for axis in axes]
    combine, identity = COMBINERS[name], tile.constant(_identity(name, x.dtype), x.dtype)
    unrolled = is_unrolled(math.prod(x.shape), [x])
    x = x if unrolled else tile.for_loops(x)
    result = tile.empty(shape, x.dtype, in_registers=unrolled or math.prod(shape) == 1)

    def read(index: Sequence[Index], term: Sequence[Index]) -> Value:
        by_axis = dict(zip([*kept, *axes], [*index, *term], strict=True))
        return x.read([by_axis[axis] for axis in range(len(x.shape))])

    for index in tile.code.indices(shape, unrolled):
        if unrolled or not terms:
            parts = [read(index, term) for term in np.ndindex(*terms)]
        else:
            chains = math.gcd(terms[-1], _CHAINS)
            totals = [Cell(identity) for _ in range(chains)]
            for *outer, last in tile.code.indices([*terms[:-1], terms[-1] // chains]):
                for i, total in enumerate(totals):
                    total.set(combine(total.get(), read(index, [*outer, last * chains + i])))
            parts = [total.get() for total in totals]
        if name == "sum" and math.prod(terms) > 1:
            parts.insert(0, identity)  # as in XLA, zeros of either sign add up to +0
        result.write(index, reduce(combine, parts) if parts else identity)
    return result


def any_row(tile: Tile, out: Variable, flags: Array) -> Array:
    """It looks at this tile's rows alone, which is all that `only_if_any` needs."""
    in_a_row = reduction("or", tile, out, flags, axes=range(len(flags.shape))).read(())
    return tile.filled((), in_a_row.any().splat(tile.lanes))


def _identity(name: str, dtype: np.dtype) -> Any:
    if name in ("sum", "or", "prod"):
        return int(name == "prod")
    if name == "and":
        return ~dtype.type(0)
    if dtype.kind == "b":
        return name == "min"
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if name == "min" else low
