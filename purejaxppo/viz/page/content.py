"""The page's tabs and fixed text, and each sentence that depends on the viewer's choices.

Python computes the numbers and writes the text. The scripts only select and draw, and fill in the
{slots} of the sentences here.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from purejaxppo.analysis import sheets, titles
from purejaxppo.analysis.comparison import EnvComparison, defines_task
from purejaxppo.analysis.formats import BYTE_ORDER_MARK, csv_line
from purejaxppo.viz import style
from purejaxppo.viz.page.tables import BEATS, RANK

_MOST_DASHES = 32
_WORDS = {
    # The frame
    "others": "and others",
    "across": "Across tasks",
    "newRun": "new run",
    "picker": "Runs shown: {shown} of {all}",
    "noTicks": "No run is ticked. Tick one in the list above.",
    "live": "Live",
    "loading": "Loading…",
    "offline": "Not updating: {error}. Is purejaxppo dashboard still running?",
    "gone": "No longer in this folder: {names}.",
    "noRuns": "There is no run in {folder}. A new one will appear here, as from this command:",
    "noRunsHere": "There is no run in {env}. Choose another environment above.",
    # Tables
    "notes": "Notes, and what was left out ({count})",
    "rankedApart": sheets.RANKED_APART,
    "noVerdict": "This page has no verdict for just these runs. Give only them to the command.",
    "draw": "Draw {name}",
    "save": "Save {subject} as {kind}",
    "studies": "These runs hold {count} studies. Choose one above.",
    "noStudy": "The ticked runs hold no whole study. Tick more, or give only them to the command.",
    "bestMethods": "The charts show the best {shown} of {all} methods.",
    # Curves
    "curves": "{title} in {env}: the {statistic} over seeds.",
    "smoothed": "Each point is averaged over {percent}% of training.",
    "someDrawn": "{shown} of {all} methods are drawn. Tick others in the ranking.",
    "noneDrawn": "No method is drawn. Tick one in the ranking, or press “Draw the best”.",
    "band": "A band is the {interval} over seeds.",
    "noBand": "There are too few seeds for an interval.",
    "population": "A population's members copy each other, so each is drawn, with no interval.",
    "withoutDiverged": "The curves leave out the seeds that diverged.",
    "noTimes": "Outside curves have no times.",
    "perAgent": "A policy's curve is the return of one of its agents.",
    "twins": "Equal curves are drawn as one: {names}.",
    "covered": "Hidden behind an equal curve: {names}.",
    "allEqual": "All curves are equal.",
    "offChart": "Partly off the chart: {names}.",
    "member": "member {member}, seed {seed}",
    "diverged": "diverged",
    # Why a curve is missing
    "outsideLacks": "The outside table has no such curve for {names}.",
    "notBegun": "Nothing has been logged yet for {names}.",
    "notEvaluated": "There was no evaluation during the training of {names}. Train with "
    "--eval-every 10 to get one.",
    "notEvaluatedYet": "The first evaluation of {names} hasn't come yet.",
    "divergedEarly": "There is no curve of {names}, which diverged before it had one.",
    "noEpisode": "No episode has ended yet in {names}.",
    "notLogged": "This isn't logged for {names}.",
    # Other charts
    "sensitivity": "Each grey dot is one choice of all settings. Blue is the score over the other "
    "settings, with its {interval} over seeds.",
    "crosses": "A red cross marks settings with a seed that diverged, which have no score.",
    "makingReplay": "Making a replay…",
    "greedy": "To play greedily is to take the best action, without exploring.",
    "otherReplay": "The best is member {member}, of which there is no replay yet.",
    "copied": "member {member} became a copy of {parent}",
    "diedOut": "Lines that died out",
    "otherAncestors": "Ancestors of the other members",
    "ancestors": "Ancestors of member {member}",
    "schedule": "The {name} that each member of {run} trained with.",
    "beats": "“{first}” beats “{second}”",
}


def page_content(
    offered: Mapping[str, Sequence[str]], compared: Sequence[EnvComparison]
) -> dict[str, Any]:
    """The part of the content that all tabs share. The caller adds `env`, `pages` and `tasks`.

    Args:
        offered: The names of the runs in each environment that gets a tab.
        compared: The environments whose runs have been read.
    """
    # One environment holds several tasks if its runs differ in a setting that defines the task.
    has_tasks = len(offered) > 1
    for comparison in compared:
        if any(defines_task(name) for name in comparison.varied):
            has_tasks = True
    curve_heads = {}
    for name in titles.STATISTIC_TITLES:
        numbers = ["step", "seconds", name, f"{name}_low", f"{name}_high"]
        curve_heads[name] = csv_line(["environment", "group", "policy", *numbers, "member"])
    return {
        "environments": [{"name": name, "runs": runs} for name, runs in offered.items()],
        "hasTasks": has_tasks,
        "pages": [],
        "tasks": None,
        "colours": style.COLOURS + style.MORE_COLOURS,
        "dashes": [style.dash_pattern(number) for number in range(_MOST_DASHES)],
        "mostDrawn": len(style.COLOURS),
        "aggregates": list(titles.AGGREGATE_TITLES.items()),
        "statistics": {name: title.lower() for name, title in titles.STATISTIC_TITLES.items()},
        "total": titles.TOTAL,
        "words": _WORDS,
        "files": {"mark": BYTE_ORDER_MARK, "rank": RANK, "beats": BEATS, "curves": curve_heads},
    }
