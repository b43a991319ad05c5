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
_OTHERS = sorted(path.stem for path in FOLDER.glob("[a-z]*.py") if path.stem != DEFAULT)
BUILT_IN = (DEFAULT, *_OTHERS)

# What every algorithm's file must define.
_REQUIRED_CONSTANTS = ("FAMILY", "SETTINGS", "DEFAULTS", "LACKS", "CHARTS", "SIGNS")
_REQUIRED_FUNCTIONS = ("heads", "interpret", "init", "act", "learn")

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

# The users' algorithms that this process has loaded, by path. A `Hyper` is made before it is known
# which algorithm it is for, so it accepts the hyperparameters of any of these.
files: dict[str, ModuleType] = {}


def parse(name: str, value: Any) -> str:
    """Check the setting `algorithm`. If it names a file that is new or edited, run that file.

    Args:
        name: The setting's name, for messages.
        value: A built-in algorithm's name, the path of a Python file, or that file as a module.

    Returns:
        The built-in name, or the file's absolute path.
    """
    value = getattr(value, "__file__", value)
    is_file = isinstance(value, str | os.PathLike) and os.fspath(value).endswith(".py")
    if not is_file:
        if value not in BUILT_IN:
            raise unknown_name(name, value, [*BUILT_IN, "FILE.py"])
        return value

    path = local_path(value).resolve()
    if not path.is_file():
        raise UsageError(f"{name} names a file that doesn't exist: {path}")
    with blaming(path.name):
        module = run_file(path)
    _check_module(module, path)
    files[str(path)] = module
    return str(path)


def load(algorithm: str) -> ModuleType:
    """The module of an algorithm, given its name or path as `parse` returns it."""
    if algorithm in BUILT_IN:
        return import_module(f"purejaxppo.algorithms.{algorithm}")
    if algorithm not in files:
        algorithm = parse("algorithm", algorithm)
    return files[algorithm]


def function(algorithm: str, module: ModuleType, name: str) -> Any:
    """The algorithm's function `name`. If it is a user's, an error in it names the user's line."""
    if algorithm in BUILT_IN:
        return getattr(module, name)
    with_blame = blaming(label(algorithm))
    return with_blame(getattr(module, name))


def optional_part(algorithm: str, name: str, default: Any) -> Any:
    """The constant `name` in the algorithm's file, or else in the built-in one that it copies.

    The file names that built-in algorithm as its `FAMILY`. If neither has it, this gives `default`.
    """
    module = load(algorithm)
    if not hasattr(module, name) and module.FAMILY in BUILT_IN:
        module = load(module.FAMILY)
    return getattr(module, name, default)


def diagnostics(chosen: Iterable[str]) -> dict[str, Any]:
    """Each algorithm's charts, and the shapes of curves that the report warns of, as JSON.

    A run's manifest holds them, so that a report can show them without running the file.
    """
    by_label = {}
    for algorithm in chosen:
        module = load(algorithm)
        signs = [*module.SIGNS, _CLIPPED_REWARD, _AT_A_BOUND]
        by_label[label(algorithm)] = plain({"charts": module.CHARTS, "signs": signs})
    return by_label


def label(algorithm: str) -> str:
    """The name to show, such as "ppo" or "mine.py"."""
    return Path(algorithm).name


def table_key(algorithm: str) -> str:
    """The algorithm's key in the setting `algorithms`, such as "mine_py", which has no dot."""
    return re.sub(r"\W", "_", label(algorithm))


def _check_module(module: ModuleType, path: Path) -> None:
    """Refuse an algorithm's file that lacks a required function, constant or field."""
    required = _REQUIRED_CONSTANTS + _REQUIRED_FUNCTIONS
    missing = [part for part in required if not hasattr(module, part)]
    if missing:
        raise UsageError(
            f"{path} lacks {', '.join(missing)}, which every algorithm has. To start from one of "
            f"ours, run: purejaxppo algorithms {DEFAULT} > mine.py"
        )
    # If `CHARTS` is no dict, it is refused as a chart that lacks its title.
    charts = module.CHARTS.values() if isinstance(module.CHARTS, dict) else [None]
    _check_fields(charts, {"title"}, path)
    _check_fields(module.SIGNS, {"metric", "when", "limit", "says"}, path)


def _check_fields(entries: Iterable[Any], fields: set[str], path: Path) -> None:
    """Refuse an entry of the file's `CHARTS` or `SIGNS` that lacks one of these `fields`."""
    for entry in entries:
        if not (isinstance(entry, dict) and fields.issubset(entry)):
            raise UsageError(
                f"{path} has a chart or a sign that lacks {', '.join(sorted(fields))}."
            )
