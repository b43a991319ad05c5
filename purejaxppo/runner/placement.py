"""Spreading members over devices, and each member's environments over any devices left idle.

The devices form a mesh with two axes. Each row, along the axis "members", has different members.
The columns, along the axis "envs", share those members, and each steps a part of their
environments. So 2 members on 4 devices make a mesh of 2 × 2, and 8 members make one of 4 × 1.

A chunk is the iterations that one call of the compiled program trains. A step is lost if the
environment gives a NaN or an infinity in it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purejaxppo.config import Hyper, PyTree
from purejaxppo.core.state import Metrics, TrainState
from purejaxppo.debugging.search import for_replay
from purejaxppo.kernels.batching import only_if_any
from purejaxppo.runner.evaluation import Evaluation, evaluation_key
from purejaxppo.trainer.trainer import Trainer

MAX_CHUNK_ITERATIONS = 128
# This many environments keep a CPU core busy. More side by side would only overflow its cache.
_ENVS_PER_CORE = 16

_REPLICATED: Any = PartitionSpec()
_BY_MEMBER: Any = PartitionSpec("members")
_BY_MEMBER_AND_ENV: Any = PartitionSpec("members", "envs")


class _ChunkCarry(NamedTuple):
    """What passes from one iteration of a chunk to the next, for one member."""

    state: TrainState
    metrics: Metrics  # Each has shape [MAX_CHUNK_ITERATIONS], and is filled from the start.
    before_nonfinite: TrainState  # The state before the first iteration that lost a step to a NaN.
    has_lost_step: jax.Array


class Placement:
    """Jitted `init`, `advance` and `evaluate` functions for many members of one `Trainer`.

    Their arrays have a leading axis of length `slots`. It holds the members, followed by as many
    copies of the last one as it takes to give all devices equally many.

    Args:
        trainer: What each member trains with.
        members: How many members there are.
        devices: The devices that may be used.
        in_turn: Whether a device trains its members a few at a time, instead of all side by side.
            That is faster if the device is one CPU core.

    Attributes:
        init: `(seeds, hyper, env_params) -> state`.
        advance: `(state, iterations) -> (state, metrics, before_nonfinite)`, as `_advance` says.
        evaluate: `(state, seed, evaluation) -> metrics`, for a state from `transfer.for_playing`.
        devices: The devices that are used.
    """

    def __init__(
        self, trainer: Trainer, members: int, devices: Sequence[jax.Device], in_turn: bool = False
    ) -> None:
        # Donating the state lets XLA reuse its memory for the next state.
        donated_args: tuple[int, ...] = (0,)
        if trainer.envs.on_host:
            # All members step their simulators in one callback, so they train on one device, side
            # by side. If a simulator fails, the state from before that chunk is still to be saved.
            devices = devices[:1]
            in_turn = False
            donated_args = ()
        self.trainer = trainer
        self.members = members
        self._in_turn = in_turn

        rows, columns = _mesh_shape(trainer, members, devices)
        self.slots = rows * math.ceil(members / rows)
        self.devices = list(devices[: rows * columns])
        self.mesh = Mesh(np.reshape(self.devices, (rows, columns)), ("members", "envs"))
        self.axis_name = ("envs",) if columns > 1 else ()

        state_specs = _state_specs_with_split_envs() if columns > 1 else _BY_MEMBER
        self.by_member = NamedSharding(self.mesh, _BY_MEMBER)
        self.state_sharding = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), state_specs)
        # With `check_vma` on, shard_map would sum gradients over the devices by itself, and the
        # update's `psum` would then sum them a second time.
        on_mesh = partial(jax.shard_map, mesh=self.mesh, check_vma=False)

        init_members = self._over_members(self._init, envs_per_member=_ENVS_PER_CORE)
        init = on_mesh(init_members, in_specs=_BY_MEMBER, out_specs=_BY_MEMBER)
        self.init = jax.jit(init, out_shardings=self.state_sharding)

        advance = on_mesh(
            self._advance,
            in_specs=(state_specs, _REPLICATED),
            out_specs=(state_specs, _BY_MEMBER, state_specs),
        )
        self.advance = jax.jit(advance, donate_argnums=donated_args)

        def evaluate(state: TrainState, seed: jax.Array, evaluation: Evaluation) -> Metrics:
            play = partial(self._evaluate, evaluation)
            sharded = on_mesh(play, in_specs=(_BY_MEMBER, _REPLICATED), out_specs=_BY_MEMBER)
            return sharded(state, seed)

        self.evaluate = jax.jit(evaluate, static_argnums=2)

    def with_shardings(self, shapes: TrainState) -> TrainState:
        """The `shapes` of a state with their shardings, to compile for before a state exists."""

        def with_sharding(leaf: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map(with_sharding, shapes, jax.tree.broadcast(self.state_sharding, shapes))

    def for_each_slot(self, array: np.ndarray) -> jax.ShapeDtypeStruct:
        """The shape [slots, ...], dtype and sharding that a host array [members, ...] will get."""
        shape = (self.slots, *array.shape[1:])
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.by_member)

    def _init(self, seed: jax.Array, hyper: Hyper, env_params: PyTree) -> TrainState:
        return self.trainer.init(jax.random.key(seed), hyper, env_params)

    def _advance(
        self, state: TrainState, iterations: jax.Array
    ) -> tuple[TrainState, Metrics, TrainState]:
        """Train one device's members for a chunk of `iterations`.

        That number is traced, so chunks of any length share one compilation.

        Returns:
            The new state. The metrics [members, MAX_CHUNK_ITERATIONS], of which the first
            `iterations` are filled. And for debugging, what `for_replay` keeps of each member's
            state before its first iteration that lost a step to a NaN.
        """
        trainer = self.trainer
        step = partial(trainer.step_across_devices, axis_name=self.axis_name)

        def iterate(index: jax.Array, carry: _ChunkCarry) -> _ChunkCarry:
            """Train one iteration, and store its metrics and the state before a first NaN."""
            state, new_metrics = step(carry.state)
            metrics = jax.tree.map(
                lambda column, value: column.at[index].set(value), carry.metrics, new_metrics
            )
            lost_steps = sum(
                new_metrics[f"{prefix}nonfinite_steps"] for prefix in trainer.metric_prefixes
            )
            is_first_lost_step = (lost_steps > 0) & ~carry.has_lost_step
            before_step = for_replay(trainer, carry.state)
            # The copy is skipped unless some member needs it, which is almost never.
            before_nonfinite = only_if_any(
                is_first_lost_step,
                lambda: _select_tree(is_first_lost_step, before_step, carry.before_nonfinite),
                carry.before_nonfinite,
            )
            has_lost_step = carry.has_lost_step | is_first_lost_step
            return _ChunkCarry(state, metrics, before_nonfinite, has_lost_step)

        def train_member(state: TrainState) -> tuple[TrainState, Metrics, TrainState]:
            _, metric_shapes = jax.eval_shape(step, state)
            empty_metrics = jax.tree.map(
                lambda metric: jnp.zeros(MAX_CHUNK_ITERATIONS, metric.dtype), metric_shapes
            )
            carry = _ChunkCarry(state, empty_metrics, for_replay(trainer, state), jnp.array(False))
            carry = jax.lax.fori_loop(0, iterations, iterate, carry)
            return carry.state, carry.metrics, carry.before_nonfinite

        train_members = self._over_members(train_member, trainer.config.num_envs)
        return train_members(state)

    def _evaluate(self, evaluation: Evaluation, state: TrainState, seed: jax.Array) -> Metrics:
        """Evaluate one device's members."""

        def evaluate_member(state: TrainState) -> Metrics:
            return evaluation(state, evaluation_key(state, seed))

        evaluate_members = self._over_members(evaluate_member, evaluation.episodes)
        return evaluate_members(state)

    def _over_members(
        self, function: Callable[..., Any], envs_per_member: int
    ) -> Callable[..., Any]:
        """Turn a function of one member into a function of all members on a device."""
        if self._in_turn:
            return _vmap_in_batches(function, max(_ENVS_PER_CORE // envs_per_member, 1))
        return _vmap_in_batches(function, math.inf)


def _state_specs_with_split_envs() -> Any:
    """How each field of a `TrainState` is sharded, if a member's environments span devices."""
    specs = {}
    for field in fields(TrainState):
        specs[field.name] = _BY_MEMBER_AND_ENV if field.name in TrainState.BY_ENV else _BY_MEMBER
    return TrainState(**specs)


def _select_tree(condition: jax.Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(partial(jax.lax.select, condition), if_true, if_false)


def _mesh_shape(trainer: Trainer, members: int, devices: Sequence[jax.Device]) -> tuple[int, int]:
    """The number of devices along the members, and along each member's environments."""
    members_per_device = math.ceil(members / len(devices))
    rows = math.ceil(members / members_per_device)
    max_columns = len(devices) // rows
    possible_columns = [count for count in range(1, max_columns + 1) if trainer.splits_into(count)]
    if len({device.process_index for device in devices}) == 1:
        return rows, max(possible_columns)
    # Every process must take part in every program, so the mesh must use all devices.
    columns = max(count for count in possible_columns if len(devices) % count == 0)
    return len(devices) // columns, columns


def _vmap_in_batches(function: Callable[..., Any], max_size: float) -> Callable[..., Any]:
    """Like `jax.vmap(function)`, but in equal batches of at most `max_size`, one after another."""

    def mapped(*args: PyTree) -> PyTree:
        members = len(jax.tree.leaves(args)[0])
        batch_size = int(min(max_size, members))
        while members % batch_size != 0:
            batch_size -= 1

        def run_batch(batch: PyTree) -> PyTree:
            if batch_size > 1:
                return jax.vmap(function)(*batch)
            # A single member runs without `vmap`.
            unbatched_args = jax.tree.map(lambda leaf: leaf[0], batch)
            return jax.tree.map(lambda leaf: leaf[None], function(*unbatched_args))

        if batch_size == members:
            return run_batch(args)
        leading_shape = (members // batch_size, batch_size)
        batches = jax.tree.map(lambda leaf: leaf.reshape(*leading_shape, *leaf.shape[1:]), args)
        results = jax.lax.map(run_batch, batches)
        return jax.tree.map(lambda leaf: leaf.reshape(members, *leaf.shape[2:]), results)

    return mapped
