"""What an adapter gives the pool: simulators that step together, and a way to open them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments.adapter import Adapter


class Stepped(NamedTuple):
    """Each array has a row for each simulator.

    With several agents, `obs` is a dict by agent, and the next three have a column for each.
    """

    obs: PyTree  # the true final one where an episode ends
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    idle: np.ndarray  # the simulator ignored the action, and `obs` may begin an episode
    info: np.ndarray  # a column for each of `info_names`

    @property
    def ended(self) -> np.ndarray:
        """Where no agent is left."""
        has_left = self.terminated | self.truncated
        return has_left if has_left.ndim == 1 else has_left.all(1)


class Simulators(Protocol):
    """Some copies of an environment. All values are NumPy's, with a row for each copy."""

    size: int
    can_wait: bool  # copies that have ended can sit out while the others step

    def reset(self, seeds: Sequence[int]) -> PyTree:
        """Begin an episode in each copy, with a seed for each."""

    def step(self, actions: PyTree, playing: np.ndarray | None) -> Stepped:
        """If they `can_wait`, only those `playing` step. Where one ends, `restart` comes next."""

    def restart(self, rows: np.ndarray) -> PyTree:
        """The observations of all copies, with new episodes in the marked rows."""

    def render(self) -> np.ndarray:
        """A picture of the first copy."""

    def close(self) -> None: ...


class HostAdapter(Adapter):
    """The base of adapters whose simulators run on the host."""

    size: int | None = None  # of what `open` gives, where that can't be chosen
    is_sole = False  # `open` always gives the same simulators, which are the user's own
    restarts_one = True  # a copy can begin anew at any time, while the others go on
    agent_axis: tuple[int, ...] = ()  # with several agents, their number
    info_names: Sequence[str] = ()
    numbers: Any  # the `OwnNumbers` that holds them
    has_time_limit = False  # as far as can be told from outside
    frames_a_second: float | None = None
    is_strict = True  # a fault that shows only during training is an error

    def open(self, count: int) -> Simulators:
        """At least `count` copies."""
        raise NotImplementedError

    def try_out(self, simulators: Simulators, actions: Callable[[PyTree, int], PyTree]) -> None:
        """Find the numbers in `info`. A fault that is known already may well be why that fails."""
        try:
            self.numbers.try_out(simulators, actions)
        except Exception as error:
            if self.faults:
                raise UsageError(self.faults[0]) from error
            raise
        self.info_names = self.numbers.names

    def examples(self) -> Iterator[Any]:
        """Two of the library's own objects, which have played with different seeds.

        What both hold is data, and the rest is state. Look at each before asking for the next.
        """
        raise NotImplementedError

    def shares_simulators(self, other: "HostAdapter") -> bool:
        """Whether opening the other's simulators would disturb those that this one has open."""
        if self.made or other.made:  # an id builds new ones
            return False
        # Even a function may give the same object each time.
        ours, theirs = (next(each.examples()).unwrapped for each in (self, other))
        return getattr(ours, "own", ours) is getattr(theirs, "own", theirs)

    def report_fault(self, fault: str) -> None:
        """For one that a step has shown."""
        if self.numbers.is_trying:
            self.faults = [*self.faults, fault]
        elif self.is_strict:
            raise UsageError(fault)

    def with_global_state(self) -> "HostAdapter":
        """For a central critic: the same environment, showing it any state that it has."""
        return self

    def for_video(self) -> "HostAdapter":
        """The same environment, in copies that draw themselves."""
        raise NotImplementedError

    def too_few(self, needed: int) -> str:
        """The message for when `size` falls short."""
        return (
            f"The vector environment has {self.size} simulators, but {needed} are needed: "
            f"num_envs for each member that trains at once. Set num_envs = {self.size} or less."
        )
