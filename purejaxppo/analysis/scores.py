"""The one number that ranks a member: its return, or the metric that `rank_by` names.

A run's summary has each member's scores from the final evaluation. An outside run is a user's table
of scores from another library or a paper.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from purejaxppo.analysis.curves import RETURN, member_curves
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import listed
from purejaxppo.config import unknown_name

EVAL_RETURN = "eval_return"
_EVALUATION_SETTINGS = ("eval_env", "eval_env_options", "eval_env_params", "eval_max_steps")
# Without a final evaluation, a score is the last point of a curve with this many points.
_POINTS = 10


@dataclass(frozen=True)
class Scoring:
    """A kind of score. Two scores compare only if they are of the same kind."""

    metric: str
    sign: int  # 1 if the highest is best, and −1 if the lowest is.
    is_final: bool  # Whether it is read from the summary, and not from the end of a curve.

    @property
    def title(self) -> str:
        """The score's name on an axis or above a column."""
        return "score" if self.metric == EVAL_RETURN else self.metric

    def sentence(self, runs: Sequence[RunTables]) -> str:
        """A sentence that says what the scores of `runs` are."""
        trained = [run for run in runs if not run.is_outside]
        if not trained:
            return "Scores are as the outside table gives them."
        if self.is_final:
            what = self._describe_final_score(trained)
            metric = self.metric
        else:
            what = self._describe_training_score()
            metric = _in_training(self.metric)

        is_return = re.fullmatch(r"eval_([^/]+/)?return", self.metric)
        if is_return and any(run.players for run in trained):
            what += ", summed over agents"
        elif any(_is_logged_by_policy(run, metric) for run in trained):
            what += ", averaged over policies"
        if self.sign < 0:
            what += ", and the lowest is best"

        if len(trained) < len(runs):
            return f"Outside scores are as their table gives them, and any other is {what}."
        return f"A score is {what}."

    def _describe_final_score(self, runs: Sequence[RunTables]) -> str:
        """Words for a score from the final evaluation, such as "the mean return of ..."."""
        if self.metric != EVAL_RETURN:
            what = f"the {self.metric} of the final policy"
        elif any(run.option("eval_sampled") for run in runs):
            what = "the mean return of the final policy"
        else:
            what = "the mean return of the final policy when it doesn't explore"

        given = []
        for name in _EVALUATION_SETTINGS:
            if any(run.option(name) for run in runs):
                given.append(name)
        if given:
            what += f", played with {listed(given)}"
        return what

    def _describe_training_score(self) -> str:
        """Words for a score that is read from the end of a training curve."""
        metric = _in_training(self.metric)
        name = "return" if metric == RETURN else metric
        what = f"the mean {name} in the last tenth of training"
        if metric != self.metric:
            what += ", since there is no final evaluation"
        return what


def asked_scoring(rank_by: str | None) -> Scoring:
    """The final score that `rank_by` names. A leading "-" means that the lowest is best."""
    name = rank_by or EVAL_RETURN
    sign = -1 if name.startswith("-") else 1
    return Scoring(_in_evaluation(name.removeprefix("-")), sign, is_final=True)


def scoring_of(run: RunTables, rank_by: str | None) -> Scoring:
    """How to score the run: by `rank_by`, or else by the run's own option of that name.

    If the run hasn't logged that metric, it is scored by its return.
    """
    asked = asked_scoring(rank_by or run.option("rank_by"))
    if run.metrics.empty or _has_metric(run, asked.metric):
        return asked
    return asked_scoring(None)


def final_scores(run: RunTables, metric: str) -> np.ndarray:
    """Each member's `metric` in the `run`'s summary: [members]. It is NaN before evaluation."""
    columns = run.summary[_summary_columns(run, metric)]
    return columns.astype(float).mean(axis=1).to_numpy()


def training_scores(run: RunTables, metric: str, steps: np.ndarray) -> np.ndarray:
    """Each member's mean over the last tenth of its training: [members].

    Args:
        run: The run.
        metric: The score's metric. It may name one policy's column.
        steps: The step up to which each member's training counts: [members].
    """
    metric, only_policy = run.series_of(_in_training(metric))
    scores = np.full(len(run.summary), np.nan)
    for row, curves in enumerate(member_curves(run.up_to(steps), [metric], _POINTS)):
        latest = {}
        for (_, policy), values in curves.values.items():
            latest[policy] = values[~np.isnan(values)][-1]
        if not latest:
            continue
        if only_policy:
            scores[row] = latest.get(only_policy, np.nan)
        elif metric == RETURN:
            agents = run.agents_of(row)
            scores[row] = sum(value * agents.get(policy, 1) for policy, value in latest.items())
        else:
            scores[row] = np.mean(list(latest.values()))
    return scores


def check_rank_by(runs: Sequence[RunTables], rank_by: str | None) -> None:
    """Raise a `UsageError` if none of the `runs` has the metric that `rank_by` names."""
    if rank_by is None or not runs:
        return
    metric = asked_scoring(rank_by).metric
    if any(_has_metric(run, metric) for run in runs):
        return
    known: set[str] = set()
    for run in runs:
        known.update(name for name, _ in run.columns)
    raise unknown_name("metric", rank_by.removeprefix("-"), known)


def curve_names(rank_by: str) -> list[str]:
    """The metrics whose curves show the score `rank_by`, in evaluation and in training."""
    metric = asked_scoring(rank_by).metric
    return [metric, _in_training(metric)]


def _in_evaluation(metric: str) -> str:
    """The evaluation's name for a metric, such as `eval_info/x` for `info/x`."""
    if metric in ("return", RETURN):
        return EVAL_RETURN
    if metric.startswith("info/"):
        return f"eval_{metric}"
    return metric


def _in_training(metric: str) -> str:
    """The metric of training that corresponds to a metric of the evaluation."""
    if metric.endswith(EVAL_RETURN):
        metric = metric.removesuffix(EVAL_RETURN) + RETURN
    return metric.replace("eval_info/", "info/", 1)


def _has_metric(run: RunTables, metric: str) -> bool:
    """Whether the run has this metric, from its final evaluation or from training."""
    if metric == EVAL_RETURN or _summary_columns(run, metric):
        return True
    in_training = _in_training(metric)
    return bool(run.columns_of(in_training)) or in_training in run.columns.values()


def _is_logged_by_policy(run: RunTables, metric: str) -> bool:
    return any(policy != "" for policy in run.columns_of(metric))


def _summary_columns(run: RunTables, metric: str) -> list[str]:
    """The summary's column with this name, or else each policy's column of this metric."""
    names = [name for name in run.summary if name not in run.swept]
    if metric in names:
        return [metric]
    return [name for name in names if run.series_of(name)[0] == metric]
