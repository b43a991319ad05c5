"""The extensions that come with purejaxppo, and the types that any extension is given.

An extension is a class whose methods the trainer calls at fixed points: `init` once, `on_rollout`
before the algorithm learns from a rollout, and `loss` in each gradient step. `env_params` and
`choose_levels` set up the environments. See docs/extending.md.

Two keys of an extension's state are special. `state["params"]` is trained with the network, by the
extension's `loss`. `state["rows"]` is kept for each row, that is, each agent in each environment.

Each extension here uses only the public API, so a copy of its file is a start for your own.
"""

from purejaxppo.core.extension import Context, Minibatch, Spaces
from purejaxppo.extensions.amp import AMP
from purejaxppo.extensions.atari import Atari
from purejaxppo.extensions.curriculum import Curriculum
from purejaxppo.extensions.distillation import Distillation
from purejaxppo.extensions.lagrangian import Lagrangian
from purejaxppo.extensions.learnability import Learnability
from purejaxppo.extensions.level_replay import LevelReplay
from purejaxppo.extensions.prediction import Prediction
from purejaxppo.extensions.rnd import RND
from purejaxppo.networks import Outputs

__all__ = [
    "AMP",
    "RND",
    "Atari",
    "Context",
    "Curriculum",
    "Distillation",
    "Lagrangian",
    "Learnability",
    "LevelReplay",
    "Minibatch",
    "Outputs",
    "Prediction",
    "Spaces",
]
