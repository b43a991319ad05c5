"""The studies across tasks, as the page gets them."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import Any

from purejaxppo.analysis import sheets
from purejaxppo.analysis.baselines import Baselines
from purejaxppo.analysis.benchmark import Benchmark
from purejaxppo.analysis.comparison import EnvComparison
from purejaxppo.analysis.methods import Study, find_studies
from purejaxppo.config import UsageError, settings
from purejaxppo.viz.page.tables import files_content, table_content, verdicts_content

_MOST_SMALLER_STUDIES = 10


def tasks_content(compared: Sequence[EnvComparison], baselines: Baselines | None) -> Any:
    """The `studies`, or else the `problem` that there is with them."""
    studies, problems = [], []
    try:
        found = find_studies(compared, []) if compared else []
    except UsageError as error:
        return {"studies": [], "problem": str(error)}
    for whole in found:
        try:
            for hidden, study in [((), whole), *islice(_smaller(whole), _MOST_SMALLER_STUDIES)]:
                studies.append(_study(Benchmark(compared, study, baselines)) | {"hidden": hidden})
        except UsageError as error:
            problems.append(str(error))
    return settings.plain({"studies": studies, "problem": " ".join(dict.fromkeys(problems))})


def _smaller(study: Study) -> Iterator[tuple[Sequence[str], Study]]:
    """Where a run holds all methods on a task, unticking it leaves a study of the other tasks."""
    holders = []
    for entry in study.entries:
        ours = [set(group.runs) for group in entry.groups.values() if not group.run.is_outside]
        holders.append(set.intersection(*ours) if ours else set())
    runs = sorted(set().union(*holders))
    for count in range(1, min(len(runs), len(study.entries) - 2) + 1):
        for hidden in combinations(runs, count):
            kept = [x for x, own in zip(study.entries, holders, strict=True) if not own & {*hidden}]
            if len(kept) > 1:
                yield hidden, study._replace(entries=kept)


def _study(benchmark: Benchmark) -> dict[str, Any]:
    content: dict[str, Any] = {
        "name": benchmark.name,
        "notes": benchmark.notes,
        "verdicts": verdicts_content(benchmark.standings, benchmark.scope),
        "methods": [{"name": row.label, "runs": row.runs} for row in benchmark.standings],
        "ourRuns": benchmark.study.runs,
        "taskNames": benchmark.task_names,
    }
    for name in sheets.ACROSS_TASKS:
        sheet = sheets.across_tasks([benchmark], name)
        if name in ("aggregates", "tasks"):
            content[name] = table_content(sheet)
        else:
            content[name] = files_content(sheet, has_latex=name == "improvement")
        content[name]["columns"] = sheet.table.to_dict("list")
    return content
