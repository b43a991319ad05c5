"""All that the page draws of one environment: the browser only selects and smooths."""

import base64
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from purejaxppo.analysis import ancestry, sheets, titles
from purejaxppo.analysis.comparison import FOLDER, NOTHING, EnvComparison, is_number
from purejaxppo.analysis.curves import MOST_POINTS, RETURN, Curves
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.formats import csv_line, number_format
from purejaxppo.analysis.groups import Group
from purejaxppo.analysis.leaderboards import split
from purejaxppo.analysis.ranking import Place, best_member, leaders
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.config import settings
from purejaxppo.viz.page.rankings import charted_settings, grouping_content, heat_maps
from purejaxppo.viz.page.tables import csv_cell, table_content

# Numbers in all curves together, which make about 7 MB. Many members get shorter curves.
_BUDGET, _FEWEST_POINTS = 1_280_000, 20
_MOST_DEAD_ENDS = 5000


class _Arrays:
    """Each distinct array once, as base64 of float32. Calling it gives an array's place."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {}

    def __call__(self, values: Any) -> Any:
        if values is None:
            return None
        with np.errstate(over="ignore"):
            text = base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()
        return self.places.setdefault(text, len(self.places))


def environment_content(
    comparison: EnvComparison, share: float = 1.0, only: str | None = None
) -> dict[str, Any]:
    """It takes `share` of the page's size. With `only`, no other metric gets intervals."""
    store = _Arrays()
    splits = {by: split(comparison, [by] if by else []) for by in _groupings(comparison)}
    distinct: dict[tuple[int, ...], Group] = {}
    for found in splits.values():
        for board in () if found.objection else found.boards:
            distinct |= {group.members: group for group in board.groups}
    metrics = [name for name in comparison.metrics() if not name.startswith("pbt_")]
    points = _affordable_points(comparison, distinct, share)
    curves = comparison.curves(metrics, points)
    series = sorted({key for each in curves for key in each.values})
    banded = metrics if only is None else [only, *titles.RETURNS]
    numbers = {members: i for i, members in enumerate(distinct)}
    offered = list(dict.fromkeys([*titles.RETURNS, *(metric for metric, _ in series)]))

    stored_curves = []
    for each in curves:
        arrays = [each.steps, each.seconds, *(each.values.get(key) for key in series)]
        stored_curves.append([store(values) for values in arrays])
    groups = []
    for group in distinct.values():
        groups.append(
            {
                "members": group.members,
                "diverged": group.diverged,
                "isPbt": group.run.is_pbt,
                "isOutside": group.run.is_outside,
                "runs": group.runs,
                "bands": [_bands(group, curves, k, k[0] in banded, store) for k in series],
                "lacks": _lacking_curves(group, curves, offered),
            }
        )
    charts = titles.charts(comparison.runs)
    content = {
        "name": comparison.env,
        "csv": csv_cell(comparison.env),
        "notices": comparison.notes,
        "interval": titles.INTERVAL_TITLES[comparison.intervals],
        "charts": list(charts.items()),
        "metrics": [(name, titles.title_of(name, comparison.runs)) for name in offered],
        "runsTable": _runs_table(comparison),
        "runs": [_run(comparison, best, points, store) for best in leaders(comparison).values()],
        "series": [(*key, csv_cell(key[1])) for key in series],
        "members": comparison.members[["member", "seed", "diverged"]].to_dict("list"),
        "curves": stored_curves,
        "settings": [
            [name, [x if is_number(x) else None for x in comparison.values[name]]]
            for name in charted_settings(comparison)
            if not splits[name].objection
        ],
        "groups": groups,
        "groupings": [grouping_content(comparison, *item, numbers) for item in splits.items()],
        "heatMaps": heat_maps(comparison),
    }
    return settings.plain(content) | {"arrays": list(store.places)}


def _runs_table(comparison: EnvComparison) -> dict[str, Any]:
    """The settings come before the speed, which a narrow window may then cut off."""
    sheet = sheets.runs([comparison])
    last = ["steps_planned", "steps_per_second", "devices"]
    first = [name for name in sheet.table if name not in ("environment", *last)]
    return table_content(sheet, [*first, *last])


def _groupings(comparison: EnvComparison) -> list[str]:
    """What a viewer may group by. The first pools nothing."""
    ours = [run for run in comparison.runs if not run.is_outside]
    if len(ours) < 2:
        return ["", *comparison.varied]
    is_filed = 1 < len({run.folder for run in ours}) < len(ours)
    return ["", *comparison.varied, *([FOLDER] if is_filed else []), NOTHING]


def _lacking_curves(group: Group, curves: list[Curves], metrics: list[str]) -> dict[str, str]:
    """For each metric of which the group has no curve, the name of the sentence that says why."""
    logged = {metric for member in group.members for metric, _ in curves[member].values}
    has_begun = any(len(curves[member].steps) for member in group.members)
    reasons = {}
    for metric in set(metrics) - logged:
        if group.run.is_outside:
            reasons[metric] = "outsideLacks"
        elif not has_begun:
            reasons[metric] = "notBegun"
        elif metric.startswith("eval_") and not group.run.option("eval_every"):
            reasons[metric] = "notEvaluated"
        elif group.diverged == len(group.members):
            reasons[metric] = "divergedEarly"
        elif metric.startswith("eval_"):
            reasons[metric] = "notEvaluatedYet"
        elif metric.startswith(("episode_", "info/")) and RETURN not in logged:
            reasons[metric] = "noEpisode"
        else:
            reasons[metric] = "notLogged"
    return dict(sorted(reasons.items()))


def _affordable_points(comparison: EnvComparison, groups: Collection[Any], share: float) -> int:
    # Each statistic of a pooled curve comes with the ends of its interval.
    pooled = sum(len(_statistics(members)) for members in groups if len(members) > 1)
    lines = len(comparison.members) + 3 * pooled
    columns = max(len(run.columns) for run in comparison.runs)
    return int(np.clip(share * _BUDGET // (lines * columns), _FEWEST_POINTS, MOST_POINTS))


def _statistics(members: Sequence[int]) -> list[str]:
    """The interquartile mean of fewer than four is their mean."""
    return [*STATISTICS] if len(members) >= 4 else ["mean"]


def _bands(
    group: Group, curves: list[Curves], series: Series, intervals: bool, store: _Arrays
) -> dict[str, list[int]]:
    found = {}
    for statistic in _statistics(group.members) if intervals else ["mean"]:
        if band := group.band(curves, series, statistic, intervals):
            has_interval = not np.isnan(band.estimate.low).all()
            parts = band.estimate if has_interval else band.estimate[:1]
            found[statistic] = [*map(store, (band.steps, band.seconds, *parts))]
    return found


def _run(comparison: EnvComparison, places: list[Place], points: int, store: _Arrays) -> Any:
    run, (position, why) = places[0].group.run, best_member(places)
    best = int(comparison.members.member[position])
    signs = findings(comparison, run)
    if len(comparison.runs) > 1:
        signs = [f"{run.name}: {sentence}" for sentence in signs]
    content = {
        "name": run.name,
        "why": why,
        "findings": signs,
        "isOutside": run.is_outside,
        "first": comparison.starts[run],
        "size": len(run.summary),
        "best": best,
    }
    if run.is_pbt and not run.metrics.empty:
        score = next(row.score for row in places[0].group.rows if row.position == position)
        orange = f"Orange follows the ancestors of member {best}"
        if np.isfinite(score):
            orange += f", which scores {number_format([score])(score)}"
        content["pbt"] = _population(run, best, points, store) | {"orange": f"{orange}. {why}"}
    return content


def _population(run: RunTables, best: int, points: int, store: _Arrays) -> dict[str, Any]:
    tree, found = ancestry.descent(run.metrics, best), schedules(run, best, points)
    note = "Each member has a row, and an arrow shows where a good member replaced a poor one."
    if (~tree.has_heirs).sum() > _MOST_DEAD_ENDS:
        tree = tree[tree.has_heirs]
        note += " Lines that died out aren't drawn."
    return {
        "note": note,
        "tree": {name: store(values) for name, values in tree.items()},
        "treeHead": csv_line(tree.columns),
        "steps": store(found.steps),
        "lineage": store(found.lineage),
        "schedules": [
            [name, [*map(store, values)], csv_line(["step", "member", name, "is_ancestor_of_best"])]
            for name, values in found.values.items()
        ],
    }
