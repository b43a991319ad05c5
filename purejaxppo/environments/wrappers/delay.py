"""`action_delay`: an action reaches the environment some of its steps after it was chosen.

Each *copy* of the environment keeps its chosen actions in a queue, with the newest at index 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import PyTree
from purejaxppo.config.parsers import possible_delays
from purejaxppo.environments import spaces


class Pending(NamedTuple):
    """The actions that have been chosen, and may not have reached the environment yet."""

    delay: jax.Array  # [copies]: the delay of each copy's episode, in steps
    actions: PyTree  # [copies, the longest delay, ...], with the newest first


class Delay:
    """A queue of actions for each copy. `setting` is the value of `action_delay`."""

    def __init__(self, setting: Any, action_spaces: PyTree) -> None:
        self._delays = np.array(possible_delays(setting), np.int32)
        self._spaces = action_spaces

    def begin(self, key: jax.Array, count: int) -> Pending:
        """Draw a delay for each of `count` episodes, and fill their queues with neutral actions."""
        delay = jax.random.choice(key, self._delays, (count,))
        longest = int(self._delays.max())
        return Pending(delay, neutral_action(self._spaces, (count, longest)))

    def send(self, pending: Pending, actions: PyTree, steps: int) -> tuple[Pending, PyTree]:
        """Put `actions` in the queue, and take out those that are due.

        Args:
            pending: The queues so far.
            actions: The policy's new actions, [copies, ...].
            steps: For how many of the environment's steps the policy holds them.

        Returns:
            The new queues, and the actions that arrive in those steps, [steps, copies, ...].
        """

        def enqueue(new: jax.Array, old: jax.Array) -> jax.Array:
            """Put `steps` repeats of each copy's `new` action at the front of its `old` queue."""
            held = new[:, None].repeat(steps, axis=1).astype(old.dtype)
            return jnp.concatenate([held, old], axis=1)

        # This is written for one copy, so that the compiler sees that none reads another's actions.
        def due(queue: PyTree, delay: jax.Array) -> PyTree:
            """The `steps` actions in one queue whose delay is over, oldest first."""
            oldest_first = jnp.arange(steps)[::-1] + delay
            return jax.tree.map(lambda x: x[oldest_first], queue)

        queues = jax.tree.map(enqueue, actions, pending.actions)
        arriving = jax.vmap(due, out_axes=1)(queues, pending.delay)
        remaining = jax.tree.map(lambda x: x[:, :-steps], queues)
        return pending._replace(actions=remaining), arriving


def neutral_action(tree: PyTree, leading: tuple[int, ...]) -> PyTree:
    """The middle of each Box, and the first choice of any other part, as [*leading, ...]."""

    def neutral(part: Any) -> jax.Array:
        if isinstance(part, Box):
            value = np.mean(spaces.finite_range(part), axis=0)
        else:
            value, _ = spaces.bounds(part)
        if not spaces.is_real(part):
            value = np.round(value)
        return jnp.broadcast_to(np.asarray(value, spaces.dtype_of(part)), leading + part.shape)

    return jax.tree.map(neutral, tree)
