"""Everything that training writes to a run's folder and to tracking services.

A launch is one start or one resumption of a run. The summary is the file `summary.json`, with each
member's progress and scores. A member's labels are its number, its seed and its swept values.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from purejaxppo.config import Options, settings
from purejaxppo.experiment.members import Member
from purejaxppo.runner import machine, processes
from purejaxppo.runner.tracking import Tracking
from purejaxppo.runs import trackers
from purejaxppo.runs.checkpoints import Arrays, Checkpoint
from purejaxppo.runs.directory import RunDirectory

if TYPE_CHECKING:
    from purejaxppo.runs.tensorboard import TensorBoardLogs

# Rows of metrics are written this often, so a reader of a live run lags by about this much.
_FLUSH_SECONDS = 2.0


class Recorder:
    """Writes metrics, kept policies, checkpoints and the summary, in the first process only.

    A kept policy is one that `keep_every` saves during training.

    Metrics and policies reach the disk before the checkpoint of their iteration, and the
    checkpoint does before the summary. So wherever a process is killed, the folder becomes
    consistent again once all that lies beyond the last checkpoint is dropped.

    Args:
        directory: The run's folder.
        options: The run's options, which say where else the metrics go.
        types: The dtype of every metric of every group.
    """

    def __init__(
        self, directory: RunDirectory, options: Options, types: Mapping[str, DTypeLike]
    ) -> None:
        self.directory = directory
        self._options = options
        self._is_writer = processes.is_writer()
        self._labels = pa.table(directory.labels)
        self._fields: dict[str, pa.Field] = {}  # For each metric, its column's name and type.
        for name, dtype in types.items():
            # A swept setting, such as `lr`, may already have a column with the metric's name.
            column = f"current_{name}" if name in directory.labels else name
            self._fields[name] = pa.field(column, pa.from_numpy_dtype(dtype))
        self._tensorboard: TensorBoardLogs | None = None
        self._trackers: list[Tracking] = []
        self._flushed_at = time.perf_counter()

    def begin(
        self,
        steps: np.ndarray,
        unfinished: Sequence[int],
        compile_seconds: float,
        devices: Sequence[Any],
    ) -> None:
        """Record this launch, and drop all that an earlier one wrote beyond its checkpoints.

        Args:
            steps: The steps at each member's checkpoint, or 0 without one, with shape [members].
            unfinished: The members that this launch will train.
            compile_seconds: How long this launch took to compile.
            devices: The devices that it has.
        """
        if not self._is_writer:
            return
        directory = self.directory
        if unfinished:
            directory.manifest["launches"].append(machine.describe_launch(devices))
            directory.save_manifest()

        summary = directory.summary
        for member in unfinished:
            summary["members"][member] = {"steps": int(steps[member]), "diverged": False}
        summary["finished"] = not unfinished
        summary["compile_seconds"] += compile_seconds
        directory.save_summary()

        directory.metric_files.rewind(steps)
        directory.policies.rewind(steps)
        directory.checkpoints.set_damaged_aside()
        if self._options.tensorboard:
            from purejaxppo.runs.tensorboard import TensorBoardLogs

            earlier_rows = directory.metric_files.read()
            folder = directory.path / "tensorboard"
            self._tensorboard = TensorBoardLogs(folder, directory.labels, earlier_rows)

    @contextmanager
    def tracking(self, members: Sequence[Member]) -> Iterator[None]:
        """Within the block, these members' rows also go to W&B or MLflow, if the options say so."""
        with ExitStack() as stack:
            self._trackers = []
            if self._is_writer:
                for service in trackers.enabled_services(self._options):
                    tracker = Tracking(service, self.directory, members)
                    self._trackers.append(stack.enter_context(closing(tracker)))
            yield

    def add(self, members: Sequence[int], steps: np.ndarray, metrics: Arrays) -> pa.Table | None:
        """Log the metrics of some iterations of these members.

        Args:
            members: The members' numbers.
            steps: The steps trained by the end of each iteration, with shape [iterations].
            metrics: The values, each of shape [members, iterations].

        Returns:
            A row for each member and iteration, or None in a process that doesn't write.
        """
        if not self._is_writer:
            return None
        rows = self._as_rows(members, steps, metrics)
        self.directory.metric_files.add(rows)
        if self._tensorboard:
            self._tensorboard.add(rows)
        for tracker in self._trackers:
            tracker.add(rows)
        if time.perf_counter() - self._flushed_at > _FLUSH_SECONDS:
            self._flush()
        return rows

    def keep(self, members: Sequence[int], step: int, policies: Arrays) -> None:
        """Write the members' weights `policies` [members, ...] at this `step`, for `keep_every`."""
        if self._is_writer:
            self.directory.policies.save(members, step, policies)

    def save(self, members: Sequence[int], checkpoint: Checkpoint) -> None:
        """Write the rows that are still in memory, and then the checkpoint."""
        if self._is_writer:
            self._flush()
            self.directory.checkpoints.save(members, checkpoint)

    def summarise(
        self, members: Sequence[int], outcomes: Arrays, new_steps: int, seconds: float
    ) -> None:
        """Replace these members' rows in the summary, and write it.

        Args:
            members: The members' numbers.
            outcomes: The summary's columns, each of shape [members].
            new_steps: The steps that they have trained, in all, since the last call.
            seconds: How long that took.
        """
        if not self._is_writer:
            return
        summary = self.directory.summary
        for row, member in enumerate(members):
            outcome = {name: values[row].item() for name, values in outcomes.items()}
            summary["members"][member] = settings.plain(outcome)
        summary["timed_steps"] += new_steps
        summary["train_seconds"] += seconds
        summary["finished"] = all("eval_return" in outcome for outcome in summary["members"])
        self.directory.save_summary()

    def _as_rows(self, members: Sequence[int], steps: np.ndarray, metrics: Arrays) -> pa.Table:
        """A table of the labels, the step and the metrics of each member and iteration."""
        rows = self._labels.take(np.repeat(members, len(steps)))
        # `step` is the third column, after `member` and `seed`.
        rows = rows.add_column(2, "step", pa.array(np.tile(steps, len(members))))
        # A simulator on the host may begin to report a new number in `info` at any time.
        for name in sorted(metrics.keys() - self._fields.keys()):
            self._fields[name] = pa.field(name, pa.float32())
        for name, field in self._fields.items():
            if name in metrics:
                values = pa.array(metrics[name].ravel(), field.type)
            else:
                values = pa.nulls(len(rows), field.type)
            rows = rows.append_column(field, values)
        return rows

    def _flush(self) -> None:
        self.directory.metric_files.flush()
        self._flushed_at = time.perf_counter()
