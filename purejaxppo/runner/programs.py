"""A group's compiled programs, for as many members at once as fit in memory."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np

from purejaxppo.config import Options, UsageError
from purejaxppo.experiment.groups import MemberGroup
from purejaxppo.kernels.rows import outcomes
from purejaxppo.kernels.target import compiling_for
from purejaxppo.runner import devices, machine, transfer
from purejaxppo.runner.evaluation import check_ranking, check_simulators, evaluations_of
from purejaxppo.runner.placement import Placement


class Population(Protocol):
    """What a `Scheduler` adds to the programs. With one, all members train at once."""

    setting: str  # the option that turns it on, for messages

    def trace(self, programs: "Programs") -> dict[str, jax.stages.Traced]:
        """ "Programs" of its own, by name, to be compiled with the others."""


class Programs:
    """Construction traces them, which finds users' mistakes, and compiles nothing.

    They are `init` and `advance` if it `trains`, one for each evaluation, and a scheduler's.
    """

    def __init__(
        self,
        group: MemberGroup,
        options: Options,
        size: int | None = None,
        *,
        trains: bool = True,
        greedy: bool | None = None,
        scheduler: Population | None = None,
        available: Sequence[jax.Device] | None = None,
    ) -> None:
        started = time.perf_counter()
        if group.trainer.envs.on_host and jax.process_count() > 1:
            raise UsageError("Simulators on the host run in one process. Drop --distributed.")
        if size is None and not scheduler:  # members that find no simulators train in turn
            most = group.trainer.envs.most_members(group.trainer.config.num_envs) or len(
                group.members
            )
            size = math.ceil(len(group.members) / math.ceil(len(group.members) / most))
        self.trainer, self.options, self.size = group.trainer, options, size or len(group.members)
        self.scheduler, self.available = scheduler, available or devices.choose()
        self.resized: Callable[[int], Programs] = partial(
            Programs,
            group,
            options,
            trains=trains,
            greedy=greedy,
            scheduler=scheduler,
            available=available,
        )
        self.evaluations = evaluations_of(group, options, greedy)
        if self.evaluations and trains:
            check_ranking(options, self.evaluations[options.ranking.eval_set].envs)
            for evaluation in self.evaluations.values():
                check_simulators(group.trainer, options, evaluation)
        in_turn = devices.are_cores(self.available)
        self.placement = placement = Placement(group.trainer, self.size, self.available, in_turn)
        self.inputs = jax.tree.map(placement.for_each_slot, group.inputs)
        self._traced: dict[str, jax.stages.Traced] = {}
        self.kernels: set[tuple[str, str]] = set()  # what the compiler took, and what it declined
        platform = self.available[0].platform
        # As the default, the generator also holds for environments that keep raw keys.
        with compiling_for(platform), jax.default_prng_impl(group.prng_impl):
            init = placement.init.trace(*self.inputs)
            self.abstract_state = state = placement.placed(init.out_info)
            self._refuse_too_many_episodes()
            playing = transfer.for_playing(state)
            for name, evaluation in self.evaluations.items():
                traced = placement.evaluate.trace(playing, np.uint32(0), evaluation)
                self._traced[f"evaluate{name}"] = traced
            if trains:
                advance = placement.advance.trace(state, np.int32(0))
                self._traced |= {"init": init, "advance": advance}
                self.kernels = outcomes(advance.jaxpr)
                self.metric_types = {name: x.dtype for name, x in advance.out_info[1].items()}
            if scheduler:
                self._traced |= scheduler.trace(self)
        self.compiled: dict[str, jax.stages.Compiled] = {}
        self.compile_seconds = time.perf_counter() - started

    def compile(self) -> None:
        started = time.perf_counter()
        # XLA compiles one while Python lowers the next. Two at once would need twice the memory.
        compiler = ThreadPoolExecutor(1)
        try:
            pending = {
                name: compiler.submit(_compile, name, self._traced.pop(name).lower())
                for name in sorted(self._traced)
            }
            self.compiled |= {name: future.result() for name, future in pending.items()}
        finally:
            compiler.shutdown(wait=False, cancel_futures=True)
        self.compile_seconds += time.perf_counter() - started

    def fitted(self, members: int) -> "Programs":
        """These programs compiled, or if they don't fit, those for equal batches that do."""
        self.refuse_the_impossible()
        limit = self._limit()
        try:
            self.compile()
            needed: float = max(map(_bytes_needed, self.compiled.values()))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            if self.size == 1 or self.scheduler:
                raise self._too_large(None, self.placement.devices) from error
            needed = 2 * limit  # the compiler itself found it too large, as a TPU's does
        if needed <= limit:
            return self
        if self.size == 1 or self.scheduler:
            raise self._too_large(needed, self.placement.devices)
        most = min(max(int(self.size * limit / needed), 1), self.size - 1)
        smaller = self.resized(math.ceil(members / math.ceil(members / most)))
        smaller.compile_seconds += self.compile_seconds
        return smaller.fitted(members)

    def refuse_the_impossible(self) -> None:
        """Without compiling: the state and one rollout's observations must fit at the least."""
        trainer, slots = self.trainer, self.placement.slots
        state = (
            sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.abstract_state)) // slots
        )
        parts = jax.tree.leaves(self.abstract_state.episodes.obs)
        step = sum(math.prod(part.shape[2:]) * part.dtype.itemsize for part in parts)
        learns = any(not team.config.frozen for team in trainer.teams.values())
        one = state + step * trainer.config.batch_steps * (learns and "advance" in self._traced)
        least = one * (self.size if self.scheduler else 1) / len(self.available)
        if least > machine.memory_limit(self.available, self.options.max_memory_gb):
            raise self._too_large(least, self.available)

    def _refuse_too_many_episodes(self) -> None:
        episodes, config = jax.tree.leaves(self.abstract_state.episodes), self.trainer.config
        held = sum(x.size * x.dtype.itemsize for x in episodes)
        each = held / self.placement.slots / config.num_envs
        limit = machine.memory_limit(self.available, self.options.max_memory_gb)
        limit *= machine.sharing_memory(self.available)
        for name, count in (
            ("reset_pool", config.reset_pool),
            ("eval_episodes", self.options.eval_episodes),
        ):
            if count and count > config.num_envs and count * each > limit:
                raise UsageError(
                    f"{name} = {count:,} needs at least {count * each / 1e9:.3g} GB for one "
                    f"member, but the limit is {limit / 1e9:.3g} GB. Lower {name}, or set "
                    "max_memory_gb."
                )

    def _limit(self) -> float:
        return machine.memory_limit(self.placement.devices, self.options.max_memory_gb)

    def _too_large(self, needed: float | None, used: Sequence[jax.Device]) -> UsageError:
        limit = machine.memory_limit(used, self.options.max_memory_gb)
        # CPU devices share one memory, so a share of it would be a puzzling figure.
        count = machine.sharing_memory(used)
        who = "One member needs"
        if self.scheduler:
            who = (
                f"With {self.scheduler.setting}, all {self.size:,} members train at once, and need"
            )
        amount = "more memory than the compiler can find"
        if needed is not None:
            amount = f"at least {needed * count / 1e9:.3g} GB"
            amount += f", but the limit is {limit * count / 1e9:.3g} GB"
        sizes = jax.tree.map(
            lambda x: x.size * x.dtype.itemsize / self.placement.slots,
            [own.algorithm for own in self.abstract_state.learners.values()],
        )
        if (kept := sum(jax.tree.leaves(sizes))) > limit / 10:
            amount += f". A member's algorithm keeps {kept / 1e9:.3g} GB, as in a replay buffer"
        return UsageError(
            f"{who} {amount}. Lower num_envs, rollout_steps or the network's size, "
            "raise minibatches, or set max_memory_gb."
        )


def _compile(name: str, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        options["xla_cpu_prefer_vector_width"] = 512  # bits, where the CPU has them
        options["xla_cpu_copy_insertion_use_region_analysis"] = True  # fewer copies in each loop
        if name == "init":  # optimising it takes longer than running it
            options["xla_backend_optimization_level"] = 0
    compiled = lowered.compile(options)
    machine.release_freed_memory()
    return compiled


def _bytes_needed(program: Any) -> int:
    """On each device."""
    sizes = program.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return held + sizes.temp_size_in_bytes
