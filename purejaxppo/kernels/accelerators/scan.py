"""`lax.scan` with few kernels a step."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import struct

from purejaxppo.config import PyTree
from purejaxppo.kernels import target
from purejaxppo.kernels.packing import pack

Carry = TypeVar("Carry")

# What is computed ahead takes at most this much memory for each member.
_BYTES_AHEAD = 32 * 2**20


class Deferred(struct.PyTreeNode):
    """`function(argument)` among a scan's inputs: work that doesn't wait for the carry.

    A CPU does it in the step, if the step asks. An accelerator does many steps' worth ahead.
    """

    argument: PyTree
    function: Callable[[PyTree], PyTree] = struct.field(pytree_node=False)
    ahead: bool = struct.field(pytree_node=False, default=True)  # false for what fuses anyway

    def get(self) -> PyTree:
        return self.function(self.argument)


def lean_scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, xs: PyTree
) -> tuple[Carry, Any]:
    """The result of `lax.scan(step, carry, xs)`."""
    if not target.on_accelerator():
        return jax.lax.scan(step, carry, xs)
    length = len(jax.tree.leaves(xs)[0])
    chunk = _steps_ahead(xs, length)
    unpackers = []

    def packed_step(carry: Carry, x: PyTree) -> tuple[Carry, Any]:
        carry, y = step(carry, x)
        packed, unpack = pack(y)
        unpackers.append(unpack)
        return carry, packed

    def run_chunk(carry: Carry, xs: PyTree) -> tuple[Carry, Any]:
        return jax.lax.scan(packed_step, carry, jax.tree.map(_ahead, xs, is_leaf=_is_deferred))

    if chunk == length:
        carry, packed = run_chunk(carry, xs)
    else:
        chunks = jax.tree.map(lambda x: x.reshape(-1, chunk, *x.shape[1:]), xs)
        carry, packed = jax.lax.scan(run_chunk, carry, chunks)
        packed = jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), packed)
    return carry, unpackers[-1](packed)


def _is_deferred(x: Any) -> bool:
    return isinstance(x, Deferred) and x.ahead and x.argument is not None


def _ahead(x: Any) -> Any:
    return Deferred(jax.vmap(x.function)(x.argument), lambda done: done) if _is_deferred(x) else x


def _steps_ahead(xs: PyTree, length: int) -> int:
    deferred = list(filter(_is_deferred, jax.tree.leaves(xs, is_leaf=_is_deferred)))
    results = jax.eval_shape(lambda all_steps: [_ahead(x) for x in all_steps], deferred)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(results))
    fitting = max(length * _BYTES_AHEAD // max(size, 1), 1)
    return max(n for n in range(1, min(fitting, length) + 1) if length % n == 0)
