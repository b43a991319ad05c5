"""From a preset, a file, an environment or a trainer, and the user's changes, to members."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from purejaxppo import settings as kind
from purejaxppo.config import CONFIG_FIELDS, Config
from purejaxppo.errors import UsageError, unknown_name
from purejaxppo.population.members import Member, assign, expand
from purejaxppo.presets import PRESETS

_SEED = kind.whole(0, 2**32 - 1)
_MOST_SEEDS = 1_000_000


def plan_members(source: Any, changes: Mapping[str, Any]) -> list[Member]:
    """`changes` holds what a file may hold, and wins over `source`."""
    stored, changes = _read_source(source), dict(changes)
    seeds = _seeds(
        changes.pop("seeds", stored.pop("seeds", 1)), changes.pop("seed", stored.pop("seed", None))
    )
    fixed = kind.dotted(changes).keys()
    sweep = {k: v for k, v in _sweep(stored.pop("sweep", {})).items() if k not in fixed}
    for name, values in _sweep(changes.pop("sweep", {})).items():
        if name in fixed:
            raise UsageError(f"{name} is both set and swept. Drop one of the two.")
        sweep[name] = values

    settings: dict[str, Any] = {}
    for name, value in [*stored.items(), *changes.items()]:
        settings = assign(settings, name, value)
    return expand(settings, sweep, seeds)


def _read_source(source: Any) -> dict[str, Any]:
    config = getattr(source, "config", None)
    if isinstance(config, Config):  # a PPO
        return {"env": source.env} | {name: getattr(config, name) for name in CONFIG_FIELDS}
    if not isinstance(source, str | os.PathLike):
        return {"env": source}
    name = os.fspath(source)
    if name in PRESETS:
        return _read_file(PRESETS[name])
    if ".toml" in name.lower() or (Path(name).is_file() and not name.endswith(".py")):
        return _read_file(Path(name).expanduser())
    # Every environment id has one of these marks.
    if not set(name) & set("-/:.") and get_close_matches(name.lower(), PRESETS):
        raise unknown_name("preset", name, PRESETS)
    return {"env": name}


def _read_file(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        stored = tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} isn't UTF-8 text. Save it with the encoding UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        # Escaped, the line gives away curly quotes and no-break spaces.
        at = re.search(r"at line (\d+)", str(error))
        line = ascii(text.split("\n")[int(at[1]) - 1]) if at else "its last line"
        raise UsageError(
            f"{path} isn't valid TOML: {error}, in {line}. Use plain spaces, straight quotes "
            "around text, / in paths, and values such as 0.5, 3e-4 and true."
        ) from None
    if not isinstance(stored.get("env", ""), str):
        raise kind.invalid("env", stored["env"], 'an id in quotes, such as "CartPole-v1"')
    return _anchored(stored, path.parent)


def _anchored(value: Any, folder: Path) -> Any:
    """Code that a file names is looked for beside it, before the working directory."""
    if isinstance(value, dict):
        return {key: _anchored(entry, folder) for key, entry in value.items()}
    if isinstance(value, list):
        return [_anchored(entry, folder) for entry in value]
    reference = re.fullmatch(r"(.+\.py):(\w+)", value) if isinstance(value, str) else None
    if reference and (folder / reference[1]).is_file():
        return f"{(folder / reference[1]).resolve()}:{reference[2]}"
    return value


def _seeds(seeds: Any, first: Any) -> list[int]:
    if not _is_list(seeds):
        start = _SEED("seed", 0 if first is None else first)
        seeds = range(start, start + kind.whole(1, _MOST_SEEDS)("seeds", seeds))
    elif first is not None:
        raise UsageError(f"seed = {first!r} has no effect beside a list of seeds. Drop one.")
    return [_SEED("seed", seed) for seed in _distinct("seeds", seeds)]


def _sweep(sweep: Any) -> dict[str, list[Any]]:
    named = kind.dotted(kind.table("sweep", sweep))
    for name, values in named.items():
        if name in ("seed", "seeds"):
            raise UsageError("Seeds aren't swept. List them instead, as in seeds = [1, 2, 3].")
        if not _is_list(values):
            raise kind.invalid(f"sweep.{name}", values, "a list of values")
    return {name: _distinct(f"sweep.{name}", values) for name, values in named.items()}


def _is_list(value: Any) -> bool:
    is_scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar


def _distinct(name: str, values: Any) -> list[Any]:
    """A repeated value would train the same member twice, and pass for a second sample."""
    listed = [kind.freeze(x.tolist() if hasattr(x, "tolist") else x) for x in values]
    if not listed:
        raise kind.invalid(name, [], "at least one value")
    value, count = Counter(map(repr, listed)).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{name} lists {value} more than once. Remove the repeat.")
    return listed
