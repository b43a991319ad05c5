"""What an adapter may tell the trainer about its library's environment, beyond `Env`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from gymnasium import spaces

from purejaxppo.config import PyTree
from purejaxppo.environments import timing
from purejaxppo.fingerprints import Fingerprint


@dataclass(frozen=True)
class Made:
    """How `make` has built one of a library's environments."""

    env_id: str
    options: Mapping[str, Any]
    # As it was then, where the user can change it afterwards.
    fingerprint: Fingerprint | None = field(compare=False)


class Adapter:
    """The base of every adapter. Its defaults are those that a user's own `Env` gets."""

    unwrapped: Any  # the library's own object
    observation_space: Any
    action_space: Any
    default_params: PyTree = None
    max_steps: int | None = None
    made: Made | None = None
    # Why training on it would go wrong. A strict trainer refuses them.
    faults: Sequence[str] = ()

    def max_steps_for(self, params: PyTree) -> int | jax.Array | None:
        """The time limit, which may be traced where it is one of the parameters."""
        return self.max_steps

    def action_space_for(self, params: PyTree) -> spaces.Space:
        return self.action_space

    def seconds_per_step(self, params: PyTree) -> float | None:
        """The simulated time of one step, or None where it isn't known."""
        return timing.library_seconds(self.unwrapped, params)

    def randomizer(self, function: Callable[..., Any]) -> Callable[[jax.Array, PyTree], PyTree]:
        """`Config.randomize` as `f(key, params) -> params`, if the library has another form.

        What it returns goes to `reset` and `step` alone, so it may hold more than `params` does.
        """
        return function
