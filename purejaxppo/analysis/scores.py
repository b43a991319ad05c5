"""The one number that ranks a member: its return, or the metric that `rank_by` names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from purejaxppo.analysis.curves import RETURN, member_curves
from purejaxppo.analysis.tables import RunTables
from purejaxppo.analysis.wording import listed
from purejaxppo.config import unknown_name

EVAL_RETURN = "eval_return"
_EVALUATION = ("eval_env", "eval_env_options", "eval_env_params", "eval_max_steps")
_RECENT = 0.1  # the share of training so far that scores a member by its curve


@dataclass(frozen=True)
class Scoring:
    """Scores compare only where this is equal."""

    metric: str
    sign: int  # −1 where the lowest is best
    is_final: bool  # read from the summary, and not from the end of a curve

    @property
    def title(self) -> str:
        """For an axis or a column."""
        return "score" if self.metric == EVAL_RETURN else self.metric

    def sentence(self, runs: Sequence[RunTables]) -> str:
        """What a score is."""
        ours = [run for run in runs if not run.is_outside]
        if not ours:
            return "Scores are as the outside table gives them."
        what = self._final_score(ours) if self.is_final else self._training_score()
        is_return = re.fullmatch(r"eval_([^/]+/)?return", self.metric)
        metric = self.metric if self.is_final else _in_training(self.metric)
        if is_return and any(run.players for run in ours):
            what += ", summed over agents"
        elif any(set(run.columns_of(metric)) - {""} for run in ours):
            what += ", averaged over policies"
        if self.sign < 0:
            what += ", and the lowest is best"
        if len(ours) < len(runs):
            return f"Outside scores are as their table gives them, and any other is {what}."
        return f"A score is {what}."

    def _final_score(self, runs: Sequence[RunTables]) -> str:
        what = f"the {self.metric} of the final policy"
        if self.metric == EVAL_RETURN:
            what = "the mean return of the final policy"
            if not any(run.option("eval_sampled") for run in runs):
                what += " when it doesn't explore"
        others = [name for name in _EVALUATION if any(run.option(name) for run in runs)]
        return f"{what}, played with {listed(others)}" if others else what

    def _training_score(self) -> str:
        metric = _in_training(self.metric)
        name = "return" if metric == RETURN else metric
        what = f"the mean {name} in the last tenth of training"
        return what if metric == self.metric else f"{what}, since there is no final evaluation"


def asked_scoring(rank_by: str | None) -> Scoring:
    name = _in_evaluation(rank_by or EVAL_RETURN)
    return Scoring(name.removeprefix("-"), -1 if name.startswith("-") else 1, is_final=True)


def scoring_of(run: RunTables, rank_by: str | None) -> Scoring:
    """What was asked for, or the return if the run doesn't log that."""
    asked = asked_scoring(rank_by or run.option("rank_by"))
    return asked if run.metrics.empty or _knows(run, asked.metric) else asked_scoring(None)


def final_scores(run: RunTables, metric: str) -> np.ndarray:
    """Each member's, which is NaN until it has been evaluated."""
    return run.summary[_summary_columns(run, metric)].astype(float).mean(axis=1).to_numpy()


def training_scores(run: RunTables, metric: str, steps: np.ndarray) -> np.ndarray:
    """Each member's, from the last tenth of its training up to its entry of `steps`."""
    limits = run.metrics.member.map(dict(zip(run.summary.member, steps, strict=True)))
    so_far = replace(run, metrics=run.metrics[run.metrics.step <= limits])
    return _recent(so_far, _in_training(metric))


def check_rank_by(runs: Sequence[RunTables], rank_by: str | None) -> None:
    metric = asked_scoring(rank_by).metric
    if rank_by is not None and runs and not any(_knows(run, metric) for run in runs):
        known = {own for run in runs for own, _ in run.columns}
        raise unknown_name("metric", rank_by.removeprefix("-"), known)


def curve_names(rank_by: str) -> list[str]:
    """The metrics whose curves show this score, in evaluation and in training."""
    metric = asked_scoring(rank_by).metric
    return [metric, _in_training(metric)]


def _in_evaluation(rank_by: str) -> str:
    """As for a run's best member, the return and `info/NAME` mean those of the evaluation."""
    name = re.sub(r"^(-?)(?:episode_)?return$", rf"\1{EVAL_RETURN}", rank_by)
    return re.sub(r"^(-?)info/", r"\1eval_info/", name)


def _in_training(metric: str) -> str:
    """What stands in for a number of the evaluation."""
    return re.sub(rf"{EVAL_RETURN}$", RETURN, metric).replace("eval_info/", "info/", 1)


def _knows(run: RunTables, metric: str) -> bool:
    stand_in = _in_training(metric)
    return bool(
        metric == EVAL_RETURN
        or _summary_columns(run, metric)
        or run.columns_of(stand_in)
        or stand_in in run.columns.values()
    )


def _summary_columns(run: RunTables, metric: str) -> list[str]:
    names = [name for name in run.summary if name not in run.swept]
    return [metric] if metric in names else [x for x in names if run.series_of(x)[0] == metric]


def _recent(run: RunTables, column: str) -> np.ndarray:
    """`column` may name one policy's metric."""
    metric, only = run.series_of(column)
    scores = np.full(len(run.summary), np.nan)
    for row, curves in enumerate(member_curves(run, [metric], round(1 / _RECENT))):
        latest = {policy: x[~np.isnan(x)][-1] for (_, policy), x in curves.values.items()}
        if only or not latest:
            scores[row] = latest.get(only, np.nan)
        elif metric == RETURN:
            agents = run.agents_of(row)
            scores[row] = sum(x * agents.get(policy, 1) for policy, x in latest.items())
        else:
            scores[row] = np.mean([*latest.values()])
    return scores
