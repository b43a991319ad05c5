"""Reinforcement learning as one pure JAX function."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from purejaxppo.api.compare import Comparison, compare
    from purejaxppo.api.leagues import CrossPlay, Tournament, cross_play, tournament
    from purejaxppo.api.results import Run
    from purejaxppo.api.run import load, resume, run
    from purejaxppo.api.trainers import PPO, PQN, REPPO, SAC, Trainer
    from purejaxppo.api.tune import Study, tune
    from purejaxppo.config import Config, Hyper, UsageError
    from purejaxppo.core import Rollout, gae
    from purejaxppo.core.episode_files import load_episodes, save_episodes
    from purejaxppo.core.state import TrainState
    from purejaxppo.environments.env import Env, TimeStep
    from purejaxppo.environments.registry import make
    from purejaxppo.trainer.check_env import check_env
    from purejaxppo.trainer.cloning import clone
    from purejaxppo.trainer.loading import load_policy
    from purejaxppo.trainer.policy import Policy

__version__ = "0.2.0"

# The module that defines each public name. It is imported when the name is first used, so that
# `purejaxppo --help` doesn't wait for flax and pandas.
_MODULE_OF = {
    "Comparison": "api.compare",
    "compare": "api.compare",
    "CrossPlay": "api.leagues",
    "Tournament": "api.leagues",
    "cross_play": "api.leagues",
    "tournament": "api.leagues",
    "Run": "api.results",
    "load": "api.run",
    "resume": "api.run",
    "run": "api.run",
    "PPO": "api.trainers",
    "PQN": "api.trainers",
    "REPPO": "api.trainers",
    "SAC": "api.trainers",
    "Trainer": "api.trainers",
    "Study": "api.tune",
    "tune": "api.tune",
    "Config": "config",
    "Hyper": "config",
    "UsageError": "config",
    "Rollout": "core",
    "gae": "core",
    "load_episodes": "core.episode_files",
    "save_episodes": "core.episode_files",
    "TrainState": "core.state",
    "Env": "environments.env",
    "TimeStep": "environments.env",
    "make": "environments.registry",
    "check_env": "trainer.check_env",
    "clone": "trainer.cloning",
    "load_policy": "trainer.loading",
    "Policy": "trainer.policy",
}
if not TYPE_CHECKING:  # a type checker can't evaluate this, and reads the imports above instead
    __all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'purejaxppo' has no attribute {name!r}")
    module = import_module(f"purejaxppo.{_MODULE_OF[name]}")
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*_MODULE_OF, "__version__"]


def _count_cores() -> int | None:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count()


# XLA queues helper tasks for the parallel loops of its libraries. If its pool has only one thread,
# none of them runs before the program ends, and a long program fills the memory with them.
if _count_cores() == 1:
    os.environ.setdefault("PJRT_NPROC", "2")
