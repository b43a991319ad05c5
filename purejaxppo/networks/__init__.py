"""A policy's network in plain Flax: encoders, dense layers, memory, heads and distributions."""

from purejaxppo.networks.actions import ActionDistribution, ActionSpace
from purejaxppo.networks.dense import MLP
from purejaxppo.networks.distributions import FORBIDDEN_LOGIT, Categorical, Normal
from purejaxppo.networks.heads import Head
from purejaxppo.networks.model import Inputs, Model, Outputs, sort_inputs
