"""The tables that compare methods over several tasks.

A task is an environment with its options. A study is a set of methods that all have scores on the
same tasks, and a `Benchmark` holds one study's statistics.
"""

from collections.abc import Sequence

import pandas as pd

from purejaxppo.analysis.benchmark import MOST_DRAWN, Benchmark
from purejaxppo.analysis.formats import Sheet
from purejaxppo.analysis.ranking import verdict
from purejaxppo.analysis.titles import INTERVAL_TITLES
from purejaxppo.analysis.wording import unique

# Each key is the name of a table, and also the attribute of `Benchmark` that holds it.
_CAPTIONS = {
    "aggregates": "Normalised scores over {tasks}, with {interval}s.",
    "profiles": "The share of seeds above each normalised score, over {tasks}, with {interval}s.",
    "improvement": (
        "The probability of improvement (Agarwal et al. 2021) over {tasks}, with {interval}s. It "
        "is the chance that a seed of one method beats a seed of the other on a random task."
    ),
    "tasks": "The mean score on each of {tasks}, with its {interval} over seeds.",
    "scores": "Each seed's score on each of {tasks}.",
}
ACROSS_TASKS = tuple(_CAPTIONS)


def across_tasks(benchmarks: Sequence[Benchmark], name: str) -> Sheet:
    """One of the tables over tasks.

    Args:
        benchmarks: The studies. Several stand one below the other, with a column that names them.
        name: Which table: one of `ACROSS_TASKS`.
    """
    tables = []
    verdicts = []
    winning_rows = []
    first_row = 0
    for benchmark in benchmarks:
        table = getattr(benchmark, name).copy()
        if len(benchmarks) > 1:
            table.insert(0, "study", benchmark.name)
        tables.append(table)

        result = verdict(benchmark.standings, benchmark.scope)
        if result.sentence:
            verdicts.append(result.sentence)
        if name == "aggregates" and result.is_clear:
            winning_rows.append(first_row)
        first_row += len(table)

    return Sheet(
        table=pd.concat(tables, ignore_index=True),
        caption=_caption(benchmarks, name),
        verdicts=verdicts,
        notes=_notes(benchmarks, name),
        bold=winning_rows,
    )


def _caption(benchmarks: Sequence[Benchmark], name: str) -> str:
    first = benchmarks[0]
    tasks = f"{len(first.task_names)} tasks" if len(benchmarks) == 1 else "a study's tasks"
    caption = _CAPTIONS[name].format(tasks=tasks, interval=INTERVAL_TITLES[first.intervals])
    if name == "improvement":  # This probability doesn't depend on the normalisation.
        return caption
    return f"{caption} {first.normalisation}"


def _notes(benchmarks: Sequence[Benchmark], name: str) -> list[str]:
    """The studies' notes. A note that doesn't hold for every study begins with its study's name."""
    notes = []
    for benchmark in benchmarks:
        study_notes = list(benchmark.notes)
        method_count = len(benchmark.methods)
        if name in ("profiles", "improvement") and method_count > MOST_DRAWN:
            study_notes.insert(0, f"These are the best {MOST_DRAWN} of {method_count} methods.")
        for note in study_notes:
            is_shared = all(note in other.notes for other in benchmarks)
            if is_shared or len(benchmarks) == 1:
                notes.append(note)
            else:
                notes.append(f"{benchmark.name}: {note}")
    return unique(notes)
