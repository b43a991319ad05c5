"""Members spread over devices, and a member's environments over the devices left idle."""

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

MOST_ITERATIONS_A_CALL = 128
# Enough to keep a CPU core busy. More members side by side would only overflow its cache.
_ENVS_A_CORE = 16

_SHARED: Any = PartitionSpec()
_BY_MEMBER: Any = PartitionSpec("members")
_BY_ENV: Any = PartitionSpec("members", "envs")
_STATE_LAYOUT: Any = TrainState(
    **{x.name: _BY_ENV if x.name in TrainState.BY_ENV else _BY_MEMBER for x in fields(TrainState)}
)


class _Chunk(NamedTuple):
    """What passes from one iteration of a call to the next."""

    state: TrainState
    log: Metrics
    kept: TrainState
    has_lost: jax.Array


class Placement:
    """`init`, `advance` and `evaluate` for many members of one `Trainer`, each one program.

    Arrays have a leading axis of `slots`: the members, then copies that fill the last device.
    With `in_turn`, for devices that are single cores, each takes its members a few at a time.
    """

    def __init__(
        self, trainer: Trainer, members: int, devices: Sequence[jax.Device], in_turn: bool = False
    ) -> None:
        # On the host, all members step together, with one callback.
        self.trainer, self._in_turn = trainer, in_turn and not trainer.envs.on_host
        if trainer.envs.on_host:
            devices = devices[:1]
        rows, columns = _mesh_shape(trainer, members, devices)
        self.members, self.slots = members, rows * math.ceil(members / rows)
        self.devices = list(devices[: rows * columns])
        self.mesh = Mesh(np.reshape(self.devices, (rows, columns)), ("members", "envs"))
        self.axis_name = ("envs",) if columns > 1 else ()

        layout = _STATE_LAYOUT if columns > 1 else _BY_MEMBER
        self.by_member = NamedSharding(self.mesh, _BY_MEMBER)
        self.state_sharding = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), layout)
        # With its checks on, shard_map sums gradients over devices itself, and `psum` would again.
        on_mesh = partial(jax.shard_map, mesh=self.mesh, check_vma=False)
        self.init = jax.jit(
            on_mesh(
                self._over_members(self._init, _ENVS_A_CORE),
                in_specs=_BY_MEMBER,
                out_specs=_BY_MEMBER,
            ),
            out_shardings=self.state_sharding,
        )
        self.advance = jax.jit(
            on_mesh(
                self._advance, in_specs=(layout, _SHARED), out_specs=(layout, _BY_MEMBER, layout)
            ),
            donate_argnums=()
            if trainer.envs.on_host
            else 0,  # after a simulator fails, it is saved
        )

        def evaluate(state: TrainState, seed: jax.Array, evaluation: Evaluation) -> Metrics:
            """`state` is only what `transfer.for_playing` keeps."""

            def play(state: TrainState, seed: jax.Array) -> Metrics:
                def each(state: TrainState) -> Metrics:
                    return evaluation(state, evaluation_key(state, seed))

                return self._over_members(each, evaluation.episodes)(state)

            return on_mesh(play, in_specs=(_BY_MEMBER, _SHARED), out_specs=_BY_MEMBER)(state, seed)

        self.evaluate = jax.jit(evaluate, static_argnums=2)

    def placed(self, shapes: TrainState) -> TrainState:
        """The shapes of a state with their shardings, to compile for before one exists."""
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            jax.tree.broadcast(self.state_sharding, shapes),
        )

    def for_each_slot(self, array: np.ndarray) -> jax.ShapeDtypeStruct:
        """What a host array [members, ...] becomes on the devices."""
        shape, dtype = array.shape[1:], jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct((self.slots, *shape), dtype, sharding=self.by_member)

    def _init(self, seed: jax.Array, hyper: Hyper, env_params: PyTree) -> TrainState:
        return self.trainer.init(jax.random.key(seed), hyper, env_params)

    def _advance(
        self, state: TrainState, iterations: jax.Array
    ) -> tuple[TrainState, Metrics, TrainState]:
        """The count is traced, so that chunks of any length share one compilation.

        Metrics are [members, MOST_ITERATIONS_A_CALL], filled from the start. The third result is
        what `for_replay` keeps of the state before the first iteration that lost a step to a NaN.
        """
        trainer = self.trainer
        step = partial(trainer.step_across_devices, axis_name=self.axis_name)

        def record(i: jax.Array, chunk: _Chunk) -> _Chunk:
            state, metrics = step(chunk.state)
            log = jax.tree.map(lambda column, x: column.at[i].set(x), chunk.log, metrics)
            lost_steps = sum(metrics[f"{x}nonfinite_steps"] for x in trainer.metric_prefixes)
            is_first = (lost_steps > 0) & ~chunk.has_lost
            before = for_replay(trainer, chunk.state)
            kept = only_if_any(is_first, partial(_where, is_first, before, chunk.kept), chunk.kept)
            return _Chunk(state, log, kept, chunk.has_lost | is_first)

        def train(state: TrainState) -> tuple[TrainState, Metrics, TrainState]:
            blank = jax.tree.map(
                lambda x: jnp.zeros(MOST_ITERATIONS_A_CALL, x.dtype), jax.eval_shape(step, state)[1]
            )
            start = _Chunk(state, blank, for_replay(trainer, state), jnp.array(False))
            end = jax.lax.fori_loop(0, iterations, record, start)
            return end.state, end.log, end.kept

        return self._over_members(train, trainer.config.num_envs)(state)

    def _over_members(self, function: Callable[..., Any], envs: int) -> Callable[..., Any]:
        return _over_members(function, max(_ENVS_A_CORE // envs, 1) if self._in_turn else math.inf)


def _where(flag: jax.Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jax.lax.select(flag, a, b), chosen, other)


def _mesh_shape(trainer: Trainer, members: int, devices: Sequence[jax.Device]) -> tuple[int, int]:
    """Devices along the members, and along each member's environments."""
    count = len(devices)
    rows = math.ceil(members / math.ceil(members / count))
    widths = [n for n in range(1, count // rows + 1) if trainer.splits_into(n)]
    if len({device.process_index for device in devices}) == 1:
        return rows, max(widths)
    # Every host must take part in every program.
    columns = max(n for n in widths if count % n == 0)
    return count // columns, columns


def _over_members(function: Callable[..., Any], at_once: float) -> Callable[..., Any]:
    """`vmap` over equal batches of at most `at_once`. A lone member runs unbatched."""

    def mapped(*args: PyTree) -> PyTree:
        count = len(jax.tree.leaves(args)[0])
        size = max(n for n in range(1, int(min(at_once, count)) + 1) if count % n == 0)

        def together(batch: PyTree) -> PyTree:
            if size > 1:
                return jax.vmap(function)(*batch)
            return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batch)))

        if size == count:
            return together(args)
        batches = jax.tree.map(lambda x: x.reshape(count // size, size, *x.shape[1:]), args)
        results = jax.lax.map(together, batches)
        return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), results)

    return mapped
