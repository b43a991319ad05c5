"""An experiment's members: each seed with each choice of the swept settings."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from purejaxppo import settings as kind
from purejaxppo.config import SETTINGS, Config, Hyper, split_settings
from purejaxppo.errors import UsageError, unknown_name

ENV_SETTINGS = ("env", "env_options", "env_params")
_TABLES = ("env_options", "env_params", "policies", "policy_of", "encoder")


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


def assign(settings: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """`settings` with a value at a dotted name, such as `policies.sender.lr`."""
    head, dot, _ = name.partition(".")
    if head not in SETTINGS and head not in ENV_SETTINGS:
        raise unknown_name("setting", head, [*SETTINGS, *ENV_SETTINGS, "seed", "seeds", "sweep"])
    if dot and head not in _TABLES and not head.endswith("_options"):
        raise UsageError(f"Unknown setting {name!r}: {head} is one value, not a table.")
    for key in reversed(name.split(".")):
        value = {key: value}
    return _merged(settings, value)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}


def expand(
    settings: Mapping[str, Any], sweep: Mapping[str, Sequence[Any]], seeds: Sequence[int]
) -> list[Member]:
    """The grid, with every value checked. Seeds vary fastest, then the last swept setting."""
    members: list[Member] = []
    axes = [list(zip(values, _labels(values), strict=True)) for values in sweep.values()]
    for point in itertools.product(*axes):
        swept, chosen = {}, dict(settings)
        for name, (value, label) in zip(sweep, point, strict=True):
            swept[name], chosen = label, assign(chosen, name, value)
        parts = _parse(chosen)
        members += [Member(len(members) + i, seed, swept, *parts) for i, seed in enumerate(seeds)]
    return members


def _labels(values: Sequence[Any]) -> list[Any]:
    """Distinct table cells to group by: numbers, or else text."""
    labels = [
        value
        if isinstance(value, int | float)
        else "none"
        if value is None
        else str(kind.plain(value))
        for value in values
    ]
    counts = Counter(labels)
    return [f"{label} #{i}" if counts[label] > 1 else label for i, label in enumerate(labels)]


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
