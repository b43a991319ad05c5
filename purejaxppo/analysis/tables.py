"""Runs' folders, read into the tables that are drawn."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from purejaxppo.runs.directory import RunDirectory, status

Series = tuple[str, str]  # a metric and a policy. A lone policy, or a total, has the name "".


def env_name(source: str) -> str:
    """Without a file's path, or the brackets that stand for an object."""
    return source.rpartition(":")[2].strip(" >")


def algorithm_name(source: str) -> str:
    """A file goes by its name."""
    return re.split(r"[/\\]", source)[-1]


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

    @property
    def env(self) -> str:
        return str(self.settings.get("env", "several environments"))

    @property
    def swept(self) -> list[str]:
        return list(self.settings["sweep"])

    @property
    def is_pbt(self) -> bool:
        return self.option("pbt_every") is not None

    @property
    def is_outside(self) -> bool:
        """Whether it stands for another library's scores. Then it has no settings."""
        return "variant" in self.facts

    @cached_property
    def algorithms(self) -> list[str]:
        """Each member's."""
        fixed = self.settings.get("algorithm", next(iter(self.diagnostics), ""))
        return [*map(algorithm_name, self.summary.get("algorithm", [fixed] * len(self.summary)))]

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


def read_tables(directory: RunDirectory, name: str) -> RunTables:
    experiment, launches = dict(directory.manifest["experiment"]), directory.manifest["launches"]
    if "env" in experiment:
        experiment["env"] = env_name(str(experiment["env"]))
    facts = {
        "status": status(directory),
        "steps_per_second": directory.steps_per_second or None,
        "devices": f"{launches[-1]['devices']} × {launches[-1]['device']}" if launches else None,
        "env_sources": env_sources(directory),
    }
    return RunTables(
        name, experiment, directory.summary_table(), directory.metrics_table(), facts,
        directory.manifest.get("agents", {}), directory.path.parent.name, directory.diagnostics,
    )  # fmt: skip


def env_sources(directory: RunDirectory) -> list[str]:
    """Each member's environment, as the run names it."""
    fixed = [directory.manifest["experiment"].get("env")] * directory.size
    return [*map(str, directory.labels.get("env", fixed))]


def name_environments(sources: Iterable[str]) -> dict[str, str]:
    """A class goes by its name, and by its file's too where another file has a namesake."""
    files = {source: re.search(r"[^/\\]+\.py:\w+$", source) for source in set(sources)}
    namesakes = Counter(map(env_name, {found[0] for found in files.values() if found}))
    return {
        source: found[0] if found and namesakes[env_name(source)] > 1 else env_name(source)
        for source, found in files.items()
    }


def by_environment(
    runs: Sequence[RunTables], names: Mapping[str, str] | None = None
) -> dict[str, list[RunTables]]:
    """Returns compare only within an environment, so a run that sweeps `env` comes in parts."""
    names = names or name_environments(x for run in runs for x in run.facts["env_sources"])
    parts: dict[str, list[RunTables]] = {}
    for run in runs:
        envs = pd.Series(run.facts["env_sources"]).map(names)
        for env in envs.unique():
            part = run
            if "env" in run.swept:
                summary = run.summary[envs == env].drop(columns="env").reset_index(drop=True)
                metrics = run.metrics[run.metrics.member.isin(summary.member)].drop(columns="env")
                part = replace(run, summary=summary, metrics=metrics)
            sweep = {name: x for name, x in run.settings["sweep"].items() if name != "env"}
            settings = run.settings | {"env": env, "sweep": sweep}
            parts.setdefault(env, []).append(replace(part, settings=settings))
    return dict(sorted(parts.items()))
