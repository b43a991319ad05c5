"""A run's trained members, rebuilt from its checkpoints. This runs the code that the run names."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from purejaxppo.config import SEED, Options, settings
from purejaxppo.core.episode_files import Episode
from purejaxppo.core.state import TrainState
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.files import refuse_missing_objects
from purejaxppo.experiment.groups import MemberGroup, Trainers
from purejaxppo.kernels.keys import with_types, without_key_type
from purejaxppo.runner import records, restore, transfer
from purejaxppo.runner.batch import evaluate
from purejaxppo.runner.evaluation import Evaluation, evaluation_key
from purejaxppo.runner.given_policies import GivenPolicies
from purejaxppo.runner.programs import Programs
from purejaxppo.runner.stored_policies import playing_arrays, without_extensions
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.recording import record_episodes
from purejaxppo.trainer.trainer import Trainer


class SavedMembers:
    """Without `run_code`, an opponent that needs code of the user's own is refused."""

    def __init__(
        self, directory: RunDirectory, experiment: Experiment, run_code: bool = True
    ) -> None:
        self._directory, self._options = directory, experiment.options.for_playing()
        self._members_in_training = experiment.members
        self._members = [*map(without_extensions, experiment.members)]
        for member in self._members:
            refuse_missing_objects(member.settings())
        self._use_edits, self._fingerprinter = experiment.use_edits, records.Fingerprinter()
        self._trainers = Trainers(
            directory.prng_impl,
            self._options.ranking,
            strict=experiment.use_edits,
            get_policy=GivenPolicies(directory.path, run_code).get,
        )
        self.choose = directory.choose

    def is_greedy(self, asked: bool | None) -> bool:
        """Unless asked otherwise, a run acts as it was scored."""
        return not self._options.eval_sampled if asked is None else settings.switch("greedy", asked)

    def trainer(self, member: int) -> Trainer:
        """The member's trainer, without its extensions."""
        [group] = self._trainers.group([self._members[member]])
        self._check(group, {})
        return group.trainer

    def evaluation(self, member: int, greedy: bool | None = None) -> Evaluation:
        """What the member was scored on."""
        refuse_missing_objects(vars(self._options))
        [group] = self._trainers.group([self._members[member]])
        evaluation = Evaluation(group, self._options, self.is_greedy(greedy))
        self._check(group, {"": evaluation})
        return evaluation

    def state(
        self, member: int, best: bool, step: int | None = None
    ) -> tuple[Trainer, TrainState, int]:
        """One member's trainer, its state less the optimiser and episodes, and its steps."""
        [group] = self._trainers.group([self._members[member]])
        self._check(group, {})
        shapes = jax.eval_shape(group.init, *group.inputs_of(0))
        arrays, steps = playing_arrays(self._directory, [member], best, step)
        return group.trainer, _one_member(arrays, transfer.for_playing(shapes), group), steps[0]

    def whole_state(self, member: int) -> TrainState:
        """All of one member's newest checkpoint. On the host, its episodes begin anew."""
        own = self._members_in_training[member]
        refuse_missing_objects(own.settings())
        [group] = self._trainers.group([own])
        self._check(group, {})
        arrays = self._directory.newest([member]).arrays
        shapes = jax.eval_shape(group.init, *group.inputs_of(0))
        if not group.trainer.envs.on_host:
            return _one_member(arrays, shapes, group)
        state = _one_member(arrays, shapes.replace(**dict.fromkeys(TrainState.BY_ENV)), group)
        first = jax.block_until_ready(group.init(*group.inputs_of(0)))
        group.trainer.envs.release_all()  # the trainer that steps it opens its own
        # A run keeps spare columns for `info`, which a trainer of the user's own lacks.
        info_sums = group.trainer.envs.renamed(first.episodes.info_sums)
        first = first.replace(episodes=first.episodes.replace(info_sums=info_sums))
        return state.replace(**{name: getattr(first, name) for name in TrainState.BY_ENV})

    def episodes(
        self, member: int, count: int, best: bool, step: int | None, greedy: bool | None, seed: int
    ) -> list[Episode]:
        """Those that `evaluate` scores, as data."""
        count, seed = settings.whole(1)("n", count), SEED("seed", seed)
        trainer, state, _ = self.state(member, best, step)
        evaluation = self.evaluation(member, greedy)
        params, key = evaluation.params(state), evaluation_key(state, np.uint32(seed))
        how = count, evaluation.greedy, evaluation.max_steps
        with jax.default_prng_impl(self._directory.prng_impl):
            return record_episodes(trainer, evaluation.envs, state, params, key, *how)

    def evaluate(
        self, *, episodes: int, greedy: bool | None, seed: int, best: bool,
        step: int | None = None, **changes: Any,
    ) -> list[dict[str, Any]]:  # fmt: skip
        """`steps`, the scores and `diverged` for each member. `changes` are `eval_` options."""
        seed, greedy, outcomes = SEED("seed", seed), self.is_greedy(greedy), {}
        if "eval_env" in changes:
            changes = {"eval_env_options": {}, "eval_env_params": {}} | changes
        elif "eval_env_options" in changes:  # what is given wins over the run's parameters
            given = settings.dotted(settings.table("env_options", changes["eval_env_options"]))
            own = self._options.eval_env_params.items()
            changes.setdefault("eval_env_params", {n: x for n, x in own if n not in given})
        changes["eval_episodes"] = settings.whole(1)("episodes", episodes)
        options = Options(**vars(self._options) | changes)
        refuse_missing_objects(vars(options))
        if step is not None:
            for member in range(self._directory.size):
                self._directory.policies.require(member, step)
        for group in self._trainers.group(self._members):
            parts = self._directory.read_checkpoints().together(
                [member.index for member in group.members]
            )
            # Whatever is wrong shows before compiling.
            playing_arrays(self._directory, parts[0][:1], best, step)
            self._check(group, {})
            programs = Programs(group, options, trains=False, greedy=greedy)
            as_in_training = dict(programs.evaluations)
            if changes.keys() & {"eval_env", "eval_env_options"}:
                del as_in_training[""]
            self._check(group, as_in_training)
            programs = programs.fitted(len(group.members))
            for part in parts:
                for start in range(0, len(part), programs.size):
                    members = part[start : start + programs.size]
                    arrays, steps = playing_arrays(self._directory, members, best, step)
                    playing = transfer.for_playing(programs.abstract_state)
                    state = _placed(arrays, playing, group, group.rows_of(members))
                    returns = evaluate(programs, state, len(members), seed)
                    for row, member in enumerate(members):
                        own = settings.plain({name: x[row].item() for name, x in returns.items()})
                        # A kept policy may be from before that.
                        diverged = step is None and self._directory.outcome(member)["diverged"]
                        own["diverged"] = diverged or own["eval_return"] is None
                        outcomes[member] = {"steps": steps[row]} | own
        return [outcomes[member] for member in sorted(outcomes)]

    def _check(self, group: MemberGroup, evaluations: Mapping[str, Evaluation]) -> None:
        """That the task and the code are still those that the group was trained with."""
        records.check_layouts(self._directory, group)
        member = group.members[0].index
        if self._use_edits or self._directory.record(member) is None:
            return
        now = self._fingerprinter.of_training(group)
        now |= self._fingerprinter.of_evaluations(evaluations)
        records.check_unchanged(self._directory.path, self._directory.fingerprints(member), now)


def _placed(
    arrays: Arrays, abstract_state: TrainState, group: MemberGroup, rows: Sequence[int]
) -> TrainState:
    """The state of these `rows` of the group, on its devices."""
    arrays = restore.complete(arrays, abstract_state, group, rows)
    return transfer.place(transfer.under("state", arrays), abstract_state)


def _one_member(arrays: Arrays, shapes: TrainState, group: MemberGroup) -> TrainState:
    """The state with these `shapes`, from the `arrays` [1, ...] of a group's only member."""
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    abstract_state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype, sharding=here), shapes
    )
    state = _placed(arrays, abstract_state, group, [0])
    # Through the host, it is tied to no device, and can be used beside arrays on any.
    return with_types(jax.tree.map(lambda x: np.asarray(without_key_type(x))[0], state), shapes)
