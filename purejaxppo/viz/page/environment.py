"""All that the page draws of one environment: the browser only selects and smooths.

A group is the seeds of one method, such as one value of `lr`, and its band is its curve with the
confidence interval. A grouping, or split, is one way to sort members into groups. A series is the
pair of a metric's name and a policy's name.
"""

import base64
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from purejaxppo.analysis import ancestry, sheets, titles
from purejaxppo.analysis.comparison import FOLDER, NOTHING, EnvComparison, is_number
from purejaxppo.analysis.curves import MOST_POINTS, RETURN, Curves
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.formats import csv_line, number_format
from purejaxppo.analysis.groups import Group
from purejaxppo.analysis.leaderboards import Split, split
from purejaxppo.analysis.ranking import Place, best_member, leaders
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.config import settings
from purejaxppo.viz.page.rankings import charted_settings, grouping_content, heat_maps
from purejaxppo.viz.page.tables import csv_cell, table_content

# All curves of a page hold at most this many numbers, which take about 7 MB. With many members,
# each curve gets fewer points.
_MOST_NUMBERS = 1_280_000
_FEWEST_POINTS = 20
_MOST_DEAD_ENDS = 5000  # in a population's ancestry


class _ArrayStore:
    """Holds each distinct array once, as base64 of float32. The page refers to one by its index."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}

    def add(self, values: Any) -> int | None:
        """Store an array unless an equal one is there, and return its index. None stays None."""
        if values is None:
            return None
        with np.errstate(over="ignore"):
            as_float32 = np.asarray(values, "<f4")
        text = base64.b64encode(as_float32.tobytes()).decode()
        return self._indices.setdefault(text, len(self._indices))

    def add_all(self, arrays: Iterable[Any]) -> list[int | None]:
        return [self.add(values) for values in arrays]

    def texts(self) -> list[str]:
        return list(self._indices)


def environment_content(
    comparison: EnvComparison, share: float = 1.0, only: str | None = None
) -> dict[str, Any]:
    """The content of one environment's tab.

    Args:
        comparison: The runs in the environment.
        share: How much of the page's size it may take, from 0 to 1.
        only: If it is given, only this metric and the returns get intervals, which saves time.
    """
    splits = {by: split(comparison, [by] if by else []) for by in _groupings(comparison)}
    groups = _distinct_groups(splits.values())
    group_indices = {group.members: index for index, group in enumerate(groups)}
    metrics = [name for name in comparison.metrics() if not name.startswith("pbt_")]
    points = _affordable_points(comparison, groups, share)
    curves = comparison.curves(metrics, points)
    all_series = _all_series(curves)
    with_intervals = metrics if only is None else [only, *titles.RETURNS]
    logged = [metric for metric, _ in all_series]
    offered = list(dict.fromkeys([*titles.RETURNS, *logged]))

    store = _ArrayStore()
    stored_curves = []
    for member_curves in curves:
        values = [member_curves.values.get(series) for series in all_series]
        stored_curves.append(store.add_all([member_curves.steps, member_curves.seconds, *values]))
    stored_groups = []
    for group in groups:
        bands = []
        for series in all_series:
            metric, _ = series
            bands.append(_store_bands(group, curves, series, metric in with_intervals, store))
        stored_groups.append(
            {
                "members": group.members,
                "diverged": group.diverged,
                "isPbt": group.run.is_pbt,
                "isOutside": group.run.is_outside,
                "runs": group.runs,
                "bands": bands,
                "lacks": _lacking_curves(group, curves, offered),
            }
        )
    runs = [
        _run_content(comparison, places, points, store) for places in leaders(comparison).values()
    ]
    groupings = []
    for by, found in splits.items():
        groupings.append(grouping_content(comparison, by, found, group_indices))

    content = {
        "name": comparison.env,
        "csv": csv_cell(comparison.env),
        "notices": comparison.notes,
        "interval": titles.INTERVAL_TITLES[comparison.intervals],
        "charts": list(titles.charts(comparison.runs).items()),
        "metrics": [(name, titles.title_of(name, comparison.runs)) for name in offered],
        "runsTable": _runs_table(comparison),
        "runs": runs,
        "series": [(metric, policy, csv_cell(policy)) for metric, policy in all_series],
        "members": comparison.members[["member", "seed", "diverged"]].to_dict("list"),
        "curves": stored_curves,
        "settings": _setting_values(comparison, splits),
        "groups": stored_groups,
        "groupings": groupings,
        "heatMaps": heat_maps(comparison),
    }
    return settings.plain(content) | {"arrays": store.texts()}


def _distinct_groups(splits: Iterable[Split]) -> list[Group]:
    """The groups of all groupings. Groups with the same members are listed only once."""
    by_members: dict[tuple[int, ...], Group] = {}
    for found in splits:
        if found.objection:
            continue
        for board in found.boards:
            for group in board.groups:
                by_members[group.members] = group
    return list(by_members.values())


def _all_series(curves: list[Curves]) -> list[Series]:
    """Each pair of a metric and a policy for which some member has a curve."""
    series: set[Series] = set()
    for member_curves in curves:
        series.update(member_curves.values)
    return sorted(series)


def _setting_values(comparison: EnvComparison, splits: dict[str, Split]) -> list[Any]:
    """For each setting with a chart, its name and each member's value, or None if no number."""
    charted = []
    for name in charted_settings(comparison):
        if not splits[name].objection:
            numbers = [value if is_number(value) else None for value in comparison.values[name]]
            charted.append([name, numbers])
    return charted


def _runs_table(comparison: EnvComparison) -> dict[str, Any]:
    """The table of runs. Its speed comes last, since a narrow window may cut the end off."""
    sheet = sheets.runs([comparison])
    last = ["steps_planned", "steps_per_second", "devices"]
    first = [name for name in sheet.table if name not in ("environment", *last)]
    return table_content(sheet, [*first, *last])


def _groupings(comparison: EnvComparison) -> list[str]:
    """The names by which a viewer may group members. The first, "", keeps all settings apart."""
    groupings = ["", *comparison.varied]
    ours = [run for run in comparison.runs if not run.is_outside]
    if len(ours) < 2:
        return groupings
    folders = {run.folder for run in ours}
    if 1 < len(folders) < len(ours):
        groupings.append(FOLDER)
    groupings.append(NOTHING)
    return groupings


def _lacking_curves(group: Group, curves: list[Curves], metrics: list[str]) -> dict[str, str]:
    """For each metric of which the group has no curve, the name of the sentence that says why."""
    logged: set[str] = set()
    for member in group.members:
        logged.update(metric for metric, _ in curves[member].values)
    has_begun = any(len(curves[member].steps) for member in group.members)
    reasons = {}
    for metric in sorted(set(metrics) - logged):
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
    return reasons


def _affordable_points(comparison: EnvComparison, groups: Collection[Group], share: float) -> int:
    """How many points a curve can have, if all curves are to fit into `share` of the page."""
    lines = len(comparison.members)
    for group in groups:
        if len(group.members) > 1:
            # Each statistic of a pooled curve comes with the two ends of its interval.
            lines += 3 * len(_statistics(group))
    columns = max(len(run.columns) for run in comparison.runs)
    points = share * _MOST_NUMBERS // (lines * columns)
    return int(np.clip(points, _FEWEST_POINTS, MOST_POINTS))


def _statistics(group: Group) -> list[str]:
    """The statistics to store for a group. Below four members, "iqm" would equal "mean"."""
    return list(STATISTICS) if len(group.members) >= 4 else ["mean"]


def _store_bands(
    group: Group, curves: list[Curves], series: Series, intervals: bool, store: _ArrayStore
) -> dict[str, list[int | None]]:
    """Store one curve of a group for each statistic, and return its arrays' indices in `store`.

    The arrays are the steps, the seconds and the values, and then the two ends of any interval.
    """
    bands = {}
    statistics = _statistics(group) if intervals else ["mean"]
    for statistic in statistics:
        band = group.band(curves, series, statistic, intervals)
        if band is None:
            continue
        arrays = [band.steps, band.seconds, band.estimate.value]
        if not np.isnan(band.estimate.low).all():
            arrays += [band.estimate.low, band.estimate.high]
        bands[statistic] = store.add_all(arrays)
    return bands


def _run_content(
    comparison: EnvComparison, places: list[Place], points: int, store: _ArrayStore
) -> dict[str, Any]:
    """The page's data on one run: its best member and its warnings.

    `places` are the run's groups that share its best score.
    """
    run = places[0].group.run
    position, why = best_member(places)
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
        sentence = f"Orange follows the ancestors of member {best}"
        if np.isfinite(score):
            format_number = number_format([score])
            sentence += f", which scores {format_number(score)}"
        content["pbt"] = _population_content(run, best, points, store) | {
            "orange": f"{sentence}. {why}"
        }
    return content


def _population_content(
    run: RunTables, best: int, points: int, store: _ArrayStore
) -> dict[str, Any]:
    """Which member copied which in population-based training, and each one's hyperparameters."""
    tree = ancestry.descent(run.metrics, best)
    history = schedules(run, best, points)
    note = "Each member has a row, and an arrow shows where a good member replaced a poor one."
    if (~tree.has_heirs).sum() > _MOST_DEAD_ENDS:
        tree = tree[tree.has_heirs]
        note += " Lines that died out aren't drawn."
    content: dict[str, Any] = {
        "note": note,
        "tree": {name: store.add(values) for name, values in tree.items()},
        "treeHead": csv_line(tree.columns),
        "steps": store.add(history.steps),
        "lineage": store.add(history.lineage),
        "schedules": [],
    }
    for name, values_by_member in history.values.items():
        head = csv_line(["step", "member", name, "is_ancestor_of_best"])
        content["schedules"].append([name, store.add_all(values_by_member), head])
    return content
