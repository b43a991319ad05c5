"""An environment's leaderboards as the page gets them, for each grouping and each statistic.

A leaderboard holds scores that can be compared with each other. A group is the seeds of one method
on it, and a place is a group with its rank and score. A grouping is one way to sort members into
groups. The viewer ticks the runs to show.
"""

import math
from collections.abc import Callable, Mapping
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

_GroupIndices = Mapping[tuple[int, ...], int]  # by a group's members: its index in "groups"
_MOST_FIRSTS = 20
_GROUPING_TITLES = {"": "run and settings", NOTHING: "settings alone"}


def grouping_content(
    comparison: EnvComparison, by: str, found: Split, group_indices: _GroupIndices
) -> dict[str, Any]:
    """One entry of the list "Group by", with its leaderboards for each statistic.

    Args:
        comparison: The runs in one environment.
        by: The setting to group by, or "" to pool nothing.
        found: The leaderboards and groups which that gives.
        group_indices: Where the page finds each group's curves.
    """
    content: dict[str, Any] = {"name": by, "title": _GROUPING_TITLES.get(by, by)}
    if found.objection:  # the page then shows the grouping that pools nothing
        return content | {"objection": found.objection}

    # The interquartile mean of fewer than four seeds is their mean.
    statistics = ["mean"]
    for board in found.boards:
        if any(group.seeds >= 4 for group in board.groups):
            statistics = list(STATISTIC_TITLES)

    for statistic in statistics:
        ranked = sheets.ranked(comparison, found, statistic)
        legends = {group.key: label for label, group in ranked.labelled().items()}
        content[statistic] = []
        for board, places in ranked.places.items():
            one_board = ranked._replace(places={board: places})
            content[statistic].append(
                _board_content(one_board, by, statistic, group_indices, legends)
            )
    return content


def _board_content(
    ranked: sheets.Ranked,
    by: str,
    statistic: str,
    group_indices: _GroupIndices,
    legends: Mapping[str, str],
) -> dict[str, Any]:
    """The page's data on the one leaderboard in `ranked`: its rows, its files and who won.

    `legends` has each group's name in charts, by the group's key.
    """
    [(board, places)] = ranked.places.items()
    sheet = sheets.ranking([ranked], [by] if by else [], statistic)
    sheet = sheet._replace(table=sheet.table.assign(rank=RANK, beats_first=BEATS))
    format_number = number_format(place.score for place in places)
    firsts = _possible_firsts(places)

    rows = []
    for place in places:
        group = place.group
        row = _row(place, group_indices[group.members], legends[group.key], format_number)
        row["beats"] = [_probability(beats(board, place, first)) for first in firsts]
        if legends[group.key] != group.label:
            row["legend"] = legends[group.key]
        if by:
            row["value"] = dict(group.level).get(by)
        rows.append(row)

    title = STATISTIC_TITLES[statistic]
    if board.scoring.title != "score":
        title += f" {board.scoring.title}"
    if board.objection:
        verdicts = [{"hidden": [], "shown": [], "sentence": board.objection}]
    else:
        verdicts = verdicts_content(standings(places))
    return files_content(sheet) | {
        "heading": f"{ranked.comparison.env} {board.name}",
        "steps": max(board.steps, default=0) if board.first.is_finished else "unfinished",
        "notes": [note for note in sheet.notes if note not in ranked.comparison.notes],
        "verdicts": verdicts,
        "heads": ["Rank", "Method", title, "95% interval", "Seeds", "Chance to beat rank 1"],
        "axis": board.scoring.title.replace("score", "Score"),
        "firsts": [place.group.key for place in firsts],
        "rows": rows,
        "odds": _odds(ranked, board, places),
    }


def _possible_firsts(places: list[Place]) -> list[Place]:
    """The best place of each set of runs. Whichever runs are ticked, one of these comes first."""
    with_rank = [place for place in places if place.rank]
    by_runs = grouped(with_rank, lambda place: frozenset(place.group.runs))
    return [same_runs[0] for same_runs in by_runs[:_MOST_FIRSTS]]


def _row(
    place: Place, group_index: int, legend: str, format_number: Callable[[float], str]
) -> dict[str, Any]:
    """The page's data on one row of a leaderboard: its numbers, and the texts of its cells."""
    interval = ABSENT
    if not math.isnan(place.low):
        interval = f"{format_number(place.low)} to {format_number(place.high)}"
    return {
        "group": group_index,
        "key": place.group.key,
        "rank": place.rank,
        "label": place.group.label,
        "csv": csv_cell(legend),
        "score": _rounded(place.score),
        "low": _rounded(place.low),
        "high": _rounded(place.high),
        "cells": [format_number(place.score), interval, _describe_seeds(place.group)],
    }


def _rounded(value: float) -> float:
    """The value to eight digits. A chart needs no more, and they would enlarge the page."""
    return float(f"{value:.8g}")


def _describe_seeds(group: Group) -> str:
    text = counted(group.seeds, "seed")
    if group.run.is_pbt:
        text += f" (a population of {len(group.members)})"
    if group.diverged:
        text += f", {group.diverged} diverged"
    return text


def _probability(value: float) -> tuple[float, str] | None:
    """A probability with its text as a percentage, or None if it is NaN."""
    return None if math.isnan(value) else (value, f"{value:.0%}")


def _odds(ranked: sheets.Ranked, board: Leaderboard, places: list[Place]) -> dict[str, Any] | None:
    """For each pair of the best groups, the chance that a seed of one beats the other's."""
    best = [place for place in places if place.rank][: sheets.MOST_COMPARED]
    if len(best) < 2:
        return None
    cells = []
    for row in best:
        cells.append([_probability(beats(board, row, column)) for column in best])
    sheet = sheets.odds([ranked])
    keys = [place.group.key for place in best]
    return {"caption": sheet.caption, "head": csv_line(sheet.table), "keys": keys, "cells": cells}


def charted_settings(comparison: EnvComparison) -> list[str]:
    """The varied settings that get a chart. `total_steps` gets one only if a run swept it."""
    is_swept = any(TOTAL_STEPS in run.swept for run in comparison.runs)
    return [name for name in comparison.varied if name != TOTAL_STEPS or is_swept]


def heat_maps(comparison: EnvComparison) -> list[dict[str, Any]]:
    """The mean scores against each pair of settings, wherever they were tried in a grid."""
    maps = []
    for pair in combinations(charted_settings(comparison), 2):
        found = split(comparison, pair)
        if found.objection:
            continue
        for board in found.boards:
            groups = [group for group in board.groups if len(group.level) == len(pair)]
            x_labels = _axis_labels(comparison, groups, pair[0])
            y_labels = _axis_labels(comparison, groups, pair[1])
            # Two sweeps of one setting each may share a cell, and still say nothing of the pair.
            is_full = len(x_labels) * len(y_labels) == len(groups)
            is_grid = is_full or set(pair) <= set(board.first.run.grid)
            both_vary = len(x_labels) > 1 and len(y_labels) > 1
            if is_grid and both_vary and any(len(group.scores) > 0 for group in groups):
                maps.append(_heat_map(comparison.env, board, groups, pair, x_labels, y_labels))
    return maps


def _axis_labels(comparison: EnvComparison, groups: list[Group], name: str) -> list[str]:
    """The text of each value that the setting `name` has in the groups. Numbers are sorted."""
    values = {}
    for group in groups:
        label = dict(group.level)[name]
        values[label] = comparison.values[name].iat[group.members[0]]
    if all(is_number(value) for value in values.values()):
        return sorted(values, key=lambda label: values[label])
    return list(values)


def _heat_map(
    env: str,
    board: Leaderboard,
    groups: list[Group],
    pair: tuple[str, str],
    x_labels: list[str],
    y_labels: list[str],
) -> dict[str, Any]:
    """The page's data on one heat map: each group's mean score, by a `pair` of settings."""
    means = [group.score("mean")[0] for group in groups]
    format_number = number_format(means)
    scores = [[math.nan] * len(x_labels) for _ in y_labels]
    texts = [[""] * len(x_labels) for _ in y_labels]
    rows = []
    for group, mean in zip(groups, means, strict=True):
        (_, x_label), (_, y_label) = group.level
        x = x_labels.index(x_label)
        y = y_labels.index(y_label)
        scores[y][x] = mean
        texts[y][x] = "diverged" if group.diverged else format_number(mean)
        rows.append([_as_value(x_label), _as_value(y_label), mean, group.seeds, group.diverged])
    table = pd.DataFrame(rows, columns=[*pair, "mean", "seeds", "diverged"], dtype=object)
    return {
        "name": f"{pair[0]} and {pair[1]}",
        "names": pair,
        "caption": f"The mean score on {env} {board.name}. Darker is better.",
        "notes": board.objection,
        "sign": board.scoring.sign,
        "runs": board.runs,
        "axes": [x_labels, y_labels],
        "scores": scores,
        "texts": texts,
        "csv": csv_lines(table).text(),
    }


def _as_value(text: str) -> float | str:
    """A number if the text is one. In CSV, the text "-1" would be escaped like a formula."""
    try:
        return float(text)
    except ValueError:
        return text
