"""The one number that ranks a member: its return, or the metric that `rank_by` names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from purejaxppo.analysis.curves import RETURN, member_curves
from purejaxppo.analysis.tables import RunTables
from purejaxppo.config import settings, unknown_name

EVAL_RETURN = "eval_return"
_EVALUATION = ("eval_env", "eval_env_options", "eval_env_params", "eval_max_steps")
_RECENT = 0.1  # the share of training so far that scores a member by its curve


@dataclass(frozen=True)
class Scoring:
    metric: str
    sign: int  # −1 where the lowest is best
    is_final: bool  # read from the summary, and not from the end of a curve
    sentence: str

    @property
    def title(self) -> str:
        """For an axis or a column."""
        return "score" if self.metric in (RETURN, EVAL_RETURN) else self.metric

    def of(self, run: RunTables) -> np.ndarray:
        if not self.is_final:
            return _recent(run, self.metric)
        return run.summary[_summary_columns(run, self.metric)].astype(float).mean(axis=1).to_numpy()


def choose_scoring(runs: Sequence[RunTables], rank_by: str | None = None) -> Scoring:
    """All members are scored alike, so one that is still training decides for all."""
    written = [rank_by] if rank_by else [run.option("rank_by") for run in runs]
    asked = {_in_evaluation(name) for name in written if name}
    name, notes = next(iter(asked), EVAL_RETURN), []
    if len(asked) > 1:
        name, notes = EVAL_RETURN, ["The runs' rank_by differ, so the return ranks them."]
    metric = name.removeprefix("-")
    if lacking := [run.name for run in runs if len(run.metrics) and not _knows(run, metric)]:
        notes = [f"{lacking[0]} has no {_in_training(metric)}, so the return ranks the runs."]
        name = metric = EVAL_RETURN
    sign = -1 if name.startswith("-") else 1

    is_final = all(_is_summed_up(run, metric) for run in runs)
    if is_final:
        is_greedy = not any(run.option("eval_sampled") for run in runs)
        what = f"mean {'greedy ' * is_greedy}return" if metric == EVAL_RETURN else metric
        sentence = f"A score is the {what} of a member's final policy"
        if others := [x for x in _EVALUATION if any(run.option(x) for run in runs)]:
            sentence += f", played with {' and '.join(others)}"
    else:
        sentence = "A score"
        if (in_training := _in_training(metric)) != metric:
            is_off = all(run.option("eval_episodes") == 0 for run in runs)
            cause = "Evaluation is off" if is_off else "Not all members have a final evaluation"
            metric, sentence = in_training, f"{cause}, so a score"
        what = "training return" if metric == RETURN else f"mean {metric}"
        sentence += f" is the {what} in the latest tenth of a member's steps"
    if metric in (RETURN, EVAL_RETURN) and any(run.players for run in runs):
        sentence += ", summed over agents"
    elif any({*run.columns_of(metric)} - {""} for run in runs):
        sentence += ", averaged over policies"
    sentence += ", and the lowest is best." if sign < 0 else "."
    return Scoring(metric, sign, is_final, " ".join([sentence, *notes]))


def check_rank_by(runs: Sequence[RunTables], rank_by: str | None) -> None:
    if rank_by is None:
        return
    if not isinstance(rank_by, str):
        raise settings.invalid("rank_by", rank_by, "a metric's name, as in -episode_length")
    metric = rank_by.removeprefix("-")
    if not any(_knows(run, _in_evaluation(metric)) for run in runs):
        raise unknown_name("metric", metric, {own for run in runs for own, _ in run.columns})


def _in_evaluation(rank_by: str) -> str:
    """As for a run's best member, the return and `info/NAME` mean those of the evaluation."""
    name = re.sub(r"^(-?)(?:episode_)?return$", rf"\1{EVAL_RETURN}", rank_by)
    return re.sub(r"^(-?)info/", r"\1eval_info/", name)


def _in_training(metric: str) -> str:
    """What stands in for a number of the evaluation."""
    return metric.replace(EVAL_RETURN, RETURN).replace("eval_info/", "info/", 1)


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


def _is_summed_up(run: RunTables, metric: str) -> bool:
    names = _summary_columns(run, metric)
    return bool(names and (run.summary[names].notna().any(axis=1) | run.summary.diverged).all())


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
