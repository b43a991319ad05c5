"""A replay buffer on the device, for off-policy algorithms."""

import jax
import jax.numpy as jnp

from purejaxppo.config import Number, PyTree, UsageError
from purejaxppo.core.learner import Learner
from purejaxppo.core.rollout import Rollout
from purejaxppo.core.simulator import Transition
from purejaxppo.environments import spaces


class ReplayBuffer:
    """The last `capacity` transitions. Keep its state, which is a pytree, in `state.algorithm`.

    With `steps` above 1, a sampled transition spans that many steps, for an n-step return.
    """

    def __init__(self, learner: Learner, capacity: int, batch_size: int, steps: int = 1) -> None:
        import flashbax

        rollout = learner.config.batch_steps * len(learner.agents)
        if capacity < (least := max(rollout, batch_size)):
            raise UsageError(
                f"A replay buffer of {capacity:,} transitions can't hold one rollout and one "
                f"batch. Make it at least {least:,}."
            )
        self._learner, self._capacity = learner, capacity
        self._batch_size, self._steps = batch_size, steps
        self._items = flashbax.make_item_buffer(capacity, 1, batch_size, True, True)

    def init(self) -> PyTree:
        obs, no = self._learner.blank_obs(), jnp.array(False)
        action = spaces.zeros(self._learner.actions.tree)
        one = Transition(
            obs, action, jnp.zeros((), jnp.float32), obs, no, no, no if self._steps > 1 else None
        )
        # flashbax leaves its arrays unset, and a checkpoint would store whatever they held.
        return jax.tree.map(jnp.zeros_like, self._items.init(one))

    def add(self, state: PyTree, rollout: Rollout) -> PyTree:
        new = Transition(
            rollout.obs,
            self._learner.actions.clip(rollout.action),
            rollout.reward,
            rollout.next_obs,
            rollout.terminated,
            rollout.valid,
            rollout.truncated if self._steps > 1 else None,
        )
        return self._items.add(
            state, jax.tree.map(lambda x, like: x.astype(like.dtype), new, state.experience)
        )

    def sample(self, state: PyTree, key: jax.Array, gamma: Number = 1.0) -> Transition:
        """A batch, drawn uniformly and with replacement. Each leaf is [batch_size, ...].

        The `reward` of several steps is their sum, discounted by `gamma`. A transition spans fewer
        `steps` where its episode ends, or where the later ones haven't been played yet.
        """
        if self._steps == 1:
            return self._items.sample(state, key).experience._replace(steps=1)
        filled = jnp.where(state.is_full, self._capacity, state.current_index)
        places = jax.random.randint(key, (self._batch_size,), 0, jnp.maximum(filled, 1))
        # The buffer holds each step's rows side by side, so a row's next step is `rows` further on.
        rows = self._learner.config.num_envs * len(self._learner.agents)
        newer = (state.current_index - 1 - places) % self._capacity

        def read(places: jax.Array) -> Transition:
            return jax.tree.map(lambda x: x[0, places], state.experience)

        first, last_places = read(places), places
        reward, steps, goes_on = first.reward, jnp.ones_like(places), first.valid
        for step in range(1, self._steps):
            last, next_places = read(last_places), (places + step * rows) % self._capacity
            following = read(next_places)
            goes_on &= ~last.terminated & ~last.truncated & following.valid & (newer >= step * rows)
            reward += jnp.where(goes_on, gamma**step * following.reward, 0.0)
            steps += goes_on
            last_places = jnp.where(goes_on, next_places, last_places)
        return read(last_places)._replace(
            obs=first.obs, action=first.action, reward=reward, steps=steps
        )

    def has_seen(self, state: PyTree, transitions: int) -> jax.Array:
        """Whether it holds so many, or is full."""
        return state.is_full | (state.current_index >= transitions)
