"""Members that train together: their state on the devices, and what the host tracks of them."""

import time
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np

from purejaxppo.config import PyTree
from purejaxppo.core.state import TrainState
from purejaxppo.environments import spaces
from purejaxppo.environments.host.callback import interruptibly, own_errors
from purejaxppo.runner import processes, transfer
from purejaxppo.runner.placement import MOST_ITERATIONS_A_CALL
from purejaxppo.runner.programs import Programs
from purejaxppo.runs.checkpoints import Arrays, StateArrays

# Long enough to hide the host's work, and short enough for the bar and for Ctrl-C.
_CHUNK_SECONDS = 0.5
_PATIENCE = 3  # a member has diverged while its last so many iterations are mostly lost


class MemberBatch:
    """Begins at the start of training, or with `saved`, where `arrays` left off.

    `host_stats` and `best` hold host arrays [members, ...], and are saved with the state.
    """

    @own_errors()
    def __init__(
        self, programs: Programs, inputs: PyTree, rows: Sequence[int], saved: Arrays | None = None
    ) -> None:
        self.programs, self.size, self._chunk = programs, len(rows), 1
        self._compiled, self.began = programs.compiled, time.perf_counter()
        self.host_stats = {
            "diverged": np.zeros(self.size, bool),
            "is_failing": np.zeros(self.size, bool),  # its last iteration was mostly lost
            "patience": np.ones(self.size, np.int32),  # a bad first iteration is all there is
            "seconds": np.zeros(self.size),
        }
        self.best: Arrays = {}
        self.state: PyTree = None
        # Of the last chunk: each member's state before it first lost a step to a NaN, if it did.
        self.before_nonfinite: PyTree = None
        if saved and "state.key" in saved and not programs.trainer.envs.on_host:
            self.state = transfer.place(transfer.under("state", saved), programs.abstract_state)
        else:
            own = {name: x[list(rows)] for name, x in spaces.named_parts(inputs).items()}
            self.state = self._compiled["init"](*transfer.place(own, programs.inputs))
            if saved:
                self._overwrite_state(range(self.size), saved)
        if saved:
            self.host_stats |= transfer.under("host", saved)
            self.best = transfer.under("best", saved)

    def restore(self, rows: Sequence[int], saved: StateArrays) -> None:
        """These members go on from `saved`, which has a row for each."""
        self._overwrite_state(rows, saved)
        for name, values in transfer.under("host", saved).items():
            if name in self.host_stats:
                self.host_stats[name][list(rows)] = values

    def _overwrite_state(self, rows: Sequence[int], saved: StateArrays) -> None:
        structure, parts = jax.tree.structure(self.state), spaces.named_parts(self.state)
        self.state = None  # so that each old array is freed as it is replaced
        for name, values in transfer.under("state", saved).items():
            is_by_env = name.partition(".")[0] in TrainState.BY_ENV
            if is_by_env and self.programs.trainer.envs.on_host:
                continue  # its simulators weren't saved, so episodes begin anew
            if name in parts and parts[name].size:
                parts[name] = transfer.overwritten(parts[name], values, rows, self.size)
        self.state = jax.tree.unflatten(structure, parts.values())

    def close(self) -> None:
        """Free the devices, and any simulators, for the next batch."""
        self.state = self.before_nonfinite = None
        self.programs.trainer.envs.release_all()
        for evaluation in self.programs.evaluations.values():
            evaluation.envs.release_all()

    def arrays(self) -> StateArrays:
        """For a checkpoint. Save them at once: the large ones are still on the devices."""
        return (
            transfer.with_prefix("state", transfer.fetch_state(self.state, self.size))
            | transfer.with_prefix("host", self.host_stats)
            | transfer.with_prefix("best", self.best)
        )

    def policy_arrays(self) -> Arrays:
        """Those that playing reads."""
        playing = transfer.for_playing(self.state)
        return transfer.with_prefix("state", transfer.fetch(playing, self.size))

    @own_errors()
    def train_chunk(self, most: int) -> Arrays:
        """Train for a moment, up to `most` iterations. Each metric is [members, iterations]."""
        count, started = min(self._chunk, most), time.perf_counter()
        self.before_nonfinite = None  # frees it
        state, metrics, self.before_nonfinite = self._compiled["advance"](
            self.state, np.int32(count)
        )
        found = {name: x[:, :count] for name, x in transfer.fetch(metrics, self.size).items()}
        self.state, trainer = state, self.programs.trainer
        lost = np.max([found[f"{prefix}lost_share"] for prefix in trainer.metric_prefixes], axis=0)
        for is_mostly_lost in (lost > 0.5).T:
            patience = np.where(is_mostly_lost, self.host_stats["patience"] - 1, _PATIENCE)
            self.host_stats |= {
                "patience": patience.clip(0).astype(np.int32),
                "is_failing": is_mostly_lost,
                "diverged": patience <= 0,
            }
        found = trainer.envs.renamed(found)
        fitting = round(count * _CHUNK_SECONDS / (time.perf_counter() - started))
        [self._chunk] = processes.highest([min(max(fitting, 1), MOST_ITERATIONS_A_CALL)])
        return found

    def train(self, iterations: int) -> None:
        """Without a log, for a trial or a timing."""
        while iterations:
            iterations -= next(iter(self.train_chunk(iterations).values())).shape[1]

    def evaluate(self) -> Arrays:
        return evaluate(self.programs, self.state, self.size)

    def scores(self) -> np.ndarray:
        """What `rank_by` goes by [members], from that evaluation alone. Higher is better."""
        ranking = self.programs.options.ranking
        found = _evaluate_set(self.programs, ranking.eval_set, self.state, self.size, seed=0)
        return ranking.sign * found[ranking.eval_metric]

    def keep_best(self, scores: Arrays, steps: int) -> None:
        """Remember the policies whose `scores` [members] from `evaluate` are their best yet."""
        ranking = self.programs.options.ranking
        best = self.host_stats.get(f"best_{ranking.eval_metric}", np.full(self.size, np.nan))
        better = (ranking.sign * (scores[ranking.eval_metric] - best) > 0) | np.isnan(best)
        if not better.any():
            return
        now = transfer.fetch(transfer.learner_parts(self.state.learners), self.size)
        self.best = self.best or now
        for name, array in now.items():
            self.best[name][better] = array[better]
        found = {name: scores[name].astype(float) for name in ("eval_return", ranking.eval_metric)}
        for name, values in (found | {"steps": np.full(self.size, steps)}).items():
            before = self.host_stats.get(f"best_{name}", values)
            self.host_stats[f"best_{name}"] = np.where(better, values, before)


def evaluate(programs: Programs, state: PyTree, members: int, seed: int = 0) -> Arrays:
    """The columns of all evaluations [members], with NaN for any score that isn't finite."""
    columns: Arrays = {}
    for eval_set in programs.evaluations:
        columns |= _evaluate_set(programs, eval_set, state, members, seed)
    return columns


@own_errors()
def _evaluate_set(
    programs: Programs, eval_set: str, state: PyTree, members: int, seed: int
) -> Arrays:
    evaluation = programs.evaluations[eval_set]
    program = programs.compiled[f"evaluate{eval_set}"]
    play = partial(program, transfer.for_playing(state), np.uint32(seed))
    found = transfer.fetch(
        interruptibly(play) if programs.trainer.envs.on_host else play(), members
    )
    scores = {
        name: np.where(np.isfinite(found[name]), found[name], np.float32("nan"))
        for name in evaluation.names
    }
    shares = {name: found[name] for name in evaluation.shares if found[name].any()}
    return evaluation.envs.renamed(scores) | shares
