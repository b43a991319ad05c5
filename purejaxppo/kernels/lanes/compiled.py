"""A loop's body, such as one of a simulator's substeps, as a single call into generated C++.

XLA runs it as hundreds of kernels, each of which passes its results through memory.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels import native, target
from purejaxppo.kernels.lanes.numbers import Ids, Numbers, UnsupportedError
from purejaxppo.kernels.lanes.rules import Value
from purejaxppo.kernels.lanes.unroll import check_types, unroll
from purejaxppo.kernels.native import build

_FEWEST_STATEMENTS = 500  # a shorter body isn't worth the compiler's time

Evaluate = Callable[[Any, Sequence[Value], int], list[Value]]


def evaluate(plain: Evaluate, body: Any, inputs: Sequence[Value], size: int) -> list[Value]:
    """`plain(body, inputs, size)`, which also gives any derivative, and runs what C++ can't."""
    choices = target.current()
    if not (target.on_cpu() and choices.native_physics and native.is_available()):
        return plain(body, inputs, size)
    given = [i for i, x in enumerate(inputs) if isinstance(x.array, jax.core.Tracer)]
    try:
        name = build.step(_source(body, inputs, given))
    except UnsupportedError:
        name = None
    if name is None:
        return plain(body, inputs, size)

    def in_jax(*arrays: jax.Array) -> list[jax.Array]:
        own = dict(zip(given, arrays, strict=True))
        values = [Value(own[i], flags[i]) if i in own else x for i, x in enumerate(constants)]
        return [x.spread(size) for x in plain(body, values, size)]

    @jax.custom_jvp
    def call(*arrays: jax.Array) -> list[jax.Array]:
        types = [jax.ShapeDtypeStruct((*x.shape, size), _passed(x.dtype)) for x in body.out_avals]
        function = jax.ffi.ffi_call(f"{build.registered()}_Step", types, vmap_method="sequential")
        results = function(
            *(x.astype(_passed(x.dtype)) for x in arrays), name=name, rows=np.int64(size)
        )
        return [x.astype(kind.dtype) for x, kind in zip(results, body.out_avals, strict=True)]

    flags = [x.is_batched for x in inputs]
    constants: list[Any] = [None if i in given else x for i, x in enumerate(inputs)]
    call.defjvp(lambda arrays, tangents: jax.jvp(in_jax, arrays, tangents))
    return [Value(x, True) for x in call(*(inputs[i].array for i in given))]


def _passed(dtype: Any) -> Any:
    return jnp.int32 if dtype == bool else dtype  # noqa: E721


def _source(body: Any, inputs: Sequence[Value], given: list[int]) -> str:
    """Inputs that aren't `given` when it runs are constants, and are written into it."""
    check_types([*body.in_avals, *body.out_avals])
    numbers = Numbers()

    def ids_of(index: int, kind: Any) -> Ids:
        if index not in given:
            return numbers.of_array(np.asarray(inputs[index].array, kind.dtype))
        dtype = np.dtype(_passed(kind.dtype)).name
        read = "read<{}>(in[{}], {} * rows + row)"
        read = read if inputs[index].is_batched else "read_shared<{}>(in[{}], {})"
        texts = (read.format(dtype, given.index(index), place) for place in range(kind.size))
        ids = [numbers.convert(kind.dtype.name, numbers.define(dtype, text)) for text in texts]
        return np.array(ids, np.int32).reshape(kind.shape)

    results = unroll(numbers, body, [ids_of(*each) for each in enumerate(body.in_avals)])
    statements = [*numbers.statements(results)]
    if len(statements) < _FEWEST_STATEMENTS:
        raise UnsupportedError("too short")
    head = 'extern "C" void step(void* const* in, void* const* out, long rows, long row) {'
    return "\n".join(['#include "numbers.h"', head, *statements, "}"])
