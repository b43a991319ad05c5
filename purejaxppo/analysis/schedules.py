"""The values that a population's members trained with."""

from typing import NamedTuple

import numpy as np

from purejaxppo.analysis import ancestry
from purejaxppo.analysis.tables import RunTables


class Schedules(NamedTuple):
    steps: np.ndarray  # [points]
    lineage: np.ndarray  # [points]: who then held the state that the chosen member ends with
    values: dict[str, np.ndarray]  # by setting: [members, points]

    def inherited(self, name: str) -> np.ndarray:
        return self.values[name][self.lineage, np.arange(len(self.steps))]


def schedules(run: RunTables, member: int, points: int) -> Schedules:
    """At some of the iterations. Values jump, so a mean would be one that nobody used."""
    steps = np.unique(run.metrics.step)
    steps = steps[np.linspace(0, len(steps) - 1, min(points, len(steps))).round().astype(int)]
    rows = run.metrics[run.metrics.step.isin(steps)].set_index(["member", "step"])
    values = {
        name: rows[column].unstack().reindex(run.summary.member).to_numpy(float)
        for setting in run.swept
        for name, column in _columns(run, setting).items()
    }
    return Schedules(steps, ancestry.lineage(ancestry.copies(run.metrics), member, steps), values)


def _columns(run: RunTables, setting: str) -> dict[str, str]:
    """`pbt_NAME` is the value before annealing, adaptation or a schedule, so it comes last."""
    policy, _, name = setting.removeprefix("policies.").rpartition(".")
    if setting.startswith("policies.") and (name, policy) in run.columns:
        return {setting: run.columns[name, policy]}
    found = run.columns_of(setting) or run.columns_of(f"schedule/{setting}")
    fixed = run.settings.get("policies", {})
    used = {
        f"{setting} of {policy}" if policy else setting: column
        for policy, column in found.items()
        if setting not in fixed.get(policy, {}) and f"policies.{policy}.{setting}" not in run.swept
    }
    return used or {setting: f"pbt_{setting}"}
