"""Plain sentences about members whose curves signal trouble, with advice that fits the results.

An algorithm gives its own signs as data. Each has these fields:

- `metric`, and `when`: one of the tests here, which takes the metric's curve and `limit`
- `says`: a sentence, with `{who}` for the members
- `advice`, if any: such as `["lower lr"]`
- `if_stuck`, if it only explains why a return doesn't rise. An earlier sign takes its place.
- `unless_logged`, if another metric makes it meaningless
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from purejaxppo.analysis.comparison import EnvComparison, is_number
from purejaxppo.analysis.curves import RETURN, member_curves
from purejaxppo.analysis.ranking import Place
from purejaxppo.analysis.tables import RunTables, Series
from purejaxppo.analysis.wording import as_text

Sign = Mapping[str, Any]
_POINTS = 20
_FEWEST_POINTS = 10  # to judge by
_MOST_MEMBERS_NAMED = 6


def _noise(curve: np.ndarray) -> float:
    """How far a point strays from the line between its neighbours."""
    return float(np.median(np.abs(np.diff(curve, 2)))) / 2


def _falls_back(curve: np.ndarray, share: float) -> bool:
    gain = curve.max() - curve[0]
    return gain > 12 * _noise(curve) and curve.max() - curve[-2:].max() > share * gain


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
    "says": "The return has lost over half of its gain in {who}.",
    "advice": ["lower lr"],
}


def findings(comparison: EnvComparison, best: Sequence[Place]) -> list[str]:
    """Of one run, whose best choices of settings these are."""
    run, sentences = best[0].group.choices[0].run, []
    if run.is_outside:
        return []
    rows = np.flatnonzero(comparison.members.run_name == run.name)
    values = comparison.all_settings.iloc[rows].reset_index(drop=True)
    winners = [x.group.members[0] - rows[0] for x in best if len(x.group.scores)]
    if diverged := np.flatnonzero(run.summary.diverged).tolist():
        sentences.append(
            f"Training diverged in {_who(diverged, run)}: most steps or updates gave NaN or "
            "infinity. They are left out of means and intervals, and their settings rank last."
        )
    signs = [(name, x) for name, own in run.diagnostics.items() for x in own.get("signs", ())]
    signs.append(("", _FALLING_RETURN))
    metrics = {x[name] for _, x in signs for name in ("metric", "unless_logged") if name in x}
    curves = member_curves(run, metrics, _POINTS)
    judged = {
        row: each.values
        for row, each in enumerate(curves)
        if len(each.steps) >= _FEWEST_POINTS and row not in diverged
    }
    if endless := [row for row, own in judged.items() if all(key[0] != RETURN for key in own)]:
        sentences.append(f"No episode has ended in {_who(endless, run)}, so there is no return.")
    # It is too soon to tell in the first half, and a warm start may have nothing left to learn.
    is_late = comparison.columns["steps"][rows] >= values.total_steps.to_numpy() / 2
    unexplained = {*np.flatnonzero(is_late & (run.option("init_from") is None))}
    for algorithm, sign in signs:
        explained = set[int]()
        for policy in run.columns_of(sign["metric"]):
            frozen = values.get(f"policies.{policy}.frozen", values.get("frozen"))
            troubled = [
                row
                for row, own in judged.items()
                if algorithm in ("", run.algorithms[row])
                and (frozen is None or frozen[row] is not True)
                and (row in unexplained or not sign.get("if_stuck"))
                and _shows(sign, policy, own)
            ]
            if troubled:
                explained.update(troubled)
                who = _who(troubled, run) + (f", policy {policy}" if policy else "")
                advice = _advise(sign, policy, run, values, troubled, winners)
                sentences.append(" ".join([sign["says"].replace("{who}", who), *advice]))
        unexplained -= explained
    return sentences


def _shows(sign: Sign, policy: str, curves: Mapping[Series, np.ndarray]) -> bool:
    curve, returns = (curves.get((x, policy), np.zeros(0)) for x in (sign["metric"], RETURN))
    curve, returns = curve[~np.isnan(curve)], returns[~np.isnan(returns)]
    test = _TESTS.get(sign["when"])  # a later version may have written the run
    if test is None or len(curve) < _FEWEST_POINTS or (sign.get("unless_logged"), policy) in curves:
        return False
    return bool(test(curve, sign["limit"])) and not (sign.get("if_stuck") and _rises(returns))


def _rises(returns: np.ndarray) -> bool:
    return len(returns) > 2 and np.median(returns[-5:]) - returns[0] > 4 * _noise(returns)


def _advise(
    sign: Sign,
    policy: str,
    run: RunTables,
    settings: pd.DataFrame,
    troubled: list[int],
    winners: list[int],
) -> list[str]:
    kept, sentences = list[str](), list[str]()
    for verb, setting in map(str.split, sign.get("advice", ())):
        name = own if (own := f"policies.{policy}.{setting}") in settings else setting
        if name not in settings or not settings[name][troubled].map(is_number).all():
            continue
        values = settings[name]
        if verb == "lower" and all(type(x) is int and x == 1 for x in values[troubled]):
            continue
        if _results_oppose(verb, values, troubled, winners):
            best = " or ".join(dict.fromkeys(map(as_text, values[winners])))
            sentences.append(f"The best score has {name} = {best}.")
        else:
            kept.append(name if kept and kept[-1].startswith(verb) else f"{verb} {name}")
    if advice := " or ".join(kept):
        sentences.insert(0, f"{advice[0].upper()}{advice[1:]}.")
    if sign is _FALLING_RETURN and run.option("eval_every"):
        sentences.append("eval_every has kept the best policy: use it with --best.")
    elif sign is _FALLING_RETURN:
        sentences.append("Set eval_every to keep the best policy.")
    return sentences


def _results_oppose(verb: str, values: pd.Series, troubled: list[int], winners: list[int]) -> bool:
    """Whether a winner lies the other way, or did better than a step that way."""
    numbers = values[values.map(is_number)].astype(float) * (1 if verb == "lower" else -1)
    own, best = numbers[troubled].min(), numbers.reindex(winners).max()
    return bool(best > own or best == own > numbers.min())


def _who(rows: list[int], run: RunTables) -> str:
    """With what they have in common, which is the likely cause."""
    if len(rows) == len(run.summary):
        return "every member" if len(rows) > 1 else "the only member"
    named = ", ".join(map(str, run.summary.member[rows[:_MOST_MEMBERS_NAMED]]))
    more = len(rows) - _MOST_MEMBERS_NAMED
    text = f"member{'s' * (len(rows) > 1)} {named}" + (f" and {more} more" if more > 0 else "")
    swept = run.summary.assign(algorithm=run.algorithms).loc[rows, [] if run.is_pbt else run.swept]
    shared = [f"{name} = {as_text(x.iloc[0])}" for name, x in swept.items() if x.nunique() == 1]
    return f"{text} ({', '.join(shared)})" if shared else text
