"""Signs of trouble in a run's curves: what was seen, and what to try.

An algorithm gives its own signs as data. Each sign is a dict with these fields:

- `metric`: The metric whose curve is tested.
- `when` and `limit`: The name of a test in `_TESTS`, and the number that the test takes.
- `says`: A sentence, with `{who}` in place of the members.
- `advice` (optional): What to try, such as `["lower lr"]`.
- `if_stuck` (optional): If true, the sign only explains why a return doesn't rise. It is left out
  where the return rises, or where an earlier sign has already been reported.
- `unless_logged` (optional): Another metric. Where that one is logged, the sign means nothing.

A warning shouldn't come and go while a run trains. So a member is judged only twice: on the first
half of its steps once it has those, and on all of them when it has finished.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from purejaxppo.analysis.comparison import TOTAL_STEPS, EnvComparison, is_number
from purejaxppo.analysis.curves import RETURN, member_curves
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.analysis.wording import as_text, listed

Sign = Mapping[str, Any]
_MemberCurves = Mapping[Series, np.ndarray]
_POINTS = 20
_FEWEST_POINTS = 10  # A shorter curve isn't judged.
_MOST_MEMBERS_NAMED = 6
_EVERY_ALGORITHM = ""


def _noise(curve: np.ndarray) -> float:
    """How far a typical point lies from the line between its neighbours."""
    return float(np.median(np.abs(np.diff(curve, 2)))) / 2


def _falls_back(curve: np.ndarray, share: float) -> bool:
    """Whether the curve rose clearly, and has since lost more than `share` of that gain."""
    # A peak counts only if it lasted for three points.
    windows = np.lib.stride_tricks.sliding_window_view(curve, 3)
    peak = windows.min(axis=1).max()
    gain = peak - curve[0]
    loss = peak - curve[-2:].max()
    return gain > 12 * _noise(curve) and loss > share * gain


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
    """A warning for each sign of trouble in `run`, which is one of the `comparison`'s runs."""
    if run.is_outside:
        return []
    values = comparison.values_of(run)
    finished = set()
    for row in comparison.rows:
        if row.run is run and row.is_finished:
            finished.add(row.position - comparison.starts[run])
    curves = _curves_to_judge(run, values[TOTAL_STEPS].to_numpy(float), finished)

    warnings = []
    diverged = np.flatnonzero(run.summary.diverged).tolist()
    if diverged:
        warnings.append(
            f"Training diverged in {_describe_members(diverged, run)}: it gave NaN or infinity, so "
            "those settings have no score. Try a lower lr, and check the environment's numbers."
        )
    without_return = [row for row in curves if not _has_return(curves[row])]
    if without_return:
        warnings.append(
            f"No episode has ended in {_describe_members(without_return, run)}, so there is no "
            "return. Give the environment a time limit, or train for longer."
        )
    return warnings + _warnings_of_signs(run, values, curves, finished)


def _signs_of(run: RunTables) -> list[tuple[str, Sign]]:
    """Each sign to look for in the run, as a pair of an algorithm's name and the sign."""
    signs = []
    for algorithm, diagnostics in run.diagnostics.items():
        for sign in diagnostics.get("signs", ()):
            signs.append((algorithm, sign))
    signs.append((_EVERY_ALGORITHM, _FALLING_RETURN))
    return signs


def _curves_to_judge(
    run: RunTables, total_steps: np.ndarray, finished: set[int]
) -> dict[int, _MemberCurves]:
    """The curves of the members that can be judged by now, by their rows in the run's summary."""
    metrics = set()
    for _, sign in _signs_of(run):
        metrics.add(sign["metric"])
        if "unless_logged" in sign:
            metrics.add(sign["unless_logged"])

    last_steps = total_steps / 2
    last_steps[list(finished)] = np.inf
    reached = run.metrics.groupby("member").step.max().reindex(run.summary.member).to_numpy()
    if len(finished) < len(total_steps):
        run = run.up_to(last_steps)

    judged: dict[int, _MemberCurves] = {}
    for row, curves in enumerate(member_curves(run, metrics, _POINTS)):
        is_far_enough = row in finished or reached[row] >= last_steps[row]
        if is_far_enough and len(curves.steps) >= _FEWEST_POINTS and not run.summary.diverged[row]:
            judged[row] = curves.values
    return judged


def _has_return(curves: _MemberCurves) -> bool:
    return any(metric == RETURN for metric, _ in curves)


def _warnings_of_signs(
    run: RunTables, values: pd.DataFrame, curves: dict[int, _MemberCurves], finished: set[int]
) -> list[str]:
    """A warning for each sign and policy that some member shows, with advice.

    `values` has each member's settings. `curves` and `finished` identify members by their rows in
    the run's summary.
    """
    # A run with `init_from` may have nothing left to learn, so a flat return needs no explanation.
    unexplained = set(curves) if run.option("init_from") is None else set()
    warnings = []
    for algorithm, sign in _signs_of(run):
        rows = [row for row in curves if algorithm in (_EVERY_ALGORITHM, run.algorithms[row])]
        if sign.get("if_stuck"):
            rows = [row for row in rows if row in unexplained]
        if sign is _FALLING_RETURN:  # Until training ends, the return may still recover.
            rows = [row for row in rows if row in finished]

        for policy in run.columns_of(sign["metric"]):
            frozen = values.get(f"policies.{policy}.frozen", values.get("frozen"))
            learning = [row for row in rows if frozen is None or frozen[row] is not True]
            troubled = [row for row in learning if _shows_sign(sign, policy, curves[row])]
            if not troubled:
                continue
            unexplained -= set(troubled)
            who = _describe_members(troubled, run)
            if policy:
                who += f", policy {policy}"
            advice = _advice(sign, policy, run, values.iloc[troubled])
            warnings.append(" ".join([sign["says"].replace("{who}", who), *advice]))
    return warnings


def _shows_sign(sign: Sign, policy: str, curves: _MemberCurves) -> bool:
    """Whether one policy of one member shows the sign."""
    test = _TESTS.get(sign["when"])
    if test is None:  # A later release, with further tests, may have written the run.
        return False
    if (sign.get("unless_logged"), policy) in curves:
        return False
    curve = _known_points(curves, (sign["metric"], policy))
    if len(curve) < _FEWEST_POINTS:
        return False
    if sign.get("if_stuck") and _rises(_known_points(curves, (RETURN, policy))):
        return False
    return bool(test(curve, sign["limit"]))


def _known_points(curves: _MemberCurves, series: Series) -> np.ndarray:
    """The values of one curve that aren't NaN. `series` is its metric and its policy."""
    curve = curves.get(series, np.zeros(0))
    return curve[~np.isnan(curve)]


def _rises(returns: np.ndarray) -> bool:
    """Whether the last returns are above the first by much more than the curve's noise."""
    return len(returns) > 2 and np.median(returns[-5:]) - returns[0] > 4 * _noise(returns)


def _advice(sign: Sign, policy: str, run: RunTables, troubled_settings: pd.DataFrame) -> list[str]:
    """Sentences on what to try. `troubled_settings` has a row for each member with the sign."""
    changes = []
    for advice in sign.get("advice", ()):
        verb, name = advice.split()
        if f"policies.{policy}.{name}" in troubled_settings:
            name = f"policies.{policy}.{name}"
        if name in troubled_settings and _can_change(verb, troubled_settings[name]):
            changes.append(f"{verb} {name}")

    sentences = []
    if changes:
        sentences.append(f"Try to {listed(changes, last='or')}.")
    if sign is _FALLING_RETURN:
        if run.option("eval_every"):
            sentences.append("The run has kept its best policy, which --best chooses.")
        else:
            sentences.append("With eval_every, a run keeps its best policy.")
    return sentences


def _can_change(verb: str, values: pd.Series) -> bool:
    """Whether the advice `verb`, "raise" or "lower", can be followed for a setting's `values`.

    Only a number can be raised or lowered, and a count of 1 can't be lowered.
    """
    if not all(is_number(value) or value == "PBT" for value in values):
        return False
    are_all_one = all(type(value) is int and value == 1 for value in values)
    return not (verb == "lower" and are_all_one)


def _describe_members(rows: list[int], run: RunTables) -> str:
    """Name some members, and the swept values that they share, which are the likely cause."""
    if len(rows) == len(run.summary):
        return "every member" if len(rows) > 1 else "the only member"
    numbers = listed(map(str, run.summary.member[rows]), _MOST_MEMBERS_NAMED)
    members = f"members {numbers}" if len(rows) > 1 else f"member {numbers}"

    swept = run.summary.assign(algorithm=run.algorithms).loc[rows, run.grid]
    shared = []
    for name, texts in swept.map(as_text).items():
        if texts.nunique() == 1:
            shared.append(f"{name} = {texts.iloc[0]}")
    if not shared:
        return members
    return f"{members} ({', '.join(shared)})"
