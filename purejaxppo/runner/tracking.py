"""Sending the metrics of a batch of members to one service, such as W&B."""

import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from statistics import fmean

import pyarrow as pa
import pyarrow.compute as pc

from purejaxppo.config import settings
from purejaxppo.experiment.members import Member
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.trackers import TRACKERS, Row, Tracker, WandbSweepRun, takes_one_run


class Tracking:
    """Opens a run at the service for each member, and sends it the rows that it doesn't have yet.

    `run.json` stores each such run's id and the last step that was sent, so that resuming
    continues it. In a W&B sweep, all members share the first one's run, which gets their means.

    The run's folder holds everything anyway, so a service that fails causes only a warning.

    Args:
        service: "wandb" or "mlflow".
        directory: The run's folder.
        members: The members that are about to train.
    """

    def __init__(self, service: str, directory: RunDirectory, members: Sequence[Member]) -> None:
        self._service = service
        self._directory = directory
        self._members = [member.index for member in members]
        self._shares_one_run = takes_one_run(service)
        # This is part of the manifest. Its keys are the members' numbers as text, since it is JSON.
        self._stored = directory.manifest.setdefault("trackers", {}).setdefault(service, {})
        self._trackers: dict[int, Tracker] = {}
        self._last_step_sent: dict[int, int] = {}

        members_with_a_run = members[:1] if self._shares_one_run else members
        with self._warning_on_failure():
            for member in members_with_a_run:
                self._open_run(member)
        directory.save_manifest()
        earlier_rows = directory.metric_files.read()
        if earlier_rows is not None:
            is_in_batch = pc.field("member").isin(pa.array(self._members, pa.int64()))
            self.add(earlier_rows.filter(is_in_batch))

    def add(self, table: pa.Table) -> None:
        """Send those of these rows of metrics that haven't been sent before."""
        rows_by_run_and_step: dict[tuple[int, int], list[Row]] = {}
        for row in table.to_pylist():
            run = self._members[0] if self._shares_one_run else row["member"]
            if run in self._trackers and row["step"] > self._last_step_sent[run]:
                rows_by_run_and_step.setdefault((run, row["step"]), []).append(row)

        rows_to_send: dict[int, list[Row]] = {run: [] for run in self._trackers}
        for (run, step), rows in sorted(rows_by_run_and_step.items()):
            means = _column_means(rows, without=self._directory.labels)
            rows_to_send[run].append(means | {"step": step})

        with self._warning_on_failure():
            for run, rows in rows_to_send.items():
                if rows:
                    self._trackers[run].log(rows)
                    self._last_step_sent[run] = rows[-1]["step"]

    def close(self) -> None:
        """Send each run its row of the summary, end it, and store how far it has come."""
        with self._warning_on_failure():
            outcomes = self._directory.summary["members"]
            for member, tracker in self._trackers.items():
                if self._shares_one_run:
                    trained = [outcome for outcome in outcomes if outcome["steps"]]
                    rows = trained or outcomes
                else:
                    rows = [outcomes[member]]
                means = _column_means(rows, without=self._directory.labels)
                tracker.finish(means, is_complete="eval_return" in outcomes[member])
                self._stored[str(member)]["step"] = self._last_step_sent[member]
        self._directory.save_manifest()

    def _open_run(self, member: Member) -> None:
        """Begin or continue the member's run at the service, and note the last step that it has."""
        stored = self._stored.get(str(member.index), {"id": None, "step": 0})
        labels = {"member": member.index, "seed": member.seed, **member.swept}
        name = ", ".join(f"{label}={value}" for label, value in labels.items())
        config = settings.dotted(settings.plain(member.settings() | labels))
        tracker_class = WandbSweepRun if self._shares_one_run else TRACKERS[self._service]
        tracker = tracker_class(self._directory.path, name, config, stored["id"])
        if tracker.id != stored["id"]:
            # The service has begun a new run, which needs the earlier rows too.
            stored = {"id": tracker.id, "step": 0}
        self._trackers[member.index] = tracker
        self._last_step_sent[member.index] = stored["step"]
        self._stored[str(member.index)] = stored

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """If the block raises, mark the service's runs as failed, stop using them, and warn."""
        try:
            yield
        # Each service has errors of its own, and passes on those of its network and its database.
        except Exception as error:
            for tracker in self._trackers.values():
                with suppress(Exception):
                    tracker.fail()
            self._trackers = {}
            warnings.warn(
                f"Logging to {self._service} failed, and training goes on without it: {error}",
                RuntimeWarning,
                stacklevel=3,
            )


def _column_means(rows: Sequence[Row], without: Collection[str]) -> Row:
    """The mean of the numbers in each column, or None if it has none. NaN is left out."""
    numbers_by_column: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            if name in without:
                continue
            numbers = numbers_by_column.setdefault(name, [])
            if isinstance(value, bool):
                numbers.append(int(value))
            elif isinstance(value, int | float) and not math.isnan(value):
                numbers.append(value)

    means: Row = {}
    for name, numbers in numbers_by_column.items():
        if not numbers:
            means[name] = None
        elif len(numbers) == 1:
            means[name] = numbers[0]  # This keeps a whole number from becoming a float.
        else:
            means[name] = fmean(numbers)
    return means
