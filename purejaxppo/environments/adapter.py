"""The base class of the adapters, which present another library's environment as an `Env`.

The fingerprint of a user's wrapper includes the adapter that it holds. So the names of an
adapter's class and of its instance attributes are part of what a run stores.

A fingerprint is a set of hashes of code and data, by which a run tells if its task has changed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from gymnasium import spaces

from purejaxppo.config import PyTree
from purejaxppo.environments import timing
from purejaxppo.fingerprints import Fingerprint


@dataclass(frozen=True)
class Made:
    """The id and the options from which `make` built a library's environment."""

    env_id: str
    options: Mapping[str, Any]
    # The fingerprint just after it was built, which shows whether the user has changed it since.
    fingerprint: Fingerprint | None = field(compare=False)


def ids_by_name(agent_ids: Iterable[Any]) -> dict[str, Any]:
    """A library's ids of its agents, by the names that we give them. The id 0 is `agent_0`."""
    ids = {}
    for agent_id in agent_ids:
        name = agent_id if isinstance(agent_id, str) else f"agent_{agent_id}"
        ids[name] = agent_id
    return ids


class Adapter:
    """The base of every adapter. Its defaults are those that a user's own `Env` gets."""

    unwrapped: Any  # the library's own object
    observation_space: Any
    action_space: Any
    default_params: PyTree = None
    max_steps: int | None = None
    made: Made | None = None
    # Each is a message that says why training would go wrong. A strict trainer raises it.
    faults: Sequence[str] = ()

    def max_steps_for(self, params: PyTree) -> int | jax.Array | None:
        """The time limit, which may be traced where it is one of the parameters."""
        return self.max_steps

    def action_space_for(self, params: PyTree) -> spaces.Space:
        """The action space, for a library in which it depends on the parameters."""
        return self.action_space

    def seconds_per_step(self, params: PyTree) -> float | None:
        """The simulated time of one step, or None where it isn't known."""
        return timing.library_seconds(self.unwrapped, params)

    def randomizer(self, function: Callable[..., Any]) -> Callable[[jax.Array, PyTree], PyTree]:
        """Convert the user's `randomize` function to the form `f(key, params) -> params`.

        An adapter overrides this if its library has another form. The drawn parameters go only to
        `reset` and `step`, so they may have more entries than `params` has.
        """
        return function
