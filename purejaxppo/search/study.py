"""The search: Optuna proposes trials, and those that fall behind are stopped.

All progress is recorded in Optuna's *journal*, the file trials.jsonl, to which lines are only ever
added. A search that is interrupted resumes from the journal and from its trials' checkpoints.

A study is one such search, with its folder. A trial is one choice of settings, and trains in rounds
of a quarter of its steps. An axis is the list or the range of values of one swept setting.
"""

import math
import shutil
import statistics
import threading
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, Trial, TrialState

from purejaxppo.config import UsageError
from purejaxppo.config.references import code_name
from purejaxppo.config.settings import plain
from purejaxppo.config.writing import write_file, writing
from purejaxppo.experiment import sweeps
from purejaxppo.experiment.experiment import Experiment
from purejaxppo.experiment.groups import Trainers
from purejaxppo.runner.given_policies import GivenPolicies
from purejaxppo.runner.records import check_unchanged
from purejaxppo.runs import migrate
from purejaxppo.runs.checkpoints import Checkpoints, StateArrays
from purejaxppo.search.rounds import Rounds, RunningTrial

_NAME = "purejaxppo"
_HALVING_ROUNDS = (1, 2)  # after each of these, a trial below the median is stopped
_LAST_ROUND = "last_round"  # in the journal: each trial's `_Result`, by its number


class _Result(NamedTuple):
    """How a trial did in a round."""

    rounds_done: int
    score: float | None  # None if it diverged
    refusal: str | None  # why it couldn't train


class Search:
    """The search of one study, new or resumed.

    Args:
        folder: The study's folder.
        experiment: The settings, and the sweep to search.
        manifest: The content of study.json.
        say: It is called with a line of text for each trial that ends.
    """

    def __init__(
        self,
        folder: Path,
        experiment: Experiment,
        manifest: Mapping[str, Any],
        say: Callable[[str], object],
    ) -> None:
        self._folder = folder
        self._journal = folder / "trials.jsonl"
        self._experiment = experiment
        self._plan = manifest["search"]
        self._say = say
        self._sign = experiment.options.ranking.sign  # the journal's scores are to be maximised
        self._sweep = {name: _with_stable_labels(axis) for name, axis in experiment.sweep.items()}
        self.prng_impl = migrate.prng_impl(manifest, lambda: _any_saved_state(folder))

        is_resumed_unedited = self._journal.exists() and not experiment.use_edits
        given_policies = GivenPolicies(folder)
        trainers = Trainers(
            self.prng_impl,
            experiment.options.ranking,
            strict=not is_resumed_unedited,
            get_policy=given_policies.get,
        )
        self._rounds = Rounds(experiment, self._plan["batch"], trainers)
        self.fingerprints = self._rounds.check()
        if is_resumed_unedited:
            stored_fingerprints = manifest.get("fingerprints", [])
            for stored, now in zip(stored_fingerprints, self.fingerprints, strict=False):
                check_unchanged(folder, stored, now)
        given_policies.keep()

        self._total = self._plan["trials"]
        self._listed_points = None
        if all(isinstance(axis, list) for axis in experiment.sweep.values()):
            # With no range in the sweep, Optuna's sampler would propose one point again and again.
            self._total = min(self._total, sweeps.count_points(experiment.sweep, None))
            self._listed_points = sweeps.draw(self._sweep, self._total, experiment.seeds[0])

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._storage = _open_journal(self._journal)
        with writing(self._journal):
            self._study = optuna.create_study(
                study_name=_NAME, storage=self._storage, direction="maximize", load_if_exists=True
            )

    def run(self) -> None:
        """Train trials until all have ended.

        Each decision depends on the journal alone, so an interruption doesn't change the result.
        """
        active: dict[Trial, RunningTrial] = {}
        with writing(self._journal), warnings.catch_warnings():
            # After an interruption, the scores of the last round may be reported a second time.
            warnings.filterwarnings("ignore", "The reported value is ignored")
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            if not self._study.get_trials(deepcopy=False):
                self._study.set_user_attr(_LAST_ROUND, {})
            study_id = self._storage.get_study_id_from_name(_NAME)
            for unfinished in self._study.get_trials(states=[TrialState.RUNNING]):
                trial_id = self._storage.get_trial_id_from_study_id_trial_number(
                    study_id, unfinished.number
                )
                self._activate(Trial(self._study, trial_id), active)
            while True:
                self._settle_last_round(active)
                while len(active) < self._plan["batch"] and self._trials_begun() < self._total:
                    self._activate(self._ask(), active)
                if not active:
                    break
                self._play_round(active)
        shutil.rmtree(self._folder / "checkpoints", ignore_errors=True)

    def _play_round(self, active: dict[Trial, RunningTrial]) -> None:
        """Train the active trials for a round, and record the results.

        They go in one line of the journal, so the round counts either for all trials or for none.
        """
        scores = self._rounds.play(list(active.values()))
        played = {}
        for (trial, running), score in zip(active.items(), scores, strict=True):
            played[str(trial.number)] = [running.rounds_done, plain(score), running.refusal]
        self._study.set_user_attr(_LAST_ROUND, played)

    def _settle_last_round(self, active: dict[Trial, RunningTrial]) -> None:
        """Report the last round's scores to Optuna, and remove the trials that have ended."""
        played = self._study.user_attrs.get(_LAST_ROUND, {})
        results = {}
        for trial in active:
            if str(trial.number) in played:
                results[trial] = _Result(*played[str(trial.number)])
        # All scores are reported first, so that each trial is compared with the same median.
        for trial, result in results.items():
            if result.score is not None:
                trial.report(result.score, result.rounds_done)
        for trial, result in results.items():
            if self._end_if_over(trial, result, active[trial].rounds):
                del active[trial]
                shutil.rmtree(self._folder_of(trial), ignore_errors=True)

    def ranking(self) -> list[dict[str, Any]]:
        """The trials that have ended, best first.

        Those that finished come before those that were stopped. Among equal final scores, the one
        with the higher mean over its rounds wins.
        """

        def rank(trial: FrozenTrial) -> tuple[bool, bool, float, float]:
            """A sort key by which a better trial is greater."""
            curve = list(trial.intermediate_values.values()) or [-math.inf]
            is_finite = trial.user_attrs.get("outcome") in ("finished", "stopped")
            return trial.state == TrialState.COMPLETE, is_finite, curve[-1], statistics.fmean(curve)

        rows = []
        for trial in sorted(self._study.trials, key=rank, reverse=True):
            if not trial.state.is_finished():
                continue
            scores = [self._sign * score for score in trial.intermediate_values.values()]
            settings = {name: choice.label for name, choice in self.point(trial).items()}
            outcome = trial.user_attrs["outcome"]
            rows.append(
                {"trial": trial.number, "outcome": outcome, "scores": scores, "settings": settings}
            )
        return rows

    def point(self, trial: Trial | FrozenTrial | int) -> sweeps.Point:
        """The values of the swept settings in a trial, which may be given by its number."""
        if isinstance(trial, int):
            trial = self._study.trials[trial]
        params = trial.params
        point = {}
        for name, axis in self._sweep.items():
            if isinstance(axis, sweeps.Range):
                point[name] = axis.choice(params[name])
            else:
                labels = [choice.label for choice in axis]
                point[name] = axis[labels.index(params[name])]
        return point

    def _trials_begun(self) -> int:
        trials = self._study.get_trials(deepcopy=False)
        return sum(trial.state != TrialState.WAITING for trial in trials)

    def _ask(self) -> Trial:
        """Begin the next trial, and return it.

        Its settings are queued first, in one line of the journal. Optuna would write a line for
        each setting, and an interruption between those lines would change the rest.
        """
        if not self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            self._study.enqueue_trial(self._propose(self._trials_begun()))
        return self._study.ask()

    def _propose(self, number: int) -> dict[str, Any]:
        """The settings for the trial of this number, given the results so far."""
        if self._listed_points:
            return {name: choice.label for name, choice in self._listed_points[number].items()}
        sampler = optuna.samplers.TPESampler(
            seed=(self._experiment.seeds[0] + number) % 2**32,
            multivariate=True,
            constant_liar=True,  # spreads the trials of one batch apart
        )
        scratch = optuna.create_study(sampler=sampler, direction="maximize")
        scratch.add_trials(self._study.get_trials(deepcopy=False))
        return self._suggest(scratch.ask())

    def _suggest(self, trial: Trial) -> dict[str, Any]:
        """Tell Optuna the sweep's axes. It draws a value on each, unless the trial has one."""
        for name, axis in self._sweep.items():
            if isinstance(axis, list):
                trial.suggest_categorical(name, [choice.label for choice in axis])
            elif axis.whole:
                trial.suggest_int(name, int(axis.low), int(axis.high), log=axis.log)
            else:
                trial.suggest_float(name, axis.low, axis.high, log=axis.log)
        return trial.params

    def _activate(self, trial: Trial, active: dict[Trial, RunningTrial]) -> None:
        """Add a new or resumed trial to `active`, or end it if its settings are invalid."""
        self._suggest(trial)
        try:
            running = self._rounds.new_trial(
                trial.number, self.point(trial), self._folder_of(trial)
            )
        except UsageError as error:
            self._end(trial, "invalid", str(error), state=TrialState.FAIL)
            return
        played = self._study.user_attrs.get(_LAST_ROUND)
        if played is None:
            # A study of format 1 records no rounds, and resumes from its newest checkpoints.
            running.go_on_from(None)
        elif str(trial.number) in played:
            running.go_on_from(_Result(*played[str(trial.number)]).rounds_done)
        else:
            running.go_on_from(0)
        active[trial] = running

    def _end_if_over(self, trial: Trial, result: _Result, rounds: int) -> bool:
        """End the trial if it failed, finished or fell behind, and return whether it did."""
        done, score, refusal = result
        if refusal:
            self._end(trial, "invalid", refusal, state=TrialState.FAIL)
            return True
        if score is None:
            # The sampler ignores a failed trial, but learns to avoid the settings of a pruned one.
            self._end(trial, "diverged", f"in round {done}", state=TrialState.PRUNED)
            return True
        shown = f"{self._sign * score:.5g}"
        if done == rounds:
            self._end(trial, "finished", f"at {shown}", values=score)
            return True
        if self._plan["prune"] and done in _HALVING_ROUNDS and score < self._median(done):
            self._end(trial, "stopped", f"at {shown} in round {done}", state=TrialState.PRUNED)
            return True
        return False

    def _median(self, rounds_done: int) -> float:
        """The median score after `rounds_done` rounds, over all trials that got that far.

        Optuna's own pruners would leave out the trials that are still running.
        """
        curves = (trial.intermediate_values for trial in self._study.get_trials(deepcopy=False))
        return statistics.median(curve[rounds_done] for curve in curves if rounds_done in curve)

    def _end(self, trial: Trial, outcome: str, detail: str, **result: Any) -> None:
        """Record how a trial ended, and tell the user. `result` goes to Optuna's `tell`."""
        point = ", ".join(f"{name}={choice.label}" for name, choice in self.point(trial).items())
        trial.set_user_attr("outcome", outcome)
        self._study.tell(trial, **result)
        separator = ": " if outcome == "invalid" else " "
        self._say(f"Trial {trial.number} ({point}) {outcome}{separator}{detail}")

    def _folder_of(self, trial: Trial) -> Path:
        return self._folder / "checkpoints" / str(trial.number)


def _any_saved_state(folder: Path) -> StateArrays | None:
    """The arrays in a checkpoint of any of the study's trials, if there is one."""
    for trial_folder in folder.glob("checkpoints/*"):
        checkpoint = Checkpoints(trial_folder).load([0])
        if checkpoint:
            return checkpoint.arrays
    return None


def _open_journal(path: Path) -> JournalStorage:
    """Open or create the journal. A last line that a full disk has cut short is dropped."""
    text = path.read_bytes() if path.exists() else b""
    whole_lines = text[: text.rfind(b"\n") + 1]
    write_file(path, whole_lines)
    # The folder is locked already, and Optuna's own lock file would outlive a killed process.
    lock_without_file: Any = threading.Lock()
    return JournalStorage(JournalFileBackend(str(path), lock_without_file))


def _with_stable_labels(axis: sweeps.Axis) -> sweeps.Axis:
    """`axis` with any code in it labelled by its name, and not by the path of its file.

    The path may differ when the study is resumed, and Optuna refuses a list that has changed.
    """
    if isinstance(axis, sweeps.Range):
        return axis
    names = [code_name(choice.label) for choice in axis]
    choices = []
    for i, choice in enumerate(axis):
        is_unique = names.count(names[i]) == 1
        choices.append(choice._replace(label=names[i] if is_unique else f"{names[i]} #{i}"))
    return choices
