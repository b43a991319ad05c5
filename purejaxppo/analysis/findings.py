"""Signs of trouble in a run's curves: what was seen, and what to try.

An algorithm gives its own signs as data. Each has these fields:

- `metric`, and `when`: one of the tests here, which takes the metric's curve and `limit`
- `says`: a sentence, with `{who}` for the members
- `advice`, if any: such as `["lower lr"]`
- `if_stuck`, if it only explains why a return doesn't rise. An earlier sign takes its place.
- `unless_logged`, if another metric makes it meaningless

So that no sign comes and goes, a member is judged twice: on the first half of its steps once it
has those, and on all of them when it has finished.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from purejaxppo.analysis.comparison import TOTAL_STEPS, EnvComparison, is_number
from purejaxppo.analysis.curves import RETURN, member_curves
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.analysis.wording import as_text, listed

Sign = Mapping[str, Any]
_POINTS = 20
_FEWEST_POINTS = 10  # to judge by
_MOST_MEMBERS_NAMED = 6


def _noise(curve: np.ndarray) -> float:
    """How far a point strays from the line between its neighbours."""
    return float(np.median(np.abs(np.diff(curve, 2)))) / 2


def _falls_back(curve: np.ndarray, share: float) -> bool:
    """A gain counts only if it lasted for three points."""
    peak = np.lib.stride_tricks.sliding_window_view(curve, 3).min(axis=1).max()
    gain = peak - curve[0]
    return gain > 12 * _noise(curve) and peak - curve[-2:].max() > share * gain


_TESTS: dict[str, Callable[[np.ndarray, float], object]] = {
    "median_above": lambda curve, limit: np.median(curve) > limit,
    "median_below": lambda curve, limit: np.median(curve) < limit,
    "mean_above": lambda curve, limit: curve.mean() > limit,
    "always_above": lambda curve, limit: curve.min() > limit,
    "always_below": lambda curve, limit: curve.max() < limit,
    "collapses": lambda curve, share: curve[len(curve) // 2 :].max() < share * curve[0],
    "runs_away": lambda curve, factor: abs(curve[-1]) > factor * max(abs(curve[0]), 1),
    "falls_back": _falls_back,
}
_FALLING_RETURN = {
    "metric": RETURN,
    "when": "falls_back",
    "limit": 0.5,
    "says": "The return rose, and then fell more than halfway back, in {who}.",
    "advice": ["lower lr"],
}


def findings(comparison: EnvComparison, run: RunTables) -> list[str]:
    if run.is_outside:
        return []
    start, sentences = comparison.starts[run], []
    values = comparison.values.iloc[start : start + len(run.summary)].reset_index(drop=True)
    diverged = np.flatnonzero(run.summary.diverged).tolist()
    if diverged:
        sentences.append(
            f"Training diverged in {_who(diverged, run)}: it gave NaN or infinity, so those "
            "settings have no score. Try a lower lr, and check the environment's numbers."
        )
    signs = [(name, x) for name, own in run.diagnostics.items() for x in own.get("signs", ())]
    signs.append(("", _FALLING_RETURN))
    metrics = {x[name] for _, x in signs for name in ("metric", "unless_logged") if name in x}
    finished = {
        row.position - start for row in comparison.rows if row.run is run and row.is_finished
    }
    judged = _curves_to_judge(run, metrics, values[TOTAL_STEPS].to_numpy(float), finished)
    endless = [row for row, own in judged.items() if all(key[0] != RETURN for key in own)]
    if endless:
        sentences.append(
            f"No episode has ended in {_who(endless, run)}, so there is no return. Give the "
            "environment a time limit, or train for longer."
        )

    # A warm start may have nothing left to learn.
    unexplained = set(judged) if run.option("init_from") is None else set()
    for algorithm, sign in signs:
        rows = [row for row in judged if algorithm in ("", run.algorithms[row])]
        if sign.get("if_stuck"):
            rows = [row for row in rows if row in unexplained]
        if sign is _FALLING_RETURN:  # a dip may still pass
            rows = [row for row in rows if row in finished]
        for policy in run.columns_of(sign["metric"]):
            frozen = values.get(f"policies.{policy}.frozen", values.get("frozen"))
            learning = [row for row in rows if frozen is None or frozen[row] is not True]
            troubled = [row for row in learning if _shows(sign, policy, judged[row])]
            if troubled:
                unexplained -= set(troubled)
                who = _who(troubled, run) + (f", policy {policy}" if policy else "")
                advice = _advice(sign, policy, run, values.iloc[troubled])
                sentences.append(" ".join([sign["says"].replace("{who}", who), *advice]))
    return sentences


def _curves_to_judge(
    run: RunTables, metrics: set[str], planned: np.ndarray, finished: set[int]
) -> dict[int, dict[Series, np.ndarray]]:
    """By the member's row in the summary."""
    limits = planned / 2
    limits[list(finished)] = np.inf
    reached = run.metrics.groupby("member").step.max().reindex(run.summary.member).to_numpy()
    if len(finished) < len(planned):
        own_limit = run.metrics.member.map(dict(zip(run.summary.member, limits, strict=True)))
        run = replace(run, metrics=run.metrics[run.metrics.step <= own_limit])
    judged = {}
    for row, curves in enumerate(member_curves(run, metrics, _POINTS)):
        is_due = row in finished or reached[row] >= limits[row]
        if is_due and len(curves.steps) >= _FEWEST_POINTS and not run.summary.diverged[row]:
            judged[row] = curves.values
    return judged


def _shows(sign: Sign, policy: str, curves: Mapping[Series, np.ndarray]) -> bool:
    curve, returns = (curves.get((x, policy), np.zeros(0)) for x in (sign["metric"], RETURN))
    curve, returns = curve[~np.isnan(curve)], returns[~np.isnan(returns)]
    test = _TESTS.get(sign["when"])  # a later version may have written the run
    if test is None or len(curve) < _FEWEST_POINTS or (sign.get("unless_logged"), policy) in curves:
        return False
    return bool(test(curve, sign["limit"])) and not (sign.get("if_stuck") and _rises(returns))


def _rises(returns: np.ndarray) -> bool:
    return len(returns) > 2 and np.median(returns[-5:]) - returns[0] > 4 * _noise(returns)


def _advice(sign: Sign, policy: str, run: RunTables, troubled: pd.DataFrame) -> list[str]:
    """`troubled` has the settings of the members that show the sign. No others are consulted."""
    changes, sentences = [], []
    for verb, name in map(str.split, sign.get("advice", ())):
        if f"policies.{policy}.{name}" in troubled:
            name = f"policies.{policy}.{name}"
        if name not in troubled or not all(is_number(x) or x == "PBT" for x in troubled[name]):
            continue
        if verb == "lower" and all(type(x) is int and x == 1 for x in troubled[name]):
            continue
        changes.append(f"{verb} {name}")
    if changes:
        sentences.append(f"Try to {listed(changes, last='or')}.")
    if sign is _FALLING_RETURN and run.option("eval_every"):
        sentences.append("The run has kept its best policy, which --best chooses.")
    elif sign is _FALLING_RETURN:
        sentences.append("With eval_every, a run keeps its best policy.")
    return sentences


def _who(rows: list[int], run: RunTables) -> str:
    """With what they have in common, which is the likely cause."""
    if len(rows) == len(run.summary):
        return "every member" if len(rows) > 1 else "the only member"
    numbers = listed(map(str, run.summary.member[rows]), _MOST_MEMBERS_NAMED)
    text = f"members {numbers}" if len(rows) > 1 else f"member {numbers}"
    swept = run.summary.assign(algorithm=run.algorithms).loc[rows, run.grid].map(as_text)
    shared = [f"{name} = {x.iloc[0]}" for name, x in swept.items() if x.nunique() == 1]
    return f"{text} ({', '.join(shared)})" if shared else text
