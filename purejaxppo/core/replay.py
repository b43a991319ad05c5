"""A replay buffer on the device, for off-policy algorithms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.config import PyTree, UsageError
from purejaxppo.core.learner import Learner
from purejaxppo.core.rollout import Rollout
from purejaxppo.environments import spaces


class Transition(NamedTuple):
    """Fields of a `Rollout`. Observations and rewards are raw, since their normalisers move."""

    obs: PyTree
    action: PyTree
    reward: jax.Array
    next_obs: PyTree  # the true final one at a time limit, from which a target bootstraps
    terminated: jax.Array
    valid: jax.Array  # give a transition no weight unless this is true


class ReplayBuffer:
    """The last `capacity` transitions. Keep its state, which is a pytree, in `state.algorithm`."""

    def __init__(self, learner: Learner, capacity: int, batch_size: int) -> None:
        import flashbax

        rollout = learner.config.batch_steps * len(learner.agents)
        if capacity < (least := max(rollout, batch_size)):
            raise UsageError(
                f"A replay buffer of {capacity:,} transitions can't hold one rollout and one "
                f"batch. Make it at least {least:,}."
            )
        self._learner, self._capacity = learner, capacity
        self._items = flashbax.make_item_buffer(capacity, 1, batch_size, True, True)

    def init(self) -> PyTree:
        obs, no = self._learner.blank_obs(), jnp.array(False)
        action = spaces.zeros(self._learner.actions.tree)
        one = Transition(obs, action, jnp.zeros((), jnp.float32), obs, no, no)
        # flashbax leaves its arrays unset, and a checkpoint would store whatever they held.
        return jax.tree.map(jnp.zeros_like, self._items.init(one))

    def add(self, state: PyTree, rollout: Rollout) -> PyTree:
        new = Transition(*(getattr(rollout, name) for name in Transition._fields))
        new = new._replace(action=self._learner.actions.clip(new.action))
        return self._items.add(
            state, jax.tree.map(lambda x, like: x.astype(like.dtype), new, state.experience)
        )

    def sample(self, state: PyTree, key: jax.Array) -> Transition:
        """A batch, drawn uniformly and with replacement. Each leaf is [batch_size, ...]."""
        return self._items.sample(state, key).experience

    def has_seen(self, state: PyTree, transitions: int) -> jax.Array:
        """Whether it holds so many, or is full."""
        return state.is_full | (state.current_index >= transitions)
