"""Any Flax recurrent cell, Linen or NNX, as memory."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError, blaming, check_options, resolve
from purejaxppo.environments.vector import select
from purejaxppo.networks.custom import NnxModule, apply_custom, as_linen


class CellMemory(nn.Module):
    """Runs a cell along the steps.

    A cell's first carry needn't be zeros, so the carry also says whether the cell has begun.
    """

    build: Callable[[int], nn.Module]  # from the width of its input
    initial_carry: Callable[[], PyTree]  # for one row
    label: str

    @nn.nowrap
    def blank_carry(self, rows: int) -> PyTree:
        shapes = jax.eval_shape(self.initial_carry)
        blank = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), shapes)
        return {"cell": blank, "has_begun": jnp.zeros(rows, jnp.float32)}

    @nn.compact
    def __call__(self, carry: PyTree, x: jax.Array, first: jax.Array) -> tuple[PyTree, jax.Array]:
        def step(_: nn.Module, carry: PyTree, x: jax.Array, first: jax.Array) -> PyTree:
            own = select(first | (carry["has_begun"] == 0), self.initial_carry(), carry["cell"])
            with blaming(f"The memory {self.label}"):
                new, output = apply_custom(self.build(x.shape[-1]), own, x, name="cell")
                new = jax.tree.map(lambda a, b: b.reshape(a.shape).astype(a.dtype), own, new)
                output = output.reshape(len(x), -1).astype(jnp.float32)
            return {"cell": new, "has_begun": jnp.ones_like(carry["has_begun"])}, output

        along_steps = nn.scan(
            step, variable_broadcast=True, split_rngs={"params": False}, in_axes=1, out_axes=1
        )
        return along_steps(self, carry, x, first)


def cell_memory(source: Any, size: int, options: Mapping[str, Any]) -> CellMemory:
    """From a cell, or its class. A class gets `size` as `features` or `hidden_features`."""
    from flax import nnx

    source = resolve(source)
    label = getattr(source, "__name__", type(source).__name__)
    if isinstance(source, type) and issubclass(source, nnx.Module):
        sizes = {"in_features": size, "hidden_features": size}
        check_options(partial(source.__init__, None), {**sizes, **options, "rngs": None}, "memory")
        make: Any = partial(source, **{**sizes, **options})

        def build(width: int) -> nn.Module:
            return NnxModule(partial(make, in_features=width), label)

        def initial() -> PyTree:
            return make(rngs=nnx.Rngs(0)).initialize_carry((1, size), nnx.Rngs(0))

        return _checked(CellMemory(build, initial, label))

    if not isinstance(source, nn.Module | nnx.Module):
        if "features" in inspect.signature(source).parameters:
            options = {"features": size, **options}
        check_options(source, options, "memory")
        source = source(**options)
    elif options:
        raise UsageError("memory_options need a class, but memory is already built.")
    if not hasattr(source, "initialize_carry"):
        raise UsageError(f"memory must be a Flax RNNCellBase, but {label} has no initialize_carry.")
    cell, is_nnx = as_linen(source, {}, "memory"), isinstance(source, nnx.Module)
    initialize = source.initialize_carry

    def start() -> PyTree:
        return (
            initialize((1, size), nnx.Rngs(0))
            if is_nnx
            else initialize(jax.random.key(0), (1, size))
        )

    return _checked(CellMemory(lambda width: cell, start, label))


def _checked(memory: CellMemory) -> CellMemory:
    with blaming(f"The memory {memory.label}"):
        shapes = [x.shape for x in jax.tree.leaves(jax.eval_shape(memory.initial_carry))]
    if any(shape[:1] != (1,) for shape in shapes):
        raise UsageError(
            f"The memory {memory.label} gave a carry of shapes {shapes} for a batch of 1. "
            "Each array must begin with the batch."
        )
    return memory
