"""PPO as one pure JAX function. The names in `__all__` are the whole public API."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from purejaxppo.api.compare import Comparison, compare
    from purejaxppo.api.results import Run
    from purejaxppo.api.run import load, resume, run
    from purejaxppo.config import Config, Hyper, UsageError
    from purejaxppo.environments.env import Env, TimeStep
    from purejaxppo.environments.registry import make
    from purejaxppo.ppo.gae import gae
    from purejaxppo.ppo.rollout import Rollout
    from purejaxppo.ppo.state import TrainState
    from purejaxppo.trainer.check_env import check_env
    from purejaxppo.trainer.policy import Policy
    from purejaxppo.trainer.trainer import PPO

# XLA queues helpers for its library's loops. With a pool of one thread none runs before the program
# ends, and a long one fills the memory with them.
if (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()) == 1:
    os.environ.setdefault("PJRT_NPROC", "2")

__version__ = "0.2.0"
__all__ = [
    "PPO",
    "Comparison",
    "Config",
    "Env",
    "Hyper",
    "Policy",
    "Rollout",
    "Run",
    "TimeStep",
    "TrainState",
    "UsageError",
    "check_env",
    "compare",
    "gae",
    "load",
    "make",
    "resume",
    "run",
]

# Imported on first use, so that `purejaxppo --help` doesn't wait for flax and pandas.
_HOMES = {
    "PPO": "trainer.trainer",
    "Comparison": "api.compare",
    "Config": "config",
    "Env": "environments.env",
    "Hyper": "config",
    "Policy": "trainer.policy",
    "Rollout": "ppo.rollout",
    "TrainState": "ppo.state",
    "Run": "api.results",
    "TimeStep": "environments.env",
    "UsageError": "config.errors",
    "check_env": "trainer.check_env",
    "compare": "api.compare",
    "gae": "ppo.gae",
    "load": "api.run",
    "make": "environments.registry",
    "resume": "api.run",
    "run": "api.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'purejaxppo' has no attribute {name!r}")
    return getattr(import_module(f"purejaxppo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
