"""Who copied whom in population-based training."""

import numpy as np
import pandas as pd


def copies(metrics: pd.DataFrame) -> pd.DataFrame:
    """A row for each copy: the `member` that took `pbt_parent`'s state, and the `step` before."""
    before = metrics.groupby("member").step.shift(fill_value=0)
    taken = metrics.assign(step=before)[metrics.pbt_parent != metrics.member]
    return taken[["step", "pbt_parent", "member"]].sort_values("step", kind="stable")


def lineage(taken: pd.DataFrame, member: int, steps: np.ndarray) -> np.ndarray:
    """For each of `steps`, the member that then held the state which `member` ends with."""
    holders, until = np.full(len(steps), member), np.inf
    for step, parent, child in taken.to_numpy()[::-1]:
        if child == member and step < until:
            holders[steps <= step] = member = parent
            until = step
    return holders


def descent(metrics: pd.DataFrame, best: int) -> pd.DataFrame:
    """The family tree: a row for each member in each stretch between rounds of copying.

    From `step` until `end`, the `member` trained on the state that `pbt_parent` had before.
    `has_heirs` if a member ends with what came of it, and `is_ancestor` if `best` does.
    """
    taken, members = copies(metrics), np.unique(metrics.member).tolist()
    starts, rows = np.union1d([0], taken.step), []
    by_step = {step: own.set_index("member").pbt_parent for step, own in taken.groupby("step")}
    alive, end = {*members}, metrics.step.max()
    for step in starts[::-1]:
        parents = by_step[step].to_dict() if step in by_step else {}
        for member in members[::-1]:
            parent = parents.get(member, member)
            rows.append((step, end, parent, member, member in alive, member == best))
        alive = {parents.get(member, member) for member in alive}
        best, end = parents.get(best, best), step
    names = ["step", "end", "pbt_parent", "member", "has_heirs", "is_ancestor"]
    return pd.DataFrame(rows[::-1], columns=names)
