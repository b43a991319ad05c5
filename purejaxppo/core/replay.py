"""A replay buffer on the device, for off-policy algorithms.

The package flashbax stores the transitions.
"""

import jax
import jax.numpy as jnp

from purejaxppo.config import Number, PyTree, UsageError
from purejaxppo.core.learner import Learner
from purejaxppo.core.rollout import Rollout
from purejaxppo.core.simulator import Transition
from purejaxppo.environments import spaces


class ReplayBuffer:
    """Keeps the most recent transitions, and draws batches from them.

    The object holds only sizes. The transitions are in the pytree that `init` gives, which the
    other methods take as `state`. Keep that in `state.algorithm`.

    Args:
        learner: The policy whose experience it stores.
        capacity: How many transitions it holds. Once it is full, new ones replace the oldest.
        batch_size: How many transitions `sample` draws.
        steps: The n of an n-step return: a sampled transition spans up to so many steps.
    """

    def __init__(self, learner: Learner, capacity: int, batch_size: int, steps: int = 1) -> None:
        import flashbax

        rollout_size = learner.config.batch_steps * len(learner.agents)
        least_capacity = max(rollout_size, batch_size)
        if capacity < least_capacity:
            raise UsageError(
                f"A replay buffer of {capacity:,} transitions can't hold one rollout and one "
                f"batch. Make it at least {least_capacity:,}."
            )
        self._learner = learner
        self._capacity = capacity
        self._batch_size = batch_size
        self._steps = steps
        self._items = flashbax.make_item_buffer(
            max_length=capacity,
            min_length=1,
            sample_batch_size=batch_size,
            add_sequences=True,
            add_batches=True,
        )

    def init(self) -> PyTree:
        """The state of an empty buffer."""
        obs = self._learner.blank_obs()
        flag = jnp.array(False)
        example = Transition(
            obs=obs,
            action=spaces.zeros(self._learner.actions.tree),
            reward=jnp.zeros((), jnp.float32),
            next_obs=obs,
            terminated=flag,
            valid=flag,
            truncated=flag if self._steps > 1 else None,
        )
        # flashbax leaves its arrays unset, and a checkpoint would store whatever they held.
        return jax.tree.map(jnp.zeros_like, self._items.init(example))

    def add(self, state: PyTree, rollout: Rollout) -> PyTree:
        """Store a rollout, with its actions clipped to their bounds, and return the new state."""
        transitions = Transition(
            obs=rollout.obs,
            action=self._learner.actions.clip(rollout.action),
            reward=rollout.reward,
            next_obs=rollout.next_obs,
            terminated=rollout.terminated,
            valid=rollout.valid,
            truncated=rollout.truncated if self._steps > 1 else None,
        )
        transitions = jax.tree.map(
            lambda new, stored: new.astype(stored.dtype), transitions, state.experience
        )
        return self._items.add(state, transitions)

    def sample(self, state: PyTree, key: jax.Array, gamma: Number = 1.0) -> Transition:
        """Draw a batch, uniformly and with replacement.

        A transition of n steps has the reward r[t] + γ · r[t+1] + … + γⁿ⁻¹ · r[t+n−1]. It spans
        fewer than `steps` where its episode ends, or where the later steps haven't been played yet.
        Its field `steps` gives its n.

        Args:
            state: The buffer's state.
            key: A random key.
            gamma: The discount γ. It has no effect on transitions of one step.

        Returns:
            Transitions with leaves [batch_size, ...].
        """
        if self._steps == 1:
            return self._items.sample(state, key).experience._replace(steps=1)
        return self._sample_n_steps(state, key, gamma)

    def has_seen(self, state: PyTree, transitions: int) -> jax.Array:
        """Whether the buffer holds at least so many transitions, or is full."""
        return state.is_full | (state.current_index >= transitions)

    def _sample_n_steps(self, state: PyTree, key: jax.Array, gamma: Number) -> Transition:
        """Draw first steps at random, and extend each to `steps` steps or to its episode's end."""

        def read(indices: jax.Array) -> Transition:
            return jax.tree.map(lambda x: x[0, indices], state.experience)

        filled = jnp.where(state.is_full, self._capacity, state.current_index)
        starts = jax.random.randint(key, (self._batch_size,), 0, jnp.maximum(filled, 1))
        # The buffer holds each step's rows side by side, so a row's next step is `rows` further on.
        rows = self._learner.config.num_envs * len(self._learner.agents)
        num_stored_later = (state.current_index - 1 - starts) % self._capacity

        first = read(starts)
        reward = first.reward
        steps = jnp.ones_like(starts)
        continues = first.valid
        last_indices = starts
        for step in range(1, self._steps):
            last = read(last_indices)
            next_indices = (starts + step * rows) % self._capacity
            following = read(next_indices)
            is_same_episode = ~last.terminated & ~last.truncated & following.valid
            has_been_played = num_stored_later >= step * rows
            continues &= is_same_episode & has_been_played

            reward += jnp.where(continues, gamma**step * following.reward, 0.0)
            steps += continues
            last_indices = jnp.where(continues, next_indices, last_indices)

        last = read(last_indices)
        return last._replace(obs=first.obs, action=first.action, reward=reward, steps=steps)
