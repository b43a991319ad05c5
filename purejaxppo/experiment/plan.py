"""From a preset, a file, an environment or a trainer, and the user's changes, to members."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

from purejaxppo.config import (
    CONFIG_FIELDS,
    OPTION_FIELDS,
    SEED,
    SETTINGS,
    Config,
    Options,
    UsageError,
    local_path,
    unknown_name,
)
from purejaxppo.config import settings as kind
from purejaxppo.experiment import sweeps
from purejaxppo.experiment.files import (
    YAML_SUFFIXES,
    read_file,
    refuse_missing_objects,
    values_in,
    with_text_replaced,
)
from purejaxppo.experiment.members import Member, assign, expand, merged
from purejaxppo.experiment.presets import PRESETS

MOST_MEMBERS = 100_000


@dataclass(frozen=True)
class Experiment:
    settings: dict[str, Any]
    sweep: dict[str, sweeps.Axis]
    seeds: list[int]
    options: Options
    # Where a run's own copy of some code stands in: by the copy's name, the original's.
    copies: Mapping[str, str] = kind.Table()

    @cached_property
    def members(self) -> list[Member]:
        samples = self.options.samples
        points = sweeps.count_points(self.sweep, samples)
        if points * len(self.seeds) > MOST_MEMBERS:
            raise UsageError(
                f"{points:,} points × {len(self.seeds):,} seeds make {points * len(self.seeds):,} "
                f"members, and the limit is {MOST_MEMBERS:,}. Draw fewer points with samples."
            )
        self.check_ranges()
        if samples is None:
            return expand(self.settings, sweeps.grid(self.sweep), self.seeds)
        drawn = sweeps.draw(self.sweep, samples, self.options.sample_seed)
        return expand(self.settings, drawn, self.seeds)

    def check_ranges(self) -> None:
        """A range that leaves a setting's bounds is refused, whether or not a draw would."""
        for name, axis in self.sweep.items():
            assign(self.settings, name, None)
            if isinstance(axis, sweeps.Range) and kind.own_name(name) in SETTINGS:
                for end in axis.low, axis.high:
                    SETTINGS[kind.own_name(name)].metadata["parse"](name, end)

    def table(self) -> dict[str, Any]:
        """What a file would hold, with every default spelled out, since defaults may change."""
        table: dict[str, Any] = {"env": None, "env_options": {}, "env_params": {}} | self.settings
        for name, field in SETTINGS.items():
            given = table.pop(name, field.default_factory())
            is_kept = name in self.sweep or (isinstance(given, str) and given == "auto")
            table[name] = given if is_kept else field.metadata["parse"](name, given)
        sweep = {name: sweeps.as_written(axis) for name, axis in self.sweep.items()}
        if "a2c" in (x for x in values_in([table, sweep]) if isinstance(x, str)):
            table |= {name: "auto" for name, x in table.items() if isinstance(x, kind.Usual)}
        for name in self.sweep.keys() & table.keys():
            if not isinstance(table[name], Mapping):  # a swept table adds to the fixed one
                del table[name]
        first, count = self.seeds[0], len(self.seeds)
        is_count = self.seeds == list(range(first, first + count))
        seeds = {"seeds": count, "seed": first} if is_count else {"seeds": self.seeds}
        whole = table | seeds | vars(self.options) | {"sweep": sweep}
        return with_text_replaced(whole, self.copies)


def plan(source: Any, changes: Mapping[str, Any]) -> Experiment:
    """`changes` holds what a file may hold, and wins over `source`."""
    return plan_table(_read_source(source), changes)


def plan_table(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Experiment:
    kind.check_depth("A setting", changes)
    stored, changes = dict(stored), dict(changes)
    if sweeps.is_list(changes.get("seeds")):
        stored.pop("seed", None)
    seeds = _seeds(
        changes.pop("seeds", stored.pop("seeds", 1)), changes.pop("seed", stored.pop("seed", None))
    )
    options: dict[str, Any] = {}
    for part in stored, changes:
        for name in [name for name in part if name.partition(".")[0] in OPTION_FIELDS]:
            options = merged(options, name, part.pop(name))
    old, new = (kind.dotted(kind.table("sweep", x.pop("sweep", {}))) for x in (stored, changes))
    fixed = kind.dotted(changes).keys()
    written = {name: values for name, values in old.items() if name not in fixed} | new

    settings: dict[str, Any] = {}
    for name, value in [*stored.items(), *changes.items()]:
        settings = assign(settings, name, value)
    # A policy to start from is saved as the first checkpoint, and isn't needed again.
    refuse_missing_objects(settings | options | {"sweep": written, "init_from": None})
    sweep = sweeps.read_sweep(written)
    for name, axis in sweep.items():
        values = sweeps.as_written(axis) if isinstance(axis, list) else [None]
        for clash in fixed & {inner for value in values for inner in kind.dotted({name: value})}:
            raise UsageError(f"{clash} is both set and swept. Drop one of the two.")
    return Experiment(settings, sweep, seeds, Options(**options))


def _read_source(source: Any) -> dict[str, Any]:
    config = getattr(source, "config", None)
    if isinstance(config, Config):  # a PPO
        return {"env": source.env_source} | {name: getattr(config, name) for name in CONFIG_FIELDS}
    if not isinstance(source, str | os.PathLike):
        is_vector = hasattr(source, "single_action_space")  # one of Gymnasium's
        return {"env": source} | ({"num_envs": source.num_envs} if is_vector else {})
    name = os.fspath(source)
    if name in PRESETS:
        return read_file(PRESETS[name])
    # Unlike `Path`, these take text that is too long to be a path.
    is_named_so = ".toml" in name.lower() or name.lower().endswith(YAML_SUFFIXES)
    if is_named_so or (os.path.isfile(name) and not name.endswith(".py")):  # noqa: PTH113
        return read_file(local_path(name))
    if os.path.isfile(Path(name, "experiment.toml")):  # noqa: PTH113
        raise UsageError(f"{name} is a run. Use resume, or train {Path(name, 'experiment.toml')}.")
    # Every environment id has one of these marks.
    if not set(name) & set("-/:.") and get_close_matches(name.lower(), PRESETS):
        raise unknown_name("preset", name, PRESETS)
    return {"env": name}


def _seeds(seeds: Any, first: Any) -> list[int]:
    if not sweeps.is_list(seeds):
        start = SEED("seed", 0 if first is None else first)
        seeds = range(start, start + kind.whole(1, MOST_MEMBERS)("seeds", seeds))
    elif first is not None:
        raise UsageError(f"seed = {first!r} has no effect beside a list of seeds. Drop one.")
    return [SEED("seed", seed) for seed in sweeps.distinct("seeds", seeds)]
