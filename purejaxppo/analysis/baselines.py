"""The scores that stand for 0 and 1 on each task, such as a random policy's and an expert's."""

import csv
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from purejaxppo.config import UsageError, local_path, settings

Baselines = dict[str, tuple[float, float]]
_HEADS = ("task", "low", "high")


def read_baselines(given: Any) -> Baselines | None:
    """From a mapping of tasks to pairs, or from a CSV file."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        return {str(task): _pair(f"baselines[{task!r}]", pair) for task, pair in given.items()}
    if not isinstance(given, str | os.PathLike):
        raise settings.invalid("baselines", given, 'a CSV file, or {"CartPole-v1": (20, 500)}')
    path, found = local_path(given), Baselines()
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        delimiter = max(",;\t", key=lines[0].count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = {
            n: [x.strip() for x in row] for n, row in enumerate(reader, 1) if "".join(row).strip()
        }
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}.") from None
    except (UnicodeDecodeError, csv.Error):
        raise UsageError(f"{path} isn't UTF-8 text. Save it as CSV UTF-8.") from None
    heads = [head.lower() for head in rows.pop(1, [])]
    if any(heads.count(head) != 1 for head in _HEADS):
        raise UsageError(f"The first line of {path} must name the columns task, low and high.")
    for number, row in rows.items():
        where, cells = f"Line {number} of {path}", dict(zip(heads, row, strict=False))
        task, *pair = (cells.get(head, "") for head in _HEADS)
        if any(row[len(heads) :]):
            raise UsageError(f"{where} has too many cells. Quote a task that has a comma.")
        if task in found:
            raise UsageError(f"{where} names {task} a second time. Remove one.")
        found[task] = _pair(where, [_with_point(where, cell, delimiter) for cell in pair])
    return found


def _with_point(where: str, cell: str, delimiter: str) -> str:
    """Where semicolons part the cells, a comma marks decimals and a point may mark thousands."""
    cell = re.sub(r"(?<=\d)[ \xa0\u202f'](?=\d{3})", "", cell.replace("−", "-"))
    unclear = r"\." if delimiter == ";" else ","
    if re.fullmatch(rf"-?[1-9]\d{{0,2}}{unclear}\d{{3}}", cell):
        raise UsageError(
            f"{where} has {cell}, whose mark may part thousands or decimals. Write it as "
            f"{re.sub('[.,]', '', cell)}, or with another number of decimals."
        )
    if re.fullmatch(r"-?\d{1,3}(,\d{3})+\.\d+", cell):
        return cell.replace(",", "")
    if re.fullmatch(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?", cell):
        return cell.replace(".", "").replace(",", ".")
    return cell


def _pair(where: str, pair: Any) -> tuple[float, float]:
    try:
        low, high = map(float, [] if isinstance(pair, str) else pair)
    except (TypeError, ValueError):
        low = high = math.nan
    if not math.isfinite(high - low) or low == high:
        raise UsageError(
            f"{where} has {pair!r}, but needs two different numbers, written as in -1200.5: the "
            "scores that count as 0 and as 1."
        )
    return low, high
