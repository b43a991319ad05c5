"""The page's frame, and its comparison over tasks. Python computes, and the browser selects."""

from collections.abc import Mapping, Sequence
from typing import Any

from purejaxppo.analysis import formats, sheets, titles
from purejaxppo.analysis.baselines import Baselines
from purejaxppo.analysis.benchmark import Benchmark
from purejaxppo.analysis.comparison import EnvComparison, defines_task
from purejaxppo.analysis.latex import as_latex
from purejaxppo.analysis.methods import method_choices
from purejaxppo.config import UsageError, settings
from purejaxppo.viz import style


def page_content(
    offered: Mapping[str, Sequence[str]], compared: Sequence[EnvComparison]
) -> dict[str, Any]:
    """`offered` has each environment's runs. The caller adds `env`, `pages` and `tasks`."""
    has_variants = any(defines_task(name) for each in compared for name in each.settings)
    return {
        "environments": [{"name": name, "runs": runs} for name, runs in offered.items()],
        "hasTasks": len(offered) > 1 or has_variants,
        "pages": [],
        "tasks": None,
        "colours": style.COLOURS + style.MORE_COLOURS,
        "mostDrawn": len(style.COLOURS),
        "returns": [*titles.RETURNS.items()],
        "aggregates": [*titles.AGGREGATE_TITLES.items()],
        "total": titles.TOTAL,
    }


def tasks_content(compared: Sequence[EnvComparison], baselines: Baselines | None) -> list[Any]:
    """For each way to tell methods apart, its tables, or why there are none."""
    try:
        ways = method_choices(compared) if compared else []
        benchmarks = [Benchmark(each, baselines) for each in ways]
    except UsageError as error:
        return [{"name": "", "problem": str(error)}]
    return settings.plain([*map(_benchmark_content, benchmarks)])


def _benchmark_content(benchmark: Benchmark) -> dict[str, Any]:
    content: dict[str, Any] = {"name": ", ".join(benchmark.by), "notes": benchmark.notes}
    content |= {"methods": benchmark.methods, "tasks": benchmark.tasks}
    content["interval"] = titles.INTERVAL_TITLES[benchmark.intervals]
    for name in sheets.ACROSS_TASKS:
        sheet = sheets.across_tasks(benchmark, name)
        own = content[f"{name}Sheet"] = as_records(sheet)
        if name in ("aggregates", "tasks"):
            own |= as_table(sheet)
        if name not in ("profiles", "scores"):
            own["latex"] = as_latex(sheet)
    return content


def as_records(sheet: formats.Sheet) -> dict[str, Any]:
    table = sheet.table.astype(object)
    records = table.where(table.notna(), None).to_numpy().tolist()
    return {"caption": sheet.caption, "columns": [*table], "records": records}


def as_table(sheet: formats.Sheet) -> dict[str, Any]:
    cells = formats.as_cells(sheet.table)
    return {"heads": cells.columns.tolist(), "cells": cells.to_numpy().tolist()}
