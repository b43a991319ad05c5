"""`lax.scan`, arranged so that an accelerator launches few kernels in each step.

A *kernel* here is one program that is launched on a GPU or a TPU, and each launch takes time.
Operations that *fuse* share one kernel.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import struct

from purejaxppo.config import PyTree
from purejaxppo.kernels import target
from purejaxppo.kernels.packing import pack

Carry = TypeVar("Carry")

# What is computed ahead of the steps takes at most this much memory for each member.
_BYTES_AHEAD = 32 * 2**20


class Deferred(struct.PyTreeNode):
    """A call `function(argument)` that hasn't been made yet. `get()` makes it.

    Among the inputs of `lean_scan`, it stands for work that doesn't depend on the carry, such as
    resetting an environment. A CPU does that work inside a step, and only if the step asks for it.
    An accelerator does it ahead, for many steps at once.

    Attributes:
        argument: The arrays that it is called with. These are the pytree's only leaves.
        function: What to call.
        ahead: False keeps the work inside the step on an accelerator too, for work that fuses.
    """

    argument: PyTree
    function: Callable[[PyTree], PyTree] = struct.field(pytree_node=False)
    ahead: bool = struct.field(pytree_node=False, default=True)

    def get(self) -> PyTree:
        return self.function(self.argument)


def lean_scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]], carry: Carry, xs: PyTree
) -> tuple[Carry, Any]:
    """The result of `lax.scan(step, carry, xs)`.

    On an accelerator it does two things differently. It computes each `Deferred` in `xs` ahead, for
    a chunk of steps at a time. And it packs each step's outputs, so that one kernel stores them.
    """
    if not target.on_accelerator():
        return jax.lax.scan(step, carry, xs)
    length = len(jax.tree.leaves(xs)[0])
    chunk_length = _steps_ahead(xs, length)
    unpack: Any = None  # Tracing the step sets it, since only that shows what the outputs are.

    def packed_step(carry: Carry, x: PyTree) -> tuple[Carry, Any]:
        nonlocal unpack
        carry, y = step(carry, x)
        packed, unpack = pack(y)
        return carry, packed

    def run_chunk(carry: Carry, xs: PyTree) -> tuple[Carry, Any]:
        xs = jax.tree.map(_compute_ahead, xs, is_leaf=_should_compute_ahead)
        return jax.lax.scan(packed_step, carry, xs)

    if chunk_length == length:
        carry, packed = run_chunk(carry, xs)
    else:
        chunks = jax.tree.map(lambda x: x.reshape(-1, chunk_length, *x.shape[1:]), xs)
        carry, packed = jax.lax.scan(run_chunk, carry, chunks)
        packed = jax.tree.map(lambda y: y.reshape(length, *y.shape[2:]), packed)
    return carry, unpack(packed)


def _should_compute_ahead(node: Any) -> bool:
    return isinstance(node, Deferred) and node.ahead and node.argument is not None


def _compute_ahead(node: Any) -> Any:
    """Make a `Deferred`'s call for all steps at once. Its `get()` then only returns the result."""
    if not _should_compute_ahead(node):
        return node
    results = jax.vmap(node.function)(node.argument)
    return Deferred(results, lambda result: result)


def _steps_ahead(xs: PyTree, length: int) -> int:
    """The largest divisor of `length` for which that many steps' results fit in `_BYTES_AHEAD`."""
    nodes = jax.tree.leaves(xs, is_leaf=_should_compute_ahead)
    deferred = [node for node in nodes if _should_compute_ahead(node)]
    results = jax.eval_shape(lambda calls: [_compute_ahead(call) for call in calls], deferred)
    bytes_for_all_steps = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(results))
    steps_that_fit = max(length * _BYTES_AHEAD // max(bytes_for_all_steps, 1), 1)
    return max(n for n in range(1, min(steps_that_fit, length) + 1) if length % n == 0)
