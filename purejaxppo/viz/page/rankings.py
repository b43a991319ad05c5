"""An environment's leaderboards as the page gets them, for each grouping and each statistic."""

import math
from collections.abc import Mapping
from itertools import combinations
from typing import Any

import pandas as pd

from purejaxppo.analysis import sheets
from purejaxppo.analysis.comparison import NOTHING, TOTAL_STEPS, EnvComparison, grouped, is_number
from purejaxppo.analysis.formats import csv_line, csv_lines, number_format
from purejaxppo.analysis.groups import Group
from purejaxppo.analysis.leaderboards import Leaderboard, Split, split
from purejaxppo.analysis.ranking import Place, beats, standings
from purejaxppo.analysis.titles import STATISTIC_TITLES
from purejaxppo.analysis.wording import ABSENT, counted
from purejaxppo.viz.page.tables import BEATS, RANK, csv_cell, files_content, verdicts_content

_Numbers = Mapping[tuple[int, ...], int]  # each group's place on the page, by its members
_MOST_FIRSTS = 20
_GROUPING_TITLES = {"": "run and settings", NOTHING: "settings alone"}


def grouping_content(
    comparison: EnvComparison, by: str, found: Split, numbers: _Numbers
) -> dict[str, Any]:
    content: dict[str, Any] = {"name": by, "title": _GROUPING_TITLES.get(by, by)}
    if found.objection:  # the page then shows the grouping that pools nothing
        return content | {"objection": found.objection}
    # The interquartile mean of fewer than four seeds is their mean.
    has_four = any(group.seeds >= 4 for board in found.boards for group in board.groups)
    for statistic in STATISTIC_TITLES if has_four else ["mean"]:
        ranked = sheets.ranked(comparison, found, statistic)
        legends = {group.key: label for label, group in ranked.labelled().items()}
        content[statistic] = [
            _board(ranked._replace(places={board: places}), by, statistic, numbers, legends)
            for board, places in ranked.places.items()
        ]
    return content


def _board(
    ranked: sheets.Ranked, by: str, statistic: str, numbers: _Numbers, legends: Mapping[str, str]
) -> dict[str, Any]:
    [(board, places)] = ranked.places.items()
    env = ranked.comparison.env
    sheet = sheets.ranking([ranked], [by] if by else [], statistic)
    sheet = sheet._replace(table=sheet.table.assign(rank=RANK, beats_first=BEATS))
    as_number = number_format(place.score for place in places)
    # Whichever runs are ticked, one of these is first.
    rivals = [place for place in places if place.rank]
    firsts = [own[0] for own in grouped(rivals, lambda place: frozenset(place.group.runs))]
    firsts = firsts[:_MOST_FIRSTS]

    rows = []
    for place in places:
        group, legend = place.group, legends[place.group.key]
        interval = f"{as_number(place.low)} to {as_number(place.high)}"
        row: dict[str, Any] = {"group": numbers[group.members], "key": group.key}
        row |= {"rank": place.rank, "label": group.label, "csv": csv_cell(legend)}
        for name in "score", "low", "high":  # a chart needs no more digits
            row[name] = float(f"{getattr(place, name):.8g}")
        row["cells"] = [
            as_number(place.score),
            ABSENT if math.isnan(place.low) else interval,
            _seeds(group),
        ]
        row["beats"] = [_probability(beats(board, place, first)) for first in firsts]
        if legend != group.label:
            row["legend"] = legend
        if by:
            row["value"] = dict(group.level).get(by)
        rows.append(row)

    title = STATISTIC_TITLES[statistic]
    if board.scoring.title != "score":
        title += f" {board.scoring.title}"
    verdicts = [{"hidden": [], "shown": [], "sentence": board.objection}]
    if not board.objection:
        verdicts = verdicts_content(standings(places))
    return files_content(sheet) | {
        "heading": f"{env} {board.name}",
        "steps": max(board.steps, default=0) if board.first.is_finished else "unfinished",
        "notes": [note for note in sheet.notes if note not in ranked.comparison.notes],
        "verdicts": verdicts,
        "heads": ["Rank", "Method", title, "95% interval", "Seeds", "Chance to beat rank 1"],
        "axis": board.scoring.title.replace("score", "Score"),
        "firsts": [place.group.key for place in firsts],
        "rows": rows,
        "odds": _odds(ranked, board, places),
    }


def _seeds(group: Group) -> str:
    text = counted(group.seeds, "seed")
    if group.run.is_pbt:
        text += f" (a population of {len(group.members)})"
    return f"{text}, {group.diverged} diverged" if group.diverged else text


def _probability(value: float) -> tuple[float, str] | None:
    return None if math.isnan(value) else (value, f"{value:.0%}")


def _odds(ranked: sheets.Ranked, board: Leaderboard, places: list[Place]) -> Any:
    best = [place for place in places if place.rank][: sheets.MOST_COMPARED]
    if len(best) < 2:
        return None
    cells = [[_probability(beats(board, row, column)) for column in best] for row in best]
    sheet, keys = sheets.odds([ranked]), [place.group.key for place in best]
    return {"caption": sheet.caption, "head": csv_line(sheet.table), "keys": keys, "cells": cells}


def charted_settings(comparison: EnvComparison) -> list[str]:
    """That runs differ in length is no question of the user's, unless one sweeps it."""
    is_swept = any(TOTAL_STEPS in run.swept for run in comparison.runs)
    return [name for name in comparison.varied if name != TOTAL_STEPS or is_swept]


def heat_maps(comparison: EnvComparison) -> list[dict[str, Any]]:
    """The mean scores against each pair of settings, wherever they were tried in a grid."""
    maps = []
    for pair in combinations(charted_settings(comparison), 2):
        found = split(comparison, pair)
        for board in () if found.objection else found.boards:
            groups = [group for group in board.groups if len(group.level) == len(pair)]
            axes = [_axis(comparison, groups, name) for name in pair]
            # Two sweeps of one setting each may share a cell, and still say nothing of the pair.
            is_full = len(axes[0]) * len(axes[1]) == len(groups)
            is_grid = is_full or set(pair) <= set(board.first.run.grid)
            if is_grid and min(map(len, axes)) > 1 and any(len(x.scores) for x in groups):
                maps.append(_heat_map(comparison.env, board, groups, pair, axes))
    return maps


def _axis(comparison: EnvComparison, groups: list[Group], name: str) -> list[str]:
    values = {dict(x.level)[name]: comparison.values[name].iat[x.members[0]] for x in groups}
    if all(is_number(value) for value in values.values()):
        return sorted(values, key=lambda text: values[text])
    return list(values)


def _heat_map(
    env: str, board: Leaderboard, groups: list[Group], pair: tuple[str, str], axes: list[list[str]]
) -> dict[str, Any]:
    means = [group.score("mean")[0] for group in groups]
    as_number, rows = number_format(means), []
    scores = [[math.nan] * len(axes[0]) for _ in axes[1]]
    texts = [[""] * len(axes[0]) for _ in axes[1]]
    for group, mean in zip(groups, means, strict=True):
        across, up = (text for _, text in group.level)
        y, x = axes[1].index(up), axes[0].index(across)
        scores[y][x], texts[y][x] = mean, "diverged" if group.diverged else as_number(mean)
        values = [_as_value(across), _as_value(up)]
        rows.append([*values, mean, group.seeds, group.diverged])
    table = pd.DataFrame(rows, columns=[*pair, "mean", "seeds", "diverged"], dtype=object)
    return {
        "name": f"{pair[0]} and {pair[1]}",
        "names": pair,
        "caption": f"The mean score on {env} {board.name}. Darker is better.",
        "notes": board.objection,
        "sign": board.scoring.sign,
        "runs": board.runs,
        "axes": axes,
        "scores": scores,
        "texts": texts,
        "csv": csv_lines(table).text(),
    }


def _as_value(text: str) -> float | str:
    """So that a negative number isn't guarded as if it were a formula."""
    try:
        return float(text)
    except ValueError:
        return text
