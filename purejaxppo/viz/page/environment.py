"""All that the page draws of one environment: the browser only selects and smooths."""

import base64
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from purejaxppo.analysis import ancestry, sheets
from purejaxppo.analysis.comparison import EnvComparison, Group, as_numbers, as_text
from purejaxppo.analysis.curves import MOST_POINTS, Curves
from purejaxppo.analysis.findings import findings
from purejaxppo.analysis.ranking import beats, best_of_each_run, rank, verdict
from purejaxppo.analysis.schedules import schedules
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.analysis.titles import RETURNS
from purejaxppo.config import settings
from purejaxppo.viz.page.content import as_files, as_table

# Numbers in all curves together, which make about 7 MB. Many members get shorter curves.
_BUDGET, _FEWEST_POINTS = 1_300_000, 20
_MOST_COPIES = 5000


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
    groupings = {by: comparison.groups(by) for by in comparison.groupings()}
    distinct = {group.members: group for groups in groupings.values() for group in groups}
    metrics = [name for name in comparison.metrics() if not name.startswith("pbt_")]
    points = _affordable_points(comparison, distinct, share)
    curves = comparison.curves(metrics, points)
    series = sorted({key for each in curves for key in each.values})
    banded = metrics if only is None else [only, *RETURNS]
    number = {members: i for i, members in enumerate(distinct)}
    runs, sentences, scoring = sheets.runs([comparison]), findings(comparison), comparison.scoring

    content = {
        "name": comparison.env,
        "scoring": {"sign": scoring.sign, "sentence": scoring.sentence, "title": scoring.title},
        "runsSheet": as_files(runs, latex=False) | as_table(runs),
        "runs": [
            _run(comparison, index, row, points, store) | {"why": why, "findings": sentences[index]}
            for index, (row, why) in best_of_each_run(comparison).items()
        ],
        "series": series,
        "members": comparison.members[["run_name", "member", "seed", "score", "diverged"]].to_dict(
            "list"
        ),
        "curves": [
            [store(each.steps), store(each.seconds), *(store(each.values.get(k)) for k in series)]
            for each in curves
        ],
        "settings": [_setting(comparison, name) for name in comparison.levels],
        "groups": [
            {
                "members": group.members,
                "seeds": len(group.scores),
                "diverged": group.diverged,
                "isPbt": group.is_pbt,
                "bands": [
                    _bands(comparison, group, curves, k, k[0] in banded, store) for k in series
                ],
            }
            for group in distinct.values()
        ],
        "groupings": [
            {"name": by} | {x: _ranking(comparison, groups, by, x, number) for x in STATISTICS}
            for by, groups in groupings.items()
        ],
    }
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


def _ranking(
    comparison: EnvComparison,
    groups: Sequence[Group],
    by: str,
    statistic: str,
    number: dict[Any, int],
) -> dict[str, Any]:
    places = rank(comparison, groups, statistic)
    sheet = sheets.ranking_of([comparison], [places], [by], statistic)
    best = [place.group for place in places[: sheets.MOST_COMPARED]]
    equals = Counter(place.rank for place in places)
    return as_files(sheet) | {
        "verdict": verdict(places),
        "beats": [[beats(comparison, a, b) for b in best] for a in best],
        "rows": [
            place._asdict()
            | {"group": number[place.group.members], "key": place.group.key}
            | {
                "label": place.group.label,
                "isTied": bool(place.rank) and equals[place.rank] > 1,
                "beatsFirst": share,
            }
            for place, share in zip(places, sheet.table.beats_first.tolist(), strict=True)
        ],
    }


def _bands(
    comparison: EnvComparison, group: Group, curves: list[Curves], series: Series, intervals: bool,
    store: _Arrays,
) -> dict[str, list[int]]:  # fmt: skip
    found = {}
    for statistic in _statistics(group.members) if intervals else ["mean"]:
        if band := comparison.band(group, curves, series, statistic, intervals):
            has_interval = not np.isnan(band.estimate.low).all()
            parts = band.estimate if has_interval else band.estimate[:1]
            found[statistic] = [*map(store, (band.steps, band.seconds, *parts))]
    return found


def _setting(comparison: EnvComparison, name: str) -> dict[str, Any]:
    levels, numbers = comparison.levels[name], as_numbers(comparison.settings[name])
    return {
        "name": name,
        "levels": levels.cat.categories.tolist(),
        "level": levels.cat.codes.tolist(),
        "text": comparison.settings[name].map(as_text).tolist(),
        "numbers": None if numbers is None else numbers.tolist(),
    }


def _run(comparison: EnvComparison, index: int, row: int, points: int, store: _Arrays) -> Any:
    run, best = comparison.runs[index], int(comparison.members.member[row])
    content = {
        "name": run.name,
        "first": int(np.searchsorted(comparison.members.run, index)),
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
    taken, found = ancestry.copies(run.metrics), schedules(run, best, points)
    shown = taken.iloc[:: len(taken) // _MOST_COPIES + 1]
    return {
        "copies": [store(shown[name]) for name in shown],
        "isThinned": len(shown) < len(taken),
        "steps": store(found.steps),
        "lineage": store(found.lineage),
        "schedules": [[name, [*map(store, values)]] for name, values in found.values.items()],
        "every": int(run.metrics.step.min()) * run.settings["pbt_every"],
    }
