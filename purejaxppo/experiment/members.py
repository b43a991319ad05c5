"""An experiment's members: each seed with each choice of the swept settings.

A *table* is a dict of settings, as a TOML file holds them.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from purejaxppo.config import Config, Hyper, UsageError, settings_of, split_settings
from purejaxppo.config import settings as kind
from purejaxppo.runs import migrate

ENV_SETTINGS = ("env", "env_options", "env_params")


@dataclass(frozen=True)
class Member:
    """One seed with one choice of settings, which is trained as a whole."""

    index: int  # its number in the run
    seed: int
    swept: dict[str, Any]  # a label for each swept value, by dotted name
    env: Any
    env_options: Mapping[str, Any]
    env_params: Mapping[str, Any]  # changes to the environment's defaults, by dotted name
    config: Config  # without the policies' own hyperparameters, which `hyper` holds
    hyper: Hyper

    @classmethod
    def of(cls, settings: Mapping[str, Any], swept: dict[str, Any]) -> Self:
        """Check one flat table of settings, and sort it into a member's fields.

        The caller sets `index` and `seed` afterwards.
        """
        settings = migrate.settings(settings)  # a copy, which may be changed
        if "env" not in settings:
            raise UsageError('No environment is named. Add one, as in env = "CartPole-v1".')
        env = settings.pop("env")
        env_options = kind.table("env_options", settings.pop("env_options", {}))
        env_params = kind.dotted(kind.table("env_params", settings.pop("env_params", {})))

        algorithm = settings["algorithm"]
        for_config, for_hyper = split_settings(algorithm, settings)
        config = Config(**for_config)
        # Each policy's own values are split likewise, so that a sweep over its rate compiles once.
        config_by_policy = {}
        hyper_by_policy = {}
        for name, values in config.policies.items():
            config_by_policy[name], hyper_by_policy[name] = split_settings(algorithm, values)
        config = config.replace(policies=config_by_policy)
        for_hyper["policies"] = hyper_by_policy
        hyper = Hyper().completed(algorithm).replace(**for_hyper)

        return cls(
            index=0,
            seed=0,
            swept=swept,
            env=env,
            env_options=env_options,
            env_params=env_params,
            config=config,
            hyper=hyper,
        )

    def settings(self) -> dict[str, Any]:
        """The value of every setting that its algorithm reads, as one flat table."""
        table = {name: getattr(self, name) for name in ENV_SETTINGS}
        values = vars(self.config) | vars(self.hyper)
        for name, declaration in settings_of(self.config.algorithm).items():
            if not declaration.is_stored_only:
                table[name] = values[name]
        table["policies"] = {}
        for name, policy_config in self.config.policies.items():
            table["policies"][name] = {**policy_config, **self.hyper.policies[name]}
        return table


def merged(table: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """A copy of `table` with `value` at a dotted name. A table there is merged with a new one."""
    for key in reversed(name.split(".")):
        value = {key: value}
    kind.check_depth(name.partition(".")[0], value)
    return overlaid(table, value)


def overlaid(old: Any, new: Any) -> Any:
    """`old` with `new` laid over it: two tables are merged key by key, and otherwise `new` wins."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    joined = dict(old)
    for key, value in new.items():
        joined[key] = overlaid(old.get(key), value)
    return joined
