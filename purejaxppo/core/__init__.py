"""The parts that algorithms are made of. An algorithm needs only these and those of `networks`.

The docstrings here use three terms:

- A *row* is one agent in one environment. A rollout's arrays have the shape [steps, rows, ...].
- A *member* is one seed with one choice of settings. `vmap` trains several members at once, so
  the code here is written for one.
- `axis_name` names the devices that a member's environments are split over, so that a mean can
  include all of them. On one device it is empty, and you can ignore it.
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
