"""Runs' folders, read into the tables that are drawn."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from purejaxppo.analysis.identity import Identity, identify, short_name
from purejaxppo.analysis.wording import clean_name
from purejaxppo.runs.directory import RunDirectory, status

Series = tuple[str, str]  # a metric and a policy. A lone policy, or a total, has the name "".


@dataclass(frozen=True, eq=False)
class RunTables:
    name: str
    settings: dict[str, Any]  # as its experiment file has them
    summary: pd.DataFrame
    metrics: pd.DataFrame  # by member and then by step, with `seconds`
    facts: dict[str, Any] = field(default_factory=dict)  # its status, speed and devices
    agents: dict[str, list[int]] = field(default_factory=dict)  # by policy, for each member
    folder: str = ""  # what it is filed under
    diagnostics: Mapping[str, Any] = field(default_factory=dict)  # charts and signs, by algorithm
    identity: Identity = field(default_factory=lambda: Identity({}, []))

    @property
    def env(self) -> str:
        return str(self.settings.get("env", "several environments"))

    @property
    def swept(self) -> list[str]:
        return list(self.settings["sweep"])

    @property
    def grid(self) -> list[str]:
        """The settings that tell its methods apart. A whole population is one method."""
        return [] if self.is_pbt else self.swept

    @cached_property
    def varied(self) -> list[str]:
        """Those of them that have more than one value."""
        return [name for name in self.grid if self.summary[name].map(repr).nunique() > 1]

    @property
    def is_pbt(self) -> bool:
        return self.option("pbt_every") is not None

    @property
    def is_outside(self) -> bool:
        """Whether it stands for another library's scores. Then it has no settings."""
        return "variant" in self.facts

    @cached_property
    def algorithms(self) -> list[str]:
        """Each member's. A file goes by its name."""
        fixed = self.settings.get("algorithm", next(iter(self.diagnostics), ""))
        return short_name(list(self.summary.get("algorithm", [fixed] * len(self.summary))))

    def option(self, name: str) -> Any:
        """None if it is unset."""
        return None if self.settings.get(name) == "none" else self.settings.get(name)

    def agents_of(self, row: int) -> dict[str, int]:
        """How many agents follow each policy, in the member with this row of `summary`."""
        return {name: counts[self.summary.member[row]] for name, counts in self.agents.items()}

    @cached_property
    def players(self) -> list[str]:
        """With several agents, the policies and agents whose names begin columns.

        A metric's own name may have slashes too, so a slash alone tells nothing.
        """
        names = [*self.metrics, *self.summary]
        found = (re.fullmatch(r"(.+)/(episodes|eval_return)", name, re.DOTALL) for name in names)
        owners = {x[1] for x in found if x and not re.search(r"(^|/)(eval_)?info(/|$)", x[1])}
        owners -= {name for name in owners if f"{name}/return" in names}  # further evaluations
        return sorted(owners, key=lambda name: (-len(name), name))

    def series_of(self, column: str) -> Series:
        owner = next((name for name in self.players if column.startswith(f"{name}/")), "")
        metric = column.removeprefix(f"{owner}/") if owner else column
        own = metric.removeprefix("current_")
        return own if own in self.swept else metric, owner

    @cached_property
    def columns(self) -> dict[Series, str]:
        return {self.series_of(name): name for name in self.metrics if name not in self.swept}

    def columns_of(self, metric: str) -> dict[str, str]:
        """The metric's column for each policy."""
        return {policy: name for (own, policy), name in self.columns.items() if own == metric}


def read_tables(directory: RunDirectory, name: str, identity: Identity | None = None) -> RunTables:
    """Beside other runs, it takes the `identity` that `identify` gave it among them."""
    launches = directory.manifest["launches"]
    facts = {
        "status": status(directory),
        "steps_per_second": directory.steps_per_second or None,
        "devices": f"{launches[-1]['devices']} × {launches[-1]['device']}" if launches else None,
    }
    return RunTables(
        name,
        dict(directory.manifest["experiment"]),
        directory.summary_table(),
        directory.metrics_table(),
        facts,
        agents=directory.manifest.get("agents", {}),
        folder=clean_name(directory.path.parent.name),
        diagnostics=directory.diagnostics,
        identity=identity or identify({name: directory})[name],
    )


def env_sources(directory: RunDirectory) -> list[str]:
    """Each member's environment, as the run names it."""
    fixed = [directory.manifest["experiment"].get("env")] * directory.size
    return [str(source) for source in directory.labels.get("env", fixed)]


def by_environment(runs: Sequence[RunTables]) -> dict[str, list[RunTables]]:
    """Returns compare only within an environment, so a run that sweeps `env` comes in parts."""
    parts: dict[str, list[RunTables]] = {}
    for run in runs:
        envs = run.summary.member.map(run.identity.labels["env"])
        sweep = {name: x for name, x in run.settings["sweep"].items() if name != "env"}
        for env in envs.unique():
            part = replace(run, settings=run.settings | {"env": env, "sweep": sweep})
            if "env" in run.swept or envs.nunique() > 1:
                summary = run.summary[envs == env].drop(columns="env", errors="ignore")
                metrics = run.metrics[run.metrics.member.isin(summary.member)]
                metrics = metrics.drop(columns="env", errors="ignore")
                part = replace(part, summary=summary.reset_index(drop=True), metrics=metrics)
            parts.setdefault(env, []).append(part)
    return dict(sorted(parts.items()))
