"""Plain sentences about members whose curves signal trouble, with advice that fits the results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from purejaxppo.analysis.comparison import EVERYTHING, EnvComparison, as_numbers, as_text
from purejaxppo.analysis.curves import RETURN, member_curves
from purejaxppo.analysis.ranking import rank
from purejaxppo.analysis.tables import RunTables, Series

_POINTS = 20
_FEWEST_POINTS = 10  # to judge by
_MOST_MEMBERS_NAMED = 6

_Remedy = tuple[str, str]  # "lower" or "raise", and a setting
_SMALLER_UPDATES = ("lower", "lr"), ("lower", "epochs")
_MORE_EXPLORATION = ("raise", "entropy_coef"), ("lower", "lr")
_UNLESS_SOLVED = "Unless the task was solved by then, {}."


class _Sign(NamedTuple):
    metric: str
    shows: Callable[[np.ndarray], object]  # in a member's curve
    sentence: str
    remedies: Sequence[_Remedy] = ()
    advice: str = "{}."


def _collapses_early(curve: np.ndarray) -> bool:
    return curve[len(curve) // 2 :].max() < 0.05 * curve[0]


def _falls_back(curve: np.ndarray) -> bool:
    gain, noise = curve.max() - curve[0], np.median(np.abs(np.diff(curve)))
    return gain > 10 * noise and curve.max() - curve[-2:].max() > 0.5 * gain


_SIGNS = (
    _Sign(
        "entropy",
        _collapses_early,
        "Entropy collapsed in the first half of training in {who}, so exploration stopped.",
        _MORE_EXPLORATION,
        _UNLESS_SOLVED,
    ),
    _Sign(
        "action_std",
        _collapses_early,
        "Entropy collapsed in {who}: action noise fell below 5% of its start in the first half of "
        "training.",
        _MORE_EXPLORATION,
        _UNLESS_SOLVED,
    ),
    _Sign(
        "approx_kl",
        lambda curve: np.median(curve) > 0.05,
        "Updates are large in {who}: the KL is mostly above 0.05.",
        _SMALLER_UPDATES,
    ),
    _Sign(
        "approx_kl",
        lambda curve: curve.max() < 1e-4,
        "The policy hardly moves in {who}: the KL stays below 0.0001.",
        [("raise", "lr")],
    ),
    _Sign(
        "clip_fraction",
        lambda curve: np.median(curve) > 0.3,
        "Over 30% of samples are clipped in {who}, and teach nothing.",
        _SMALLER_UPDATES,
    ),
    _Sign(
        "kl_coef",
        lambda curve: curve[-1] > 1000 * max(curve[0], 1),
        "The KL coefficient has run away in {who}, and can't hold kl_target.",
        [("lower", "lr")],
    ),
    _Sign(
        "explained_variance",
        lambda curve: curve.max() < 0.05,
        "The critic never predicts returns in {who}: explained variance stays below 0.05. "
        "Check normalize_reward and gamma, and that observations show what earns reward.",
    ),
    _Sign(
        RETURN,
        _falls_back,
        "The return has lost over half of its gain in {who}.",
        [("lower", "lr")],
    ),
)


def findings(comparison: EnvComparison) -> list[list[str]]:
    """For each run."""
    places = rank(comparison, comparison.groups(EVERYTHING))
    winners = [place.group.members[0] for place in places if place.rank == 1]
    rows = comparison.members.groupby("run").indices
    return [
        _findings(run, _Adviser(run, comparison.all_settings, rows[index], winners))
        for index, run in enumerate(comparison.runs)
    ]


class _Adviser(NamedTuple):
    run: RunTables
    settings: pd.DataFrame  # of all members that are compared
    rows: np.ndarray  # the run's own among them
    winners: list[int]

    def advise(self, sign: _Sign, troubled: list[int], policy: str) -> str:
        kept, sentences = list[str](), list[str]()
        for verb, setting in sign.remedies:
            name = own if (own := f"policies.{policy}.{setting}") in self.settings else setting
            values = self.settings[name]
            is_least = setting == "epochs" and (values[self.rows[troubled]] == 1).all()
            if is_least or (self.run.is_pbt and name in self.run.swept):
                continue
            if self._results_oppose(verb, values, troubled):
                best = " or ".join(dict.fromkeys(map(as_text, values[self.winners])))
                sentences.append(f"The best score has {name} = {best}.")
            else:
                kept.append(name if kept and kept[-1].startswith(verb) else f"{verb} {name}")
        if kept:
            advice = sign.advice.format(" or ".join(kept))
            sentences.insert(0, advice[0].upper() + advice[1:])
        if sign.metric == RETURN and self.run.option("eval_every"):
            sentences.append("eval_every has kept the best policy: use it with --best.")
        elif sign.metric == RETURN:
            sentences.append("Set eval_every to keep the best policy.")
        return " ".join(sentences)

    def _results_oppose(self, verb: str, values: pd.Series, troubled: list[int]) -> bool:
        """Whether a winner lies the other way, or did better than a step that way."""
        numbers = as_numbers(values[pd.to_numeric(values, errors="coerce").notna()])
        if numbers is None:
            return False
        numbers = numbers if verb == "lower" else -numbers
        own, best = numbers.reindex(self.rows[troubled]).min(), numbers.reindex(self.winners).max()
        return bool(best > own or best == own > numbers.min())


def _findings(run: RunTables, adviser: _Adviser) -> list[str]:
    sentences = []
    if diverged := np.flatnonzero(run.summary.diverged).tolist():
        sentences.append(
            f"Training diverged in {_who(diverged, run)}: most steps or updates gave NaN or "
            "infinity. They are left out of means and intervals, and their settings rank last."
        )
    curves = member_curves(run, {sign.metric for sign in _SIGNS}, _POINTS)
    judged = {
        row: each.values
        for row, each in enumerate(curves)
        if len(each.steps) >= _FEWEST_POINTS and row not in diverged
    }
    if endless := [row for row, own in judged.items() if all(key[0] != RETURN for key in own)]:
        sentences.append(f"No episode has ended in {_who(endless, run)}, so there is no return.")
    for sign in _SIGNS:
        for policy in run.columns_of(sign.metric):
            if rows := [row for row, own in judged.items() if _shows(sign, policy, own)]:
                who = _who(rows, run) + (f", policy {policy}" if policy else "")
                advice = adviser.advise(sign, rows, policy)
                sentences.append(f"{sign.sentence.format(who=who)} {advice}".strip())
    return sentences


def _shows(sign: _Sign, policy: str, curves: dict[Series, np.ndarray]) -> bool:
    # A Gaussian's entropy has no floor, so its fall says nothing.
    if sign.metric == "entropy" and ("action_std", policy) in curves:
        return False
    curve = curves.get((sign.metric, policy), np.zeros(0))
    curve = curve[~np.isnan(curve)]
    return len(curve) >= _FEWEST_POINTS and bool(sign.shows(curve))


def _who(rows: list[int], run: RunTables) -> str:
    """With what they have in common, which is the likely cause."""
    if len(rows) == len(run.summary):
        return "every member" if len(rows) > 1 else "the only member"
    named = ", ".join(map(str, run.summary.member[rows[:_MOST_MEMBERS_NAMED]]))
    more = len(rows) - _MOST_MEMBERS_NAMED
    text = f"member{'s' * (len(rows) > 1)} {named}" + (f" and {more} more" if more > 0 else "")
    swept = run.summary.loc[rows, [] if run.is_pbt else run.swept]
    shared = [f"{name} = {as_text(x.iloc[0])}" for name, x in swept.items() if x.nunique() == 1]
    return f"{text} ({', '.join(shared)})" if shared else text
