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
