"""The extensions that come with purejaxppo, and the types that any extension is given.

Each uses the public API alone, so a copy of its file is a start for your own.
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
