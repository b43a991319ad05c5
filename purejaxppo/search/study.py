"""The search: Optuna proposes trials, and those that fall behind are stopped."""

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
from purejaxppo.runs.checkpoints import Checkpoints
from purejaxppo.search.rounds import Rounds, RunningTrial

_NAME = "purejaxppo"
_HALVING_ROUNDS = (1, 2)
_LAST_ROUND = "last_round"  # in the journal: each trial's `_Result`, by its number


class _Result(NamedTuple):
    rounds_done: int
    score: float | None
    refusal: str | None


class Study:
    """`manifest` is the content of study.json. `say` gets a line for each trial that ends."""

    def __init__(
        self,
        folder: Path,
        experiment: Experiment,
        manifest: Mapping[str, Any],
        say: Callable[[str], object],
    ) -> None:
        plan = manifest["search"]
        self._folder, self._experiment, self._plan, self._say = folder, experiment, plan, say
        self._sign = experiment.options.ranking.sign  # the journal's scores are to be maximised
        self._sweep = {name: _named_stably(axis) for name, axis in experiment.sweep.items()}
        saved = (Checkpoints(each).load([0]) for each in folder.glob("checkpoints/*"))
        self.prng_impl = migrate.prng_impl(
            manifest, lambda: next((x.arrays for x in saved if x), None)
        )
        self.is_unchanged = (folder / "trials.jsonl").exists() and not experiment.use_edits
        given = GivenPolicies(folder)
        trainers = Trainers(
            self.prng_impl,
            experiment.options.ranking,
            strict=not self.is_unchanged,
            get_policy=given.get,
        )
        self._rounds = Rounds(experiment, plan["batch"], trainers)
        self.fingerprints = self._rounds.check()
        if self.is_unchanged:
            for stored, now in zip(
                manifest.get("fingerprints", []), self.fingerprints, strict=False
            ):
                check_unchanged(folder, stored, now)
        given.keep()
        self._total, self._listed = plan["trials"], None
        if all(isinstance(axis, list) for axis in experiment.sweep.values()):
            # Among lists alone, Optuna's sampler would propose the same point again and again.
            self._total = min(self._total, sweeps.count_points(experiment.sweep, None))
            self._listed = sweeps.draw(self._sweep, self._total, experiment.seeds[0])

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._journal = folder / "trials.jsonl"
        text = self._journal.read_bytes() if self._journal.exists() else b""
        write_file(self._journal, text[: text.rfind(b"\n") + 1])  # a full disk cuts a line short
        # The folder is locked already, and Optuna's own lock would outlive a killed process.
        no_lock: Any = threading.Lock()
        self._storage = JournalStorage(JournalFileBackend(str(self._journal), no_lock))
        with writing(self._journal):
            self._study = optuna.create_study(
                study_name=_NAME, storage=self._storage, direction="maximize", load_if_exists=True
            )

    def search(self) -> None:
        """Each step follows from the journal alone, so a stop between any two changes nothing."""
        active: dict[Trial, RunningTrial] = {}
        with writing(self._journal), warnings.catch_warnings():
            # A round that was played but not settled is reported again.
            warnings.filterwarnings("ignore", "The reported value is ignored")
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            if not self._study.get_trials(deepcopy=False):
                self._study.set_user_attr(_LAST_ROUND, {})
            study_id = self._storage.get_study_id_from_name(_NAME)
            for unfinished in self._study.get_trials(states=[TrialState.RUNNING]):
                found = self._storage.get_trial_id_from_study_id_trial_number
                self._enter(Trial(self._study, found(study_id, unfinished.number)), active)
            while True:
                self._settle_last_round(active)
                while len(active) < self._plan["batch"] and self._asked() < self._total:
                    self._enter(self._ask(), active)
                if not active:
                    break
                self._play_round(active)
        shutil.rmtree(self._folder / "checkpoints", ignore_errors=True)

    def _play_round(self, active: dict[Trial, RunningTrial]) -> None:
        """It counts once its one line is in the journal, for all trials together."""
        scores, played = self._rounds.play([*active.values()]), {}
        for (trial, running), score in zip(active.items(), scores, strict=True):
            played[str(trial.number)] = [running.rounds_done, plain(score), running.refusal]
        self._study.set_user_attr(_LAST_ROUND, played)

    def _settle_last_round(self, active: dict[Trial, RunningTrial]) -> None:
        played = self._study.user_attrs.get(_LAST_ROUND, {})
        results = {t: _Result(*played[str(t.number)]) for t in active if str(t.number) in played}
        for trial, result in results.items():
            if result.score is not None:
                trial.report(result.score, result.rounds_done)
        for trial, result in results.items():
            if not self._goes_on(trial, result, active[trial].rounds):
                del active[trial]
                shutil.rmtree(self._folder_of(trial), ignore_errors=True)

    def ranking(self) -> list[dict[str, Any]]:
        """Trials that finished come first. Among equal scores, the faster learner wins."""

        def rank(trial: FrozenTrial) -> tuple[bool, bool, float, float]:
            curve = [*trial.intermediate_values.values()] or [-math.inf]
            is_finite = trial.user_attrs.get("outcome") in ("finished", "stopped")
            return trial.state == TrialState.COMPLETE, is_finite, curve[-1], statistics.fmean(curve)

        return [
            {
                "trial": trial.number,
                "outcome": trial.user_attrs["outcome"],
                "scores": [self._sign * score for score in trial.intermediate_values.values()],
                "settings": {name: choice.label for name, choice in self.point(trial).items()},
            }
            for trial in sorted(self._study.trials, key=rank, reverse=True)
            if trial.state.is_finished()
        ]

    def point(self, trial: Trial | FrozenTrial | int) -> sweeps.Point:
        """The settings of a trial, or of its number."""
        params = (self._study.trials[trial] if isinstance(trial, int) else trial).params
        return {
            name: axis.choice(params[name])
            if isinstance(axis, sweeps.Range)
            else next(choice for choice in axis if choice.label == params[name])
            for name, axis in self._sweep.items()
        }

    def _asked(self) -> int:
        return sum(trial.state != TrialState.WAITING for trial in self._study.get_trials(False))

    def _ask(self) -> Trial:
        """A trial's whole point is one line of the journal, written before the trial begins."""
        if not self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            self._study.enqueue_trial(self._propose(self._asked()))
        return self._study.ask()

    def _propose(self, number: int) -> dict[str, Any]:
        if self._listed:
            return {name: choice.label for name, choice in self._listed[number].items()}
        sampler = optuna.samplers.TPESampler(
            seed=(self._experiment.seeds[0] + number) % 2**32,
            multivariate=True,
            constant_liar=True,  # spreads the trials of one batch apart
        )
        scratch = optuna.create_study(sampler=sampler, direction="maximize")
        scratch.add_trials(self._study.get_trials(deepcopy=False))
        return self._suggest(scratch.ask())

    def _suggest(self, trial: Trial) -> dict[str, Any]:
        for name, axis in self._sweep.items():
            if isinstance(axis, list):
                trial.suggest_categorical(name, [choice.label for choice in axis])
            elif axis.whole:
                trial.suggest_int(name, int(axis.low), int(axis.high), log=axis.log)
            else:
                trial.suggest_float(name, axis.low, axis.high, log=axis.log)
        return trial.params

    def _enter(self, trial: Trial, active: dict[Trial, RunningTrial]) -> None:
        self._suggest(trial)
        try:
            running = self._rounds.new_trial(
                trial.number, self.point(trial), self._folder_of(trial)
            )
        except UsageError as error:
            self._end(trial, "invalid", str(error), state=TrialState.FAIL)
            return
        # A study of format 1 notes no rounds, and goes on from its newest checkpoints.
        played = self._study.user_attrs.get(_LAST_ROUND)
        running.go_on_from(None if played is None else played.get(str(trial.number), [0])[0])
        active[trial] = running

    def _goes_on(self, trial: Trial, result: _Result, rounds: int) -> bool:
        done, score, refusal = result
        if refusal:
            self._end(trial, "invalid", refusal, state=TrialState.FAIL)
            return False
        if score is None:
            # Pruned and not failed, it teaches the sampler to keep away.
            self._end(trial, "diverged", f"in round {done}", state=TrialState.PRUNED)
            return False
        shown = f"{self._sign * score:.5g}"
        if done == rounds:
            self._end(trial, "finished", f"at {shown}", values=score)
            return False
        if self._plan["prune"] and done in _HALVING_ROUNDS and score < self._median(done):
            self._end(trial, "stopped", f"at {shown} in round {done}", state=TrialState.PRUNED)
            return False
        return True

    def _median(self, rounds_done: int) -> float:
        """Optuna's own pruners don't compare a trial with the others that are still running."""
        curves = (trial.intermediate_values for trial in self._study.get_trials(deepcopy=False))
        return statistics.median(curve[rounds_done] for curve in curves if rounds_done in curve)

    def _end(self, trial: Trial, outcome: str, detail: str, **result: Any) -> None:
        point = ", ".join(f"{name}={each.label}" for name, each in self.point(trial).items())
        trial.set_user_attr("outcome", outcome)
        self._study.tell(trial, **result)
        self._say(
            f"Trial {trial.number} ({point}) {outcome}{':' * (outcome == 'invalid')} {detail}"
        )

    def _folder_of(self, trial: Trial) -> Path:
        return self._folder / "checkpoints" / str(trial.number)


def _named_stably(axis: sweeps.Axis) -> sweeps.Axis:
    """Optuna refuses a change in a list, so code goes by its name, and not by its present place."""
    if isinstance(axis, sweeps.Range):
        return axis
    names = [code_name(choice.label) for choice in axis]
    return [
        choice._replace(label=name if names.count(name) == 1 else f"{name} #{i}")
        for i, (choice, name) in enumerate(zip(axis, names, strict=True))
    ]
