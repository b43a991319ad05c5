"""The tables that the page, the command and Python all hand over, each with its words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from purejaxppo.analysis.benchmark import MOST_DRAWN, Benchmark
from purejaxppo.analysis.comparison import RUN, TOTAL_STEPS, EnvComparison, grouped, is_number
from purejaxppo.analysis.curves import MOST_POINTS, Curves
from purejaxppo.analysis.formats import Sheet
from purejaxppo.analysis.groups import Band, Group, describe
from purejaxppo.analysis.leaderboards import Leaderboard, Split, split
from purejaxppo.analysis.methods import Environments
from purejaxppo.analysis.ranking import Place, beats, best_member, leaders, rank, standings, verdict
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.analysis.titles import INTERVAL_TITLES, STATISTIC_TITLES, title_of
from purejaxppo.analysis.wording import ABSENT, as_text, listed, quoted
from purejaxppo.config import UsageError, unknown_name

MOST_COMPARED = 10
RANKED_APART = (
    "There are several rankings, since scores compare only on one task, after equal steps, and "
    "with one kind of score."
)
MEMBER = "A member is one seed with one choice of settings."
_ACROSS_TASKS = {
    "aggregates": "Normalised scores over {tasks}, with {interval}s.",
    "profiles": "The share of seeds above each normalised score, over {tasks}, with {interval}s.",
    "improvement": (
        "The probability of improvement (Agarwal et al. 2021) over {tasks}, with {interval}s. It "
        "is the chance that a seed of one method beats a seed of the other on a random task."
    ),
    "tasks": "The mean score on each of {tasks}, with its {interval} over seeds.",
    "scores": "Each seed's score on each of {tasks}.",
}
ACROSS_TASKS = tuple(_ACROSS_TASKS)


class Ranked(NamedTuple):
    """One environment's leaderboards, each with its groups from the best to the worst."""

    comparison: EnvComparison
    split: Split
    places: dict[Leaderboard, list[Place]]

    def labelled(self) -> dict[str, Group]:
        """Each group once, by a label that names its leaderboard where another has the same."""
        groups: dict[str, tuple[Leaderboard, Group]] = {}
        for board, places in self.places.items():
            for place in places:
                groups.setdefault(place.group.key, (board, place.group))
        uses, found = Counter(group.label for _, group in groups.values()), {}
        for board, group in groups.values():
            found[group.label if uses[group.label] == 1 else f"{group.label}, {board.name}"] = group
        return found


def ranked(comparison: EnvComparison, found: Split, statistic: str) -> Ranked:
    return Ranked(comparison, found, {board: rank(board, statistic) for board in found.boards})


def rank_all(environments: Environments, by: Sequence[str], statistic: str) -> list[Ranked]:
    return [ranked(each, split(each, by), statistic) for each in environments]


def runs(environments: Environments) -> Sheet:
    rows, summaries = [], []
    for each in environments:
        for run in each.runs:
            values = each.values.iloc[each.starts[run] : each.starts[run] + len(run.summary)]
            varied = {name: _among(values[name]) for name in each.varied if name != TOTAL_STEPS}
            rows.append(_facts(run) | varied)
            texts = [(name, as_text(value)) for name, value in varied.items()]
            summaries.append("; ".join(f"{name} = {x}" for name, x in texts if x != ABSENT))
    table = pd.DataFrame(rows, dtype=object).astype({"steps_per_second": float})
    brief = table[["environment", "run", "members", "steps"]].convert_dtypes()
    caption = f"The runs in {_names(environments)}, and the settings that were varied. {MEMBER}"
    return Sheet(table, caption, brief=brief.assign(settings=summaries))


def _facts(run: RunTables) -> dict[str, Any]:
    steps = None if run.is_outside else 0
    if len(run.metrics):
        steps = int(run.metrics.step.max())
    return {
        "run": run.name,
        "environment": run.env,
        "status": run.facts["status"],
        "members": len(run.summary),
        "steps": steps,
        "steps_planned": run.settings.get(TOTAL_STEPS),
        "steps_per_second": run.facts.get("steps_per_second"),
        "devices": run.facts.get("devices"),
    }


def _among(values: pd.Series) -> Any:
    """A run's one value of a setting, or a few words for all of them."""
    distinct = {as_text(value): value for value in values}
    distinct.pop(ABSENT, None)
    if len(distinct) < 2:
        return next(iter(distinct.values()), None)
    if len(distinct) > 4 and all(is_number(value) for value in distinct.values()):
        ends = as_text(min(distinct.values())), as_text(max(distinct.values()))
        return f"{len(distinct)} values from {ends[0]} to {ends[1]}"
    return listed(distinct)


def seeds(environments: Environments) -> Sheet:
    """The table that all others are made from."""
    rows = []
    for each in environments:
        for board in split(each, []).boards:
            task = f"{each.env}, {board.variant}" if board.variant else each.env
            for group in board.groups:
                for row in group.rows:
                    score = float("nan") if row.diverged else row.score
                    rows.append((group.label, task, row.seed, row.steps, score, row.run.name))
    table = pd.DataFrame(rows, columns=["method", "task", "seed", "step", "score", "run"])
    table = table.drop_duplicates().astype({"step": "Int64"}).reset_index(drop=True)
    return Sheet(table, f"Each seed's score in {_names(environments)}.")


def ranking(found: Sequence[Ranked], by: Sequence[str], statistic: str) -> Sheet:
    has_studies = any(len(each.places) > 1 for each in found)
    is_alone = len(found) == 1 and not has_studies
    rows: list[dict[str, Any]] = []
    names, brief, verdicts, bold = _naming_columns(found, by), [], [], []
    for each, _, boards in found:
        for board, places in boards.items():
            said = verdict(standings(places), "" if is_alone else f"On {_task(each, board)}")
            if said.is_clear and not board.objection:
                bold.append(len(rows))
            verdicts.append(board.objection or said.sentence)
            winner = next((place for place in places if place.rank), places[0])
            for place in places:
                group = place.group
                numbers = dict(zip(_interval(statistic), place[2:], strict=True))
                numbers |= {"seeds": group.seeds, "diverged": group.diverged}
                row: dict[str, Any] = {"environment": each.env}
                if has_studies:
                    row["study"] = board.name
                row |= {"rank": place.rank, **_values(each, group, names), **numbers}
                row |= {"beats_first": beats(board, place, winner), "steps": group.rows[0].steps}
                if by and RUN not in names:
                    row["runs"] = listed(group.runs)
                rows.append(row)
                brief.append({"study": f"{each.env} {board.name}", "method": group.label} | numbers)

    types = {"seeds": int, "diverged": int} | dict.fromkeys(_interval(statistic), float)
    more_types = {"environment": str, "rank": "Int64", "beats_first": float, "steps": "Int64"}
    table = pd.DataFrame(rows, dtype=object).astype(types | more_types)
    first, board = found[0].comparison, next(iter(found[0].places))
    where = f"in {_names([each.comparison for each in found])}"
    if is_alone:
        where = f"on {first.env} {board.name.partition(', in “')[0]}"
    caption = (
        f"{STATISTIC_TITLES[statistic]} score {where}, with its "
        f"{INTERVAL_TITLES[first.intervals]} over seeds."
    )
    notes = _notes(found)
    kinds = grouped([x for each in found for x in each.places], lambda board: board.scoring)
    for boards_of_kind in kinds:
        scored = [row.run for board in boards_of_kind for row in board.rows]
        sentence = boards_of_kind[0].scoring.sentence(list(dict.fromkeys(scored)))
        if len(kinds) == 1:
            caption += f" {sentence}"
        else:
            notes.append(f"In the ranking {listed(x.name for x in boards_of_kind)}: {sentence}")
    verdicts = list(dict.fromkeys(filter(None, verdicts)))
    if has_studies and not by:
        notes.insert(0, RANKED_APART)
    return Sheet(table, caption, verdicts, notes, pd.DataFrame(brief).astype(types), bold)


def _task(comparison: EnvComparison, board: Leaderboard) -> str:
    return f"{comparison.env} with {board.variant}" if board.variant else comparison.env


def _naming_columns(found: Sequence[Ranked], by: Sequence[str]) -> list[str]:
    names: list[str] = []
    for each, own, _ in found:
        if by and not own.objection:
            groups = [x for board in own.boards for x in board.groups if not x.run.is_outside]
            names += [name for group in groups for name, _ in group.level]
            continue
        if len(each.runs) > 1:
            names.append(RUN)
        names += [name for name in each.varied if name != TOTAL_STEPS]
    return sorted(dict.fromkeys(names), key=lambda name: name != RUN) or [RUN]


def _values(comparison: EnvComparison, group: Group, names: Sequence[str]) -> dict[str, Any]:
    """What names a group: each setting's value, or its range where the group pools several."""
    if group.run.is_outside:
        return dict.fromkeys(names) | {names[0]: group.label}
    row, level, values = group.rows[0], dict(group.level), {}
    for name in names:
        texts = {each.text(name) for each in group.rows}
        text = level.get(name, listed(sorted(texts)))
        values[name] = text
        if name in comparison.values and texts == {text}:
            values[name] = comparison.values[name].iat[row.position]
        renamed = describe(((name, text),), comparison.names)
        if renamed != describe(((name, text),)):
            values[name] = renamed
    return values


def _notes(found: Sequence[Ranked]) -> list[str]:
    """Each once, after the environments that it concerns, unless those are all."""
    concerned: dict[str, list[str]] = {}
    for each, own, boards in found:
        for board in boards:
            notes = list(board.notes)
            populations = [x.label for x in board.groups if x.run.is_pbt]
            if populations:
                notes.append(
                    f"In {quoted(populations)}, a population counts as one seed, by its mean, "
                    "since its members copy each other."
                )
            if any(group.diverged for group in board.groups):
                notes.append("A method has no score if one of its seeds diverged, or gave NaN.")
            for note in notes:
                concerned.setdefault(note, []).append(each.env)
        for note in own.notes:
            concerned.setdefault(note, []).append(each.env)
    notes = [note for each in found for note in each.comparison.notes]
    for note, envs in concerned.items():
        notes.append(note if len(set(envs)) == len(found) else f"{listed(envs)}: {note}")
    return list(dict.fromkeys(notes))


def odds(found: Sequence[Ranked]) -> Sheet:
    rows = []
    for each in found:
        labels = {group.key: label for label, group in each.labelled().items()}
        for board, places in each.places.items():
            best = [place for place in places if place.rank][:MOST_COMPARED]
            for first, second in product(best, repeat=2):
                pair = labels[first.group.key], labels[second.group.key]
                rows.append((each.comparison.env, *pair, beats(board, first, second)))
    table = pd.DataFrame(rows, columns=["environment", "group", "other", "probability"])
    caption = (
        f"The probability of improvement in {_names([each.comparison for each in found])}, among "
        f"the best {MOST_COMPARED} methods. It is the chance that a seed of one beats a seed of "
        "the other."
    )
    return Sheet(table.dropna().reset_index(drop=True), caption, notes=_notes(found))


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
    if any(each.members.diverged.any() for each in environments):
        caption += " A curve leaves out the seeds that diverged."
    table = pd.concat(parts).dropna(subset=statistic).reset_index(drop=True)
    return Sheet(table, caption, notes=_notes(found))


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
            run = best[0].group.run
            if run.is_pbt and len(run.metrics):
                found = schedules(run, each.members.member[best_member(best)[0]], len(run.metrics))
                columns = {"run": run.name, "step": found.steps, "member": found.lineage}
                parts.append(columns | {name: found.inherited(name) for name in found.values})
    if not parts:
        raise UsageError("Only a run that has trained with pbt_every has a schedule.")
    caption = "The values that each population's best member and its ancestors trained with."
    return Sheet(pd.concat(map(pd.DataFrame, parts), ignore_index=True), caption)


def across_tasks(benchmarks: Sequence[Benchmark], name: str) -> Sheet:
    """Several studies stand one below the other, with a column that names them."""
    tables: list[pd.DataFrame] = []
    verdicts, notes, bold = [], [], []
    for each in benchmarks:
        table, own_notes = getattr(each, name).copy(), list(each.notes)
        said = verdict(each.standings, each.scope)
        verdicts.append(said.sentence)
        if name == "aggregates" and said.is_clear:
            bold.append(sum(len(before) for before in tables))
        if name in ("profiles", "improvement") and len(each.methods) > MOST_DRAWN:
            own_notes.insert(0, f"These are the best {MOST_DRAWN} of {len(each.methods)} methods.")
        if len(benchmarks) > 1:
            table.insert(0, "study", each.name)
        tables.append(table)
        for note in own_notes:
            is_shared = all(note in other.notes for other in benchmarks)
            notes.append(note if is_shared or len(benchmarks) == 1 else f"{each.name}: {note}")

    first = benchmarks[0]
    tasks = f"{len(first.task_names)} tasks" if len(benchmarks) == 1 else "a study's tasks"
    caption = _ACROSS_TASKS[name].format(tasks=tasks, interval=INTERVAL_TITLES[first.intervals])
    if name != "improvement":  # which no normalisation changes
        caption += f" {first.normalisation}"
    table = pd.concat(tables, ignore_index=True)
    return Sheet(
        table, caption, list(filter(None, verdicts)), list(dict.fromkeys(notes)), bold=bold
    )


def _interval(name: str) -> list[str]:
    return [name, f"{name}_low", f"{name}_high"]


def _names(environments: Environments) -> str:
    return environments[0].env if len(environments) == 1 else f"{len(environments)} environments"
