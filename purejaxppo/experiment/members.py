"""An experiment's members: each seed with each choice of the swept settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from purejaxppo.config import Config, Hyper, UsageError, settings_of, split_settings
from purejaxppo.config import settings as kind
from purejaxppo.runs import migrate

ENV_SETTINGS = ("env", "env_options", "env_params")


@dataclass(frozen=True)
class Member:
    index: int
    seed: int
    swept: dict[str, Any]  # a label for each swept value, by dotted name
    env: Any
    env_options: Mapping[str, Any]
    env_params: Mapping[str, Any]  # changes to the environment's defaults, by dotted name
    config: Config  # without the policies' own hyperparameters, which `hyper` holds
    hyper: Hyper

    @classmethod
    def of(cls, settings: Mapping[str, Any], swept: dict[str, Any]) -> Self:
        """With every value checked. The caller sets `index` and `seed`."""
        given = migrate.settings(settings)
        if "env" not in given:
            raise UsageError('No environment is named. Add one, as in env = "CartPole-v1".')
        env, algorithm = given.pop("env"), given["algorithm"]
        options = kind.table("env_options", given.pop("env_options", {}))
        params = kind.dotted(kind.table("env_params", given.pop("env_params", {})))
        static, traced = split_settings(algorithm, given)
        config = Config(**static)
        own = {name: split_settings(algorithm, x) for name, x in config.policies.items()}
        config = config.replace(policies={name: fixed for name, (fixed, _) in own.items()})
        traced["policies"] = {name: numbers for name, (_, numbers) in own.items()}
        return cls(
            0,
            0,
            swept,
            env,
            options,
            params,
            config,
            Hyper().completed(algorithm).replace(**traced),
        )

    def settings(self) -> dict[str, Any]:
        """Every setting that its algorithm reads, resolved."""
        values, declared = vars(self.config) | vars(self.hyper), settings_of(self.config.algorithm)
        policies = self.config.policies.items()
        return (
            {name: getattr(self, name) for name in ENV_SETTINGS}
            | {name: values[name] for name, each in declared.items() if not each.is_stored_only}
            | {"policies": {name: {**own, **self.hyper.policies[name]} for name, own in policies}}
        )


def merged(table: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """`table` with a value at a dotted name. A table there is added to, and not replaced."""
    for key in reversed(name.split(".")):
        value = {key: value}
    kind.check_depth(name.partition(".")[0], value)
    return overlaid(table, value)


def overlaid(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{key: overlaid(old.get(key), value) for key, value in new.items()}}
