"""The host's loop: one group's compiled `step`, called in chunks."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from purejaxppo.algorithm.state import TrainState
from purejaxppo.population.groups import Group
from purejaxppo.population.placement import MOST_ITERATIONS_A_CALL, Placement
from purejaxppo.runner.machine import release_freed_memory

# Long enough to hide the host's work, and short enough for the bar and for Ctrl-C.
_CHUNK_SECONDS = 0.5

HostMetrics = dict[str, np.ndarray]  # [members, iterations]


class Loop:
    """Construction traces the programs, which finds users' mistakes, and compiles nothing."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.placement = Placement(group.ppo, len(group.members), jax.local_devices())
        self.compile_seconds = self.train_seconds = 0.0
        self._inputs = self.placement.stack(group.inputs)
        started = time.perf_counter()
        self._init: Any = self.placement.init.trace(*self._inputs)
        blueprint = self.placement.placed(self._init.out_info)
        self._advance: Any = self.placement.advance.trace(blueprint, np.int32(0))
        self.compile_seconds += time.perf_counter() - started

    def compile(self) -> None:
        self._init, self._advance = self._compiled(self._init), self._compiled(self._advance)

    def train(self) -> Iterator[HostMetrics]:
        """Run every iteration, yielding each chunk's metrics. `state` is then the final one."""
        members, left, count = len(self.group.members), self.group.ppo.config.iterations, 1
        started = time.perf_counter()
        self.state: TrainState = jax.block_until_ready(self._init(*self._inputs))
        while left:
            chunk_started = time.perf_counter()
            self.state, metrics = self._advance(self.state, np.int32(count))
            chunk = {name: np.asarray(x)[:members, :count].copy() for name, x in metrics.items()}
            now = time.perf_counter()
            self.train_seconds = now - started
            yield chunk
            left -= count
            fitting = round(count * _CHUNK_SECONDS / (now - chunk_started))
            count = min(max(fitting, 1), MOST_ITERATIONS_A_CALL, left)

    def evaluate(self) -> dict[str, np.ndarray]:
        """Each agent's mean greedy return [members]."""
        started = time.perf_counter()
        traced = self.placement.evaluate.trace(self.state)
        self.compile_seconds += time.perf_counter() - started
        returns = jax.device_get(self._compiled(traced)(self.state))
        return {agent: x[: len(self.group.members)] for agent, x in returns.items()}

    def _compiled(self, traced: Any) -> Any:
        started = time.perf_counter()
        program = traced.lower().compile()
        release_freed_memory()
        self.compile_seconds += time.perf_counter() - started
        return program
