"""A group's compiled programs, for as many members at once as fit in memory.

A group is the members that share one `Trainer`, and so can share compiled code. A batch is those of
them that train at once. It has a slot for each, and spare slots so that all devices get equally
many.
"""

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
from purejaxppo.runner import devices, machine, sizes, transfer
from purejaxppo.runner.evaluation import check_ranking, check_simulators, evaluations_of
from purejaxppo.runner.memory import MemoryNeeds
from purejaxppo.runner.placement import Placement


class Population(Protocol):
    """The part of a `Scheduler` that `Programs` uses. With one, all members train at once."""

    setting: str  # The option that turns it on, which error messages name.

    def trace(self, programs: "Programs") -> dict[str, jax.stages.Traced]:
        """Return its own traced programs by name, to be compiled with the others."""


class Programs:
    """The programs that train and evaluate one batch of a group's members.

    Construction only traces them, which is enough to find a user's mistakes. `fitted` compiles.

    Args:
        group: The members, and the trainer that they share.
        options: The run's options.
        size: How many members a batch has. By default, as many as can run at once.
        trains: If False, only the evaluations are traced.
        greedy: Whether evaluation takes the most likely actions. With None, the options decide.
        scheduler: What changes the members during training, if anything does.
        available: The devices that may be used. By default, all of them.

    Attributes:
        compiled: The programs by name, once they are compiled: `init`, `advance`, `evaluate`,
            `evaluateNAME` for each of `eval_sets`, and the scheduler's.
        inputs: The shapes and shardings of the arguments of `init`.
        abstract_state: The shapes and shardings of the batch's `TrainState`.
        kernels: For each function that was offered to the kernel compiler, its name and either
            `COMPILED` or the reason why it was declined.
        resized: A function that traces the same programs for another `size`.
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
        start_time = time.perf_counter()
        if group.trainer.envs.on_host and jax.process_count() > 1:
            raise UsageError("Simulators on the host run in one process. Drop --distributed.")
        if size is None and not scheduler:
            size = _default_batch_size(group)
        self.size = size or len(group.members)
        self.trainer = group.trainer
        self.options = options
        self.scheduler = scheduler
        self.available = available or devices.choose()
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
        for team in self.trainer.teams.values():
            sizes.refuse_too_many_updates(team.config)

        in_turn = devices.are_cores(self.available)
        self.placement = Placement(group.trainer, self.size, self.available, in_turn)
        self.inputs = jax.tree.map(self.placement.for_each_slot, group.inputs)
        self.kernels: set[tuple[str, str]] = set()
        self.compiled: dict[str, jax.stages.Compiled] = {}
        self._traced: dict[str, jax.stages.Traced] = {}
        # The run's random generator is made JAX's default, so that it also applies to environments
        # that keep raw, untyped keys.
        with compiling_for(self.available[0].platform), jax.default_prng_impl(group.prng_impl):
            self._trace(trains)
        self.compile_seconds = time.perf_counter() - start_time

    def _trace(self, trains: bool) -> None:
        """Trace the programs without compiling them, and note the memory that their arrays need."""
        init = self.placement.init.trace(*self.inputs)
        self.abstract_state = self.placement.with_shardings(init.out_info)
        self._memory = MemoryNeeds(
            self.placement,
            self.abstract_state,
            self.options,
            self.available,
            trains=trains,
            scheduler_setting=self.scheduler.setting if self.scheduler else None,
        )
        self._memory.refuse_too_many_episodes()

        playing_state = transfer.for_playing(self.abstract_state)
        for name, evaluation in self.evaluations.items():
            evaluate = self.placement.evaluate.trace(playing_state, np.uint32(0), evaluation)
            self._traced[f"evaluate{name}"] = evaluate
        if trains:
            advance = self.placement.advance.trace(self.abstract_state, np.int32(0))
            self._traced |= {"init": init, "advance": advance}
            self.kernels = outcomes(advance.jaxpr)
            _, metric_shapes, _ = advance.out_info
            self.metric_types = {name: metric.dtype for name, metric in metric_shapes.items()}
        if self.scheduler:
            self._traced |= self.scheduler.trace(self)
        for traced in self._traced.values():
            self._memory.add_program(traced.jaxpr)

    def compile(self) -> None:
        """Compile all the traced programs into `compiled`."""
        start_time = time.perf_counter()
        # While XLA compiles one program in this thread, Python lowers the next. A second thread
        # would need twice the memory.
        compiler = ThreadPoolExecutor(1)
        try:
            futures = {}
            for name in sorted(self._traced):
                futures[name] = compiler.submit(_compile, name, self._traced.pop(name).lower())
            self.compiled |= {name: future.result() for name, future in futures.items()}
        finally:
            compiler.shutdown(wait=False, cancel_futures=True)
        self.compile_seconds += time.perf_counter() - start_time

    def fitted(self, members: int) -> "Programs":
        """Compile and return these programs, or those for a smaller batch if these don't fit.

        Args:
            members: How many members are to be trained in all. A smaller size divides them into
                batches as evenly as it can.
        """
        memory = self._memory
        memory.refuse_the_impossible()
        can_shrink = self.size > 1 and not self.scheduler
        limit = memory.device_limit()

        # `load` is the memory that is needed, as a multiple of the limit. The first estimate comes
        # from the shapes alone, so a batch that is far too large is never compiled.
        needed = memory.device_bytes_while_saving()
        host_needed = memory.host_bytes_per_member() * self.placement.slots
        load = max(needed / limit, host_needed / memory.host_limit())
        if load <= 1:
            try:
                self.compile()
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                if not can_shrink:
                    raise memory.too_large_error(None, self.placement.devices) from error
                # A TPU's compiler refuses a program that is too large. The batch is then halved.
                load = 2
            else:
                needed = max(_bytes_needed(program) for program in self.compiled.values())
                load = needed / limit
        if load <= 1:
            return self
        if not can_shrink:
            raise memory.too_large_error(needed, self.placement.devices)

        members_that_fit = max(int(self.placement.slots / load), 1)
        smaller = self.resized(_even_batch_size(members, min(members_that_fit, self.size - 1)))
        smaller.compile_seconds += self.compile_seconds
        return smaller.fitted(members)

    def refuse_the_impossible(self) -> None:
        """Raise a `UsageError` if the shapes alone show that even the smallest batch can't fit."""
        self._memory.refuse_the_impossible()


def _default_batch_size(group: MemberGroup) -> int:
    """All members, unless the environment has too few simulators for all of them at once."""
    members = len(group.members)
    max_size = group.trainer.envs.most_members(group.trainer.config.num_envs)
    return _even_batch_size(members, max_size or members)


def _even_batch_size(members: int, max_size: int) -> int:
    """The smallest batch size that needs no more batches than `max_size` does.

    10 members with a `max_size` of 8 need two batches, so the size is 5.
    """
    batches = math.ceil(members / max_size)
    return math.ceil(members / batches)


def _compile(name: str, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compile the program called `name`, with the XLA options that suit it on a CPU."""
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        # XLA uses vectors of this many bits only where the CPU has them.
        options["xla_cpu_prefer_vector_width"] = 512
        # This leaves fewer copies of arrays inside each loop.
        options["xla_cpu_copy_insertion_use_region_analysis"] = True
        if name == "init":
            # It runs once, and optimising it would take longer than running it.
            options["xla_backend_optimization_level"] = 0
    compiled = lowered.compile(options)
    machine.release_freed_memory()
    return compiled


def _bytes_needed(program: Any) -> int:
    """The memory that a compiled program needs on each device, by XLA's own analysis."""
    analysis = program.memory_analysis()
    inputs_and_outputs = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    # An output that reuses a donated argument's memory has been counted twice.
    return inputs_and_outputs - analysis.alias_size_in_bytes + analysis.temp_size_in_bytes
