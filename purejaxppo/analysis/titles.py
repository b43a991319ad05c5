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
    """By metric, what the runs' algorithms think worth a chart: a `title`, a `range`, and `log`."""
    owns = [own.get("charts", {}) for run in runs for own in run.diagnostics.values()]
    return {metric: chart for own in (*owns, _CHARTS_OF_ANY_RUN) for metric, chart in own.items()}


def title_of(metric: str, runs: Sequence[RunTables]) -> str:
    return str(RETURNS.get(metric) or charts(runs).get(metric, {}).get("title", metric))
