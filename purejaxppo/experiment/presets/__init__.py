"""Tuned settings. Each is an experiment file whose first line says what it is.

`NAME` is for the default algorithm, and `NAME_FAMILY` is the same task for another.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from purejaxppo.config import OPTION_FIELDS, SETTINGS, algorithms, settings_of
from purejaxppo.experiment.files import read_file

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def describe_preset(name: str) -> str:
    """The comment in the preset's first line."""
    lines = PRESETS[name].read_text(encoding="utf-8").splitlines()
    return lines[0].removeprefix("# ")


def read_preset(name: str, chosen: Sequence[str]) -> dict[str, Any]:
    """The preset's task, with each algorithm's own tuning for it, or else with its defaults.

    Args:
        name: A key of `PRESETS`.
        chosen: The algorithms that will train on the task.

    Returns:
        An experiment's table. What belongs to each algorithm is under `algorithms`.
    """
    preset = read_file(PRESETS[name])
    task = name.removesuffix(f"_{preset.get('algorithm')}")
    table = {}
    for key, value in preset.items():
        if key.startswith("env") or key in OPTION_FIELDS:
            table[key] = value
    table["algorithms"] = {}
    for algorithm in chosen:
        table["algorithms"][algorithms.table_key(algorithm)] = _tuning(algorithm, task, preset)
    return table


def _tuning(algorithm: str, task: str, preset: Mapping[str, Any]) -> dict[str, Any]:
    """One algorithm's settings for a task. `preset` may have been tuned for another algorithm."""
    module = algorithms.load(algorithm)
    tuned_name = task if module.FAMILY == algorithms.DEFAULT else f"{task}_{module.FAMILY}"
    if tuned_name in PRESETS:
        values = read_file(PRESETS[tuned_name])
    else:
        values = _task_settings(preset, module.DEFAULTS)
    declared = settings_of(algorithm)
    return {name: values[name] for name in values if name in declared and name != "algorithm"}


def _task_settings(preset: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of `preset` that also suit an algorithm that it wasn't tuned for.

    They are the shared settings that aren't in the algorithm's own `defaults`. Hyperparameters are
    left out, except those in `extra`, which belong to the preset's extensions.
    """
    settings = {}
    for name, value in preset.items():
        if name not in SETTINGS or name in defaults:
            continue
        if name == "extra" or not SETTINGS[name].is_traced:
            settings[name] = value
    return settings
