"""`pj.Trainer`, and a subclass of it for each built-in algorithm.

All the training is in `trainer/trainer.py`. This adds only the loading of an opponent from a run's
folder or a policy's file, which needs the parts of the package that are above the trainer.
"""

from pathlib import Path
from typing import Any

from purejaxppo.config import Config
from purejaxppo.trainer import trainer
from purejaxppo.trainer.loading import load_policy


class Trainer(trainer.Trainer):
    """Trains the algorithm that `config` names, in one environment.

    It holds no state, and its methods are pure. So each method can go under `jax.jit`, and under
    `jax.vmap` over keys, `Hyper` and `env_params`.

    Args:
        env: An id for `make`, an environment from a supported library, your own `Env`, or a
            function that builds one.
        config: The settings that shape the program. Without it, the defaults.
        strict: Refuse a setup that would train the wrong thing, such as an action mask that
            nothing obeys. A stored run whose task is unchanged is resumed without these checks.

    Attributes:
        env: The environment, as an `Env`.
        config: The settings.
    """

    def __init__(self, env: Any, config: Config | None = None, *, strict: bool = True) -> None:
        super().__init__(env, config, strict=strict)
        self.opponents.read = _load_opponent


class PPO(Trainer):
    """A `Trainer` for proximal policy optimisation, or for a copy of its file."""

    ALGORITHM = "ppo"


class PQN(Trainer):
    """A `Trainer` for the parallelised Q-network, or for a copy of its file."""

    ALGORITHM = "pqn"


class SAC(Trainer):
    """A `Trainer` for soft actor-critic, or for a copy of its file."""

    ALGORITHM = "sac"


class REPPO(Trainer):
    """A `Trainer` for relative entropy pathwise policy optimisation, or for a copy of its file."""

    ALGORITHM = "reppo"


def _load_opponent(source: Any) -> Any:
    """The policy in a file, or the best member's of a run. A policy itself comes back as it is."""
    if not isinstance(source, str):
        return source
    if Path(source).is_file():
        return load_policy(source)
    # This imports pandas, which a trainer with any other opponent needn't wait for.
    from purejaxppo.api.run import load

    return load(source).policy("best")
