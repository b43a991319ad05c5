"""The one number that ranks a member: its return, or the metric that `rank_by` names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from purejaxppo.analysis.curves import RETURN, member_curves
from purejaxppo.analysis.tables import RunTables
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
        runs, metric = [run for run in runs if not run.is_outside], self.metric
        if not runs:
            return "Scores are as the table gives them."
        if self.is_final:
            is_greedy = not any(run.option("eval_sampled") for run in runs)
            what = f"mean {'greedy ' * is_greedy}return" if metric == EVAL_RETURN else metric
            sentence = f"A score is the {what} of a member's final policy"
            if others := [x for x in _EVALUATION if any(run.option(x) for run in runs)]:
                sentence += f", played with {' and '.join(others)}"
        else:
            sentence, metric = "A score", _in_training(metric)
            if metric != self.metric:
                is_off = all(run.option("eval_episodes") == 0 for run in runs)
                cause = "Evaluation is off, so" if is_off else "Without a final evaluation,"
                sentence = f"{cause} a score"
            what = "training return" if metric == RETURN else f"mean {metric}"
            sentence += f" is the {what} in the latest tenth of a member's steps"
        is_return = re.fullmatch(r"eval_([^/]+/)?return", self.metric)
        if is_return and any(run.players for run in runs):
            sentence += ", summed over agents"
        elif any({*run.columns_of(metric)} - {""} for run in runs):
            sentence += ", averaged over policies"
        return sentence + (", and the lowest is best." if self.sign < 0 else ".")


def asked_scoring(rank_by: str | None) -> Scoring:
    name = _in_evaluation(rank_by or EVAL_RETURN)
    return Scoring(name.removeprefix("-"), -1 if name.startswith("-") else 1, is_final=True)


def score_members(run: RunTables, rank_by: str | None) -> tuple[list[Scoring], np.ndarray]:
    """Each member's kind of score, and its score. Neither depends on any other run."""
    final = asked_scoring(rank_by or run.option("rank_by"))
    if run.is_outside:
        return [final] * len(run.summary), run.summary[EVAL_RETURN].to_numpy()
    if len(run.metrics) and not _knows(run, final.metric):
        final = asked_scoring(None)
    columns = run.summary[_summary_columns(run, final.metric)]
    scores = columns.astype(float).mean(axis=1).to_numpy()
    is_final = ~np.isnan(scores)
    # A member that diverged may have no score, and must still rank last among its like.
    is_evaluated = run.facts.get("status") == "finished" and run.option("eval_episodes") != 0
    if is_final.any() or (is_evaluated and final.metric.startswith("eval_")):
        is_final |= run.summary.diverged.to_numpy(bool)
    if not is_final.all():
        scores = np.where(is_final, scores, _recent(run, _in_training(final.metric)))
    return [replace(final, is_final=bool(each)) for each in is_final], scores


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
