"""`init_from`: the weights that a run's members start with, from another run or from a policy.

A group is the members that share one `Trainer`. A layout says what a network's inputs and outputs
stand for.
"""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from purejaxppo.config import Options, UsageError, blaming, resolve, settings, unknown_name
from purejaxppo.config.options import is_given_policy, is_run
from purejaxppo.config.references import is_object_placeholder, names_code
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
from purejaxppo.trainer.weights import Weights, converted_to_fit, weights_of

WeightsReader = Callable[[str], Weights]  # It takes a policy's name.


def starting_arrays(options: Options, group: MemberGroup) -> dict[int, Arrays]:
    """For each member's number, the arrays that `init_from` gives it, named as in a checkpoint.

    Extensions always start afresh, so the two runs may have different ones.
    """
    teams = group.trainer.teams
    source = options.init_from
    for name in options.init_policies or ():
        if name not in teams:
            raise unknown_name("policy in init_policies:", name, teams)
    if is_object_placeholder(source):
        raise UsageError("The run stopped before it saved its start. Give init_from again.")

    if not is_run(source):
        arrays = _fitted_arrays(_policy_reader(source, group), options, group)
        return {member.index: arrays for member in group.members}

    parts = list(POLICY_PARTS)
    for team in teams.values():
        parts += [f"algorithm.{name}" for name in team.inherits]
    run = _SourceRun(RunDirectory(source), options.init_step, parts)
    source_of = {}
    for member in group.members:
        source_of[member.index] = run.source_member(member, options.init_member)
    # Members that start from the same one share its arrays, which are read once.
    arrays_by_source = {}
    for number in sorted(set(source_of.values())):
        arrays_by_source[number] = _fitted_arrays(partial(run.weights, number), options, group)
    return {member: arrays_by_source[number] for member, number in source_of.items()}


def _fitted_arrays(read_weights: WeightsReader, options: Options, group: MemberGroup) -> Arrays:
    """The weights of each policy in `init_policies`, or of all, fitted to the group's networks."""
    teams = group.trainer.teams
    arrays = {}
    for policy in options.init_policies or teams:
        for name, array in converted_to_fit(read_weights(policy), teams[policy]).items():
            arrays[f"state.learners.{policy}.{name}"] = np.asarray(array)
    return arrays


def _policy_reader(source: Any, group: MemberGroup) -> WeightsReader:
    """A function that takes a policy's name, and returns that policy's weights from `source`.

    `source` is a policy's file, a policy, or a function that makes one from the trainer.
    """
    if not is_given_policy(source):
        return partial(_weights_in_file, source, read_policy(Path(source)))
    source = resolve(source)
    if not callable(source):
        return partial(weights_of, source)
    function_name = getattr(source, "__name__", "a function")
    with blaming(f"init_from = {function_name}"):
        policy = source(group.trainer)
    return lambda name: weights_of(policy, name)._replace(is_own=True)


def _weights_in_file(path: str, stored: StoredPolicy, name: str) -> Weights:
    """The weights of the policy `name`. This runs none of the code that the file names."""
    if not stored.is_joint:
        [name] = stored.networks  # A file with a single policy can start a policy of any name.
    if name not in stored.networks:
        raise unknown_name(f"policy in {path}:", name, stored.networks)
    network = stored.networks[name]
    return Weights(stored.arrays[name], network["layout"], network["settings"], path)


class _SourceRun:
    """The run that `init_from` names. This reads its files, and runs none of its code.

    Args:
        directory: That run's folder.
        step: The step at which `keep_every` saved the policies, or None for the newest checkpoint.
        parts: The paths in a `LearnerState` that are to be read from a checkpoint.
    """

    def __init__(self, directory: RunDirectory, step: int | None, parts: list[str]) -> None:
        self._run = directory
        self._step = step
        self._parts = parts

    def source_member(self, member: Member, chosen: int | str | None) -> int:
        """The number of the member of this run from which the new `member` starts.

        It is the one that `init_member` has `chosen`, or else the only one, or else the one with
        the same seed.
        """
        run = self._run
        if chosen == "best":
            chosen = run.best_member()
            if chosen is None:
                raise UsageError(
                    f"No member of {run.path} has finished with a valid score, so none is the best."
                )
        if chosen is not None:
            return settings.whole(0, run.size - 1)("init_member", chosen)
        if run.size == 1:
            return 0
        seeds = run.labels["seed"]
        if seeds.count(member.seed) != 1:
            raise UsageError(
                f"{run.path} has {seeds.count(member.seed)} members with seed {member.seed}. "
                "Choose one to start from: set init_member to its number, or to best."
            )
        return seeds.index(member.seed)

    def weights(self, member: int, policy: str) -> Weights:
        """The weights of one policy of one member, without those of its extensions."""
        if self._step is None:
            stored = self._run.newest([member], self._is_wanted).arrays
        else:
            stored = self._run.policies.load([member], self._step)
        arrays = {}
        for name, array in transfer.under(f"state.learners.{policy}", stored).items():
            if not name.startswith("params.extensions."):
                arrays[name] = array[0]
        policy_settings = self._settings_of(member, policy)
        layouts = self._run.layouts(member) or self._rebuilt_layouts[member]
        return Weights(
            arrays, layouts.get(policy), migrate.settings(policy_settings), str(self._run.path)
        )

    def _is_wanted(self, name: str) -> bool:
        """Whether the checkpoint's array with this dotted name is among the parts to read."""
        return any(f".{part}." in f"{name}." for part in self._parts)

    def _settings_of(self, member: int, policy: str) -> dict[str, Any]:
        """The member's settings, overridden by those that belong to this policy."""
        shared = self._run.settings_of(member)
        for_policy = shared.get("policies", {}).get(policy, {})
        swept_for_policy = transfer.under(f"policies.{policy}", shared)
        merged = shared | for_policy | swept_for_policy
        record = self._run.record(member)
        if record:
            # The record also has the settings that this run inherited from its own `init_from`.
            merged |= record["networks"].get(policy, {}).get("settings", {})
        return merged

    @cached_property
    def _rebuilt_layouts(self) -> list[dict[str, Layout]]:
        """Each member's layouts, for a run saved in the oldest file format, which lacks them.

        They come from building the environment, unless that would run the run's own code.
        """
        described = self._run.manifest["experiment"]
        if any(names_code(value) for value in values_in({**described, "init_from": None})):
            warnings.warn(
                f"{self._run.path} doesn't record its spaces. Its policy acts alike here only if "
                "their bounds are the same.",
                RuntimeWarning,
                stacklevel=2,
            )
            return [{}] * self._run.size
        members = definition.reopen(self._run.path, described, {}, run_code=False).members
        groups = Trainers(strict=False).group([without_extensions(member) for member in members])
        layouts_by_member = {}
        for group in groups:
            layouts = {name: layout_of(team.model) for name, team in group.trainer.teams.items()}
            for member in group.members:
                layouts_by_member[member.index] = layouts
        return [layouts_by_member[member.index] for member in members]
