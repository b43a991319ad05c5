"""All epochs in one kernel. Each member is one program, so it suits only many members."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels.fused import backend
from purejaxppo.kernels.fused.gradient import Chosen, Data, Network, add_tiles, as_vector
from purejaxppo.kernels.fused.layers import Weights

State = TypeVar("State")

_CHUNK = 1024  # parameters that the optimiser takes at once


def all_epochs(
    network: Network,
    state: State,
    data: Data,
    order: jax.Array,
    scalars: PyTree,
    apply_gradient: Callable[[State, jax.Array, jax.Array, list[jax.Array], PyTree], State],
) -> State:
    """One gradient step for each row of `order` [steps, samples], with its `scalars` [steps].

    The leaves of `state` are the parameters, and then vectors like them, or scalars.
    `apply_gradient(state, grads, norm, metrics, scalars)` must treat every parameter alike.
    """
    leaves, structure = jax.tree.flatten(state)
    size, (steps, samples) = len(leaves[0]), order.shape
    chunks, tiles = math.ceil(size / _CHUNK), math.ceil(samples / network.tile)
    vectors = {i: x for i, x in enumerate(leaves) if x.ndim}
    counters = {i: x[None] for i, x in enumerate(leaves) if not x.ndim}
    numbers, read_scalars = as_vector(scalars)

    def place(chunk: jax.Array) -> tuple[jax.Array, jax.Array]:
        index = chunk * _CHUNK + jnp.arange(_CHUNK, dtype=jnp.int32)
        return index, index < size

    def fused_epochs(inputs: PyTree, outputs: PyTree) -> None:
        _, first_counters, data, order, numbers = inputs
        vectors, last_counters, grads = outputs

        def add_squares(chunk: jax.Array, total: jax.Array) -> jax.Array:
            return total + backend.load(grads, *place(chunk)) ** 2

        def gradient_step(step: jax.Array, counters: dict[int, Any]) -> dict[int, Any]:
            scalars, chosen = read_scalars(numbers, step), Chosen(order, step * samples, samples)
            weights = Weights(vectors[0], grads, 0, None)
            metrics = add_tiles(network, weights, data, chosen, scalars, 0, tiles)
            backend.barrier()
            squares = jax.lax.fori_loop(0, chunks, add_squares, jnp.zeros(_CHUNK, jnp.float32))
            norm = jnp.sqrt(squares.sum())

            def update(chunk: jax.Array, _: Any) -> dict[int, Any]:
                index, mask = place(chunk)
                old = counters | {i: backend.load(ref, index, mask) for i, ref in vectors.items()}
                part = jax.tree.unflatten(structure, [old[i] for i in sorted(old)])
                part = apply_gradient(
                    part, backend.load(grads, index, mask), norm, metrics, scalars
                )
                new = jax.tree.leaves(part)
                for i, ref in vectors.items():
                    backend.store(ref, index, new[i], mask)
                return {i: new[i] for i in counters}  # the same from every chunk

            counters = jax.lax.fori_loop(0, chunks, update, counters)
            backend.barrier()
            return counters

        start = {i: ref[0] for i, ref in first_counters.items()}
        for i, value in jax.lax.fori_loop(0, steps, gradient_step, start).items():
            last_counters[i][0] = value

    vectors, counters, _ = backend.launch(
        fused_epochs,
        (vectors, counters, data, order.astype(jnp.int32).ravel(), numbers),
        jax.eval_shape(lambda: (vectors, counters, leaves[0])),
        programs=1,
        warps=network.warps,
        in_place={i: i for i in range(len(vectors))},
    )
    done = vectors | {i: x[0] for i, x in counters.items()}
    return jax.tree.unflatten(structure, [done[i] for i in sorted(done)])
