"""Networks and normalisers from another run, for a new one to start with."""

import warnings
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from purejaxppo.config import Options, UsageError, is_reference, reopening, settings, unknown_name
from purejaxppo.environments import spaces
from purejaxppo.experiment import definition
from purejaxppo.experiment.files import code_name, values_in
from purejaxppo.experiment.groups import MemberGroup, Trainers
from purejaxppo.experiment.members import Member
from purejaxppo.experiment.plan import Experiment
from purejaxppo.ppo.state import TrainState
from purejaxppo.runner import conversion, layouts, transfer
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.policy_groups import PolicyGroup


class WarmStart:
    def __init__(self, options: Options) -> None:
        assert options.init_from
        self._source, self._options = RunDirectory(options.init_from), options
        self._described = definition.with_defaults_of_its_day(self._source.manifest["experiment"])
        self._arrays: dict[int, Arrays] = {}
        self._trainers = Trainers()

    def add(self, group: MemberGroup, abstract_state: TrainState) -> None:
        """Read what the group's members start from, and check that it fits their networks."""
        policies = self._options.init_policies or tuple(abstract_state.learners)
        for name in set(policies) - abstract_state.learners.keys():
            raise unknown_name("policy in init_policies:", name, abstract_state.learners)
        parts = transfer.learner_parts({name: abstract_state.learners[name] for name in policies})
        # Extensions begin anew, so either run may have others.
        skipped = tuple(f"learners.{name}.params.extensions." for name in policies)
        named = spaces.named_parts(parts).items()
        wanted = {name: x.shape[1:] for name, x in named if x.size and not name.startswith(skipped)}
        prefixes = tuple(f"learners.{n}.{p}." for n in policies for p in transfer.POLICY_PARTS)

        origins = {member.index: self._origin(member) for member in group.members}
        checkpoints = self._source.checkpoints
        by_origin: dict[int, dict[str, np.ndarray]] = {}
        for members in checkpoints.together(sorted(set(origins.values()))):
            state = transfer.under("state", checkpoints.require(members).arrays)
            found = {name: x for name, x in state.items() if name.startswith(prefixes)}
            found = {name: x for name, x in found.items() if not name.startswith(skipped)}
            for name in sorted(wanted.keys() | found.keys()):
                theirs = found[name].shape[1:] if name in found else "absent"
                if theirs != wanted.get(name):
                    raise self._misfit(name, theirs, wanted.get(name, "absent"))
            for row, origin in enumerate(members):
                by_origin[origin] = {}
                for policy in policies:
                    prefix = f"learners.{policy}"
                    own = {name: x[row] for name, x in transfer.under(prefix, found).items()}
                    own = self._converted(own, origin, group.ppo.groups[policy])
                    by_origin[origin] |= transfer.with_prefix(prefix, own)
        self._arrays |= {member: by_origin[origin] for member, origin in origins.items()}

    def arrays(self, members: Sequence[int]) -> Arrays:
        names = self._arrays[members[0]]
        stacked = {name: np.stack([self._arrays[m][name] for m in members]) for name in names}
        return transfer.with_prefix("state", stacked)

    def _origin(self, member: Member) -> int:
        source, chosen = self._source, self._options.init_member
        if chosen == "best":
            chosen = source.best_member()
            if chosen is None:
                raise UsageError(f"No member of {source.path} has finished soundly to be its best.")
        if chosen is not None:
            return settings.whole(0, source.size - 1)("init_member", chosen)
        seeds = source.labels["seed"]
        if source.size > 1 and seeds.count(member.seed) != 1:
            raise UsageError(
                f"{source.path} has {seeds.count(member.seed)} members with seed {member.seed}. "
                "Choose one to start from: set init_member to its number, or to best."
            )
        return seeds.index(member.seed) if source.size > 1 else 0

    def _converted(self, arrays: Arrays, origin: int, policy: PolicyGroup) -> Arrays:
        """Check what shapes don't show, and change the units that can be changed."""
        source = {"distribution": "normal"} | settings.dotted(self._described)
        source |= {name: values[origin] for name, values in self._source.labels.items()}
        for name in ("activation", "scaling", "distribution"):
            theirs = source.get(f"policies.{policy.name}.{name}", source[name])
            ours = settings.plain(getattr(policy.config, name))
            if code_name(theirs) != code_name(ours):
                raise self._misfit(name, theirs, ours)

        new = layouts.layout_of(policy.model)
        old = self._layouts(origin).get(policy.name, new)
        for part, was, now in layouts.differences(old, new):
            are_bounds = all(isinstance(x, dict) and "centre" in x for x in (was, now))
            is_convertible = are_bounds and len(was["centre"]) == len(now["centre"])
            is_linear = "params.actor_head.bias" in arrays and policy.model.actions.is_plain
            if not (is_convertible and is_linear):
                raise self._misfit(part, str(was)[:200], str(now)[:200])
        if any(layouts.differences(old, new)):
            arrays = conversion.with_action_bounds(arrays, old, new)
        if not policy.config.normalize_reward:
            arrays = conversion.in_raw_rewards(arrays, policy.config.scaling)
        return arrays

    def _layouts(self, origin: int) -> dict[str, layouts.Layout]:
        return layouts.recorded(self._source.manifest, origin) or self._rebuilt_layouts(origin)

    def _rebuilt_layouts(self, origin: int) -> dict[str, layouts.Layout]:
        """Format 1 has no record, so ask the environment, unless that would run the run's code."""
        if any(map(is_reference, values_in({**self._described, "init_from": None}))):
            warnings.warn(
                f"{self._source.path} doesn't record its spaces. Its policy acts alike here only "
                "if their bounds are the same.",
                RuntimeWarning,
                stacklevel=2,
            )
            return {}
        with reopening():
            [group] = self._trainers.group([self._experiment.members[origin]])
        return layouts.describe([group])[0]["policies"]

    @cached_property
    def _experiment(self) -> Experiment:
        return definition.reopen(self._source.path, self._described, {})

    def _misfit(self, name: str, theirs: object, ours: object) -> UsageError:
        return UsageError(
            f"init_from needs the same networks, reading the same spaces, but {name} is "
            f"{theirs} in {self._source.path}, and {ours} here. Start from its "
            "experiment.toml, or choose with init_policies."
        )
