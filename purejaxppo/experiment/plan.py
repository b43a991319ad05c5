"""From a preset, a file, an environment or a trainer, and the user's changes, to an experiment.

A *table* is a dict of settings, as a TOML file holds them. `stored` is the table of the preset or
the file, and `changes` is the user's. A *first value* is a setting such as `initial_std`, which is
the initial value of something that is learned.
"""

import os
from collections.abc import Collection, Mapping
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
from purejaxppo.config.declarations import Setting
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
    """The experiment that `pj.run(source, **changes)` would train.

    Args:
        source: A preset's name, an experiment file, an environment or its id, or a trainer.
        changes: Any settings that a file may hold. They win over those of `source`.
    """
    scaling("scaling", changes.get("scaling", {}))  # only to refuse what users once could set
    stored = read_source(source)
    swept_algorithms = kind.table("sweep", changes.get("sweep", {})).get("algorithm")
    is_preset = isinstance(source, str) and source in PRESETS
    if is_preset and (swept_algorithms or "algorithm" in changes):
        stored = read_preset(source, chosen_algorithms(changes, swept_algorithms))

    init_from = changes.get("init_from", stored.get("init_from"))
    if init_from not in (None, "none") and _has_unchosen_first_values(source, stored):
        stored = _without_first_values(stored)
    experiment = plan_table(_without_overridden(stored, changes), changes)
    refuse_missing_objects(experiment.table())
    return experiment


def plan_table(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Experiment:
    """The experiment of the table `stored`, as a file holds it, with `changes` laid over it."""
    kind.check_depth("A setting", changes)
    # The seeds, the options and the sweep are taken out of these copies, which leaves the settings.
    stored = migrate.experiment(stored)
    changes = dict(changes)
    seeds = _pop_seeds(stored, changes)
    options = _pop_options(stored, changes)
    stored_sweep = kind.dotted(kind.table("sweep", stored.pop("sweep", {})))
    new_sweep = kind.dotted(kind.table("sweep", changes.pop("sweep", {})))

    # A setting that is given a value now is no longer swept.
    changed_names = kind.dotted(changes).keys()
    written_sweep = {name: x for name, x in stored_sweep.items() if name not in changed_names}
    written_sweep |= new_sweep

    chosen = chosen_algorithms(stored | changes, written_sweep.get("algorithm"))
    if "algorithms" in stored:
        stored["algorithms"] = _change_each_algorithm(
            stored["algorithms"], changes, new_sweep, chosen
        )
    settings: dict[str, Any] = {}
    for name, value in [*stored.items(), *changes.items()]:
        settings = merged(settings, name, value)

    declarations: dict[str, Setting] = {}
    for algorithm in chosen:
        declarations |= settings_of(algorithm)
    sweep = sweeps.read_sweep(written_sweep, declarations)
    _refuse_set_and_swept(changed_names, sweep)

    experiment = Experiment(settings, sweep, seeds, Options(**options))
    for name in [*stored, *changes]:
        if not name.startswith("algorithms"):
            experiment.check_name(name)
    experiment.check()
    return experiment


def read_source(source: Any) -> dict[str, Any]:
    """The table of settings that a `source`, as `plan` takes it, stands for."""
    config = getattr(source, "config", None)
    if isinstance(config, Config):  # a trainer
        return {"env": source.env_source} | config.given
    if hasattr(type(source), "np_random"):  # one of Gymnasium's simulators, or a vector of them
        return {"env": source, "num_envs": getattr(source, "num_envs", 1)}
    if not isinstance(source, str | os.PathLike):
        return {"env": source}
    name = os.fspath(source)
    refuse_model_file(name)
    if name in PRESETS:
        return read_file(PRESETS[name])
    has_suffix = ".toml" in name.lower() or name.lower().endswith(YAML_SUFFIXES)
    # Unlike `Path.is_file`, `os.path.isfile` takes text that is too long to be a path.
    if has_suffix or (os.path.isfile(name) and not name.endswith(".py")):  # noqa: PTH113
        return read_file(local_path(name))
    if os.path.isfile(Path(name, "experiment.toml")):  # noqa: PTH113
        raise UsageError(f"{name} is a run. Use resume, or train {Path(name, 'experiment.toml')}.")
    may_be_an_id = any(mark in name for mark in "-/:.")  # every environment's id has one of these
    if not may_be_an_id and get_close_matches(name.lower(), PRESETS):
        raise unknown_name("preset", name, PRESETS)
    return {"env": name}


def _has_unchosen_first_values(source: Any, stored: Mapping[str, Any]) -> bool:
    """Whether `source` holds first values, such as `initial_std`, that the user didn't choose.

    A preset does, and so does a run's own `experiment.toml`, which spells out every default.
    """
    if not isinstance(source, str | os.PathLike):
        return False
    folder = Path(source).parent
    is_of_a_run = Path(source).name == "experiment.toml" and (folder / MANIFEST).is_file()
    if not is_of_a_run:
        return source in PRESETS
    if stored.get("init_from", "none") == "none":
        return True
    # A run with `init_from` stores only the first values that were given, unless its format is old.
    return RunDirectory(folder).record(0) is None


def _without_first_values(stored: dict[str, Any]) -> dict[str, Any]:
    """Drop settings such as `initial_std`, which would undo what `init_from` has learned."""
    swept_algorithms = kind.dotted(stored.get("sweep", {})).get("algorithm")
    first_values = set()
    for algorithm in chosen_algorithms(stored, swept_algorithms):
        for name, declaration in settings_of(algorithm).items():
            if declaration.is_first_value:
                first_values.add(name)

    def without_them(table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in table.items() if name not in first_values}

    kept = without_them(stored)
    if "algorithms" in kept:
        kept["algorithms"] = {key: without_them(table) for key, table in kept["algorithms"].items()}
    return kept


def _without_overridden(stored: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`stored` without the entries that would undo one of the `changes`.

    For example, giving `lr` drops a preset's schedule of `lr`.
    """
    changed = set(kind.dotted(changes))
    changed.update(kind.dotted(kind.table("sweep", changes.get("sweep", {}))))
    for name in list(changed):
        if name.startswith("env_options."):  # some libraries take a parameter as an option too
            changed.add(name.replace("env_options.", "env_params.", 1))

    # With its table's prefix, each key is the dotted name of what it sets.
    prefixes = {"schedule": "", "env_params": "env_params.", "randomize": "env_params."}
    stored = dict(stored)
    for table, prefix in prefixes.items():
        if not isinstance(stored.get(table), Mapping):
            continue
        entries = kind.dotted(stored[table])
        kept = {}
        for name, value in entries.items():
            # A function stays, since it may read the changed value from `hyper`.
            is_function = callable(value) or is_reference(value)
            if prefix + name not in changed or is_function:
                kept[name] = value
        if len(kept) < len(entries):
            stored[table] = kept
    return stored


def _pop_seeds(stored: dict[str, Any], changes: dict[str, Any]) -> list[int]:
    """Take `seeds` and `seed` out of both tables. `seeds` is a list, or a count from `seed` on."""
    if sweeps.is_list(changes.get("seeds")):
        stored.pop("seed", None)
    seeds = changes.pop("seeds", stored.pop("seeds", 1))
    first = changes.pop("seed", stored.pop("seed", None))
    if not sweeps.is_list(seeds):
        start = SEED("seed", 0 if first is None else first)
        count = kind.whole(1, MOST_MEMBERS)("seeds", seeds)
        seeds = range(start, start + count)
    elif first is not None:
        raise UsageError(f"seed = {first!r} has no effect beside a list of seeds. Drop one.")
    return [SEED("seed", seed) for seed in sweeps.distinct("seeds", seeds)]


def _pop_options(stored: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Take the run's `Options` out of both tables. Those in `changes` win."""
    options: dict[str, Any] = {}
    for table in (stored, changes):
        for name in list(table):
            if name.partition(".")[0] in OPTION_FIELDS:
                options = merged(options, name, table.pop(name))
    return options


def _change_each_algorithm(
    stored: Any, changes: Mapping[str, Any], new_sweep: Mapping[str, Any], chosen: list[str]
) -> dict[str, Any]:
    """The `stored` settings of each algorithm, with `changes` replacing those that they name.

    If the user has chosen the algorithms anew, those that aren't `chosen` are dropped.
    """
    by_key: dict[str, Any] = {}
    for key, table in kind.table("algorithms", stored).items():
        by_key[key] = kind.table(f"algorithms.{key}", table)
    if "algorithm" in changes or "algorithm" in new_sweep:
        chosen_keys = [algorithms.table_key(algorithm) for algorithm in chosen]
        by_key = {key: table for key, table in by_key.items() if key in chosen_keys}
    for name, value in changes.items():
        for key, table in by_key.items():
            if name.partition(".")[0] in table:
                by_key[key] = merged(table, name, value)
    return by_key


def _refuse_set_and_swept(set_names: Collection[str], sweep: Mapping[str, sweeps.Axis]) -> None:
    """Refuse a setting that is given a fixed value, and is also swept."""
    for name, axis in sweep.items():
        values = sweeps.as_written(axis) if isinstance(axis, list) else [axis.text]
        for value in values:
            # A swept value may be a table, and then it sweeps each name within it.
            for swept_name in kind.dotted({name: value}):
                if swept_name in set_names:
                    raise UsageError(f"{swept_name} is both set and swept. Drop one of the two.")
