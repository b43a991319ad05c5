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
from purejaxppo.environments.spaces import named_parts
from purejaxppo.experiment.groups import MemberGroup
from purejaxppo.kernels.rows import outcomes
from purejaxppo.kernels.target import compiling_for
from purejaxppo.runner import devices, machine, sizes, transfer
from purejaxppo.runner.evaluation import check_ranking, check_simulators, evaluations_of
from purejaxppo.runner.placement import Placement
from purejaxppo.runner.sizes import in_gigabytes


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
        for team in self.trainer.teams.values():
            sizes.refuse_too_many_updates(team.config)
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
        self._trains = trains
        self._held = jax.tree.leaves(state if trains else playing)
        self._stored = [
            x for each in self._traced.values() for x in sizes.stored_arrays(each.jaxpr)
        ]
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
        limit, slots = self._limit(), self.placement.slots
        needed = self._bytes_while_saving()
        # The share of the tighter limit. What the shapes rule out needs no compiling.
        share = max(needed / limit, self._host_bytes() * slots / self._host_limit())
        if share <= 1:
            try:
                self.compile()
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                if self.size == 1 or self.scheduler:
                    raise self._too_large(None, self.placement.devices) from error
                share = 2  # the compiler itself found it too large, as a TPU's does
            else:
                needed = max(map(_bytes_needed, self.compiled.values()))
                share = needed / limit
        if share <= 1:
            return self
        if self.size == 1 or self.scheduler:
            raise self._too_large(needed, self.placement.devices)
        most = min(max(int(slots / share), 1), self.size - 1)
        smaller = self.resized(math.ceil(members / math.ceil(members / most)))
        smaller.compile_seconds += self.compile_seconds
        return smaller.fitted(members)

    def refuse_the_impossible(self) -> None:
        """Without compiling: the state and one rollout's observations must fit at the least.

        So must each array that the programs store, and on the host, a checkpoint's copies.
        """
        trainer, slots = self.trainer, self.placement.slots
        at_once = self.size if self.scheduler else 1
        one = sizes.count_bytes(self._held) / slots
        if self._trains and any(not team.config.frozen for team in trainer.teams.values()):
            step = sizes.count_bytes(jax.tree.leaves(self.abstract_state.episodes.obs)) / slots
            one += step * trainer.config.rollout_steps
        largest = max((sizes.count_bytes([x]) for x in self._stored), default=0)
        members_a_device = slots / self.placement.mesh.shape["members"]
        limit = machine.memory_limit(self.available, self.options.max_memory_gb)
        for least in (one * at_once, largest / members_a_device):
            if least / len(self.available) > limit:
                raise self._too_large(least / len(self.available), self.available)
        on_host = self._host_bytes() * (slots if self.scheduler else 1)
        if on_host > self._host_limit():
            raise UsageError(
                f"{self._who()} {in_gigabytes(on_host)} of the host's memory to save a checkpoint, "
                f"but the limit there is {in_gigabytes(self._host_limit())}. "
                f"{self._advice(self._copied_to_host())}, or use a machine with more memory."
            )

    def _copied_to_host(self) -> list[Any]:
        """The arrays that a checkpoint copies whole. The large ones pass in small pieces."""
        if not self._trains or jax.process_count() > 1:
            return self._held
        large = transfer.large_parts(self.abstract_state)
        return [x for name, x in named_parts(self.abstract_state).items() if name not in large]

    def _host_bytes(self) -> float:
        """For each member. JAX keeps a copy of its own beside ours."""
        return 2 * sizes.count_bytes(self._copied_to_host()) / self.placement.slots

    def _bytes_while_saving(self) -> float:
        """On each device. On a CPU, the host's copy is in the same memory."""
        total = sizes.count_bytes(self._held)
        if self.available[0].platform == "cpu":
            total += sizes.count_bytes(self._copied_to_host())
        return total / len(self.placement.devices)

    def _refuse_too_many_episodes(self) -> None:
        episodes, config = jax.tree.leaves(self.abstract_state.episodes), self.trainer.config
        each = sizes.count_bytes(episodes) / self.placement.slots / config.num_envs
        limit = machine.memory_limit(self.available, self.options.max_memory_gb)
        limit *= machine.sharing_memory(self.available)
        for name, count in (
            ("reset_pool", config.reset_pool),
            ("eval_episodes", self.options.eval_episodes),
        ):
            if count and count > config.num_envs and count * each > limit:
                raise UsageError(
                    f"{name} = {count:,} needs at least {in_gigabytes(count * each)} for one "
                    f"member, but the limit is {in_gigabytes(limit)}. Lower {name}, or set "
                    "max_memory_gb."
                )

    def _limit(self) -> float:
        return machine.memory_limit(self.placement.devices, self.options.max_memory_gb)

    def _host_limit(self) -> float:
        return machine.host_limit(self.available, self.options.max_memory_gb)

    def _too_large(self, needed: float | None, used: Sequence[jax.Device]) -> UsageError:
        given = self.options.max_memory_gb
        # CPU devices share one memory, so a share of it would be a puzzling figure.
        count = machine.sharing_memory(used)
        limit = machine.memory_limit(used, given) * count
        amount = "more memory than the compiler can find"
        if needed is not None:
            amount = f"at least {in_gigabytes(needed * count)}, but the limit is "
            amount += f"{in_gigabytes(given * 1e9 if given else limit)}"
            if given and not math.isclose(given, limit / 1e9):
                amount += f", of which the process itself leaves {in_gigabytes(limit)}"
        algorithms = [own.algorithm for own in self.abstract_state.learners.values()]
        kept = sizes.count_bytes(jax.tree.leaves(algorithms)) / self.placement.slots
        is_most = kept > 0.9 * sizes.count_bytes(self._held) / self.placement.slots
        if self._trains and is_most and kept > limit / 10:
            amount += f". A member's algorithm keeps {in_gigabytes(kept)}, as in a replay buffer"
        advice = self._advice(self._held + self._stored)
        return UsageError(f"{self._who()} {amount}. {advice}, or set max_memory_gb.")

    def _who(self) -> str:
        if not self.scheduler:
            return "One member needs"
        return f"With {self.scheduler.setting}, all {self.size:,} members train at once, and need"

    def _advice(self, arrays: Sequence[Any]) -> str:
        configs = [team.config for team in self.trainer.teams.values()]
        named = sizes.settings_behind(arrays, configs, self.options)
        advice = f"Lower {' or '.join(named or ['num_envs', 'rollout_steps', 'hidden'])}"
        if self.scheduler:
            advice += ", train fewer members"
        return advice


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
    found = program.memory_analysis()
    held = found.argument_size_in_bytes + found.output_size_in_bytes - found.alias_size_in_bytes
    return held + found.temp_size_in_bytes
