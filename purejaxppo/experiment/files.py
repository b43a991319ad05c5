"""Experiment files: TOML or YAML, with code named as `file.py:Name` or `package.module:Name`.

Such text is a *reference*. A *table* is a dict of settings, as these files hold them.
"""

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
from purejaxppo.config.references import code_name, is_object_placeholder
from purejaxppo.config.settings import values_in

YAML_SUFFIXES = (".yaml", ".yml")
_FILE_REFERENCE = re.compile(r"(.+\.py)(:\w+)?")  # its groups are the file, and any `:Name`
_NONE = "<None>"  # what a file holds for None where the word "none" might be a true value


def read_file(path: Path) -> dict[str, Any]:
    """The table in a TOML or YAML file. The Python files that it names get their whole paths."""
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
        line = _faulty_line(text, error)
        raise UsageError(
            f"{path} isn't valid TOML: {error}, in {line}. Use plain spaces, straight quotes "
            "around text, / in paths, and values such as 0.5, 3e-4 and true."
        ) from None
    kind.check_depth(str(path), stored)
    if not isinstance(stored.get("env", ""), str):
        raise kind.invalid("env", stored["env"], 'an id in quotes, such as "CartPole-v1"')

    def restore(value: Any) -> Any:
        return None if value == _NONE else with_absolute_path(value, path.parent)

    return map_values(stored, restore)


def _faulty_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """The line of `text` that a TOML error points at, quoted for a message."""
    found = re.search(r"at line (\d+)", str(error))
    if found is None:
        return "its last line"
    line = text.split("\n")[int(found[1]) - 1]
    return ascii(line)  # the escapes reveal curly quotes and no-break spaces


def _read_yaml(text: str, path: Path) -> dict[str, Any]:
    """The table in a YAML file's `text`, with numbers such as 3e-4 read as numbers."""
    import yaml

    class Loader(yaml.SafeLoader):
        """It refuses a repeated key, of which PyYAML would silently keep the last."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            names = [key.value for key, _ in node.value]
            for name in names:
                if names.count(name) > 1:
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
    """`table` in TOML's types, with paths that mean the same from any working directory."""
    # For our own settings, None becomes "none", as users write it. Anywhere else, as among an
    # environment's arguments, that word might be a true value, so `_storable` writes `_NONE`.
    changed = dict(table)
    for name, value in table.items():
        if value is None and name != "env":
            changed[name] = "none"
    if "algorithms" in table:
        by_algorithm = table["algorithms"].items()
        changed["algorithms"] = {key: _none_as_text(values) for key, values in by_algorithm}
    changed["env_params"] = map_values(table.get("env_params", {}), kind.without_arrays)
    return map_values(changed, _storable)


def as_toml(table: Mapping[str, Any], comment: str) -> str:
    """The text of a TOML file that holds `table`, with `comment` as its first line."""
    document = storable(table)
    # tomlkit would move a list of tables to the end, but the order of a sweep's settings decides
    # the members' numbers. An inline array stays in its place.
    for name, values in document.get("sweep", {}).items():
        if isinstance(values, list):
            inline = tomlkit.array()
            inline.extend(values)
            document["sweep"][name] = inline
    return f"# {comment}\n{tomlkit.dumps(document)}"


def source_file(value: Any) -> Path | None:
    """The file in the text `file.py` or `file.py:Name`. For any other value, None."""
    found = _FILE_REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return local_path(found[1]) if found else None


def with_file_replaced(code: str, file: Path) -> str:
    """The reference `code`, with `file` in place of its own file, and with the same `:Name`."""
    return _FILE_REFERENCE.sub(lambda found: f"{file}{found[2] or ''}", code)


def copy_of(source: Path, folder: Path) -> Path:
    """Where the run in `folder` keeps its copy of a Python file: code/DIGEST/NAME.py.

    The digest is of the original's folder, so files that were together stay together.
    """
    last_two_folders = "/".join(source.parent.parts[-2:])
    if re.fullmatch(r"code/[0-9a-f]{8}", last_two_folders):  # it is some run's copy already
        digest = source.parent.name
    else:
        digest = sha256(bytes(source.parent)).hexdigest()[:8]
    return folder / "code" / digest / source.name


def with_absolute_path(value: Any, folder: Path) -> Any:
    """A reference to code, with its file's whole path. Any other value comes back as it is.

    The file is looked for in `folder`, then in the working directory, and then among the copies
    that a run in `folder` keeps.
    """
    source = source_file(value)
    if source is None:
        return value
    for place in (folder / source, source, copy_of(source, folder)):
        if place.is_file():
            return with_file_replaced(value, place.resolve())
    return value


def refuse_missing_objects(table: Mapping[str, Any]) -> None:
    """Refuse the text `<object: Name>` in a stored setting, where that object is needed again."""
    for name, value in table.items():
        if name == "init_from":  # a run keeps the weights that it starts from
            continue
        for entry in values_in(value):
            if not is_object_placeholder(entry):
                continue
            # A run keeps its opponent and its teacher as files.
            is_kept = code_name(entry) in ("Policy", "JointPolicy") and name != "sweep"
            if not is_kept:
                raise UsageError(
                    f"{name} held a Python object ({code_name(entry)}), which a file can't store. "
                    f"Give it again, as in pj.resume(path, {name}=...) or "
                    f"pj.load(path, {name}=...), or name it as file.py:Name."
                )


def map_values(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each single value within nested tables and lists."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: map_values(entry, change) for key, entry in value.items()}
    if kind.is_sequence(value):
        return [map_values(entry, change) for entry in value]
    return change(value)


def with_text_replaced(table: dict[str, Any], replacements: Mapping[str, str]) -> dict[str, Any]:
    """`table`, where each value that is a key of `replacements` has been replaced."""

    def replace(value: Any) -> Any:
        return replacements.get(value, value) if isinstance(value, str) else value

    if not replacements:
        return table
    return map_values(table, replace)


def _none_as_text(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: "none" if value is None else value for name, value in settings.items()}


def _storable(value: Any) -> Any:
    """One value in TOML's types. Code becomes `module:Name` if importable, or `<object: Name>`."""
    if value is None:
        return _NONE
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        value = kind.without_arrays(value)
    if isinstance(value, str | int | float):
        return with_absolute_path(value, Path())
    module = getattr(value, "__module__", "")
    name = "dict" if isinstance(value, Mapping) else kind.plain(value)
    is_importable = module != "__main__" and not str(module).startswith(PREFIX)
    if is_importable and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    return f"<object: {name}>"
