"""The hyperparameters that members had over time, under population-based training."""

from typing import NamedTuple

import numpy as np

from purejaxppo.analysis import ancestry
from purejaxppo.analysis.tables import RunTables


class Schedules(NamedTuple):
    """The tuned settings of a population over time, and the ancestors of one member."""

    steps: np.ndarray  # [points]
    lineage: np.ndarray  # The chosen member's ancestor at each step: [points].
    values: dict[str, np.ndarray]  # By setting: [members, points].

    def inherited(self, name: str) -> np.ndarray:
        """The values of the setting `name` that the chosen member's ancestors had: [points]."""
        return self.values[name][self.lineage, np.arange(len(self.steps))]


def schedules(run: RunTables, member: int, points: int) -> Schedules:
    """Read the tuned settings at evenly spaced iterations.

    The values jump, so a mean over iterations would be a value that no member used.

    Args:
        run: A run with population-based training.
        member: The member whose ancestors are followed.
        points: The most iterations to read.
    """
    all_steps = np.unique(run.metrics.step)
    indices = np.linspace(0, len(all_steps) - 1, min(points, len(all_steps)))
    steps = all_steps[indices.round().astype(int)]
    rows = run.metrics[run.metrics.step.isin(steps)].set_index(["member", "step"])

    values = {}
    for setting in run.swept:
        for name, column in _columns(run, setting).items():
            values[name] = rows[column].unstack().reindex(run.summary.member).to_numpy(float)
    lineage = ancestry.lineage(ancestry.copies(run.metrics), member, steps)
    return Schedules(steps, lineage, values)


def _columns(run: RunTables, setting: str) -> dict[str, str]:
    """The columns of metrics that hold a tuned setting's values, by the names to show."""
    if setting.startswith("policies."):
        policy, _, name = setting.removeprefix("policies.").rpartition(".")
        if (name, policy) in run.columns:
            return {setting: run.columns[name, policy]}

    logged = run.columns_of(setting) or run.columns_of(f"schedule/{setting}")
    columns = {}
    for policy, column in logged.items():
        is_fixed_for_policy = setting in run.settings.get("policies", {}).get(policy, {})
        is_tuned_for_policy = f"policies.{policy}.{setting}" in run.swept
        if not (is_fixed_for_policy or is_tuned_for_policy):
            name = f"{setting} of {policy}" if policy else setting
            columns[name] = column
    if columns:
        return columns
    # This column is the last resort, since it has the value before any annealing or adaptation.
    return {setting: f"pbt_{setting}"}
