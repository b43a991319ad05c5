"""Everything that training writes. On any host but the first, it writes nothing."""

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

# How far a reader of a live run may lag.
_FLUSH_SECONDS = 2.0


class Recorder:
    """Rows and policies reach the disk before their checkpoint, and that before its summary.

    So wherever a process is killed, dropping those beyond the checkpoint restores order.
    """

    def __init__(
        self, directory: RunDirectory, options: Options, types: Mapping[str, DTypeLike]
    ) -> None:
        """`types` has the dtype of every metric of every group."""
        self.directory, self._options, self._writes = directory, options, processes.is_writer()
        self._labels = pa.table(directory.labels)
        self._columns = {
            name: (f"current_{name}" if name in directory.labels else name, pa.from_numpy_dtype(x))
            for name, x in types.items()
        }
        self._tensorboard: TensorBoardLogs | None = None
        self._trackers: list[Tracking] = []
        self._flushed = time.perf_counter()

    def begin(
        self,
        steps: np.ndarray,
        unfinished: Sequence[int],
        compile_seconds: float,
        devices: Sequence[Any],
    ) -> None:
        """Go back to the checkpoints, which are at `steps` [members]."""
        if not self._writes:
            return
        directory, summary = self.directory, self.directory.summary
        if unfinished:
            directory.manifest["launches"].append(machine.describe_launch(devices))
            directory.save_manifest()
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
        """While these members train, their rows also go to the services that the options name."""
        with ExitStack() as opened:
            services = trackers.chosen(self._options) if self._writes else []
            self._trackers = [
                opened.enter_context(closing(Tracking(name, self.directory, members)))
                for name in services
            ]
            yield

    def add(self, members: Sequence[int], steps: np.ndarray, metrics: Arrays) -> pa.Table | None:
        """Log `metrics` [members, iterations] at `steps` [iterations], and give their rows."""
        if not self._writes:
            return None
        rows = self._labels.take(np.repeat(members, len(steps)))
        rows = rows.add_column(2, "step", pa.array(np.tile(steps, len(members))))
        late = sorted(metrics.keys() - self._columns.keys())  # a simulator's own numbers
        self._columns |= {name: (name, pa.float32()) for name in late}
        for name, (column, kind) in self._columns.items():
            values = metrics[name].ravel() if name in metrics else pa.nulls(len(rows), kind)
            rows = rows.append_column(column, pa.array(values, kind))
        self.directory.metric_files.add(rows)
        if self._tensorboard:
            self._tensorboard.add(rows)
        for tracker in self._trackers:
            tracker.add(rows)
        if time.perf_counter() - self._flushed > _FLUSH_SECONDS:
            self._flush()
        return rows

    def keep(self, members: Sequence[int], step: int, policies: Arrays) -> None:
        if self._writes:
            self.directory.policies.save(members, step, policies)

    def save(self, members: Sequence[int], checkpoint: Checkpoint) -> None:
        if self._writes:
            self._flush()
            self.directory.checkpoints.save(members, checkpoint)

    def summarise(
        self, members: Sequence[int], outcomes: Arrays, new_steps: int, seconds: float
    ) -> None:
        if not self._writes:
            return
        summary = self.directory.summary
        for row, member in enumerate(members):
            own = {name: values[row].item() for name, values in outcomes.items()}
            summary["members"][member] = settings.plain(own)
        summary["timed_steps"] += new_steps
        summary["train_seconds"] += seconds
        summary["finished"] = all("eval_return" in each for each in summary["members"])
        self.directory.save_summary()

    def _flush(self) -> None:
        self.directory.metric_files.flush()
        self._flushed = time.perf_counter()
