"""An experiment's members: each seed with each choice of the swept settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from purejaxppo.config import (
    CONFIG_FIELDS,
    HYPER_FIELDS,
    OPTION_FIELDS,
    SETTINGS,
    Config,
    Hyper,
    UsageError,
    split_settings,
    unknown_name,
)
from purejaxppo.config import settings as kind
from purejaxppo.experiment.sweeps import Point

ENV_SETTINGS = ("env", "env_options", "env_params")
_TABLES = (
    "env_options",
    "env_params",
    "policies",
    "policy_of",
    "encoder",
    "extra",
    "schedule",
    "randomize",
)


@dataclass(frozen=True)
class Member:
    index: int
    seed: int
    swept: dict[str, Any]  # a label for each swept value, by dotted name
    env: Any
    env_options: Mapping[str, Any]
    env_params: Mapping[str, Any]  # changes to the environment's defaults, by dotted name
    config: Config  # without the policies' own numbers, which `hyper` holds
    hyper: Hyper

    def settings(self) -> dict[str, Any]:
        """Every setting, resolved."""
        return {
            **{name: getattr(self, name) for name in ENV_SETTINGS},
            **{name: getattr(self.config, name) for name in CONFIG_FIELDS},
            **{name: getattr(self.hyper, name) for name in HYPER_FIELDS},
            "policies": {
                name: {**fixed, **self.hyper.policies[name]}
                for name, fixed in self.config.policies.items()
            },
        }


def assign(settings: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """`settings` with a value at a dotted name, such as `policies.sender.lr`."""
    head, dot, _ = name.partition(".")
    if head in OPTION_FIELDS:
        raise UsageError(f"{name} belongs to the run as a whole, and can't be swept.")
    if head not in SETTINGS and head not in ENV_SETTINGS:
        known = [*SETTINGS, *ENV_SETTINGS, *OPTION_FIELDS, "seed", "seeds", "sweep"]
        raise unknown_name("setting", head, known)
    if dot and head not in _TABLES and not head.endswith("_options"):
        raise UsageError(f"Unknown setting {name!r}: {head} is one value, not a table.")
    return merged(settings, name, value)


def merged(table: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """`table` with a value at a dotted name. A table there is added to, and not replaced."""
    for key in reversed(name.split(".")):
        value = {key: value}
    kind.check_depth(name.partition(".")[0], value)
    return _merged(table, value)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}


def expand(
    settings: Mapping[str, Any], points: Sequence[Point], seeds: Sequence[int]
) -> list[Member]:
    """Each point with each seed, and every value checked. Seeds vary fastest."""
    members: list[Member] = []
    for point in points:
        swept = {name: choice.label for name, choice in point.items()}
        parts = _parse(with_point(settings, point))
        members += [Member(len(members) + i, seed, swept, *parts) for i, seed in enumerate(seeds)]
    return members


def with_point(settings: Mapping[str, Any], point: Point) -> dict[str, Any]:
    chosen = dict(settings)
    for name, choice in point.items():
        chosen = assign(chosen, name, choice.value)
    return chosen


def _parse(chosen: dict[str, Any]) -> tuple[Any, Mapping[str, Any], dict[str, Any], Config, Hyper]:
    if "env" not in chosen:
        raise UsageError('No environment is named. Add one, as in env = "CartPole-v1".')
    env = chosen.pop("env")
    options = kind.table("env_options", chosen.pop("env_options", {}))
    params = kind.dotted(kind.table("env_params", chosen.pop("env_params", {})))
    static, traced = split_settings(chosen)
    config = Config(**static)
    own = {name: split_settings(values) for name, values in config.policies.items()}
    config = config.replace(policies={name: fixed for name, (fixed, _) in own.items()})
    hyper = Hyper(**traced, policies={name: numbers for name, (_, numbers) in own.items()})
    return env, options, params, config, hyper
