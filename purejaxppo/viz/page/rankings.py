"""An environment's studies as the page gets them, for each grouping and each statistic.

A viewer may untick runs. That changes no score, so the page only drops rows and counts anew.
"""

import json
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from purejaxppo.analysis import sheets
from purejaxppo.analysis.comparison import EnvComparison
from purejaxppo.analysis.latex import latex_parts
from purejaxppo.analysis.matching import grouped
from purejaxppo.analysis.ranking import Place, beats
from purejaxppo.analysis.statistics import STATISTICS
from purejaxppo.analysis.studies import Split, Study, split
from purejaxppo.config import settings
from purejaxppo.viz.page.content import as_records

_Numbers = Mapping[tuple[int, ...], int]  # each group's place on the page, by its members


def rankings_content(
    comparison: EnvComparison, splits: Mapping[str, Split], numbers: _Numbers
) -> dict[str, Any]:
    """All the groupings in which nothing matches have the same rows, which are stored once."""
    groupings, stored = [], dict[str, int]()
    for by, found in splits.items():
        grouping = {"name": by, "notes": found.notes, "isMatched": found.is_matched}
        for statistic in STATISTICS:
            ranked = sheets.ranked(comparison, found, statistic)
            sheet = sheets.ranking([ranked], [by], statistic)
            table, latex = as_records(sheet), latex_parts(sheet)
            files = zip(table.pop("records"), latex.rows, latex.headings, strict=True)
            labels = {group.key: label for label, group in ranked.labelled().items()}
            studies = [_study(*item, labels, files, numbers) for item in ranked.places.items()]
            grouping[statistic] = table | {
                "studies": stored.setdefault(json.dumps(settings.plain(studies)), len(stored)),
                "latex": {"heads": latex.heads, "foot": latex.foot, "rows": latex.rows_a_page},
            }
        groupings.append(grouping)
    return {"groupings": groupings, "studies": [*map(json.loads, stored)]}


def _study(
    study: Study,
    places: list[Place],
    labels: Mapping[str, str],
    files: Iterator[tuple[Any, ...]],
    numbers: _Numbers,
) -> dict[str, Any]:
    ranked = [place for place in places if place.rank]
    # Whichever runs are ticked, one of these is first.
    firsts = [own[0] for own in grouped(ranked, lambda x: frozenset(x.group.column("run")))]
    rivals = {place.group.key: place for place in (*ranked[: sheets.MOST_COMPARED], *firsts)}
    rows = []
    for place in places:
        group, (record, latex, heading) = place.group, next(files)
        rows.append(
            place._asdict()
            | {"group": numbers[group.members], "key": group.key, "label": group.label}
            | ({"legend": labels[group.key]} if labels[group.key] != group.label else {})
            | {"record": record, "latex": latex[1:]}
            | {"beats": [beats(study, place, rival) for rival in rivals.values()]}
        )
    return {
        "name": study.name,
        "heading": heading,
        "isFair": study.is_fair,
        "notes": [study.sentence, *study.notes],
        "title": study.scoring.title,
        "rivals": [*rivals],
        "rows": rows,
    }


def heat_maps(comparison: EnvComparison, splits: Mapping[str, Split]) -> list[dict[str, Any]]:
    """The mean scores against each pair of settings, in each study that varies both."""
    names, maps = [name for name in comparison.settings if splits[name].is_matched], []
    for pair in combinations(names, 2):
        found = split(comparison, pair)
        for study in found.studies if found.is_matched else ():
            groups = [group for group in study.groups if len(group.level) == len(pair)]
            levels = [[group.level[axis][1] for group in groups] for axis in range(len(pair))]
            across, up = (len({*own}) for own in levels)
            # Two studies of one setting each may share a cell, and still say nothing of the pair.
            is_crossed = across * up == len(groups) or {*pair} <= {*study.first.swept}
            if is_crossed and min(across, up) > 1:
                scores = [x.scores.mean() if len(x.scores) else np.nan for x in groups]
                counts = [(len(group.scores), group.diverged) for group in groups]
                maps.append(
                    {"names": pair, "study": study.name, "sign": study.scoring.sign}
                    | {"notes": [study.sentence, *study.notes]}
                    | {"runs": [*{x.run.name: None for group in groups for x in group.choices}]}
                    | {"cells": [(*x, *y) for *x, y in zip(*levels, scores, counts, strict=True)]}
                )
    return maps
