"""Runs' folders, read into the tables that are drawn.

A run's summary has a row for each member, with its settings and scores. A method is one of the
things compared, such as one value of a swept setting.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from purejaxppo.analysis.identity import Identity, identify, short_name
from purejaxppo.analysis.wording import clean_name
from purejaxppo.runs.directory import RunDirectory, status

# A metric and a policy. A run's only policy has the name "", and so has a total over policies.
Series = tuple[str, str]


@dataclass(frozen=True, eq=False)
class RunTables:
    """All that a comparison needs to know of one run."""

    name: str
    settings: dict[str, Any]  # As its experiment file has them.
    summary: pd.DataFrame  # A row for each member.
    metrics: pd.DataFrame  # Sorted by member and then by step, with the column `seconds`.
    facts: dict[str, Any] = field(default_factory=dict)  # Its status, speed and devices.
    # For each policy and each member, how many agents follow the policy.
    agents: dict[str, list[int]] = field(default_factory=dict)
    folder: str = ""  # The name of the folder that holds it.
    diagnostics: Mapping[str, Any] = field(default_factory=dict)  # Charts and signs, by algorithm.
    identity: Identity = field(default_factory=lambda: Identity({}, []))

    @property
    def env(self) -> str:
        """The name of its environment."""
        return str(self.settings.get("env", "several environments"))

    @property
    def swept(self) -> list[str]:
        """The names of the settings in its sweep."""
        return list(self.settings["sweep"])

    @property
    def grid(self) -> list[str]:
        """The swept settings, or none with population-based training, which is one method."""
        return [] if self.is_pbt else self.swept

    @cached_property
    def varied(self) -> list[str]:
        """The settings in `grid` that have more than one value."""
        return [name for name in self.grid if self.summary[name].map(repr).nunique() > 1]

    @property
    def is_pbt(self) -> bool:
        """Whether it uses population-based training."""
        return self.option("pbt_every") is not None

    @property
    def is_outside(self) -> bool:
        """Whether it stands for another library's scores. Then it has no settings."""
        return "variant" in self.facts  # Only `outside.py` sets this key.

    @cached_property
    def algorithms(self) -> list[str]:
        """Each member's algorithm. One in a user's file has the file's name."""
        if "algorithm" in self.summary:
            return short_name(list(self.summary["algorithm"]))
        first_with_diagnostics = next(iter(self.diagnostics), "")
        algorithm = self.settings.get("algorithm", first_with_diagnostics)
        return [short_name(algorithm)] * len(self.summary)

    def option(self, name: str) -> Any:
        """The value of the setting `name`, or None if it is unset."""
        value = self.settings.get(name)
        return None if value == "none" else value

    def agents_of(self, row: int) -> dict[str, int]:
        """How many agents follow each policy, in the member with this `row` of `summary`."""
        return {name: counts[self.summary.member[row]] for name, counts in self.agents.items()}

    def up_to(self, steps: np.ndarray) -> "RunTables":
        """The run with each member's metrics only up to its entry of `steps` [members]."""
        step_by_member = dict(zip(self.summary.member, steps, strict=True))
        last_steps = self.metrics.member.map(step_by_member)
        return replace(self, metrics=self.metrics[self.metrics.step <= last_steps])

    @cached_property
    def players(self) -> list[str]:
        """With several agents, the policies and agents whose names begin columns, longest first.

        A metric's own name may have slashes too, so a slash alone doesn't show a player. Only a
        column `NAME/episodes` or `NAME/eval_return` does.
        """
        columns = [*self.metrics, *self.summary]
        players = set()
        for column in columns:
            name, _, metric = column.rpartition("/")
            if not name or metric not in ("episodes", "eval_return"):
                continue
            is_info = re.search(r"(^|/)(eval_)?info(/|$)", name)
            is_further_evaluation = f"{name}/return" in columns
            if not (is_info or is_further_evaluation):
                players.add(name)
        return sorted(players, key=lambda name: (-len(name), name))

    def series_of(self, column: str) -> Series:
        """The metric and the policy of the column with the name `column`."""
        metric = column
        policy = ""
        for player in self.players:
            if column.startswith(f"{player}/"):
                metric = column.removeprefix(f"{player}/")
                policy = player
                break
        # A swept setting has a column of its own, so its changing value is logged with a prefix.
        setting = metric.removeprefix("current_")
        if setting in self.swept:
            metric = setting
        return metric, policy

    @cached_property
    def columns(self) -> dict[Series, str]:
        """The name of the column of `metrics` that holds each series."""
        return {self.series_of(name): name for name in self.metrics if name not in self.swept}

    def columns_of(self, metric: str) -> dict[str, str]:
        """The name of the column that holds `metric`, for each policy that logs it."""
        by_policy = {}
        for (logged_metric, policy), name in self.columns.items():
            if logged_metric == metric:
                by_policy[policy] = name
        return by_policy


def read_tables(directory: RunDirectory, name: str, identity: Identity | None = None) -> RunTables:
    """Read a run's folder.

    Args:
        directory: The run.
        name: Its name in tables and figures.
        identity: What `identify` gave it among the runs that it is compared with, if any.
    """
    launches = directory.manifest["launches"]
    devices = None
    if launches:
        devices = f"{launches[-1]['devices']} × {launches[-1]['device']}"
    facts = {
        "status": status(directory),
        "steps_per_second": directory.steps_per_second or None,
        "devices": devices,
    }
    return RunTables(
        name=name,
        settings=dict(directory.manifest["experiment"]),
        summary=directory.summary_table(),
        metrics=directory.metrics_table(),
        facts=facts,
        agents=directory.manifest.get("agents", {}),
        folder=clean_name(directory.path.parent.name),
        diagnostics=directory.diagnostics,
        identity=identity or identify({name: directory})[name],
    )


def env_sources(directory: RunDirectory) -> list[str]:
    """Each member's environment, as the run in `directory` names it."""
    if "env" in directory.labels:
        return [str(source) for source in directory.labels["env"]]
    return [str(directory.manifest["experiment"].get("env"))] * directory.size


def by_environment(runs: Sequence[RunTables]) -> dict[str, list[RunTables]]:
    """Sort the `runs` by the name of their environment.

    Returns compare only within an environment, so a run that sweeps `env` is split into parts.
    """
    parts: dict[str, list[RunTables]] = {}
    for run in runs:
        envs = run.summary.member.map(run.identity.labels["env"])
        sweep = dict(run.settings["sweep"])
        sweep.pop("env", None)
        for env in envs.unique():
            part = replace(run, settings=run.settings | {"env": env, "sweep": sweep})
            if "env" in run.swept or envs.nunique() > 1:
                part = _with_members(part, envs == env)
            parts.setdefault(env, []).append(part)
    return dict(sorted(parts.items()))


def _with_members(run: RunTables, is_kept: pd.Series) -> RunTables:
    """The run with only the members that `is_kept` marks, and without the column `env`."""
    summary = run.summary[is_kept].drop(columns="env", errors="ignore")
    metrics = run.metrics[run.metrics.member.isin(summary.member)]
    metrics = metrics.drop(columns="env", errors="ignore")
    return replace(run, summary=summary.reset_index(drop=True), metrics=metrics)
