"""The tables that the page, the command and Python all hand over, each with its caption."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.analysis.benchmark import MOST_DRAWN, Benchmark
from purejaxppo.analysis.comparison import EVERYTHING, RUN, TOTAL_STEPS, EnvComparison
from purejaxppo.analysis.curves import MOST_POINTS, Curves
from purejaxppo.analysis.formats import Sheet
from purejaxppo.analysis.groups import Band, Group, describe
from purejaxppo.analysis.methods import Environments
from purejaxppo.analysis.ranking import Place, beats, best_member, leaders, rank, verdict
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.studies import Split, Study, split
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.analysis.titles import INTERVAL_TITLES, STATISTIC_TITLES, title_of
from purejaxppo.analysis.wording import ABSENT, as_text, listed
from purejaxppo.config import UsageError, unknown_name

MOST_COMPARED = 10
_ACROSS_TASKS = {
    "aggregates": ("aggregates", "Normalised scores over {}, with {}s."),
    "profiles": ("profiles", "The share of seeds above each normalised score, over {}, with {}s."),
    "improvement": (
        "improvement",
        "The probability that a seed of a method beats one of the other, over {}, with {}s.",
    ),
    "tasks": ("by_task", "Mean scores on each of {}, with {}s over seeds."),
    "scores": ("scores", "Each seed's score on each of {}."),
}
ACROSS_TASKS = tuple(_ACROSS_TASKS)


class Ranked(NamedTuple):
    """One environment's studies, each with its groups from the best to the worst."""

    comparison: EnvComparison
    split: Split
    places: dict[Study, list[Place]]

    def labelled(self) -> dict[str, Group]:
        """Each group once, by a label that names its study where another has the same."""
        groups = {x.group.key: (study, x.group) for study, own in self.places.items() for x in own}
        uses = Counter(group.label for _, group in groups.values())
        return {
            group.label + f" ({study.name})" * (uses[group.label] > 1): group
            for study, group in groups.values()
        }


def ranked(comparison: EnvComparison, found: Split, statistic: str) -> Ranked:
    return Ranked(comparison, found, {study: rank(study, statistic) for study in found.studies})


def rank_all(environments: Environments, by: Sequence[str], statistic: str) -> list[Ranked]:
    return [ranked(each, split(each, by), statistic) for each in environments]


def runs(environments: Environments) -> Sheet:
    rows, settings = [], []
    for each in environments:
        parts = each.members.groupby("run").indices.values()
        values = [{name: _among(x[own]) for name, x in each.settings.items()} for own in parts]
        ours = [own for run, own in zip(each.runs, values, strict=True) if not run.is_outside]
        differing = [x for x in each.settings if len({as_text(own[x]) for own in ours}) > 1]
        for run, own in zip(each.runs, values, strict=True):
            named = {name: own[name] for name in differing if name != TOTAL_STEPS}
            rows.append(_facts(run) | named)
            texts = ((name, as_text(value)) for name, value in named.items())
            settings.append(describe(tuple(each for each in texts if each[1] != ABSENT)))
    table = pd.DataFrame(rows, dtype=object).astype({"steps_per_second": float})
    brief = table[["environment", "run", "members", "steps"]].convert_dtypes()
    caption = f"The runs in {_names(environments)}, and the settings that differ."
    return Sheet(table, caption, brief=brief.assign(settings=settings))


def _facts(run: RunTables) -> dict[str, Any]:
    return {
        "run": run.name,
        "environment": run.env,
        "status": run.facts["status"],
        "members": len(run.summary),
        "steps": int(run.metrics.step.max()) if len(run.metrics) else None if run.is_outside else 0,
        "steps_planned": run.settings.get(TOTAL_STEPS),
        "steps_per_second": run.facts.get("steps_per_second"),
        "devices": run.facts.get("devices"),
    }


def ranking(found: Sequence[Ranked], by: Sequence[str], statistic: str) -> Sheet:
    environments, rows, brief = [each.comparison for each in found], [], []
    has_studies = any(len(each.places) > 1 for each in found)
    names = _naming_columns(found, by)
    for each, own, studies in found:
        is_whole = [*by] == [EVERYTHING] or not own.is_matched
        for study, places in studies.items():
            heading = " ".join([each.env] + [study.name] * (len(studies) > 1))
            for place in places:
                group, values = place.group, _values(place.group, names, is_whole)
                numbers = dict(zip(_interval(statistic), place[2:], strict=True))
                numbers |= {"seeds": len(group.scores), "diverged": group.diverged}
                rows.append(
                    {"environment": each.env}
                    | ({"study": study.name} if has_studies else {})
                    | {"rank": place.rank, **values, **numbers}
                    | {"beats_first": beats(study, place, places[0])}
                )
                brief.append({"study": heading, "rank": place.rank, "group": group.label} | numbers)
    types = {"rank": "Int64", "seeds": int, "diverged": int}
    types |= dict.fromkeys(_interval(statistic), float)
    table = pd.DataFrame(rows, dtype=object).astype(
        types | {"environment": str, "beats_first": float}
    )
    notes = [
        f"{STATISTIC_TITLES[statistic]} score in {_names(environments)}, with its "
        f"{INTERVAL_TITLES[environments[0].intervals]} over seeds.",
        *_remarks(found, lambda study, _: [study.sentence, *study.notes]),
    ]
    if any(x.group.is_pbt for each in found for own in each.places.values() for x in own):
        notes.append("A population's members aren't independent, so it counts as one seed.")
    if table.diverged.any():
        notes.append("Diverged members count in no score, and their groups rank last.")
    verdicts = _placed(found, lambda study, places: [verdict(study, places)])
    return Sheet(table, " ".join(notes), " ".join(verdicts), pd.DataFrame(brief).astype(types))


def _naming_columns(found: Sequence[Ranked], by: Sequence[str]) -> list[str]:
    names: list[str] = []
    for each, own, _ in found:
        if [*by] == [EVERYTHING] or not own.is_matched:
            names += [RUN] * (len(each.runs) > 1) + [*each.settings]
        else:
            groups = [group for study in own.studies for group in study.groups]
            names += [name for x in groups if not x.is_outside for name, _ in x.level]
    return sorted(dict.fromkeys(names), key=lambda name: name != RUN) or [RUN]


def _values(group: Group, names: Sequence[str], is_whole: bool) -> dict[str, Any]:
    """What names a group: each setting's value, or its range where the group pools several."""
    if group.is_outside:
        return dict.fromkeys(names) | {names[0]: group.label}
    choice, settings = group.choices[0], group.comparison.all_settings
    texts = choice.texts if is_whole else dict(group.level)
    return {
        name: settings[name].iat[choice.rows[0]]
        if name in settings and texts.get(name) == choice.text(name)
        else texts.get(name)
        for name in names
    }


_Sentences = Callable[[Study, list[Place]], list[str]]


def _placed(found: Sequence[Ranked], sentences: _Sentences) -> list[str]:
    """Each sentence once, after the studies that it concerns, unless those are all."""
    concerned: dict[str, list[str]] = {}
    for each, _, studies in found:
        for study, places in studies.items():
            where = [each.env] + [study.name] * (len(studies) > 1)
            for sentence in filter(None, sentences(study, places)):
                concerned.setdefault(sentence, []).append(" ".join(where))
    count = sum(len(each.places) for each in found)
    return [
        sentence if len(names) == count else f"For {listed(names)}: {sentence}"
        for sentence, names in concerned.items()
    ]


def _remarks(found: Sequence[Ranked], sentences: _Sentences) -> list[str]:
    """Those about the studies, and then what was left out."""
    left_out = (
        f"{each.env}: " * (len(found) > 1 and note not in each.notes) + note
        for each, own, _ in found
        for note in own.notes
    )
    return [*_placed(found, sentences), *dict.fromkeys(left_out)]


def odds(found: Sequence[Ranked]) -> Sheet:
    rows = []
    for each in found:
        labels = {group.key: label for label, group in each.labelled().items()}
        for study, places in each.places.items():
            rows += [
                (each.comparison.env, labels[a.group.key], labels[b.group.key], beats(study, a, b))
                for a, b in product(places[:MOST_COMPARED], repeat=2)
            ]
    table = pd.DataFrame(rows, columns=["environment", "group", "other", "probability"])
    caption = (
        "The probability that a seed of a group beats one of the other, in "
        f"{_names([each.comparison for each in found])}, among the best {MOST_COMPARED}."
    )
    notes = _remarks(found, lambda study, _: study.notes)
    return Sheet(table.dropna().reset_index(drop=True), " ".join([caption, *notes]))


def curves(found: Sequence[Ranked], statistic: str, metric: str) -> Sheet:
    environments, parts = [each.comparison for each in found], []
    for each in found:
        own = curves_of(each.comparison, metric, MOST_POINTS)
        for label, group in each.labelled().items():
            for policy, band in bands(group, *own, statistic):
                names = {"environment": each.comparison.env, "group": label, "policy": policy}
                columns = {"step": band.steps, "seconds": band.seconds}
                columns |= dict(zip(_interval(statistic), band.estimate, strict=True))
                parts.append(pd.DataFrame({**names, **columns}))
    if not parts:
        raise nothing_to_draw(environments, metric)
    title = title_of(metric, [run for each in environments for run in each.runs])
    caption = (
        f"{title} in {_names(environments)}: the {STATISTIC_TITLES[statistic].lower()} over "
        f"seeds, with its {INTERVAL_TITLES[environments[0].intervals]}."
    )
    table = pd.concat(parts).dropna(subset=statistic).reset_index(drop=True)
    return Sheet(table, " ".join([caption, *_remarks(found, lambda study, _: study.notes)]))


def curves_of(each: EnvComparison, name: str, points: int) -> tuple[list[Curves], list[Series]]:
    """The members' curves, and their series. `name` is a metric, or one policy's column."""
    metric, only = next(
        (run.series_of(name) for run in each.runs if name in run.metrics), (name, "")
    )
    found = each.curves([metric], points)
    series = {key: None for own in found for key in own.values if only in ("", key[1])}
    return found, sorted(series, key=lambda key: not key[1])


def bands(
    group: Group, found: list[Curves], series: list[Series], statistic: str
) -> Iterator[tuple[str, Band]]:
    """One for each policy."""
    for key in series:
        if band := group.band(found, key, statistic):
            yield key[1], band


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
        for best in leaders(each).values():
            if (run := best[0].group.choices[0].run).is_pbt and len(run.metrics):
                found = schedules(run, each.members.member[best_member(best)[0]], len(run.metrics))
                columns = {"run": run.name, "step": found.steps, "member": found.lineage}
                parts.append(columns | {name: found.inherited(name) for name in found.values})
    if not parts:
        raise UsageError("Only a run that has trained with pbt_every has a schedule.")
    caption = "The values that each population's best member and its ancestors trained with."
    return Sheet(pd.concat(map(pd.DataFrame, parts), ignore_index=True), caption)


def across_tasks(benchmark: Benchmark, name: str) -> Sheet:
    attribute, caption = _ACROSS_TASKS[name]
    caption = caption.format(f"{len(benchmark.tasks)} tasks", INTERVAL_TITLES[benchmark.intervals])
    notes = [caption, *benchmark.notes]
    if name in ("profiles", "improvement") and len(benchmark.methods) > MOST_DRAWN:
        notes.insert(1, f"These are the best {MOST_DRAWN} of {len(benchmark.methods)} methods.")
    return Sheet(getattr(benchmark, attribute).copy(), " ".join(notes))


def _interval(name: str) -> list[str]:
    return [name, f"{name}_low", f"{name}_high"]


def _names(environments: Environments) -> str:
    return environments[0].env if len(environments) == 1 else f"{len(environments)} environments"


def _among(values: pd.Series) -> Any:
    count = values.map(as_text).nunique()
    return values.iloc[0] if count == 1 else f"{count} values"
