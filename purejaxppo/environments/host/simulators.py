"""The interface that an adapter gives its simulators, which are ordinary Python environments.

To *open* simulators is to build them. A *fault* is a message that says why training would go wrong.
The *trial* is an episode of random actions, played before training.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from purejaxppo.config import PyTree, UsageError
from purejaxppo.environments.adapter import Adapter


class HostStep(NamedTuple):
    """The results of one step. Each array has a row for each simulator.

    With several agents, `obs` is a dict by agent, and `reward`, `terminated` and `truncated` have
    the shape [simulators, agents].
    """

    obs: PyTree  # the true final one where an episode ends
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    idle: np.ndarray  # the simulator ignored the action, and `obs` may begin an episode
    info: np.ndarray  # a column for each of `info_names`

    @property
    def ended(self) -> np.ndarray:
        """For each simulator, whether its episode has ended for all agents."""
        has_left = self.terminated | self.truncated
        return has_left if has_left.ndim == 1 else has_left.all(1)


class Simulators(Protocol):
    """Some copies of an environment. All values are NumPy's, with a row for each copy."""

    size: int
    can_wait: bool  # some copies can step while the others don't

    def reset(self, seeds: Sequence[int]) -> PyTree:
        """Begin an episode in each copy, with a seed for each."""

    def step(self, actions: PyTree, playing: np.ndarray | None) -> HostStep:
        """Step all copies, or if they `can_wait`, only those that are `playing`.

        A copy whose episode has ended must get a `restart` before it steps again.
        """

    def restart(self, rows: np.ndarray) -> PyTree:
        """The observations of all copies, with new episodes in the marked rows."""

    def render(self) -> np.ndarray:
        """A picture of the first copy."""

    def close(self) -> None: ...


def innermost(env: Any) -> Any:
    """The environment within Gymnasium's wrappers, or within our adapter for PettingZoo."""
    return getattr(env, "own", env.unwrapped)


class HostAdapter(Adapter):
    """The base of adapters whose simulators run on the host. `open` builds the simulators."""

    size: int | None = None  # how many copies `open` gives, if that can't be chosen
    is_users_instance = False  # the user has built the simulators, so `open` can't make more
    restarts_one = True  # a copy can begin anew at any time, while the others go on
    agent_axis: tuple[int, ...] = ()  # (agents,) with several agents
    info_names: Sequence[str] = ()  # of the columns of `HostStep.info`
    numbers: Any  # the `InfoColumns` that finds those names
    has_time_limit = False  # as far as can be told from outside
    frames_a_second: float | None = None
    is_strict = True  # a fault that shows only during training is an error

    def open(self, count: int) -> Simulators:
        """Build at least `count` copies."""
        raise NotImplementedError

    def play_trial(self, simulators: Simulators, actions: Callable[[PyTree, int], PyTree]) -> None:
        """Play a trial episode, to find the numbers in `info`. It closes `simulators`."""
        try:
            self.numbers.play_trial(simulators, actions)
        except Exception as error:
            if self.faults:  # a known fault is the likely cause, and has a clearer message
                raise UsageError(self.faults[0]) from error
            raise
        self.info_names = self.numbers.names

    def examples(self) -> Iterator[Any]:
        """Two of the library's own objects, which have played a few steps with different seeds.

        What is equal in both is the task's data, which goes into its fingerprint. The first is
        closed when the second is asked for, so read it before that.
        """
        raise NotImplementedError

    def shares_simulators(self, other: "HostAdapter") -> bool:
        """Whether opening the other's simulators would disturb those that this one has open."""
        if self.made or other.made:  # an id builds new ones
            return False
        # Even a function may give the same object each time.
        ours = next(self.examples()).unwrapped
        theirs = next(other.examples()).unwrapped
        return innermost(ours) is innermost(theirs)

    def report_fault(self, fault: str) -> None:
        """Add a fault to `faults` during the trial. After it, raise the fault if `is_strict`."""
        if self.numbers.is_in_trial:
            self.faults = [*self.faults, fault]
        elif self.is_strict:
            raise UsageError(fault)

    def with_global_state(self) -> "HostAdapter":
        """The same environment, with its global state in the observation for a central critic."""
        return self

    def for_video(self) -> "HostAdapter":
        """The same environment, in copies that draw themselves."""
        raise NotImplementedError

    def too_few_message(self, needed: int) -> str:
        """The error message for when there are fewer simulators than are `needed`."""
        return (
            f"The vector environment has {self.size} simulators, but {needed} are needed: "
            f"num_envs for each member that trains at once. Set num_envs = {self.size} or less."
        )
