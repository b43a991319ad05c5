"""The titles that tables, figures and the page share."""

from collections.abc import Sequence
from typing import Any

from purejaxppo.analysis.curves import SPEED
from purejaxppo.analysis.statistics import BOOTSTRAP, STUDENT
from purejaxppo.analysis.tables import RunTables

RETURNS = {"episode_return": "Training return", "eval_return": "Evaluation return"}
STATISTIC_TITLES = {"mean": "Mean", "iqm": "Interquartile mean"}
INTERVAL_TITLES = {STUDENT: "95% confidence interval", BOOTSTRAP: "95% bootstrap interval"}
AGGREGATE_TITLES = {
    "iqm": "Interquartile mean",
    "median": "Median",
    "mean": "Mean",
    "optimality_gap": "Optimality gap",
}
TOTAL = "sum over agents"
_CHARTS_OF_ANY_RUN = {
    "episode_length": {"title": "Episode length"},
    SPEED: {"title": "Steps a second, for each member"},
}


def charts(runs: Sequence[RunTables]) -> dict[str, dict[str, Any]]:
    """The charts that the algorithms of `runs` ask for, and those that every run gets.

    Returns:
        For each metric, its chart's `title`. It may also have a `range`, and `log` for its axis.
    """
    by_metric = {}
    for run in runs:
        for diagnostics in run.diagnostics.values():
            by_metric.update(diagnostics.get("charts", {}))
    return by_metric | _CHARTS_OF_ANY_RUN


def title_of(metric: str, runs: Sequence[RunTables]) -> str:
    """The title of `metric` in a chart of `runs`. It is the metric's name if they give none."""
    if metric in RETURNS:
        return RETURNS[metric]
    chart = charts(runs).get(metric, {})
    return str(chart.get("title", metric))
