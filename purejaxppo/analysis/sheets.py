"""The tables that the page, the command and Python all hand over, each with its caption."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from purejaxppo.analysis.benchmark import MOST_DRAWN, Benchmark
from purejaxppo.analysis.comparison import (
    EVERYTHING,
    NOTHING,
    RUN,
    Band,
    EnvComparison,
    Group,
    as_text,
    describe_scores,
)
from purejaxppo.analysis.curves import MOST_POINTS, Curves
from purejaxppo.analysis.formats import Sheet
from purejaxppo.analysis.ranking import FEW_SEEDS, Place, beats, best_of_each_run, rank
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.titles import STATISTIC_TITLES, TITLES
from purejaxppo.config import UsageError, unknown_name

Environments = Sequence[EnvComparison]
MOST_COMPARED = 10
_INTERVALS = "95% stratified bootstrap intervals"
_ACROSS_TASKS = {
    "aggregates": ("aggregates", f"Normalised scores over {{}}, with {_INTERVALS}."),
    "profiles": (
        "profiles",
        f"The share of seeds above each normalised score, over {{}}, with {_INTERVALS}.",
    ),
    "improvement": (
        "improvement",
        f"The probability that a seed of a method beats one of the other, over {{}}, with "
        f"{_INTERVALS}.",
    ),
    "tasks": ("by_task", "Mean scores on each of {}, with 95% bootstrap intervals over seeds."),
    "scores": ("scores", "Each seed's score on each of {}."),
}
ACROSS_TASKS = tuple(_ACROSS_TASKS)


def runs(environments: Environments) -> Sheet:
    rows = []
    for each in environments:
        parts = each.members.groupby("run").indices.values()
        values = [{name: _among(x[own]) for name, x in each.settings.items()} for own in parts]
        differing = [x for x in each.settings if len({as_text(own[x]) for own in values}) > 1]
        differing = [name for name in differing if name != "total_steps"]
        for run, own in zip(each.runs, values, strict=True):
            rows.append(_facts(run) | {name: own[name] for name in differing})
    table = pd.DataFrame(rows, dtype=object).astype({"steps_per_second": float})
    return Sheet(table, f"The runs in {_names(environments)}, and the settings that differ.")


def _facts(run: RunTables) -> dict[str, Any]:
    return {
        "run": run.name,
        "environment": run.env,
        "status": run.facts["status"],
        "members": len(run.summary),
        "steps": int(run.metrics.step.max()) if len(run.metrics) else 0,
        "steps_planned": run.settings.get("total_steps"),
        "steps_per_second": run.facts["steps_per_second"],
        "devices": run.facts["devices"],
    }


def ranking(environments: Environments, by: Sequence[str], statistic: str) -> Sheet:
    ranked = [rank(each, each.groups(*by), statistic) for each in environments]
    return ranking_of(environments, ranked, by, statistic)


def ranking_of(
    environments: Environments, ranked: Sequence[Sequence[Place]], by: Sequence[str], statistic: str
) -> Sheet:
    is_whole, names = [*by] == [EVERYTHING], [name for name in by if name != NOTHING]
    if is_whole:
        names = [*dict.fromkeys(name for each in environments for name in each.settings)]
        names = [RUN] * (not names or any(len(x.runs) > 1 for x in environments)) + names
    rows = []
    for each, places in zip(environments, ranked, strict=True):
        values = {name: _grouped(each, name, is_whole) for name in names}
        for group, place, *score in places:
            rows.append(
                {"environment": each.env, "rank": place}
                | {name: own[group.members[0]] for name, own in values.items()}
                | dict(zip(_interval(statistic), score, strict=True))
                | {"seeds": len(group.scores), "diverged": group.diverged}
                | {"beats_first": beats(each, group, places[0].group)}
            )
    types = {"environment": str, "rank": "Int64", "seeds": int, "diverged": int}
    types |= dict.fromkeys([*_interval(statistic), "beats_first"], float)
    table = pd.DataFrame(rows, dtype=object).astype(types)
    notes = [
        f"{STATISTIC_TITLES[statistic]} score in {_names(environments)}, with its 95% bootstrap "
        "interval over seeds.",
        *describe_scores(environments),
    ]
    if (table[f"{statistic}_low"].notna() & (table.seeds < FEW_SEEDS)).any():
        notes.append(f"With fewer than {FEW_SEEDS} seeds, intervals are too narrow.")
    if any(run.is_pbt for each in environments for run in each.runs):
        notes.append("A population's members aren't independent, so it has no interval.")
    if table.diverged.any():
        notes.append("Diverged members count in no score, and their groups rank last.")
    return Sheet(table, " ".join(notes))


def odds(environments: Environments, by: Sequence[str], statistic: str) -> Sheet:
    rows = []
    for each in environments:
        best = [place.group for place in rank(each, each.groups(*by), statistic)[:MOST_COMPARED]]
        rows += [(each.env, a.label, b.label, beats(each, a, b)) for a in best for b in best]
    table = pd.DataFrame(rows, columns=["environment", "group", "other", "probability"])
    return Sheet(
        table.dropna().reset_index(drop=True),
        f"The probability that a seed of a group beats one of the other, in "
        f"{_names(environments)}, among the best {MOST_COMPARED}.",
    )


def curves(environments: Environments, by: Sequence[str], statistic: str, metric: str) -> Sheet:
    parts = []
    for each in environments:
        groups = [place.group for place in rank(each, each.groups(*by), statistic)]
        found = curves_of(each, metric, MOST_POINTS)
        for group, policy, band in bands(each, groups, *found, statistic):
            columns: dict[str, Any] = {
                "environment": each.env,
                "group": group.label,
                "policy": policy,
            }
            columns |= {"step": band.steps, "seconds": band.seconds}
            parts.append(columns | dict(zip(_interval(statistic), band.estimate, strict=True)))
    if not parts:
        raise nothing_to_draw(environments, metric)
    return Sheet(
        pd.concat(map(pd.DataFrame, parts)).dropna(subset=statistic).reset_index(drop=True),
        f"{TITLES.get(metric, metric)} in {_names(environments)}: the "
        f"{STATISTIC_TITLES[statistic].lower()} over seeds, with its 95% bootstrap interval.",
    )


def curves_of(each: EnvComparison, name: str, points: int) -> tuple[list[Curves], list[Any]]:
    """The members' curves, and their series. `name` is a metric, or one policy's column."""
    metric, only = next(
        (run.series_of(name) for run in each.runs if name in run.metrics), (name, "")
    )
    found = each.curves([metric], points)
    series = {key: None for own in found for key in own.values if only in ("", key[1])}
    return found, sorted(series, key=lambda key: not key[1])


def bands(
    each: EnvComparison, groups: Sequence[Group], found: list[Curves], series: list[Any],
    statistic: str,
) -> Iterator[tuple[Group, str, Band]]:  # fmt: skip
    for group in groups:
        for key in series:
            if band := each.band(group, found, key, statistic):
                yield group, key[1], band


def nothing_to_draw(environments: Environments, metric: str) -> UsageError:
    every = [run for each in environments for run in each.runs]
    known = [name for each in environments for name in each.metrics()]
    if all(run.metrics.empty for run in every):
        return UsageError("There are no metrics yet. Wait for the first iteration, or resume.")
    if metric in known or any(metric in run.metrics for run in every):
        return UsageError(f"{metric} has no value yet. Train for longer.")
    if str(metric).startswith("eval_") and not any(run.option("eval_every") for run in every):
        return UsageError(f"There is no curve of {metric}: train with eval_every to get one.")
    return unknown_name("metric", metric, known)


def schedule(environments: Environments) -> Sheet:
    parts = []
    for each in environments:
        for index, (row, _) in best_of_each_run(each).items():
            if (run := each.runs[index]).is_pbt and len(run.metrics):
                found = schedules(run, each.members.member[row], len(run.metrics))
                columns = {"run": run.name, "step": found.steps, "member": found.lineage}
                parts.append(columns | {name: found.inherited(name) for name in found.values})
    if not parts:
        raise UsageError("Only a run that has trained with pbt_every has a schedule.")
    caption = "The values that each population's best member and its ancestors trained with."
    return Sheet(pd.concat(map(pd.DataFrame, parts), ignore_index=True), caption)


def across_tasks(benchmark: Benchmark, name: str) -> Sheet:
    attribute, caption = _ACROSS_TASKS[name]
    notes = [caption.format(f"{len(benchmark.tasks)} tasks"), *benchmark.notes]
    if name in ("profiles", "improvement") and len(benchmark.methods) > MOST_DRAWN:
        notes.insert(1, f"These are the best {MOST_DRAWN} of {len(benchmark.methods)} methods.")
    return Sheet(getattr(benchmark, attribute).copy(), " ".join(notes))


def _interval(name: str) -> list[str]:
    return [name, f"{name}_low", f"{name}_high"]


def _names(environments: Environments) -> str:
    return environments[0].env if len(environments) == 1 else f"{len(environments)} environments"


def _grouped(each: EnvComparison, name: str, is_whole: bool) -> np.ndarray:
    """Each member's value, or its range where a group pools several."""
    values, levels = each.values(name), each.level(name).astype(str)
    return values.where(is_whole | (levels == values.map(as_text)), levels).to_numpy()


def _among(values: pd.Series) -> Any:
    count = values.map(as_text).nunique()
    return values.iloc[0] if count == 1 else f"{count} values"
