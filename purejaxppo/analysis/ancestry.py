"""Who copied whom in population-based training."""

import numpy as np
import pandas as pd


def copies(metrics: pd.DataFrame) -> pd.DataFrame:
    """A row for each copy in a run's `metrics`, the earliest first.

    The `member` took the state of `pbt_parent` after it had trained up to `step`.
    """
    previous_step = metrics.groupby("member").step.shift(fill_value=0)
    is_copy = metrics.pbt_parent != metrics.member
    table = metrics.assign(step=previous_step)[is_copy]
    return table[["step", "pbt_parent", "member"]].sort_values("step", kind="stable")


def lineage(all_copies: pd.DataFrame, member: int, steps: np.ndarray) -> np.ndarray:
    """The ancestor of a member's final state at each step.

    Args:
        all_copies: The table that `copies` returns.
        member: The member whose final state is followed back.
        steps: The steps to look at: [points].

    Returns:
        The number of the member that held the state at each step: [points].
    """
    ancestors = np.full(len(steps), member)
    ancestor = member
    copied_at = np.inf
    for step, parent, child in all_copies.to_numpy()[::-1]:
        if child == ancestor and step < copied_at:
            ancestor = parent
            ancestors[steps <= step] = parent
            copied_at = step
    return ancestors


def descent(metrics: pd.DataFrame, best: int) -> pd.DataFrame:
    """The family tree of a population.

    Args:
        metrics: The run's metrics.
        best: The member whose ancestors are marked.

    Returns:
        A row for each member in each period between two rounds of copying. From `step` until
        `end`, the `member` trained on the state that `pbt_parent` had before. `has_heirs` says
        whether any member's final state descends from that state, and `is_ancestor` whether the
        final state of `best` does.
    """
    all_copies = copies(metrics)
    members = np.unique(metrics.member).tolist()
    parents_by_step = {}
    for step, at_step in all_copies.groupby("step"):
        parents_by_step[step] = at_step.set_index("member").pbt_parent.to_dict()

    # The loop goes backwards in time, since only the end shows which states have heirs.
    rows = []
    with_heirs = set(members)
    ancestor = best
    end = metrics.step.max()
    for start in np.union1d([0], all_copies.step)[::-1]:
        parents = parents_by_step.get(start, {})
        for member in reversed(members):
            parent = parents.get(member, member)
            rows.append((start, end, parent, member, member in with_heirs, member == ancestor))
        with_heirs = {parents.get(member, member) for member in with_heirs}
        ancestor = parents.get(ancestor, ancestor)
        end = start
    rows.reverse()
    columns = ["step", "end", "pbt_parent", "member", "has_heirs", "is_ancestor"]
    return pd.DataFrame(rows, columns=columns)
