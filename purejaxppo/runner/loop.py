"""The host's loop: one batch, trained in chunks, with all that happens between them."""

import copy
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import jax
import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from purejaxppo.config import UsageError
from purejaxppo.config.eval_sets import is_share
from purejaxppo.runner import interrupts, processes
from purejaxppo.runner.bad_calls import BadCallKeeper
from purejaxppo.runner.batch import MemberBatch
from purejaxppo.runner.programs import Programs
from purejaxppo.runner.progress import Progress
from purejaxppo.runner.recorder import Recorder
from purejaxppo.runner.scheduler import Scheduler
from purejaxppo.runs.checkpoints import Arrays, Checkpoint
from purejaxppo.runs.files import how_to_resume

if TYPE_CHECKING:
    import pandas as pd

Callback = Callable[["pd.DataFrame"], object]


def column_types(programs: Programs, scheduler: Scheduler | None) -> dict[str, DTypeLike]:
    """What the loop logs for these programs."""
    types = programs.trainer.envs.renamed(programs.metric_types)
    for evaluation in programs.evaluations.values() if programs.options.eval_every else ():
        types |= evaluation.envs.renamed(dict.fromkeys(evaluation.names, np.float32))
    if scheduler:
        types |= scheduler.column_types
    return types | {"seconds": np.float32}


class Loop:
    """Only `iteration` decides what is computed, so the clock never changes a result."""

    def __init__(
        self,
        batch: MemberBatch,
        members: Sequence[int],
        iteration: int,
        recorder: Recorder,
        scheduler: Scheduler | None,
    ) -> None:
        self._batch, self._members, self._recorder = batch, members, recorder
        self._config, self._options = batch.programs.trainer.config, batch.programs.options
        self._scheduler = scheduler
        self._bad_calls = BadCallKeeper(recorder.directory, batch.programs, members)
        self._iteration = self._logged_iteration = self._saved_iteration = iteration
        self._saved_at = self._logged_at = batch.began

    def train(self, progress: Progress, callback: Callback | None) -> None:
        programs = self._batch.programs
        for evaluation in programs.evaluations.values():
            evaluation.envs.show_progress = progress.is_shown
        with interrupts.held_back() as signals:
            try:
                self._train_until_stopped(progress, callback, signals)
            except BaseException:
                # Processes can save only together, and a second Ctrl-C doesn't wait.
                if (
                    self._can_save
                    and not processes.are_several()
                    and signal.SIGINT not in signals[1:]
                ):
                    with suppress(UsageError):  # the disk may be what failed
                        self._save()
                        self._say_how_to_resume(progress)
                if not signals:  # or else one has reached the simulators' processes too
                    raise
            else:
                if signals:
                    self._say_how_to_resume(progress)
        programs.trainer.envs.release_all()  # so that only evaluation's simulators are open
        # Having an `eval_return`, even an empty one, is what marks a member as finished.
        outcomes = self._outcomes(self._batch.evaluate())
        outcomes.setdefault("eval_return", np.full(self._batch.size, np.nan))
        with processes.together():
            self._recorder.summarise(self._members, outcomes, 0, 0.0)

    def _train_until_stopped(
        self, progress: Progress, callback: Callback | None, signals: list[int]
    ) -> None:
        stopped, failure = False, None
        while self._iteration < self._config.iterations and not stopped:
            rows = self._train_chunk(progress)
            is_due = time.perf_counter() - self._saved_at >= self._options.checkpoint_seconds
            if processes.highest([is_due])[0] or self._iteration == self._config.iterations:
                self._save()
            try:
                if callback and rows:
                    stopped = _asks_to_stop(callback(rows.drop(["seconds"]).to_pandas()))
            except Exception as error:
                stopped, failure = True, error
            agreed = processes.highest([stopped, max(signals, default=0)])
            signals += [agreed[1]] if agreed[1] and not signals else []
            stopped = any(agreed)
        self._save()
        with processes.together():
            if failure:
                raise failure

    @property
    def _can_save(self) -> bool:
        """A program that failed on the device may have used up the state that it was given."""
        if self._batch.state is None:
            return False
        is_whole = not any(x.is_deleted() for x in jax.tree.leaves(self._batch.state))
        return is_whole and self._iteration == self._logged_iteration > 0

    def _say_how_to_resume(self, progress: Progress) -> None:
        if processes.is_writer():
            progress.close()
            command = how_to_resume(self._recorder.directory.path)
            with suppress(OSError):  # the terminal may have hung up
                print(f"Saved. Go on with: {command}", file=sys.stderr, flush=True)

    def _train_chunk(self, progress: Progress) -> pa.Table | None:
        batch, options, start = self._batch, self._options, self._iteration
        periods = [n for n in (options.eval_every, options.keep_every) if n]
        state, host_stats = batch.state, copy.deepcopy(batch.host_stats)
        try:
            if self._scheduler:
                self._scheduler.before_chunk(batch, start)
                periods.append(self._scheduler.every)
                # Only after a simulator's failure is there any use for the state before a round.
                if batch.state is not state and not batch.programs.trainer.envs.on_host:
                    state = None  # frees it
            left = min([self._config.iterations - start, *(n - start % n for n in periods)])
            metrics = batch.train_chunk(left)
        except BaseException:
            batch.state, batch.host_stats = state, host_stats
            raise
        count = next(iter(metrics.values())).shape[1]
        self._iteration += count
        steps = np.arange(start + 1, start + count + 1, dtype=np.int64) * self._config.batch_steps

        self._bad_calls.keep_new(batch, metrics, start)
        if self._scheduler:
            metrics |= self._scheduler.after_chunk(batch, metrics)
        # Before the rows, without which no checkpoint is saved: so none passes a missing policy.
        if self._is_due(options.keep_every):
            policies = batch.policy_arrays()
            with processes.together():
                self._recorder.keep(self._members, int(steps[-1]), policies)
        try:
            if self._is_due(options.eval_every):
                returns = batch.evaluate()
                batch.keep_best(returns, steps[-1])
                for name in (name for name in returns if not is_share(name)):
                    metrics[name] = np.full((batch.size, count), np.nan, np.float32)
                    metrics[name][:, -1] = returns[name]
        except BaseException:
            if not processes.are_several():
                self._log(steps, metrics, progress)
            raise
        return self._log(steps, metrics, progress)

    def _is_due(self, every: int | None) -> bool:
        is_last = self._iteration == self._config.iterations
        return every is not None and (is_last or self._iteration % every == 0)

    def _log(self, steps: np.ndarray, metrics: Arrays, progress: Progress) -> pa.Table | None:
        batch, count = self._batch, len(steps)
        now = time.perf_counter()
        elapsed = np.arange(1, count + 1) / count * (now - self._logged_at)
        seconds = batch.host_stats["seconds"][:, None] + elapsed
        batch.host_stats["seconds"], self._logged_at = seconds[:, -1], now
        progress.update(batch.size * count * self._config.batch_steps, elapsed[-1], metrics)
        metrics["seconds"] = seconds.astype(np.float32)
        self._logged_iteration = self._iteration
        with processes.together():
            return self._recorder.add(self._members, steps, metrics)

    def _save(self) -> None:
        if self._iteration == self._saved_iteration:
            return
        checkpoint, outcomes = Checkpoint(self._iteration, self._batch.arrays()), self._outcomes({})
        iterations = self._iteration - self._saved_iteration
        steps = self._batch.size * iterations * self._config.batch_steps
        with processes.together():
            self._recorder.save(self._members, checkpoint)
            now = time.perf_counter()
            self._recorder.summarise(self._members, outcomes, steps, now - self._saved_at)
        self._saved_iteration, self._saved_at = self._iteration, now

    def _outcomes(self, returns: Arrays) -> Arrays:
        stats = self._batch.host_stats
        return {
            "steps": np.full(self._batch.size, self._iteration * self._config.batch_steps),
            **returns,
            "diverged": stats["diverged"] | np.isnan(returns.get("eval_return", 0.0)),
            **{name: stats[name] for name in sorted(stats) if name.startswith("best_")},
            **(self._scheduler.summary(self._batch) if self._scheduler else {}),
        }


def _asks_to_stop(answer: object) -> bool:
    """Only true itself: a logger's callback may well return something else."""
    return isinstance(answer, bool | np.bool_) and bool(answer)
