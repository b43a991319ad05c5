"""All that the page draws of one environment: the browser only selects and smooths."""

import base64
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from purejaxppo.analysis import ancestry, sheets, titles
from purejaxppo.analysis.comparison import EnvComparison, is_number
from purejaxppo.analysis.curves import MOST_POINTS, Curves
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.groups import Group
from purejaxppo.analysis.ranking import Place, best_member, leaders
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.studies import split
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.config import settings
from purejaxppo.viz.page.content import as_records, as_table
from purejaxppo.viz.page.rankings import heat_maps, rankings_content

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
    splits = {by: split(comparison, [by]) for by in comparison.groupings()}
    distinct = {x.members: x for own in splits.values() for y in own.studies for x in y.groups}
    metrics = [name for name in comparison.metrics() if not name.startswith("pbt_")]
    points = _affordable_points(comparison, distinct, share)
    curves = comparison.curves(metrics, points)
    series = sorted({key for each in curves for key in each.values})
    banded = metrics if only is None else [only, *titles.RETURNS]
    number = {members: i for i, members in enumerate(distinct)}
    runs = sheets.runs([comparison])

    content = {
        "name": comparison.env,
        "interval": titles.INTERVAL_TITLES[comparison.intervals],
        "charts": [*titles.charts(comparison.runs).items()],
        "runsSheet": as_records(runs) | as_table(runs),
        "runs": [_run(comparison, best, points, store) for best in leaders(comparison).values()],
        "series": series,
        "members": comparison.members[["run_name", "member", "seed", "score", "diverged"]].to_dict(
            "list"
        ),
        "curves": [
            [store(each.steps), store(each.seconds), *(store(each.values.get(k)) for k in series)]
            for each in curves
        ],
        "settings": [
            [name, [x if is_number(x) else None for x in values]]
            for name, values in comparison.settings.items()
            if splits[name].is_matched
        ],
        "groups": [
            {
                "members": group.members,
                "seeds": len(group.scores),
                "diverged": group.diverged,
                "isPbt": group.is_pbt,
                "isOutside": group.is_outside,
                "runs": [*dict.fromkeys(choice.run.name for choice in group.choices)],
                "bands": [_bands(group, curves, k, k[0] in banded, store) for k in series],
            }
            for group in distinct.values()
        ],
        "heatMaps": heat_maps(comparison, splits),
    } | rankings_content(comparison, splits, number)
    return settings.plain(content) | {"arrays": list(store.places)}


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
    run, (row, why) = places[0].group.choices[0].run, best_member(places)
    best = int(comparison.members.member[row])
    content = {
        "name": run.name,
        "why": why,
        "findings": findings(comparison, places),
        "isOutside": run.is_outside,
        "first": int(np.searchsorted(comparison.members.run, comparison.runs.index(run))),
        "size": len(run.summary),
        "best": best,
        "status": run.facts["status"],
        "metrics": [] if run.metrics.empty else [*{metric: None for metric, _ in run.columns}],
        "evalEvery": run.option("eval_every"),
    }
    if run.is_pbt and not run.metrics.empty:
        content["pbt"] = _population(run, best, points, store)
    return content


def _population(run: RunTables, best: int, points: int, store: _Arrays) -> dict[str, Any]:
    tree, found = ancestry.descent(run.metrics, best), schedules(run, best, points)
    is_thinned = bool((~tree.has_heirs).sum() > _MOST_DEAD_ENDS)
    tree = tree[tree.has_heirs] if is_thinned else tree
    return {
        "tree": {name: store(values) for name, values in tree.items()},
        "isThinned": is_thinned,
        "steps": store(found.steps),
        "lineage": store(found.lineage),
        "schedules": [[name, [*map(store, values)]] for name, values in found.values.items()],
    }
