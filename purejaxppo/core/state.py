"""Everything that changes during training, as one pytree. Checkpoints store its fields by name."""

from typing import Any, ClassVar

import jax
import optax
from flax import struct

from purejaxppo.config import Hyper, PyTree
from purejaxppo.core.normalisers import Moments
from purejaxppo.environments.episodes import Episodes
from purejaxppo.networks import Inputs

Metrics = dict[str, Any]  # by name: a number, or one for each sample


class LearnerState(struct.PyTreeNode):
    """What one policy has learned.

    Attributes:
        params: The network's parameters, by layer.
        opt_state: The state of their optimiser.
        obs_stats: The running mean and variance of each standardised part of the observation.
        return_stats: Those of the discounted return, by which rewards are scaled.
        algorithm: Whatever the algorithm's `init` gave, such as a target network or a buffer.
        extensions: Each extension's state, by name. Their parameters are in `params`.
    """

    params: PyTree
    opt_state: optax.OptState
    obs_stats: Inputs
    return_stats: Moments
    algorithm: PyTree
    extensions: dict[str, PyTree]


class TrainState(struct.PyTreeNode):
    """One member's training state, as a `Trainer`'s `init`, `step` and `train` return it.

    It is a pytree. Pass it to the trainer's `policy` or `evaluate`, and change a hyperparameter
    with `state.replace(hyper=...)`. Its other fields are internal.

    Attributes:
        iteration: How many iterations have been trained.
        hyper: The hyperparameters, before any schedule, annealing or adaptation.
    """

    key: jax.Array  # never changes: each iteration's keys derive from it and `iteration`
    iteration: jax.Array
    progress: jax.Array  # as schedules last saw it
    hyper: Hyper
    env_params: PyTree
    learners: dict[str, LearnerState]  # by policy
    episodes: Episodes  # the environments' states, in the middle of their episodes
    # By policy, with a row for each of its agents in each environment:
    carries: dict[str, PyTree]  # recurrent memory
    discounted_returns: dict[str, jax.Array]  # so far in each episode, for scaling rewards
    extension_rows: dict[str, PyTree]  # what extensions keep for each row
    past_selves: PyTree  # in self-play, earlier weights, with a leading axis of the pool

    # The fields whose leaves have a leading axis of environments, or of their agents.
    BY_ENV: ClassVar = ("episodes", "carries", "discounted_returns", "extension_rows")
