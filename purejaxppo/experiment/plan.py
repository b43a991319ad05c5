"""From a preset, a file, an environment or a trainer, and the user's changes, to an experiment."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from purejaxppo.config import (
    OPTION_FIELDS,
    SEED,
    Config,
    Options,
    UsageError,
    algorithms,
    is_reference,
    local_path,
    settings_of,
    unknown_name,
)
from purejaxppo.config import settings as kind
from purejaxppo.config.parsers import scaling
from purejaxppo.config.references import refuse_model_file
from purejaxppo.experiment import sweeps
from purejaxppo.experiment.experiment import MOST_MEMBERS, Experiment, chosen_algorithms
from purejaxppo.experiment.files import YAML_SUFFIXES, read_file, refuse_missing_objects
from purejaxppo.experiment.members import merged
from purejaxppo.experiment.presets import PRESETS, read_preset
from purejaxppo.runs import migrate
from purejaxppo.runs.directory import MANIFEST, RunDirectory


def plan(source: Any, changes: Mapping[str, Any]) -> Experiment:
    """`changes` holds what a file may hold, and wins over `source`."""
    scaling("scaling", changes.get("scaling", {}))
    stored = read_source(source)
    swept = kind.table("sweep", changes.get("sweep", {})).get("algorithm")
    if isinstance(source, str) and source in PRESETS and (swept or "algorithm" in changes):
        stored = read_preset(source, chosen_algorithms(changes, swept))
    has_start = {**stored, **changes}.get("init_from") not in (None, "none")
    if has_start and _only_hands_down(source, stored):
        stored = _without_first_values(stored)
    experiment = plan_table(_without_overruled(stored, changes), changes)
    refuse_missing_objects(experiment.table())
    return experiment


def plan_table(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Experiment:
    kind.check_depth("A setting", changes)
    stored, changes = migrate.experiment(stored), dict(changes)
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
    chosen = chosen_algorithms(stored | changes, written.get("algorithm"))
    if "algorithms" in stored:
        stored["algorithms"] = _with_changes(stored["algorithms"], changes, new, chosen)
    settings: dict[str, Any] = {}
    for name, value in [*stored.items(), *changes.items()]:
        settings = merged(settings, name, value)

    sweep = sweeps.read_sweep(
        written, {n: x for each in chosen for n, x in settings_of(each).items()}
    )
    for name, axis in sweep.items():
        values = sweeps.as_written(axis) if isinstance(axis, list) else [None]
        for clash in fixed & {inner for value in values for inner in kind.dotted({name: value})}:
            raise UsageError(f"{clash} is both set and swept. Drop one of the two.")
    experiment = Experiment(settings, sweep, seeds, Options(**options))
    for name in (name for name in [*stored, *changes] if not name.startswith("algorithms")):
        experiment.check_name(name)
    experiment.check()
    return experiment


def read_source(source: Any) -> dict[str, Any]:
    if isinstance(config := getattr(source, "config", None), Config):  # a trainer
        return {"env": source.env_source} | config.given
    if hasattr(type(source), "np_random"):  # one of Gymnasium's simulators, or a vector of them
        return {"env": source, "num_envs": getattr(source, "num_envs", 1)}
    if not isinstance(source, str | os.PathLike):
        return {"env": source}
    name = os.fspath(source)
    refuse_model_file(name)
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


def _only_hands_down(source: Any, stored: Mapping[str, Any]) -> bool:
    """A preset, or a run's file of all its settings, says nothing of what the user wants now."""
    if not isinstance(source, str | os.PathLike):
        return False
    folder = Path(source).parent
    if Path(source).name != "experiment.toml" or not (folder / MANIFEST).is_file():
        return source in PRESETS
    # With `init_from`, a run stores only those that were given. Older formats stored all.
    return stored.get("init_from", "none") == "none" or RunDirectory(folder).record(0) is None


def _without_first_values(stored: dict[str, Any]) -> dict[str, Any]:
    """Without settings such as `initial_std`, which would undo what `init_from` has learned."""
    swept = kind.dotted(stored.get("sweep", {})).get("algorithm")
    names = set()
    for algorithm in chosen_algorithms(stored, swept):
        names |= {name for name, each in settings_of(algorithm).items() if each.is_first_value}
    kept = {name: value for name, value in stored.items() if name not in names}
    if "algorithms" in kept:
        kept["algorithms"] = {
            key: {name: value for name, value in own.items() if name not in names}
            for key, own in kept["algorithms"].items()
        }
    return kept


def _without_overruled(stored: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A value that is given wins over another way in which a file or a preset sets it."""
    given = {*kind.dotted(changes), *kind.dotted(kind.table("sweep", changes.get("sweep", {})))}
    for name in list(given):
        if name.startswith("env_options."):  # some libraries take a parameter as an option too
            given.add(name.replace("env_options.", "env_params.", 1))
    stored = dict(stored)
    for table, prefix in (
        ("schedule", ""),
        ("env_params", "env_params."),
        ("randomize", "env_params."),
    ):
        if not isinstance(stored.get(table), Mapping):
            continue
        kept = {}
        for name, value in kind.dotted(stored[table]).items():
            may_read_it = callable(value) or is_reference(value)  # a function may, through `hyper`
            if prefix + name not in given or may_read_it:
                kept[name] = value
        if len(kept) < len(kind.dotted(stored[table])):
            stored[table] = kept
    return stored


def _with_changes(stored: Any, changes: Mapping[str, Any], swept: Any, chosen: list[str]) -> Any:
    """A change for all algorithms wins over the value that was stored for one."""
    by_key: dict[str, Any] = {
        key: kind.table(f"algorithms.{key}", x)
        for key, x in kind.table("algorithms", stored).items()
    }
    if "algorithm" in (*changes, *swept):
        by_key = {key: x for key, x in by_key.items() if key in map(algorithms.table_key, chosen)}
    for name, value in changes.items():
        for key in (key for key, own in by_key.items() if name.partition(".")[0] in own):
            by_key[key] = merged(by_key[key], name, value)
    return by_key


def _seeds(seeds: Any, first: Any) -> list[int]:
    if not sweeps.is_list(seeds):
        start = SEED("seed", 0 if first is None else first)
        seeds = range(start, start + kind.whole(1, MOST_MEMBERS)("seeds", seeds))
    elif first is not None:
        raise UsageError(f"seed = {first!r} has no effect beside a list of seeds. Drop one.")
    return [SEED("seed", seed) for seed in sweeps.distinct("seeds", seeds)]
