"""What the trainer asks of an environment."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax

from purejaxppo.config import PyTree


class TimeStep(NamedTuple):
    """What one step gives. With several agents, each field is a dict by agent.

    `reward`, `terminated` and `truncated` may also be one value that holds for all agents.

    Attributes:
        obs: The observation after the step, also where the episode ends with it.
        reward: A scalar.
        terminated: The task is over, so no more reward can come.
        truncated: The episode stops here though the task could go on, so its value is bootstrapped.
            The trainer sets it at `max_steps` by itself.
        info: Numbers of the environment's own, by name, such as `{"success": x}`. Scalars are
            logged, and extensions see arrays too. A value may be a dict by agent.
    """

    obs: PyTree
    reward: PyTree
    terminated: PyTree
    truncated: PyTree = False
    info: Mapping[str, PyTree] = {}


class Env(Protocol):
    """One unbatched environment that never resets itself. It needs no base class.

    A multi-agent environment also has `agents`, and its spaces are dicts by agent.

    It may declare `seconds_per_step`, the simulated time of one step, as a number or as a method
    of `params`. An exported policy then records how often to call it.

    Attributes:
        observation_space: A space from `gymnasium.spaces`.
        action_space: Likewise.
        max_steps: The time limit, or None.
        default_params: Any pytree of numbers, or None. It is traced, so it can be swept.
    """

    observation_space: Any
    action_space: Any
    max_steps: int | None
    default_params: PyTree

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """Start an episode.

        Args:
            key: For all of its randomness.
            params: `default_params`, or the values that a sweep gives this member.

        Returns:
            The state, which is any pytree of arrays, and the first observation.
        """

    def step(
        self, key: jax.Array, state: PyTree, action: PyTree, params: PyTree
    ) -> tuple[PyTree, TimeStep]:
        """Apply an action.

        Args:
            key: For all of its randomness.
            state: From `reset` or the last `step`.
            action: A value of `action_space`.
            params: As for `reset`.

        Returns:
            The new state, and a `TimeStep` with the next observation and the reward.
        """
