"""Reinforcement learning as one pure JAX function."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from purejaxppo.api.compare import Comparison, compare
    from purejaxppo.api.leagues import CrossPlay, Tournament, cross_play, tournament
    from purejaxppo.api.results import Run
    from purejaxppo.api.run import load, resume, run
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
    from purejaxppo.trainer.trainer import PPO, PQN, REPPO, SAC, Trainer

# XLA queues helpers for its library's loops. With a pool of one thread none runs before the program
# ends, and a long one fills the memory with them.
if (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) == 1:
    os.environ.setdefault("PJRT_NPROC", "2")

__version__ = "0.2.0"

# Each is imported on first use, so that `purejaxppo --help` doesn't wait for flax and pandas.
_NAMES = {
    "api.compare": ("Comparison", "compare"),
    "api.leagues": ("CrossPlay", "Tournament", "cross_play", "tournament"),
    "api.results": ("Run",),
    "api.run": ("load", "resume", "run"),
    "api.tune": ("Study", "tune"),
    "config": ("Config", "Hyper", "UsageError"),
    "core": ("Rollout", "gae"),
    "core.episode_files": ("load_episodes", "save_episodes"),
    "core.state": ("TrainState",),
    "environments.env": ("Env", "TimeStep"),
    "environments.registry": ("make",),
    "trainer.check_env": ("check_env",),
    "trainer.cloning": ("clone",),
    "trainer.loading": ("load_policy",),
    "trainer.policy": ("Policy",),
    "trainer.trainer": ("PPO", "PQN", "REPPO", "SAC", "Trainer"),
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'purejaxppo' has no attribute {name!r}")
    return getattr(import_module(f"purejaxppo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
