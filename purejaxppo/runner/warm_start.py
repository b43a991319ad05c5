"""`init_from`: the weights that a run's members start with, from another run or from a policy."""

import warnings
from functools import cached_property

import numpy as np

from purejaxppo.config import (
    Options,
    UsageError,
    blaming,
    reopening,
    resolve,
    settings,
    unknown_name,
)
from purejaxppo.config.options import is_given_policy
from purejaxppo.config.references import is_object, names_code
from purejaxppo.experiment import definition
from purejaxppo.experiment.files import values_in
from purejaxppo.experiment.groups import MemberGroup, Trainers
from purejaxppo.experiment.members import Member
from purejaxppo.runner import transfer
from purejaxppo.runs import migrate
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.layouts import Layout, layout_of
from purejaxppo.trainer.policy import POLICY_PARTS
from purejaxppo.trainer.weights import Weights, fitted, weights_of


def starting_arrays(options: Options, group: MemberGroup) -> dict[int, Arrays]:
    """For each member, by its number. Extensions begin anew, so either run may have others."""
    teams, source = group.trainer.teams, options.init_from
    for name in set(options.init_policies or ()) - teams.keys():
        raise unknown_name("policy in init_policies:", name, teams)
    if is_object(source):
        raise UsageError("The run stopped before it saved its start. Give init_from again.")
    run = (
        None if is_given_policy(source) else _StoredWeights(RunDirectory(source), options.init_step)
    )
    if not run and callable(source := resolve(source)):
        with blaming(f"init_from = {getattr(source, '__name__', 'a function')}"):
            source = source(group.trainer)

    origins = {x.index: run.origin(x, options.init_member) if run else 0 for x in group.members}
    by_origin: dict[int, Arrays] = {origin: {} for origin in sorted(origins.values())}
    for origin, arrays in by_origin.items():
        for name in options.init_policies or teams:
            weights = run.weights(origin, name) if run else weights_of(source, name)
            own = {path: np.asarray(x) for path, x in fitted(weights, teams[name]).items()}
            arrays |= transfer.with_prefix(f"state.learners.{name}", own)
    return {member: by_origin[origin] for member, origin in origins.items()}


class _StoredWeights:
    """It reads a run's arrays and its manifest, and runs none of its code."""

    def __init__(self, directory: RunDirectory, step: int | None) -> None:
        self._run, self._described, self._step = directory, directory.manifest["experiment"], step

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
            state = self._run.newest([member]).arrays
        else:
            state = self._run.policies.load([member], self._step)
        stored = transfer.under(f"state.learners.{policy}", state)
        arrays = {
            name: x[0]
            for name, x in stored.items()
            if name.partition(".")[0] in POLICY_PARTS and not name.startswith("params.extensions.")
        }
        known = self._run.settings_of(member)
        prefix = f"policies.{policy}"
        known |= known.get("policies", {}).get(policy, {}) | transfer.under(prefix, known)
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
        with reopening():
            members = definition.reopen(self._run.path, self._described, {}).members
            teams = {m.index: x.trainer.teams for x in Trainers().group(members) for m in x.members}
        return [{n: layout_of(x.model) for n, x in teams[m.index].items()} for m in members]
