"""`action_delay`: an action reaches the environment some of its steps after it was chosen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from purejaxppo.config import PyTree
from purejaxppo.config.parsers import possible_delays
from purejaxppo.environments import spaces


class Pending(NamedTuple):
    delay: jax.Array  # of each copy's episode
    actions: PyTree  # [copies, the longest delay, ...], with the newest first


class Delay:
    def __init__(self, setting: Any, action_spaces: PyTree) -> None:
        self._delays, self._spaces = np.array(possible_delays(setting), np.int32), action_spaces

    def begin(self, key: jax.Array, count: int) -> Pending:
        delay = jax.random.choice(key, self._delays, (count,))
        return Pending(delay, neutral_action(self._spaces, (count, int(self._delays.max()))))

    def send(self, pending: Pending, actions: PyTree, steps: int) -> tuple[Pending, PyTree]:
        """Hold `actions` for so many steps. Also gives those that arrive, [steps, copies, ...]."""

        def lined_up(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.concatenate([new[:, None].repeat(steps, 1).astype(old.dtype), old], 1)

        # For one copy, so that the compiler sees that no copy reads another's actions.
        def due(line: PyTree, delay: jax.Array) -> PyTree:
            places = jnp.arange(steps)[::-1] + delay
            return jax.tree.map(lambda x: x[places], line)

        line = jax.tree.map(lined_up, actions, pending.actions)
        arriving = jax.vmap(due, out_axes=1)(line, pending.delay)
        return pending._replace(actions=jax.tree.map(lambda x: x[:, :-steps], line)), arriving


def neutral_action(tree: PyTree, leading: tuple[int, ...]) -> PyTree:
    """The middle of each Box, and the first of any other choices."""

    def neutral(part: Any) -> jax.Array:
        is_box = isinstance(part, Box)
        value = np.mean(spaces.finite_range(part), 0) if is_box else spaces.bounds(part)[0]
        value = value if spaces.is_real(part) else np.round(value)
        return jnp.broadcast_to(np.asarray(value, spaces.dtype_of(part)), leading + part.shape)

    return jax.tree.map(neutral, tree)
