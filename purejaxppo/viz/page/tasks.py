"""The studies across tasks, as the page gets them.

A task is an environment with its options. A study is a set of methods that all have scores on the
same tasks. The viewer ticks the runs to show.
"""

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
    """The `studies` that can be shown, and as `problem`, why any others can't."""
    try:
        found = find_studies(compared, []) if compared else []
    except UsageError as error:
        return {"studies": [], "problem": str(error)}

    studies = []
    problems = []
    for full_study in found:
        try:
            smaller = islice(_smaller_studies(full_study), _MOST_SMALLER_STUDIES)
            for hidden, study in [((), full_study), *smaller]:
                content = _study_content(Benchmark(compared, study, baselines))
                content["hidden"] = hidden
                studies.append(content)
        except UsageError as error:
            if str(error) not in problems:
                problems.append(str(error))
    return settings.plain({"studies": studies, "problem": " ".join(problems)})


def _smaller_studies(study: Study) -> Iterator[tuple[Sequence[str], Study]]:
    """Yield runs that a viewer may untick, with the study that then remains.

    If one run holds all methods on a task, unticking it leaves a study of the other tasks.
    """
    runs_by_task = []  # the runs that hold all of our methods on that task
    for entry in study.entries:
        ours = [set(group.runs) for group in entry.groups.values() if not group.run.is_outside]
        runs_by_task.append(set.intersection(*ours) if ours else set())
    all_runs = sorted(set().union(*runs_by_task))

    most_hidden = min(len(all_runs), len(study.entries) - 2)  # a study needs two tasks
    for count in range(1, most_hidden + 1):
        for hidden in combinations(all_runs, count):
            kept = []
            for entry, runs in zip(study.entries, runs_by_task, strict=True):
                if runs.isdisjoint(hidden):
                    kept.append(entry)
            if len(kept) > 1:
                yield hidden, study._replace(entries=kept)


def _study_content(benchmark: Benchmark) -> dict[str, Any]:
    """The page's data on one study: its methods, who won, and each of its tables."""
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
