"""Finding the algorithm that a setting names: one of ours, or a user's file."""

import os
import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from purejaxppo.config.errors import UsageError, blaming, unknown_name
from purejaxppo.config.paths import local_path
from purejaxppo.config.projects import run_file
from purejaxppo.config.settings import plain

FOLDER = Path(__file__).parents[1] / "algorithms"
DEFAULT = "ppo"
BUILT_IN = (DEFAULT, *sorted({path.stem for path in FOLDER.glob("[a-z]*.py")} - {DEFAULT}))
_PARTS = (
    "FAMILY", "SETTINGS", "DEFAULTS", "LACKS", "CHARTS", "SIGNS",
    "heads", "interpret", "init", "act", "learn",
)  # fmt: skip
# Signs of trouble for any algorithm, since the trainer logs their metrics.
_CLIPPED_REWARD = {
    "metric": "clipped_reward_share",
    "when": "mean_above",
    "limit": 0.05,
    "says": "In {who}, reward_clip cuts away over 5% of the reward, so rare large rewards count "
    "for too little.",
    "advice": ["raise reward_clip"],
}
_AT_A_BOUND = {
    "metric": "at_bound_share",
    "when": "median_above",
    "limit": 0.95,
    "says": "In {who}, over 95% of the actions are at a bound of their Box, so the policy hardly "
    "tries any others. That is right only if the best actions are there.",
    "advice": ["raise bounds_coef"],
}
# Each file as it last ran. A `Hyper` is made before it meets its algorithm, and may be for any.
files: dict[str, ModuleType] = {}


def parse(name: str, value: Any) -> str:
    """A built-in name, or the whole path of a file, which it runs if that is new or edited."""
    value = getattr(value, "__file__", value)
    if not (isinstance(value, str | os.PathLike) and os.fspath(value).endswith(".py")):
        if value not in BUILT_IN:
            raise unknown_name(name, value, [*BUILT_IN, "FILE.py"])
        return value
    if not (path := local_path(value).resolve()).is_file():
        raise UsageError(f"{name} names a file that doesn't exist: {path}")
    with blaming(path.name):
        module = run_file(path)
    if missing := [part for part in _PARTS if not hasattr(module, part)]:
        raise UsageError(
            f"{path} lacks {', '.join(missing)}, which every algorithm has. To start from one of "
            f"ours, run: purejaxppo algorithms {DEFAULT} > mine.py"
        )
    charts = module.CHARTS.values() if isinstance(module.CHARTS, dict) else [None]
    for entries, fields in (charts, {"title"}), (module.SIGNS, {"metric", "when", "limit", "says"}):
        if not all(isinstance(each, dict) and fields <= each.keys() for each in entries):
            raise UsageError(
                f"{path} has a chart or a sign that lacks {', '.join(sorted(fields))}."
            )
    files[str(path)] = module
    return str(path)


def load(algorithm: str) -> ModuleType:
    if algorithm in BUILT_IN:
        return import_module(f"purejaxppo.algorithms.{algorithm}")
    return files.get(algorithm) or files[parse("algorithm", algorithm)]


def function(algorithm: str, module: ModuleType, name: str) -> Any:
    """Whatever a user's function raises names their own line."""
    own = getattr(module, name)
    return own if algorithm in BUILT_IN else blaming(label(algorithm))(own)


def optional_part(algorithm: str, name: str, default: Any) -> Any:
    """What a file may leave out. It then has that of the built-in algorithm of its family."""
    module = load(algorithm)
    if not hasattr(module, name) and module.FAMILY in BUILT_IN:
        module = load(module.FAMILY)
    return getattr(module, name, default)


def diagnostics(chosen: Iterable[str]) -> dict[str, Any]:
    """For a run's manifest, so that a report can draw them without running the file."""
    found = {}
    for algorithm in chosen:
        module = load(algorithm)
        signs = [*module.SIGNS, _CLIPPED_REWARD, _AT_A_BOUND]
        found[label(algorithm)] = plain({"charts": module.CHARTS, "signs": signs})
    return found


def label(algorithm: str) -> str:
    return Path(algorithm).name


def table_key(algorithm: str) -> str:
    """Its name in the table `algorithms`, where a dot would reach further in."""
    return re.sub(r"\W", "_", label(algorithm))
