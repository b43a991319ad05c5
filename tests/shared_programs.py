"""Lets the runs of one test file share their traced and compiled programs.

Each `pj.run` and `pj.resume` builds a new `Trainer`, and takes a second to trace it even where
JAX's cache has the compiled program. Here, a run gets the `Trainer` and the `Placement` that an
earlier run built from the same arguments. Everything else in a run happens as it does for a user.
"""

from collections.abc import Mapping
from pathlib import Path

import jax

from purejaxppo.environments.host.simulators import HostAdapter
from purejaxppo.experiment import groups
from purejaxppo.runner import programs

ROOT = str(Path(__file__).parent.parent)


def is_plain(value):
    """Whether its text says all about it. An object, or a file that it names, could change."""
    if isinstance(value, Mapping):
        return all(is_plain(entry) for entry in value.values())
    if isinstance(value, list | tuple):
        return all(is_plain(entry) for entry in value)
    if isinstance(value, str):
        return value.isidentifier()
    return value is None or isinstance(value, int | float)


def is_fixed_env(source):
    """Whether it names a library's environment, or one in a file of this repository."""
    return isinstance(source, str) and (":" not in source or source.startswith(ROOT))


class SharedPrograms:
    def __init__(self):
        self.envs, self.trainers, self.placements = {}, {}, {}
        self._build_env, self._trainer = groups.build_env, groups.Trainer
        self._placement = programs.Placement

    def install(self, patch):
        patch.setattr(groups, "build_env", self.build_env)
        patch.setattr(groups, "Trainer", self.trainer)
        patch.setattr(programs, "Placement", self.placement)

    def uninstall(self, patch):
        patch.setattr(groups, "build_env", self._build_env)
        patch.setattr(groups, "Trainer", self._trainer)
        patch.setattr(programs, "Placement", self._placement)

    def clear(self):
        for built in (self.envs, self.trainers, self.placements):
            built.clear()

    def build_env(self, source, options, ranking):
        if not (is_fixed_env(source) and is_plain(options)):
            return self._build_env(source, options, ranking)
        key = source, repr(dict(options))
        if key not in self.envs:
            env = self._build_env(source, options, ranking)
            if isinstance(env, HostAdapter):  # its simulators have a state of their own
                return env
            self.envs[key] = env
        return self.envs[key]

    def trainer(self, env, config, *, strict=True):
        is_shared_env = any(env is shared for shared in self.envs.values())
        if not (is_shared_env and is_plain(config.given) and config.opponent == "random"):
            return self._trainer(env, config, strict=strict)
        key = id(env), repr(sorted(config.given.items())), strict, repr(jax.config.values)
        if key not in self.trainers:
            self.trainers[key] = self._trainer(env, config, strict=strict)
        return self.trainers[key]

    def placement(self, trainer, members, devices, in_turn):
        if not any(trainer is shared for shared in self.trainers.values()):
            return self._placement(trainer, members, devices, in_turn)
        key = id(trainer), members, tuple(devices), in_turn
        if key not in self.placements:
            self.placements[key] = self._placement(trainer, members, devices, in_turn)
        return self.placements[key]
