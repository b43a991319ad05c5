"""The gradient of one minibatch: no activation leaves the chip."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree
from purejaxppo.kernels.fused import backend
from purejaxppo.kernels.fused.backend import Ref
from purejaxppo.kernels.fused.layers import Layer, Weights, affine, affine_backward, spans, trunk

# Programs that keep a large GPU busy, over all members together.
_ENOUGH_PROGRAMS = 256


class Network(NamedTuple):
    actor: tuple[Layer, ...]
    critic: tuple[Layer, ...] | None  # None where it shares the actor's layers
    actor_head: Layer
    critic_head: Layer
    log_std: int | None  # where it begins among the parameters
    activation: Callable[[jax.Array], jax.Array]
    # (outputs, log_std, value, rows, columns, scalars) to each sample's share of the loss and of
    # the metrics. It is ordinary JAX, on one tile.
    loss: Callable[..., tuple[jax.Array, Sequence[jax.Array]]]
    num_metrics: int

    @property
    def tile(self) -> int:
        """Samples at once: as many as leave room in the registers for all their activations."""
        return 32 if self._kept_for_a_sample <= 512 else 16

    @property
    def warps(self) -> int:
        return 8

    @property
    def _kept_for_a_sample(self) -> int:
        layers = (*self.actor, *(self.critic or ()))
        return sum(each.width * (1 if each.norm_scale is None else 2) for each in layers)


class Data(NamedTuple):
    """The whole rollout."""

    actor_features: Any  # [samples, n], of any dtype
    critic_features: Any
    rows: PyTree  # for `loss`: each [samples] or [samples, outputs]
    columns: PyTree  # for `loss`: each [outputs]


def minibatch_gradient(
    network: Network,
    params: jax.Array,
    data: Data,
    chosen: jax.Array,
    scalars: PyTree,
    members: int,
) -> tuple[jax.Array, jax.Array]:
    """The gradient and the metrics over the `chosen` samples, from one kernel and one sum.

    Each program takes some tiles, and writes its own share.
    """
    tiles = math.ceil(len(chosen) / network.tile)
    tiles_each = math.ceil(tiles / max(_ENOUGH_PROGRAMS // members, 1))
    programs, size = math.ceil(tiles / tiles_each), len(params) + network.num_metrics
    numbers, read_scalars = as_vector(scalars)

    def fused_gradient(inputs: PyTree, shares: Ref) -> None:
        params, data, chosen, numbers = inputs
        program = backend.program_id()
        weights = Weights(params, shares, program * size, None)
        samples = Chosen(chosen, 0, chosen.shape[0])
        metrics = add_tiles(
            network, weights, data, samples, read_scalars(numbers), program * tiles_each, tiles_each
        )
        for i, metric in enumerate(metrics):
            shares[program * size + params.shape[0] + i] = metric

    shares = backend.launch(
        fused_gradient,
        (params, data, chosen.astype(jnp.int32), numbers),
        jax.ShapeDtypeStruct((programs * size,), jnp.float32),
        programs=programs,
        warps=network.warps,
        in_place={},
    )
    grads, metrics = jnp.split(shares.reshape(programs, size).sum(0), [len(params)])
    return grads, metrics


class Chosen(NamedTuple):
    """A minibatch: the `size` samples whose numbers stand in `order` from `begin`."""

    order: Ref
    begin: jax.Array | int
    size: int


def add_tiles(
    network: Network,
    weights: Weights,
    data: Data,
    chosen: Chosen,
    scalars: PyTree,
    first: jax.Array | int,
    count: int,
) -> list[jax.Array]:
    """In a kernel: write the gradient of `count` tiles, and give the sums of their metrics."""
    if count == 1:
        return _tile(network, weights, data, chosen, scalars, first)

    def add_tile(i: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
        adding = weights._replace(has_grads=i > 0)
        metrics = _tile(network, adding, data, chosen, scalars, first + i)
        backend.barrier()
        return jax.tree.map(jnp.add, totals, metrics)

    return jax.lax.fori_loop(0, count, add_tile, [jnp.float32(0)] * network.num_metrics)


def as_vector(scalars: PyTree) -> tuple[jax.Array, Callable[..., PyTree]]:
    """Small numbers of one shape as one float32 array, and a way to read a set in a kernel."""
    leaves, structure = jax.tree.flatten(scalars)
    count = len(leaves)

    def read(ref: Ref, row: jax.Array | int = 0) -> PyTree:
        return jax.tree.unflatten(structure, [ref[row * count + i] for i in range(count)])

    return jnp.stack(leaves, axis=-1, dtype=jnp.float32).ravel(), read


class _Features:
    """The inputs' blocks, read when they are asked for, since a wide input wouldn't fit."""

    def __init__(self, ref: Ref, samples: jax.Array) -> None:
        self._ref, self._samples = ref, samples

    def __getitem__(self, block: int) -> jax.Array:
        return _gather(self._ref, self._samples, block).astype(jnp.float32)


def _gather(ref: Ref, samples: jax.Array, block: int = 0, padding: float = 0) -> jax.Array:
    if len(ref.shape) == 1:
        return ref[samples]
    span = spans(ref.shape[1])[block]
    mask = span.mask()
    mask = None if mask is None else jnp.broadcast_to(mask[None], (len(samples), span.size))
    return backend.load(ref, (samples[:, None], span.positions()[None]), mask, padding)


def _tile(
    network: Network, weights: Weights, data: Data, chosen: Chosen, scalars: PyTree, tile: Any
) -> list[jax.Array]:
    position = tile * network.tile + jnp.arange(network.tile, dtype=jnp.int32)
    is_real = position < chosen.size
    samples = backend.load(chosen.order, chosen.begin + position, is_real)  # or else sample 0

    def run(layers: Sequence[Layer], features: Ref) -> Any:
        inputs: Any = _Features(features, samples)
        return trunk(weights, layers, network.activation, inputs)

    actor, actor_backward = run(network.actor, data.actor_features)
    critic, critic_backward = actor, None
    if network.critic is not None:
        critic, critic_backward = run(network.critic, data.critic_features)
    [outputs], [values] = (
        affine(weights, network.actor_head, actor),
        affine(weights, network.critic_head, critic),
    )

    # Padding of 1 keeps logarithms and quotients finite, and so their gradients.
    [span] = spans(network.actor_head.width)
    rows = jax.tree.map(lambda ref: _gather(ref, samples, padding=1), data.rows)
    columns = jax.tree.map(
        lambda ref: backend.load(ref, span.positions(), span.mask(), 1), data.columns
    )
    log_std = None if network.log_std is None else weights.vector(network.log_std, span)

    def total(outputs: jax.Array, log_std: Any, values: jax.Array) -> tuple[jax.Array, Any]:
        value = values.sum(1)  # only its first column isn't zero
        losses, metrics = network.loss(outputs, log_std, value, rows, columns, scalars)
        loss, *metrics = (jnp.where(is_real, x, 0.0).sum() for x in (losses, *metrics))
        return loss, metrics

    grads, metrics = jax.grad(total, (0, 1, 2), has_aux=True)(outputs, log_std, values)
    if network.log_std is not None:
        weights.add_to_vector(network.log_std, span, grads[1])
    by_actor = affine_backward(weights, network.actor_head, actor, [grads[0]])
    if critic_backward:
        actor_backward(by_actor)
        critic_backward(affine_backward(weights, network.critic_head, critic, [grads[2]]))
    else:
        by_critic = affine_backward(weights, network.critic_head, critic, [grads[2]])
        actor_backward(jax.tree.map(jnp.add, by_actor, by_critic))
    return metrics
