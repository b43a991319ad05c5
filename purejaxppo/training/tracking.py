"""Feeding one service, such as W&B, with the members that train together."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from purejaxppo.config import settings
from purejaxppo.experiment.members import Member
from purejaxppo.runs.directory import RunDirectory
from purejaxppo.runs.trackers import TRACKERS, Row, Tracker


class Tracking:
    """The manifest keeps each member's id and last step there, so that a resume goes on from it.

    The run's folder holds everything, so a service that fails costs a warning and nothing more.
    """

    def __init__(self, service: str, directory: RunDirectory, members: Sequence[Member]) -> None:
        self._service, self._directory = service, directory
        self._known = directory.manifest.setdefault("trackers", {}).setdefault(service, {})
        self._runs: dict[int, Tracker] = {}
        self._sent: dict[int, int] = {}
        with self._forgiving():
            for member in members:
                known = self._known.get(str(member.index), {"id": None, "step": 0})
                labels = {"member": member.index, "seed": member.seed, **member.swept}
                name = ", ".join(f"{key}={value}" for key, value in labels.items())
                config = settings.dotted(settings.plain(member.settings() | labels))
                run = TRACKERS[service](directory.path, name, config, known["id"])
                self._runs[member.index], self._sent[member.index] = run, known["step"]
                self._known[str(member.index)] = known | {"id": run.id}
        directory.save_manifest()
        if (earlier := directory.metric_files.read()) is not None:
            self.add(earlier.filter(pc.field("member").isin(pa.array(self._runs, pa.int64()))))

    def add(self, table: pa.Table) -> None:
        labels, rows = self._directory.labels, {member: list[Row]() for member in self._runs}
        for row in table.to_pylist():
            if row["member"] in rows and row["step"] > self._sent[row["member"]]:
                known = {
                    n: x for n, x in row.items() if n not in labels and x is not None and x == x
                }
                rows[row["member"]].append({n: x + 0 for n, x in known.items()})  # flags as numbers
        with self._forgiving():
            for member, own in rows.items():
                if own:
                    self._runs[member].log(own)
                    self._sent[member] = own[-1]["step"]

    def close(self) -> None:
        with self._forgiving():
            for member, run in self._runs.items():
                outcome = self._directory.summary["members"][member]
                numbers = {name: x + 0 for name, x in outcome.items() if isinstance(x, int | float)}
                run.finish(numbers, is_complete="eval_return" in outcome)
                self._known[str(member)]["step"] = self._sent[member]
        self._directory.save_manifest()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        # Each service has errors of its own, and passes on those of its network and its database.
        except Exception as error:
            self._runs = {}
            warnings.warn(
                f"Logging to {self._service} failed, and training goes on without it: {error}",
                RuntimeWarning,
                stacklevel=3,
            )
