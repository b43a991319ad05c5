"""Whether a batch can fit in memory, judged from shapes alone, and what to say if it can't.

A batch is the members that train at once. Its arrays have a leading axis of slots: one for each
member, and spare ones so that all devices get equally many.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax

from purejaxppo.config import Options, UsageError
from purejaxppo.core.state import TrainState
from purejaxppo.environments.spaces import named_parts
from purejaxppo.runner import machine, sizes, transfer
from purejaxppo.runner.placement import Placement
from purejaxppo.runner.sizes import count_bytes, in_gigabytes


class MemoryNeeds:
    """Lower bounds on the memory that one batch needs, on its devices and on the host.

    Args:
        placement: How the batch is spread over devices.
        abstract_state: The shapes of its state, each [slots, ...].
        options: The run's options, of which `max_memory_gb` sets the limit.
        available: All devices that could be used.
        trains: False if the batch is only evaluated, which needs only a part of the state.
        scheduler_setting: The option, if any, that makes all members train in one batch.
    """

    def __init__(
        self,
        placement: Placement,
        abstract_state: TrainState,
        options: Options,
        available: Sequence[jax.Device],
        *,
        trains: bool,
        scheduler_setting: str | None,
    ) -> None:
        self._placement = placement
        self._trainer = placement.trainer
        self._state = abstract_state
        self._options = options
        self._available = available
        self._trains = trains
        self._scheduler_setting = scheduler_setting
        state_in_use = abstract_state if trains else transfer.for_playing(abstract_state)
        self._state_arrays = jax.tree.leaves(state_in_use)
        self._program_arrays: list[Any] = []

    def add_program(self, jaxpr: Any) -> None:
        """Take into account the arrays that this traced program stores while it runs."""
        self._program_arrays.extend(sizes.stored_arrays(jaxpr))

    def device_limit(self) -> float:
        """The bytes that each of the batch's devices may hold."""
        return machine.memory_limit(self._placement.devices, self._options.max_memory_gb)

    def host_limit(self) -> float:
        """The bytes that the host may use for copies of the state."""
        return machine.host_limit(self._available, self._options.max_memory_gb)

    def host_bytes_per_member(self) -> float:
        """What the host needs to save a checkpoint. JAX keeps a second copy of what is fetched."""
        return 2 * count_bytes(self._arrays_copied_to_host()) / self._placement.slots

    def device_bytes_while_saving(self) -> float:
        """What each device needs to save a checkpoint. On a CPU, that includes the host's copy."""
        total = count_bytes(self._state_arrays)
        if self._available[0].platform == "cpu":
            total += count_bytes(self._arrays_copied_to_host())
        return total / len(self._placement.devices)

    def refuse_too_many_episodes(self) -> None:
        """Refuse a `reset_pool` or an `eval_episodes` whose environment states alone don't fit."""
        config = self._trainer.config
        bytes_per_episode = self._bytes_per_member(self._state.episodes) / config.num_envs
        limit = machine.memory_limit(self._available, self._options.max_memory_gb)
        limit *= machine.count_sharing_memory(self._available)
        counts = {"reset_pool": config.reset_pool, "eval_episodes": self._options.eval_episodes}
        for name, count in counts.items():
            if count and count > config.num_envs and count * bytes_per_episode > limit:
                raise UsageError(
                    f"{name} = {count:,} needs at least {in_gigabytes(count * bytes_per_episode)} "
                    f"for one member, but the limit is {in_gigabytes(limit)}. Lower {name}, or set "
                    "max_memory_gb."
                )

    def refuse_the_impossible(self) -> None:
        """Raise a `UsageError` if even the smallest batch, spread over all devices, can't fit."""
        self._check_devices()
        self._check_host()

    def _check_devices(self) -> None:
        """Raise a `UsageError` unless the devices can hold the smallest batch.

        Its state and one rollout's observations must fit, and so must a program's largest array.
        """
        member_bytes = self._bytes_per_member(self._state_arrays)
        is_learning = any(not team.config.frozen for team in self._trainer.teams.values())
        if self._trains and is_learning:
            obs_bytes = self._bytes_per_member(self._state.episodes.obs)
            member_bytes += obs_bytes * self._trainer.config.rollout_steps
        smallest_batch = self._placement.members if self._scheduler_setting else 1

        # The programs' arrays are those of one device, which may hold several members.
        largest_array = max((count_bytes([array]) for array in self._program_arrays), default=0)
        members_per_device = self._placement.slots / self._placement.mesh.shape["members"]

        limit = machine.memory_limit(self._available, self._options.max_memory_gb)
        for total_bytes in (member_bytes * smallest_batch, largest_array / members_per_device):
            bytes_per_device = total_bytes / len(self._available)
            if bytes_per_device > limit:
                raise self.too_large_error(bytes_per_device, self._available)

    def _check_host(self) -> None:
        """Raise a `UsageError` unless the host has the memory to save the smallest batch."""
        needed = self.host_bytes_per_member()
        if self._scheduler_setting:
            needed *= self._placement.slots
        limit = self.host_limit()
        if needed > limit:
            advice = self._advice(self._arrays_copied_to_host())
            raise UsageError(
                f"{self._who_needs()} {in_gigabytes(needed)} of the host's memory to save a "
                f"checkpoint, but the limit there is {in_gigabytes(limit)}. "
                f"{advice}, or use a machine with more memory."
            )

    def too_large_error(self, needed: float | None, used: Sequence[jax.Device]) -> UsageError:
        """The error for a batch that doesn't fit, and can't be made smaller.

        Args:
            needed: The bytes on each device, or None if the compiler refused without a figure.
            used: The devices that those bytes are spread over.
        """
        max_memory_gb = self._options.max_memory_gb
        # CPU devices share one memory, so the message gives figures for all of them together.
        sharing = machine.count_sharing_memory(used)
        limit = machine.memory_limit(used, max_memory_gb) * sharing
        if needed is None:
            amount = "more memory than the compiler can find"
        else:
            stated_limit = max_memory_gb * 1e9 if max_memory_gb else limit
            amount = f"at least {in_gigabytes(needed * sharing)}, "
            amount += f"but the limit is {in_gigabytes(stated_limit)}"
            if max_memory_gb and not math.isclose(max_memory_gb, limit / 1e9):
                amount += f", of which the process itself leaves {in_gigabytes(limit)}"

        algorithm_states = [learner.algorithm for learner in self._state.learners.values()]
        algorithm_bytes = self._bytes_per_member(algorithm_states)
        is_most_of_state = algorithm_bytes > 0.9 * self._bytes_per_member(self._state_arrays)
        if self._trains and is_most_of_state and algorithm_bytes > limit / 10:
            amount += f". A member's algorithm keeps {in_gigabytes(algorithm_bytes)}, "
            amount += "as in a replay buffer"
        advice = self._advice(self._state_arrays + self._program_arrays)
        return UsageError(f"{self._who_needs()} {amount}. {advice}, or set max_memory_gb.")

    def _bytes_per_member(self, tree: Any) -> float:
        return count_bytes(jax.tree.leaves(tree)) / self._placement.slots

    def _arrays_copied_to_host(self) -> list[Any]:
        """The arrays that a checkpoint copies whole. With one process, large ones go in pieces."""
        if not self._trains or jax.process_count() > 1:
            return self._state_arrays
        large_names = transfer.large_parts(self._state)
        parts = named_parts(self._state)
        return [array for name, array in parts.items() if name not in large_names]

    def _who_needs(self) -> str:
        """The start of an error's sentence, such as "One member needs"."""
        if not self._scheduler_setting:
            return "One member needs"
        members = self._placement.members
        return f"With {self._scheduler_setting}, all {members:,} members train at once, and need"

    def _advice(self, arrays: Sequence[Any]) -> str:
        """The start of a sentence that names the settings which make these `arrays` large."""
        configs = [team.config for team in self._trainer.teams.values()]
        settings = sizes.settings_behind(arrays, configs, self._options)
        if not settings:
            settings = ["num_envs", "rollout_steps", "hidden"]
        advice = f"Lower {' or '.join(settings)}"
        if self._scheduler_setting:
            advice += ", train fewer members"
        return advice
