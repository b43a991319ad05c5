"""What an algorithm gets as `learner.simulator`."""

from typing import NamedTuple, Protocol

import jax

from purejaxppo.config import PyTree


class Transition(NamedTuple):
    """A step from `obs` to `next_obs`, from a `ReplayBuffer` or a `Simulator`.

    The fields mean what those of a `Rollout` do. Observations and rewards are raw, because the
    statistics that normalise them change during training.

    Attributes:
        next_obs: At a time limit it is the episode's final observation, for a target to bootstrap
            from, and not the next episode's first.
        valid: Give a transition no weight unless this is true.
        truncated: It is None from a `ReplayBuffer` of single steps, which doesn't store it.
        steps: From a `ReplayBuffer`, how many steps lie between `obs` and `next_obs`.
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    next_obs: PyTree
    terminated: jax.Array
    valid: jax.Array
    truncated: PyTree = None
    steps: PyTree = None


class Simulator(Protocol):
    """The rollout's environments, for `learn` to step by itself and to differentiate through.

    They have the run's parameters, randomisation and wrappers, and restart their own episodes.
    A state holds all of them. Nothing that `learn` does with them changes the next rollout, or
    counts in `total_steps`.

    Attributes:
        start: The state in which the rollout began.
    """

    start: PyTree

    def states(self) -> PyTree:
        """Play the rollout again, and return the state before each step, stacked [steps, ...]."""

    def observe(self, state: PyTree) -> PyTree:
        """The observations [rows, ...], as `learner.apply` takes them."""

    def step(self, state: PyTree, action: PyTree, key: jax.Array) -> tuple[PyTree, Transition]:
        """One step with `action` [rows, ...], which is clipped to its bounds as in a rollout."""
