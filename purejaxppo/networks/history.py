"""`history`: a network reads the last few observations, side by side and with the newest last.

With `action_delay` it also reads the action before each, since those on their way are part of the
state. The mask and the critic's part are always the present ones alone.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

from purejaxppo.config import NetworkConfig, PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.environments.wrappers.delay import neutral_action
from purejaxppo.networks.scaling import has_channels_first, is_image

ACTIONS_KEY = "past_actions"

Past = tuple[PyTree, PyTree]  # the stacked observations, and the stacked actions or None


class _FlagGrid(spaces.Flags, spaces.Grid):
    """Its channels may now outnumber its rows."""


class History:
    """For one agent. Values may have any leading axes."""

    def __init__(self, config: NetworkConfig, obs_space: PyTree, action_space: PyTree) -> None:
        self._length, self._obs_space = config.history, obs_space
        self._parts = spaces.sensed(obs_space), action_space if config.action_delay else None
        if config.action_delay and isinstance(obs_space, dict) and ACTIONS_KEY in obs_space:
            raise UsageError(f"history adds a part {ACTIONS_KEY!r}. Rename the observation's own.")
        self.space = self.shown(jax.tree.map(self._stacked_space, self._parts), obs_space)

    def begin(self, obs: PyTree) -> Past:
        """As if an episode's first observation had always been there."""
        part, x = jax.tree.leaves(self._obs_space)[0], jax.tree.leaves(obs)[0]
        action = neutral_action(self._parts[1], x.shape[: x.ndim - len(part.shape)])

        def repeated(part: Any, x: jax.Array) -> jax.Array:
            return jnp.concatenate([_as_frame(part, x)] * self._length, _axis(part))

        return jax.tree.map(repeated, self._parts, (spaces.sensed(obs), action))

    def push(self, past: Past, action: PyTree, obs: PyTree) -> Past:
        """After a step, in which `action` was chosen and `obs` came."""

        def pushed(part: Any, stack: jax.Array, x: jax.Array) -> jax.Array:
            frame, axis = _as_frame(part, x).astype(stack.dtype), _axis(part)
            older = jax.lax.slice_in_dim(stack, frame.shape[axis], None, axis=axis)
            return jnp.concatenate([older, frame], axis)

        newest = spaces.sensed(obs), None if self._parts[1] is None else action
        return jax.tree.map(pushed, self._parts, past, newest)

    def shown(self, past: Past, obs: PyTree) -> PyTree:
        """What the network reads, when `obs` is the newest of `past`."""
        seen, actions = past
        if isinstance(obs, dict):
            seen = obs | seen
        elif actions is not None:
            seen = {spaces.BARE_KEY: seen}
        return seen if actions is None else seen | {ACTIONS_KEY: actions}

    def newest(self, shown: PyTree) -> PyTree:
        """The `obs` that `shown` was given."""

        def newest_frame(part: Any, stack: jax.Array) -> jax.Array:
            frame = jnp.split(stack, self._length, _axis(part))[-1]
            return frame[..., 0] if _gains_an_axis(part) else frame

        parts = self._parts[0]
        if not isinstance(parts, dict):
            stacks = shown if self._parts[1] is None else shown[spaces.BARE_KEY]
            return jax.tree.map(newest_frame, parts, stacks)
        own = {name: shown[name] for name in self._obs_space}
        return own | jax.tree.map(newest_frame, parts, spaces.sensed(own))

    def _stacked_space(self, part: Any) -> Any:
        low, high = (
            np.concatenate([_as_frame(part, bound)] * self._length, _axis(part))
            for bound in spaces.bounds(part)
        )
        if isinstance(part, MultiBinary):
            return MultiBinary(low.shape)
        if not isinstance(part, Box):
            return MultiDiscrete(high - low + 1, start=low)
        kind: Any = type(part)
        if is_image(part) and low.ndim == 3 and _axis(part) == -1:
            kind = _FlagGrid if isinstance(part, spaces.Flags) else spaces.Grid
        return kind(low, high, dtype=low.dtype.type)


def history_of(config: NetworkConfig, obs_space: PyTree, action_space: PyTree) -> History | None:
    return History(config, obs_space, action_space) if config.history > 1 else None


def _axis(part: Any) -> int:
    """Images are stacked as further channels."""
    is_declared = isinstance(part, spaces.Grid)
    return -3 if is_image(part) and not is_declared and has_channels_first(part.shape) else -1


def _gains_an_axis(part: Any) -> bool:
    return not part.shape or (is_image(part) and len(part.shape) == 2)


def _as_frame(part: Any, x: Any) -> Any:
    return x[..., None] if _gains_an_axis(part) else x
