"""Tuned settings. Each is an experiment file whose first line says what it is.

`NAME` is for the default algorithm, and `NAME_FAMILY` is the same task for another.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from purejaxppo.config import OPTION_FIELDS, SETTINGS, algorithms, settings_of
from purejaxppo.experiment.files import read_file

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def describe_preset(name: str) -> str:
    return PRESETS[name].read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")


def read_preset(name: str, chosen: Sequence[str]) -> dict[str, Any]:
    """The preset's task, with each algorithm's own tuning for it, or else with its defaults."""
    stored = read_file(PRESETS[name])
    task, own = name.removesuffix(f"_{stored.get('algorithm')}"), {}
    for algorithm in chosen:
        module = algorithms.load(algorithm)
        tuned = PRESETS.get(
            task if module.FAMILY == algorithms.DEFAULT else f"{task}_{module.FAMILY}"
        )
        of_task = {n for n, x in SETTINGS.items() if n == "extra" or not x.is_traced} - {
            *module.DEFAULTS
        }
        values = read_file(tuned) if tuned else {n: x for n, x in stored.items() if n in of_task}
        kept = settings_of(algorithm).keys() - {"algorithm"}
        own[algorithms.table_key(algorithm)] = {n: x for n, x in values.items() if n in kept}
    shared = {n: x for n, x in stored.items() if n.startswith("env") or n in OPTION_FIELDS}
    return shared | {"algorithms": own}
