"""Frame stacking: with the setting `history`, a network reads the last few observations.

They are joined along one axis, with the newest last. With `action_delay` the network also reads the
action before each, since actions that haven't taken effect yet are part of the state. The
`action_mask` and the part `critic` aren't stacked.

A *frame* is one step's observation or action, and a *stack* is the last few frames, joined.
`spaces.sensed(obs)` gives the parts of an observation that are stacked.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

from purejaxppo.config import NetworkConfig, PyTree, UsageError
from purejaxppo.environments import spaces
from purejaxppo.environments.wrappers.delay import neutral_action
from purejaxppo.networks.inputs import leading_shape
from purejaxppo.networks.scaling import has_channels_first, is_image

ACTIONS_KEY = "past_actions"

Past = tuple[PyTree, PyTree]  # the stacked observations, and the stacked actions or None


class _FlagGrid(spaces.Flags, spaces.Grid):
    """Stacked images of flags. As a `Grid`, it stays an image with more channels than rows."""


class History:
    """Keeps one agent's stacks of observations and actions. Values may have any leading axes.

    Attributes:
        space: The space of what the network reads, which `shown` gives.
    """

    def __init__(self, config: NetworkConfig, obs_space: PyTree, action_space: PyTree) -> None:
        if config.action_delay and isinstance(obs_space, dict) and ACTIONS_KEY in obs_space:
            raise UsageError(f"history adds a part {ACTIONS_KEY!r}. Rename the observation's own.")
        self._length = config.history
        self._obs_space = obs_space
        # The spaces of one frame, in the structure of a `Past`.
        self._obs_parts = spaces.sensed(obs_space)
        self._action_parts = action_space if config.action_delay else None
        self._parts = (self._obs_parts, self._action_parts)
        self.space = self.shown(jax.tree.map(self._stacked_space, self._parts), obs_space)

    def begin(self, obs: PyTree) -> Past:
        """The stacks at an episode's start, filled with its first `obs` and a neutral action."""
        action = neutral_action(self._action_parts, leading_shape(self._obs_space, obs))

        def repeated(part: Any, x: jax.Array) -> jax.Array:
            return jnp.concatenate([_as_frame(part, x)] * self._length, _stack_axis(part))

        return jax.tree.map(repeated, self._parts, (spaces.sensed(obs), action))

    def push(self, past: Past, action: PyTree, obs: PyTree) -> Past:
        """Drop the oldest frame, and add a step in which `action` led to `obs`."""

        def pushed(part: Any, stack: jax.Array, x: jax.Array) -> jax.Array:
            frame = _as_frame(part, x).astype(stack.dtype)
            axis = _stack_axis(part)
            kept = jax.lax.slice_in_dim(stack, frame.shape[axis], None, axis=axis)
            return jnp.concatenate([kept, frame], axis)

        if self._action_parts is None:
            action = None
        return jax.tree.map(pushed, self._parts, past, (spaces.sensed(obs), action))

    def shown(self, past: Past, obs: PyTree) -> PyTree:
        """What the network reads: the stacks of `past`, and the unstacked parts of `obs`."""
        stacks, actions = past
        if isinstance(obs, dict):
            stacks = obs | stacks
        if actions is None:
            return stacks
        if not isinstance(obs, dict):
            stacks = {spaces.BARE_KEY: stacks}
        return stacks | {ACTIONS_KEY: actions}

    def newest(self, shown: PyTree) -> PyTree:
        """Undo `shown`: take the present observation out of the stacks."""

        def newest_frame(part: Any, stack: jax.Array) -> jax.Array:
            frame = jnp.split(stack, self._length, _stack_axis(part))[-1]
            return frame[..., 0] if _gains_an_axis(part) else frame

        if not isinstance(self._obs_parts, dict):
            stacks = shown if self._action_parts is None else shown[spaces.BARE_KEY]
            return jax.tree.map(newest_frame, self._obs_parts, stacks)
        without_actions = {name: shown[name] for name in self._obs_space}
        frames = jax.tree.map(newest_frame, self._obs_parts, spaces.sensed(without_actions))
        return without_actions | frames

    def _stacked_space(self, part: Any) -> Any:
        """The space of a stack of frames, given the space `part` of one frame."""
        axis = _stack_axis(part)
        low, high = spaces.bounds(part)
        low = np.concatenate([_as_frame(part, low)] * self._length, axis)
        high = np.concatenate([_as_frame(part, high)] * self._length, axis)
        if isinstance(part, MultiBinary):
            return MultiBinary(low.shape)
        if not isinstance(part, Box):
            return MultiDiscrete(high - low + 1, start=low)
        kind: Any = type(part)
        if is_image(part) and low.ndim == 3 and axis == -1:
            # A `Grid` declares that its channels come last, which its shape may no longer show.
            kind = _FlagGrid if isinstance(part, spaces.Flags) else spaces.Grid
        return kind(low, high, dtype=low.dtype.type)


def history_of(config: NetworkConfig, obs_space: PyTree, action_space: PyTree) -> History | None:
    """The `History` that the settings ask for, or None if nothing is stacked."""
    return History(config, obs_space, action_space) if config.history > 1 else None


def _stack_axis(part: Any) -> int:
    """The axis along which frames are joined: an image's channels, or else the last."""
    if is_image(part) and not isinstance(part, spaces.Grid) and has_channels_first(part.shape):
        return -3
    return -1


def _gains_an_axis(part: Any) -> bool:
    """Whether a part needs a new axis to be stacked along, as a number or a grey image does."""
    return not part.shape or (is_image(part) and len(part.shape) == 2)


def _as_frame(part: Any, x: Any) -> Any:
    return x[..., None] if _gains_an_axis(part) else x
