"""Experiment files: TOML or YAML, with code named as `file.py:Name` or `package.module:Name`."""

import re
import sys
import tomllib
from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import tomlkit

from purejaxppo.config import UsageError, local_path
from purejaxppo.config import settings as kind
from purejaxppo.config.projects import PREFIX
from purejaxppo.config.references import code_name, is_object
from purejaxppo.config.settings import values_in

YAML_SUFFIXES = (".yaml", ".yml")
_FILE_REFERENCE = re.compile(r"(.+\.py)(:\w+)?")
_NONE = "<None>"


def read_file(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        is_yaml = path.suffix.lower() in YAML_SUFFIXES
        stored = _read_yaml(text, path) if is_yaml else tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    except RecursionError:
        raise kind.too_deep(str(path)) from None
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
    kind.check_depth(str(path), stored)
    if not isinstance(stored.get("env", ""), str):
        raise kind.invalid("env", stored["env"], 'an id in quotes, such as "CartPole-v1"')
    return map_values(
        stored, lambda value: None if value == _NONE else anchored(value, path.parent)
    )


def _read_yaml(text: str, path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            names = [key.value for key, _ in node.value]
            for name in (name for name in names if names.count(name) > 1):
                raise UsageError(f"{path} sets {name} twice. Remove one.")
            return super().construct_mapping(node, deep)

    try:
        stored = yaml.load(text, Loader)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise UsageError(f"{path} isn't valid YAML: {cause}") from None
    if not (isinstance(stored, dict) and all(isinstance(name, str) for name in stored)):
        raise UsageError(f"{path} must hold settings by name, with lines such as `lr: 3e-4`.")
    kind.check_depth(str(path), stored)
    return map_values(stored, kind.as_number)


def storable(table: Mapping[str, Any]) -> dict[str, Any]:
    """`table` in TOML's types, meaning the same from any working directory."""
    # Our own settings take the word that users write; an environment's arguments may not.
    ours: dict[str, Any] = {
        name: "none" for name, x in table.items() if x is None and name != "env"
    }
    if "algorithms" in table:
        ours["algorithms"] = {
            key: {name: "none" if x is None else x for name, x in own.items()}
            for key, own in table["algorithms"].items()
        }
    numbers = {"env_params": map_values(table.get("env_params", {}), _listed)}
    return map_values({**table, **ours, **numbers}, _storable)


def as_toml(table: Mapping[str, Any], comment: str) -> str:
    document = storable(table)
    # As [[tables]], some axes would move to the end, and their order numbers the members.
    for name, values in document.get("sweep", {}).items():
        if isinstance(values, list):
            document["sweep"][name] = inline = tomlkit.array()
            inline.extend(values)
    return f"# {comment}\n{tomlkit.dumps(document)}"


def source_file(value: Any) -> Path | None:
    found = _FILE_REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return local_path(found[1]) if found else None


def at_place(code: str, file: Path) -> str:
    """The same code, in another file."""
    return _FILE_REFERENCE.sub(lambda found: f"{file}{found[2] or ''}", code)


def copy_of(source: Path, folder: Path) -> Path:
    """Where a run keeps a Python file that it names."""
    is_copy = re.fullmatch(r"code/[0-9a-f]{8}", "/".join(source.parent.parts[-2:]))
    home = source.parent.name if is_copy else sha256(bytes(source.parent)).hexdigest()[:8]
    return folder / "code" / home / source.name


def refuse_missing_objects(table: Mapping[str, Any]) -> None:
    """A policy isn't missed, since a run keeps its start, its opponent and its teacher."""
    for name, value in table.items():
        for entry in filter(is_object, values_in(value)):
            is_policy = code_name(entry) in ("Policy", "JointPolicy")
            if not (name == "init_from" or (is_policy and name != "sweep")):
                raise UsageError(
                    f"{name} held a Python object ({code_name(entry)}), which a file can't store. "
                    f"Give it again, as in pj.resume(path, {name}=...) or "
                    f"pj.load(path, {name}=...), or name it as file.py:Name."
                )


def map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: map_values(entry, change) for key, entry in value.items()}
    if kind.is_sequence(value):
        return [map_values(entry, change) for entry in value]
    return change(value)


def with_text_replaced(table: dict[str, Any], replacements: Mapping[str, str]) -> dict[str, Any]:
    if not replacements:
        return table
    return map_values(table, lambda x: replacements.get(x, x) if isinstance(x, str) else x)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _storable(value: Any) -> Any:
    if value is None:
        return _NONE
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        value = _listed(value)
    if isinstance(value, str | int | float):
        return anchored(value, Path())
    module = getattr(value, "__module__", "")
    name = "dict" if isinstance(value, Mapping) else kind.plain(value)
    is_importable = module != "__main__" and not str(module).startswith(PREFIX)
    if is_importable and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    return f"<object: {name}>"


def anchored(value: Any, folder: Path) -> Any:
    """Code that a file names is looked for beside it, as it is written, and in a run's copies."""
    source = source_file(value)
    if source is None:
        return value
    places = folder / source, source, copy_of(source, folder)
    found = next((place for place in places if place.is_file()), None)
    return at_place(value, found.resolve()) if found else value
