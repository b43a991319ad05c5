"""The host's loop. It trains one batch in chunks, and logs, evaluates and saves between them.

A batch is the members that train at once, and a chunk is the iterations that they train in one call
of the compiled program. To keep a policy is to save its weights, as the option `keep_every` asks.
"""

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
from purejaxppo.runner.batch import MemberBatch, count_iterations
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
    """The name and dtype of each metric that the loop logs for these programs."""
    types = programs.trainer.envs.renamed(programs.metric_types)
    if programs.options.eval_every:
        for evaluation in programs.evaluations.values():
            types |= evaluation.envs.renamed(dict.fromkeys(evaluation.names, np.float32))
    if scheduler:
        types |= scheduler.column_types
    return types | {"seconds": np.float32}


class Loop:
    """Trains one batch to its end, or until a signal, an error or the callback stops it.

    The clock decides how long chunks are and when checkpoints are saved. Only the iteration
    decides what is computed, so the clock never changes a result.

    Args:
        batch: The members' state.
        members: Their numbers in the run.
        iteration: How many iterations they have trained already.
        recorder: What writes to the run's folder.
        scheduler: What changes the members between chunks, if anything does.
    """

    def __init__(
        self,
        batch: MemberBatch,
        members: Sequence[int],
        iteration: int,
        recorder: Recorder,
        scheduler: Scheduler | None,
    ) -> None:
        self._batch = batch
        self._members = members
        self._recorder = recorder
        self._scheduler = scheduler
        self._config = batch.programs.trainer.config
        self._options = batch.programs.options
        self._bad_calls = BadCallKeeper(recorder.directory, batch.programs, members)
        self._iteration = iteration
        self._logged_iteration = iteration
        self._saved_iteration = iteration
        self._logged_at = batch.start_time
        self._saved_at = batch.start_time

    def train(self, progress: Progress, callback: Callback | None) -> None:
        """Train, and then evaluate. After a signal or an error, save if possible, and raise."""
        for evaluation in self._batch.programs.evaluations.values():
            evaluation.envs.show_progress = progress.is_shown
        with interrupts.deferred() as signals:
            try:
                self._train_until_stopped(progress, callback, signals)
            except BaseException:
                self._save_after_error(progress, signals)
                # After a signal, the error is dropped, and `deferred` raises the signal instead.
                # The likely cause of the error is that the signal also ended a simulator's process.
                if not signals:
                    raise
            else:
                if signals:
                    self._say_how_to_resume(progress)
        self._evaluate_and_finish()

    def _train_until_stopped(
        self, progress: Progress, callback: Callback | None, signals: list[int]
    ) -> None:
        """Train until the last iteration, a signal or the callback ends it, and then save."""
        should_stop = False
        callback_error = None
        while self._iteration < self._config.iterations and not should_stop:
            rows = self._run_chunk(progress)

            is_save_due = time.perf_counter() - self._saved_at >= self._options.checkpoint_seconds
            if processes.all_reduce_max(is_save_due) or self._is_at_end:
                self._save()

            try:
                if callback and rows:
                    answer = callback(rows.drop(["seconds"]).to_pandas())
                    should_stop = _asks_to_stop(answer)
            except Exception as error:
                # It is raised only after all processes have stopped and saved.
                should_stop = True
                callback_error = error

            # If any process has a reason to stop, all stop after this same chunk.
            any_stops, any_signal = processes.all_reduce_max_each(
                [should_stop, max(signals, default=0)]
            )
            if any_signal and not signals:
                signals.append(any_signal)
            should_stop = bool(any_stops or any_signal)

        self._save()
        with processes.synchronized():
            if callback_error:
                raise callback_error

    def _evaluate_and_finish(self) -> None:
        """Evaluate the final policies, and write their scores to the run's summary."""
        # Training's simulators are closed first, so that only evaluation's are open.
        self._batch.programs.trainer.envs.release_all()
        outcomes = self._outcomes(self._batch.evaluate())
        # An `eval_return` in the summary marks a member as finished, even if it is NaN.
        outcomes.setdefault("eval_return", np.full(self._batch.size, np.nan))
        with processes.synchronized():
            self._recorder.summarise(self._members, outcomes, new_steps=0, seconds=0.0)

    def _run_chunk(self, progress: Progress) -> pa.Table | None:
        """Train one chunk, keep and evaluate its policies if that is due, and log its metrics.

        Returns:
            The rows that were logged, or None in a process that doesn't write.
        """
        batch = self._batch
        start = self._iteration
        metrics = self._train_chunk_or_roll_back()
        self._iteration += count_iterations(metrics)
        steps = np.arange(start + 1, self._iteration + 1, dtype=np.int64) * self._config.batch_steps

        self._bad_calls.keep_new(batch, metrics, start)
        if self._scheduler:
            metrics |= self._scheduler.after_chunk(batch, metrics)
        # Policies are kept before the rows are logged, and no checkpoint is saved without its
        # rows. So a run never resumes from beyond a policy that it failed to keep.
        if self._is_due(self._options.keep_every):
            policies = batch.policy_arrays()
            with processes.synchronized():
                self._recorder.keep(self._members, int(steps[-1]), policies)
        try:
            if self._is_due(self._options.eval_every):
                metrics |= self._evaluate_during_training(steps)
        except BaseException:
            # The chunk itself succeeded. With its rows logged, it can still be saved.
            if not processes.are_several():
                self._log(steps, metrics, progress)
            raise
        return self._log(steps, metrics, progress)

    def _train_chunk_or_roll_back(self) -> Arrays:
        """Return the chunk's metrics. If it fails, put back the batch's state from before it."""
        batch = self._batch
        state_before = batch.state
        stats_before = copy.deepcopy(batch.host_stats)
        try:
            if self._scheduler:
                self._scheduler.before_chunk(batch, self._iteration)
                # If the scheduler has replaced the state, the old one is needed only in case a
                # simulator on the host fails. Otherwise its memory is freed now.
                if batch.state is not state_before and not batch.programs.trainer.envs.on_host:
                    state_before = None
            return batch.train_chunk(self._iterations_until_next_pause())
        except BaseException:
            batch.state = state_before
            batch.host_stats = stats_before
            raise

    def _iterations_until_next_pause(self) -> int:
        """The iterations until training ends, or until periodic work such as evaluation."""
        periods = [self._options.eval_every, self._options.keep_every]
        if self._scheduler:
            periods.append(self._scheduler.every)
        iterations = self._config.iterations - self._iteration
        for period in periods:
            if period:
                iterations = min(iterations, period - self._iteration % period)
        return iterations

    def _evaluate_during_training(self, steps: np.ndarray) -> Arrays:
        """Evaluate the members, remember their best policies, and return the scores as metrics.

        Each metric has shape [members, iterations], and is NaN except in the chunk's last
        iteration.
        """
        scores = self._batch.evaluate()
        self._batch.keep_best(scores, steps[-1])
        columns = {}
        for name, values in scores.items():
            if not is_share(name):
                columns[name] = np.full((self._batch.size, len(steps)), np.nan, np.float32)
                columns[name][:, -1] = values
        return columns

    @property
    def _is_at_end(self) -> bool:
        return self._iteration == self._config.iterations

    def _is_due(self, every: int | None) -> bool:
        """Whether work that is done `every` so many iterations, and at the end, is due now."""
        if every is None:
            return False
        return self._is_at_end or self._iteration % every == 0

    def _log(self, steps: np.ndarray, metrics: Arrays, progress: Progress) -> pa.Table | None:
        """Add the column `seconds`, update the progress bar, and hand the rows to the recorder."""
        batch = self._batch
        iterations = len(steps)
        now = time.perf_counter()
        # Only the whole chunk was timed, so its time is spread evenly over its iterations.
        elapsed = np.arange(1, iterations + 1) / iterations * (now - self._logged_at)
        seconds = batch.host_stats["seconds"][:, None] + elapsed
        batch.host_stats["seconds"] = seconds[:, -1]
        self._logged_at = now
        progress.update(batch.size * iterations * self._config.batch_steps, elapsed[-1], metrics)
        metrics["seconds"] = seconds.astype(np.float32)
        self._logged_iteration = self._iteration
        with processes.synchronized():
            return self._recorder.add(self._members, steps, metrics)

    def _save(self) -> None:
        """Write a checkpoint and then the summary, unless this iteration has been saved."""
        if self._iteration == self._saved_iteration:
            return
        checkpoint = Checkpoint(self._iteration, self._batch.arrays())
        outcomes = self._outcomes({})
        new_iterations = self._iteration - self._saved_iteration
        new_steps = self._batch.size * new_iterations * self._config.batch_steps
        with processes.synchronized():
            self._recorder.save(self._members, checkpoint)
            now = time.perf_counter()
            self._recorder.summarise(self._members, outcomes, new_steps, now - self._saved_at)
        self._saved_iteration = self._iteration
        self._saved_at = now

    def _save_after_error(self, progress: Progress, signals: list[int]) -> None:
        """Save a checkpoint after an error, if that is still possible and wanted."""
        if not self._has_state_to_save():
            return
        if processes.are_several():
            return  # They can only save together, and the others may not know of the error.
        if signal.SIGINT in signals[1:]:
            return  # A second Ctrl-C means that the user doesn't want to wait.
        with suppress(UsageError):  # The disk may be what failed.
            self._save()
            self._say_how_to_resume(progress)

    def _has_state_to_save(self) -> bool:
        """Whether the state is intact, has trained, and has all its rows of metrics logged."""
        if self._batch.state is None:
            return False
        # The state is donated to the compiled program, so one that fails may have deleted it.
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(self._batch.state)):
            return False
        return self._iteration > 0 and self._iteration == self._logged_iteration

    def _say_how_to_resume(self, progress: Progress) -> None:
        if processes.is_writer():
            progress.close()
            command = how_to_resume(self._recorder.directory.path)
            with suppress(OSError):  # The terminal may have been closed.
                print(f"Saved. Go on with: {command}", file=sys.stderr, flush=True)

    def _outcomes(self, scores: Arrays) -> Arrays:
        """The summary's columns [members]. `scores` are the final evaluation's, or empty."""
        stats = self._batch.host_stats
        outcomes = {"steps": np.full(self._batch.size, self._iteration * self._config.batch_steps)}
        outcomes |= scores
        outcomes["diverged"] = stats["diverged"] | np.isnan(scores.get("eval_return", 0.0))
        for name in sorted(stats):
            if name.startswith("best_"):
                outcomes[name] = stats[name]
        if self._scheduler:
            outcomes |= self._scheduler.summary(self._batch)
        return outcomes


def _asks_to_stop(answer: object) -> bool:
    """Whether a callback's answer is True itself. One that logs may return other truthy values."""
    return isinstance(answer, bool | np.bool_) and bool(answer)
