"""A run's trained members, rebuilt from its checkpoints. This runs the code that the run names."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from purejaxppo.config import SEED, Options, PyTree, UsageError, reopening, settings
from purejaxppo.core.state import TrainState
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.groups import MemberGroup, Trainers
from purejaxppo.experiment.members import Member
from purejaxppo.runner import restore, transfer
from purejaxppo.runner.batch import evaluate
from purejaxppo.runner.evaluation import Evaluation
from purejaxppo.runner.programs import Programs
from purejaxppo.runs.checkpoints import Arrays
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.trainer.trainer import Trainer


class SavedMembers:
    def __init__(self, directory: RunDirectory, experiment: Experiment) -> None:
        self._directory, self._options = directory, experiment.options.for_playing()
        self._members = [*map(_without_extensions, experiment.members)]
        self._trainers = Trainers(directory.prng_impl, self._options.ranking)

    def choose(self, member: int | str) -> int:
        """A member's number from that number, or from "best"."""
        if member != "best":
            return settings.whole(0, self._directory.size - 1)("member", member)
        best = self._directory.best_member()
        if best is None:
            raise UsageError("No member has a sound evaluation to be the best by. Give a number.")
        return best

    def is_greedy(self, asked: bool | None) -> bool:
        """Unless asked otherwise, a run acts as it was scored."""
        return not self._options.eval_sampled if asked is None else settings.switch("greedy", asked)

    @reopening()
    def evaluation(self, member: int, greedy: bool | None = None) -> Evaluation:
        """What the member was scored on."""
        [group] = self._trainers.group([self._members[member]])
        return Evaluation(group, self._options, self.is_greedy(greedy))

    @reopening()
    def state(
        self, member: int, best: bool, step: int | None = None
    ) -> tuple[Trainer, TrainState, int]:
        """One member's trainer, its state less the optimiser and episodes, and its steps."""
        [group] = self._trainers.group([self._members[member]])
        restore.check_layouts(self._directory, group)
        shapes = jax.eval_shape(group.init, *group.inputs_of(0))
        here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        abstract_state = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype, sharding=here),
            transfer.for_playing(shapes),
        )
        arrays, steps = self._arrays([member], best, step)
        arrays = restore.complete(arrays, abstract_state, group, [0])
        state = transfer.place(transfer.under("state", arrays), abstract_state)
        state = jax.tree.map(lambda x: x[0], state)
        # Through the host, it is tied to no device, and can be used beside arrays on any.
        return group.trainer, state.replace(learners=_untied(state.learners)), steps[0]

    @reopening()
    def evaluate(
        self, *, episodes: int, greedy: bool | None, seed: int, best: bool,
        step: int | None = None, **changes: Any,
    ) -> list[dict[str, Any]]:  # fmt: skip
        """`steps`, the scores and `diverged` for each member. `changes` are `eval_` options."""
        seed, greedy, outcomes = SEED("seed", seed), self.is_greedy(greedy), {}
        if "eval_env" in changes:
            changes = {"eval_env_options": {}, "eval_env_params": {}} | changes
        changes["eval_episodes"] = settings.whole(1)("episodes", episodes)
        options = Options(**vars(self._options) | changes)
        if step is not None:
            for member in range(self._directory.size):
                self._directory.policies.require(member, step)
        for group in self._trainers.group(self._members):
            restore.check_layouts(self._directory, group)
            parts = self._directory.read_checkpoints().together(
                [member.index for member in group.members]
            )
            self._arrays(parts[0][:1], best, step)  # whatever is wrong shows before compiling
            programs = Programs(group, options, trains=False, greedy=greedy).fitted(
                len(group.members)
            )
            for part in parts:
                for start in range(0, len(part), programs.size):
                    members = part[start : start + programs.size]
                    arrays, steps = self._arrays(members, best, step)
                    state = _placed(arrays, programs.abstract_state, group, members)
                    returns = evaluate(programs, state, len(members), seed)
                    for row, member in enumerate(members):
                        own = settings.plain({name: x[row].item() for name, x in returns.items()})
                        # A kept policy may be from before that.
                        diverged = step is None and self._directory.outcome(member)["diverged"]
                        own["diverged"] = diverged or own["eval_return"] is None
                        outcomes[member] = {"steps": steps[row]} | own
        return [outcomes[member] for member in sorted(outcomes)]

    def _arrays(
        self, members: Sequence[int], best: bool, step: int | None
    ) -> tuple[Arrays, list[int]]:
        if step is not None:
            if best:
                raise UsageError("best and step each choose a policy. Drop one of them.")
            return self._directory.policies.load(members, step), [int(step)] * len(members)
        iteration, arrays = self._directory.newest(members)
        if not best:
            config = self._members[members[0]].config
            return arrays, [iteration * config.batch_steps] * len(members)
        if "host.best_steps" not in arrays:
            raise UsageError("There is no best policy: a run keeps one once eval_every evaluates.")
        arrays |= transfer.with_prefix("state", transfer.under("best", arrays))
        return arrays, arrays["host.best_steps"].tolist()


def _without_extensions(member: Member) -> Member:
    """They only train, so a policy still opens once its teacher is gone."""
    own = {
        name: {key: x for key, x in values.items() if key != "extensions"}
        for name, values in member.config.policies.items()
    }
    without = {"extensions": ()} if member.config.extensions else {}
    return dataclasses.replace(member, config=member.config.replace(policies=own, **without))


def _placed(
    arrays: Arrays, abstract_state: TrainState, group: MemberGroup, members: Sequence[int]
) -> TrainState:
    """What the compiled evaluation takes."""
    playing = transfer.for_playing(abstract_state)
    arrays = restore.complete(arrays, playing, group, group.rows_of(members))
    return transfer.place(transfer.under("state", arrays), playing)


def _untied(tree: PyTree) -> PyTree:
    return jax.device_put(jax.device_get(tree))
