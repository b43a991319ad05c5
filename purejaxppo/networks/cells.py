"""Any Flax recurrent cell, Linen or NNX, as memory.

A cell's *carry* is its hidden state. Linen and NNX are Flax's two interfaces. Within
`blaming(name)`, an error in the user's code becomes a `UsageError` with that name.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError, blaming, check_options, resolve
from purejaxppo.environments.vector import select
from purejaxppo.networks.custom import (
    NnxModule,
    apply_custom,
    as_linen,
    is_flax_module,
    is_nnx_class,
)


class CellMemory(nn.Module):
    """A memory layer that runs the user's recurrent cell along the steps, as those of memory.py do.

    The rest of the code takes zeros for a new episode's carry, but a cell's first carry needn't be
    zeros. So the carry also has a flag `has_begun`, and where that is 0 the cell starts anew.
    """

    build: Callable[[int], nn.Module]  # makes the cell, given the width of its input
    initial_carry: Callable[[], PyTree]  # the cell's first carry, for one row
    label: str  # its name in messages

    @nn.nowrap
    def blank_carry(self, rows: int) -> PyTree:
        shapes = jax.eval_shape(self.initial_carry)
        blank = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), shapes)
        return {"cell": blank, "has_begun": jnp.zeros(rows, jnp.float32)}

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, first: jax.Array) -> tuple[PyTree, jax.Array]:
        """Run the cell along `x` [rows, steps, n], and reset it where a step is `first`."""

        def step(_: nn.Module, carry: PyTree, x: jax.Array, first: jax.Array) -> PyTree:
            starts_anew = first | (carry["has_begun"] == 0)
            before = select(starts_anew, self.initial_carry(), carry["cell"])
            with blaming(f"The memory {self.label}"):
                after, output = apply_custom(self.build(x.shape[-1]), before, x, name="cell")
                # A scan's carry must keep its shapes and dtypes.
                after = jax.tree.map(
                    lambda old, new: new.reshape(old.shape).astype(old.dtype), before, after
                )
                output = output.reshape(len(x), -1).astype(jnp.float32)
            return {"cell": after, "has_begun": jnp.ones_like(carry["has_begun"])}, output

        along_steps = nn.scan(
            step, variable_broadcast=True, split_rngs={"params": False}, in_axes=1, out_axes=1
        )
        return along_steps(self, carry, x, first)


def cell_memory(source: Any, size: int, options: Mapping[str, Any]) -> CellMemory:
    """Make a memory layer of a cell.

    Args:
        source: The setting `memory`: a cell, its class, or text that names either.
        size: `memory_size`, which a class gets as `features` or `hidden_features`.
        options: `memory_options`, which are further arguments of a class.
    """
    source = resolve(source)
    label = getattr(source, "__name__", type(source).__name__)
    if is_nnx_class(source):
        memory = _from_nnx_class(source, size, options, label)
    elif is_flax_module(source):
        if options:
            raise UsageError("memory_options need a class, but memory is already built.")
        memory = _from_cell(source, size, label)
    else:
        if "features" in inspect.signature(source).parameters:
            options = {"features": size, **options}
        check_options(source, options, "memory")
        memory = _from_cell(source(**options), size, label)
    _check_carry(memory)
    return memory


def _from_nnx_class(cls: Any, size: int, options: Mapping[str, Any], label: str) -> CellMemory:
    """A memory layer from an NNX cell's class, which builds it once the input's width is known."""
    from flax import nnx

    arguments = {"in_features": size, "hidden_features": size, **options}
    check_options(partial(cls.__init__, None), {**arguments, "rngs": None}, "memory")
    make_cell = partial(cls, **arguments)

    def build(width: int) -> nn.Module:
        return NnxModule(partial(make_cell, in_features=width), label)

    def initial_carry() -> PyTree:
        return make_cell(rngs=nnx.Rngs(0)).initialize_carry((1, size), nnx.Rngs(0))

    return CellMemory(build, initial_carry, label)


def _from_cell(cell: Any, size: int, label: str) -> CellMemory:
    """A memory layer from a cell that is already built."""
    if not hasattr(cell, "initialize_carry"):
        raise UsageError(f"memory must be a Flax RNNCellBase, but {label} has no initialize_carry.")
    linen_cell = as_linen(cell, {}, "memory")

    def initial_carry() -> PyTree:
        if is_nnx_class(type(cell)):
            from flax import nnx

            return cell.initialize_carry((1, size), nnx.Rngs(0))
        return cell.initialize_carry(jax.random.key(0), (1, size))

    return CellMemory(lambda width: linen_cell, initial_carry, label)


def _check_carry(memory: CellMemory) -> None:
    """Refuse a cell whose first carry has an array without the batch as its first axis."""
    with blaming(f"The memory {memory.label}"):
        shapes = [x.shape for x in jax.tree.leaves(jax.eval_shape(memory.initial_carry))]
    if any(shape[:1] != (1,) for shape in shapes):
        raise UsageError(
            f"The memory {memory.label} gave a carry of shapes {shapes} for a batch of 1. "
            "Each array must begin with the batch."
        )
