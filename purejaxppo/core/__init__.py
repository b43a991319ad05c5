"""What algorithms are made of. An algorithm's file needs these names and those of `networks`.

A *row* is one agent in one environment. A *member* is one whole training run, such as one seed of a
sweep: members are added by `vmap`, so nothing here sees more than one. `axis_name` matters only
where a member's environments are split over devices, and is otherwise empty.
"""

from purejaxppo.config import Config, Hyper, NetworkConfig, PyTree, UsageError
from purejaxppo.config.declarations import hyperparameter, setting
from purejaxppo.config.settings import (
    choice,
    code,
    fraction,
    limit,
    non_negative,
    number,
    optional,
    positive,
    switch,
    whole,
)
from purejaxppo.core.demonstrations import Demonstrations, read_demonstrations
from purejaxppo.core.epochs import Batch, run_epochs, run_updates
from purejaxppo.core.extension import Context, Minibatch, Spaces
from purejaxppo.core.gae import gae, lambda_returns
from purejaxppo.core.learner import Learner
from purejaxppo.core.minibatches import mean_over_rollout
from purejaxppo.core.replay import ReplayBuffer
from purejaxppo.core.rollout import Rollout
from purejaxppo.core.simulator import Simulator, Transition
from purejaxppo.core.state import LearnerState, Metrics
from purejaxppo.core.statistics import explained_variance, moments
from purejaxppo.core.update import gradient_step, train_if
from purejaxppo.networks import Outputs
