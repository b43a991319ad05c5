"""`init_from`: the weights that a run's members start with, from another run or from a policy."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from purejaxppo.config import (
    Options,
    UsageError,
    blaming,
    resolve,
    settings,
    unknown_name,
)
from purejaxppo.config.options import is_given_policy, is_run
from purejaxppo.config.references import is_object, names_code
from purejaxppo.config.settings import values_in
from purejaxppo.experiment import definition
from purejaxppo.experiment.groups import MemberGroup, Trainers
from purejaxppo.experiment.members import Member
from purejaxppo.runner import transfer
from purejaxppo.runner.stored_policies import without_extensions
from purejaxppo.runs import migrate
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.layouts import Layout, layout_of
from purejaxppo.trainer.policy import POLICY_PARTS
from purejaxppo.trainer.policy_file import StoredPolicy, read_policy
from purejaxppo.trainer.weights import Weights, fitted, weights_of


def starting_arrays(options: Options, group: MemberGroup) -> dict[int, Arrays]:
    """For each member, by its number. Extensions begin anew, so either run may have others."""
    teams, source = group.trainer.teams, options.init_from
    for name in set(options.init_policies or ()) - teams.keys():
        raise unknown_name("policy in init_policies:", name, teams)
    if is_object(source):
        raise UsageError("The run stopped before it saved its start. Give init_from again.")
    parts = [*POLICY_PARTS, *(f"algorithm.{x}" for team in teams.values() for x in team.inherits)]
    run = _StoredWeights(RunDirectory(source), options.init_step, parts) if is_run(source) else None
    given = None if run else _given_weights(source, group)

    origins = {x.index: run.origin(x, options.init_member) if run else 0 for x in group.members}
    by_origin: dict[int, Arrays] = {origin: {} for origin in sorted(origins.values())}
    for origin, arrays in by_origin.items():
        for name in options.init_policies or teams:
            weights = run.weights(origin, name) if run else given(name)  # type: ignore[misc]
            own = {path: np.asarray(x) for path, x in fitted(weights, teams[name]).items()}
            arrays |= transfer.with_prefix(f"state.learners.{name}", own)
    return {member: by_origin[origin] for member, origin in origins.items()}


def _given_weights(source: Any, group: MemberGroup) -> Callable[[str], Weights]:
    """By a policy's name, from a policy, its file, or a function that makes one."""
    if not is_given_policy(source):
        return partial(_file_weights, source, read_policy(Path(source)))
    source = resolve(source)
    if not callable(source):
        return partial(weights_of, source)
    with blaming(f"init_from = {getattr(source, '__name__', 'a function')}"):
        policy = source(group.trainer)
    return lambda name: weights_of(policy, name)._replace(is_own=True)


def _file_weights(path: str, stored: StoredPolicy, name: str) -> Weights:
    """It runs none of the code that the file names. A lone policy can start every policy."""
    if not stored.is_joint:
        [name] = stored.networks
    if name not in stored.networks:
        raise unknown_name(f"policy in {path}:", name, stored.networks)
    network = stored.networks[name]
    return Weights(stored.arrays[name], network["layout"], network["settings"], path)


class _StoredWeights:
    """It reads a run's arrays and its manifest, and runs none of its code."""

    def __init__(self, directory: RunDirectory, step: int | None, parts: list[str]) -> None:
        """`parts` are the paths in a `LearnerState` that it reads."""
        self._run, self._described, self._step = directory, directory.manifest["experiment"], step
        self._parts = parts

    def _is_wanted(self, name: str) -> bool:
        return any(f".{part}." in f"{name}." for part in self._parts)

    def origin(self, member: Member, chosen: int | str | None) -> int:
        run, seeds = self._run, self._run.labels["seed"]
        if chosen == "best" and (chosen := run.best_member()) is None:
            raise UsageError(f"No member of {run.path} has finished soundly to be its best.")
        if chosen is not None:
            return settings.whole(0, run.size - 1)("init_member", chosen)
        if run.size > 1 and seeds.count(member.seed) != 1:
            raise UsageError(
                f"{run.path} has {seeds.count(member.seed)} members with seed {member.seed}. "
                "Choose one to start from: set init_member to its number, or to best."
            )
        return seeds.index(member.seed) if run.size > 1 else 0

    def weights(self, member: int, policy: str) -> Weights:
        if self._step is None:
            state = self._run.newest([member], self._is_wanted).arrays
        else:
            state = self._run.policies.load([member], self._step)
        stored = transfer.under(f"state.learners.{policy}", state)
        arrays = {
            name: x[0] for name, x in stored.items() if not name.startswith("params.extensions.")
        }
        known = self._run.settings_of(member)
        prefix = f"policies.{policy}"
        known |= known.get("policies", {}).get(policy, {}) | transfer.under(prefix, known)
        if record := self._run.record(member):  # it also has what the run's own start handed down
            known |= record["networks"].get(policy, {}).get("settings", {})
        layouts = self._run.layouts(member) or self._rebuilt_layouts[member]
        return Weights(arrays, layouts.get(policy), migrate.settings(known), str(self._run.path))

    @cached_property
    def _rebuilt_layouts(self) -> list[dict[str, Layout]]:
        """Format 1 has no record, so ask the environment, unless that would run the run's code."""
        if any(map(names_code, values_in({**self._described, "init_from": None}))):
            warnings.warn(
                f"{self._run.path} doesn't record its spaces. Its policy acts alike here only if "
                "their bounds are the same.",
                RuntimeWarning,
                stacklevel=2,
            )
            return [{}] * self._run.size
        members = definition.reopen(self._run.path, self._described, {}, run_code=False).members
        groups = Trainers(strict=False).group([*map(without_extensions, members)])
        teams = {m.index: group.trainer.teams for group in groups for m in group.members}
        return [{n: layout_of(x.model) for n, x in teams[m.index].items()} for m in members]
