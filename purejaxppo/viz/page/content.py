"""The page's frame, and its comparison over tasks. Python computes, and the browser selects."""

from collections.abc import Mapping, Sequence
from typing import Any

from purejaxppo.analysis import formats, sheets, titles
from purejaxppo.analysis.baselines import Baselines
from purejaxppo.analysis.benchmark import Benchmark, defines_task, method_choices
from purejaxppo.analysis.comparison import EnvComparison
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
        "colours": style.COLOURS,
        "returns": [*titles.RETURNS.items()],
        "diagnostics": [*titles.DIAGNOSTICS.items()],
        "aggregates": [*titles.AGGREGATE_TITLES.items()],
        "total": titles.TOTAL,
    }


def tasks_content(compared: Sequence[EnvComparison], baselines: Baselines | None) -> list[Any]:
    """For each way to tell methods apart, its tables, or why there are none."""
    choices = []
    for by in method_choices(compared) if compared else []:
        choice: dict[str, Any] = {"name": ", ".join(by)}
        try:
            benchmark = Benchmark(compared, by, baselines)
        except UsageError as error:
            choices.append(choice | {"problem": str(error)})
            continue
        choice |= {"methods": benchmark.methods, "tasks": benchmark.tasks, "notes": benchmark.notes}
        for name in sheets.ACROSS_TASKS:
            sheet = sheets.across_tasks(benchmark, name)
            choice[f"{name}Sheet"] = as_files(sheet, latex=name not in ("profiles", "scores"))
            if name != "tasks":
                choice[f"{name}Sheet"]["rows"] = sheet.table.to_dict("records")
            if name in ("aggregates", "tasks"):
                choice[f"{name}Sheet"] |= as_table(sheet)
        choices.append(choice)
    return settings.plain(choices)


def as_files(sheet: formats.Sheet, latex: bool = True) -> dict[str, Any]:
    """The very text that the command writes."""
    files = {"caption": sheet.caption, "csv": formats.as_csv(sheet.table)}
    return files | {"latex": formats.as_latex(sheet)} if latex else files


def as_table(sheet: formats.Sheet) -> dict[str, Any]:
    cells = formats.as_cells(sheet.table)
    return {"heads": cells.columns.tolist(), "cells": cells.to_numpy().tolist()}
