"""A policy's network, in plain Flax.

An observation passes through these stages. `network.py` joins them, and `model.py` fits them to an
environment's spaces.

1. An encoder for each part of the observation gives a vector of features (`encoders.py`).
2. Dense layers follow (`dense.py`), and then any memory (`memory.py`). Together they are a *trunk*.
3. Each of the algorithm's *heads* is a last layer on a trunk (`heads.py`).
4. The actor's head gives the parameters of a distribution over actions (`actions.py`).

A *part* is one array of an observation or an action. A Dict or a Tuple space has several.
"""

from purejaxppo.networks.actions import ActionDistribution, ActionSpace
from purejaxppo.networks.dense import MLP
from purejaxppo.networks.distributions import FORBIDDEN_LOGIT, Categorical, Normal
from purejaxppo.networks.heads import Head
from purejaxppo.networks.inputs import Inputs, sort_inputs
from purejaxppo.networks.model import Model, Outputs
