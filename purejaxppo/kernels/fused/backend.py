"""All that the fused update asks of Pallas and its Triton back end.

That back end is gone from jax 0.12, and its successors take no float32 products or have no `vmap`
rule. A move to another changes this file. Every value in a kernel has sides that are powers of two.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas
from jax.experimental.pallas import triton

from purejaxppo.config import PyTree
from purejaxppo.kernels import target

Ref = Any  # an array in the device's memory
SHORTEST_SIDE = 16  # of a matrix product


def launch(
    kernel: Callable[..., None],
    inputs: PyTree,
    outputs: PyTree,
    *,
    programs: int,
    warps: int,
    in_place: Mapping[int, int],
) -> PyTree:
    """Run `kernel(inputs, outputs)` on refs. `in_place` pairs their leaves, by number."""
    call = pallas.pallas_call(
        lambda given, results: kernel(given, results),
        out_shape=[outputs],
        grid=(programs,),
        input_output_aliases=dict(in_place),
        interpret=_is_interpreted(),
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=1),
        name=kernel.__name__,
    )
    # What the kernel traces is written for it, and needs none of the other kernels' forms.
    with target.compiling_for(None, target.current().card):
        return call(inputs)[0]


def narrowest_safe_type(elements: int) -> Any:
    """For an array of so many flags, in all members. Pallas's offsets are signed and have 32 bits
    until an array passes 2^32 bytes, so past 2^31 single bytes they would wrap."""
    return jnp.uint16 if 2**31 < elements <= 2**32 else jnp.uint8


def program_id() -> jax.Array:
    return pallas.program_id(0)


def load(ref: Ref, index: Any, mask: jax.Array | None, other: float = 0) -> jax.Array:
    """`ref[index]`, with `other` where `mask` is false."""
    if mask is None:
        return ref[index]
    return triton.load(ref.at[index], mask=mask, other=jnp.asarray(other, ref.dtype))


def store(ref: Ref, index: jax.Array, value: jax.Array, mask: jax.Array | None) -> None:
    """`ref[index] = value` where `mask` is true, in a `ref` of one axis."""
    if mask is not None and _is_interpreted():
        # The interpreter writes old values back where masked, which may hide another's write.
        index = jnp.where(mask, index, ref.shape[0])
    triton.store(ref.at[index], value, mask=mask)


def barrier() -> None:
    """After this, each thread of a program reads what the others have written."""
    if not _is_interpreted():
        triton.debug_barrier()


def _is_interpreted() -> bool:
    return target.current().card == "interpreted"
