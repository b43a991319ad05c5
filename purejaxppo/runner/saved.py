"""A run's trained members, rebuilt from its checkpoints. This runs the code that the run names.

A group is the members that share one `Trainer`. On the devices, an array has a slot for each
member, and spare slots so that all devices get equally many.
"""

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
from purejaxppo.experiment.members import Member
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
    """Rebuilds a run's members in their environment, to evaluate or inspect them.

    Several methods take `best` and `step`, which choose a member's policy. By default it is the
    last. `best` chooses the best that `eval_every` saw, and `step` one that `keep_every` kept.

    Args:
        directory: The run's folder.
        experiment: The run's experiment, reopened from that folder.
        run_code: If False, an opponent that needs the user's own code is refused.
    """

    def __init__(
        self, directory: RunDirectory, experiment: Experiment, run_code: bool = True
    ) -> None:
        self._directory = directory
        self._options = experiment.options.for_playing()
        self._members_as_trained = experiment.members
        self._members = [without_extensions(member) for member in experiment.members]
        for member in self._members:
            refuse_missing_objects(member.settings())
        self._use_edits = experiment.use_edits
        self._fingerprinter = records.Fingerprinter()
        self._trainers = Trainers(
            directory.prng_impl,
            self._options.ranking,
            strict=experiment.use_edits,
            get_policy=GivenPolicies(directory.path, run_code).get,
        )
        self.choose = directory.choose

    def is_greedy(self, asked: bool | None) -> bool:
        """Whether to take the most likely actions: as `asked`, or else as the run was evaluated."""
        if asked is None:
            return not self._options.eval_sampled
        return settings.switch("greedy", asked)

    def trainer(self, member: int) -> Trainer:
        """The member's trainer, without its extensions."""
        return self._checked_group(self._members[member]).trainer

    def evaluation(self, member: int, greedy: bool | None = None) -> Evaluation:
        """The member's main evaluation."""
        refuse_missing_objects(vars(self._options))
        [group] = self._trainers.group([self._members[member]])
        evaluation = Evaluation(group, self._options, self.is_greedy(greedy))
        self._check_unchanged(group, {"": evaluation})
        return evaluation

    def state(
        self, member: int, best: bool, step: int | None = None
    ) -> tuple[Trainer, TrainState, int]:
        """A member's trainer, the part of its state that it needs to act, and its steps trained."""
        group = self._checked_group(self._members[member])
        shapes = jax.eval_shape(group.init, *group.inputs_of(0))
        arrays, [steps] = playing_arrays(self._directory, [member], best, step)
        state = _unbatched_state(arrays, transfer.for_playing(shapes), group)
        return group.trainer, state, steps

    def whole_state(self, member: int) -> TrainState:
        """The member's whole state, from its newest checkpoint.

        Simulators on the host aren't saved, so their episodes start again.
        """
        as_trained = self._members_as_trained[member]
        refuse_missing_objects(as_trained.settings())
        group = self._checked_group(as_trained)
        arrays = self._directory.newest([member]).arrays
        shapes = jax.eval_shape(group.init, *group.inputs_of(0))
        if not group.trainer.envs.on_host:
            return _unbatched_state(arrays, shapes, group)
        shapes_without_episodes = shapes.replace(**dict.fromkeys(TrainState.BY_ENV))
        return _with_new_episodes(_unbatched_state(arrays, shapes_without_episodes, group), group)

    def episodes(
        self, member: int, count: int, best: bool, step: int | None, greedy: bool | None, seed: int
    ) -> list[Episode]:
        """Play the `count` episodes that `evaluate` would score, and return all of their steps."""
        count = settings.whole(1)("n", count)
        seed = SEED("seed", seed)
        trainer, state, _ = self.state(member, best, step)
        evaluation = self.evaluation(member, greedy)
        params = evaluation.params(state)
        key = evaluation_key(state, np.uint32(seed))
        with jax.default_prng_impl(self._directory.prng_impl):
            return record_episodes(
                trainer,
                evaluation.envs,
                state,
                params,
                key,
                count,
                evaluation.greedy,
                evaluation.max_steps,
            )

    def evaluate(
        self,
        *,
        episodes: int,
        greedy: bool | None,
        seed: int,
        best: bool,
        step: int | None = None,
        **changes: Any,
    ) -> list[dict[str, Any]]:
        """Evaluate every member again.

        Args:
            episodes: How many episodes each member plays.
            greedy: As for `is_greedy`.
            seed: The seed of the episodes. With 0, they are those of the run's own evaluation.
            best: Whether to play each member's best policy.
            step: The step at which `keep_every` saved the policies to play, if any.
            **changes: New values for options that begin with `eval_`.

        Returns:
            For each member in order, a dict with `steps`, the scores and `diverged`.
        """
        seed = SEED("seed", seed)
        greedy = self.is_greedy(greedy)
        options = self._changed_options(episodes, changes)
        if step is not None:
            for member in range(self._directory.size):
                self._directory.policies.require(member, step)

        outcomes: dict[int, dict[str, Any]] = {}
        for group in self._trainers.group(self._members):
            numbers = [member.index for member in group.members]
            saved_batches = self._directory.read_checkpoints().together(numbers)
            # One member is read now, so that a missing policy is reported before compiling.
            playing_arrays(self._directory, saved_batches[0][:1], best, step)
            self._check_unchanged(group, {})
            programs = Programs(group, options, trains=False, greedy=greedy)
            recorded_evaluations = dict(programs.evaluations)
            if "eval_env" in changes or "eval_env_options" in changes:
                del recorded_evaluations[""]  # The caller has asked for another environment.
            self._check_unchanged(group, recorded_evaluations)
            programs = programs.fitted(len(group.members))
            for saved_batch in saved_batches:
                for start in range(0, len(saved_batch), programs.size):
                    members = saved_batch[start : start + programs.size]
                    outcomes |= self._evaluate_batch(group, programs, members, best, step, seed)
        return [outcomes[member] for member in sorted(outcomes)]

    def _changed_options(self, episodes: int, changes: Mapping[str, Any]) -> Options:
        """The run's options with `changes`, without the stored `eval_` options that would clash."""
        changes = dict(changes)
        if "eval_env" in changes:
            # The stored options and parameters were meant for another environment.
            changes.setdefault("eval_env_options", {})
            changes.setdefault("eval_env_params", {})
        elif "eval_env_options" in changes:
            # A stored parameter would override a new option with the same name, so it is dropped.
            new_names = settings.dotted(settings.table("env_options", changes["eval_env_options"]))
            params = {}
            for name, value in self._options.eval_env_params.items():
                if name not in new_names:
                    params[name] = value
            changes.setdefault("eval_env_params", params)
        changes["eval_episodes"] = settings.whole(1)("episodes", episodes)
        options = Options(**(vars(self._options) | changes))
        refuse_missing_objects(vars(options))
        return options

    def _evaluate_batch(
        self,
        group: MemberGroup,
        programs: Programs,
        members: list[int],
        best: bool,
        step: int | None,
        seed: int,
    ) -> dict[int, dict[str, Any]]:
        """Load and evaluate members that were saved together. The result is a dict by member."""
        arrays, steps = playing_arrays(self._directory, members, best, step)
        abstract_state = transfer.for_playing(programs.abstract_state)
        state = _state_on_devices(arrays, abstract_state, group, group.rows_of(members))
        columns = evaluate(programs, state, len(members), seed)
        outcomes = {}
        for row, member in enumerate(members):
            scores = settings.plain({name: values[row].item() for name, values in columns.items()})
            # With `step`, the policy was saved during training, perhaps before any divergence.
            diverged_in_training = step is None and self._directory.outcome(member)["diverged"]
            diverged = diverged_in_training or scores["eval_return"] is None
            outcomes[member] = {"steps": steps[row], **scores, "diverged": diverged}
        return outcomes

    def _checked_group(self, member: Member) -> MemberGroup:
        """A group of this member alone. It raises if the task or the code has changed."""
        [group] = self._trainers.group([member])
        self._check_unchanged(group, {})
        return group

    def _check_unchanged(self, group: MemberGroup, evaluations: Mapping[str, Evaluation]) -> None:
        """Raise a `UsageError` unless the task and the code are those the group trained with."""
        records.check_layouts(self._directory, group)
        member = group.members[0].index
        if self._use_edits or self._directory.record(member) is None:
            return
        current = self._fingerprinter.of_training(group)
        current |= self._fingerprinter.of_evaluations(evaluations)
        records.check_unchanged(self._directory.path, self._directory.fingerprints(member), current)


def _state_on_devices(
    arrays: Arrays, abstract_state: TrainState, group: MemberGroup, rows: Sequence[int]
) -> TrainState:
    """The state [slots, ...] of these `rows` of the group, from their checkpoint's `arrays`."""
    arrays = restore.complete(arrays, abstract_state, group, rows)
    return transfer.place(transfer.under("state", arrays), abstract_state)


def _unbatched_state(arrays: Arrays, shapes: TrainState, group: MemberGroup) -> TrainState:
    """The state with these `shapes`, from the `arrays` [1, ...] of a group's only member."""
    sharding = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    abstract_state = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype, sharding=sharding), shapes
    )
    state = _state_on_devices(arrays, abstract_state, group, [0])
    # After this trip through NumPy it is tied to no device, so it mixes with arrays on any.
    unbatched = jax.tree.map(lambda leaf: np.asarray(without_key_type(leaf))[0], state)
    return with_types(unbatched, shapes)


def _with_new_episodes(state: TrainState, group: MemberGroup) -> TrainState:
    """The state of a group's only member, with the episodes that `init` begins on the host."""
    initial = jax.block_until_ready(group.init(*group.inputs_of(0)))
    group.trainer.envs.release_all()  # The trainer that steps this state opens its own simulators.
    # A run keeps spare columns for `info`, which a trainer that the user builds doesn't have.
    info_sums = group.trainer.envs.renamed(initial.episodes.info_sums)
    initial = initial.replace(episodes=initial.episodes.replace(info_sums=info_sums))
    return state.replace(**{name: getattr(initial, name) for name in TrainState.BY_ENV})
