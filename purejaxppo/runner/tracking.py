"""Feeding one service, such as W&B, with the members that train together."""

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
    """The manifest keeps each member's id and last step there, so that a resume goes on from it.

    The run's folder holds everything, so a service that fails costs a warning and nothing more.
    """

    def __init__(self, service: str, directory: RunDirectory, members: Sequence[Member]) -> None:
        self._service, self._directory = service, directory
        self._known = directory.manifest.setdefault("trackers", {}).setdefault(service, {})
        self._runs: dict[int, Tracker] = {}
        self._sent: dict[int, int] = {}
        self._members, self._is_one_run = [x.index for x in members], takes_one_run(service)
        kind = WandbSweepRun if self._is_one_run else TRACKERS[service]
        with self._forgiving():
            for member in members[:1] if self._is_one_run else members:
                known = self._known.get(str(member.index), {"id": None, "step": 0})
                labels = {"member": member.index, "seed": member.seed, **member.swept}
                name = ", ".join(f"{key}={value}" for key, value in labels.items())
                config = settings.dotted(settings.plain(member.settings() | labels))
                run = kind(directory.path, name, config, known["id"])
                if run.id != known["id"]:  # a new run, which gets the earlier rows too
                    known = {"id": run.id, "step": 0}
                self._runs[member.index], self._sent[member.index] = run, known["step"]
                self._known[str(member.index)] = known
        directory.save_manifest()
        if (earlier := directory.metric_files.read()) is not None:
            self.add(earlier.filter(pc.field("member").isin(pa.array(self._members, pa.int64()))))

    def add(self, table: pa.Table) -> None:
        labels, rows = self._directory.labels, {member: list[Row]() for member in self._runs}
        by_run: dict[tuple[int, int], list[Row]] = {}
        for row in table.to_pylist():
            run = self._members[0] if self._is_one_run else row["member"]
            if run in rows and row["step"] > self._sent[run]:
                by_run.setdefault((run, row["step"]), []).append(row)
        for (run, step), own in sorted(by_run.items()):
            rows[run].append(_means(own, without=labels) | {"step": step})
        with self._forgiving():
            for member, own in rows.items():
                if own:
                    self._runs[member].log(own)
                    self._sent[member] = own[-1]["step"]

    def close(self) -> None:
        with self._forgiving():
            for member, run in self._runs.items():
                outcomes = self._directory.summary["members"]
                own = (
                    [x for x in outcomes if x["steps"]] if self._is_one_run else [outcomes[member]]
                )
                numbers = _means(own or outcomes, without=self._directory.labels)
                run.finish(numbers, is_complete="eval_return" in outcomes[member])
                self._known[str(member)]["step"] = self._sent[member]
        self._directory.save_manifest()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        # Each service has errors of its own, and passes on those of its network and its database.
        except Exception as error:
            for run in self._runs.values():
                with suppress(Exception):
                    run.fail()
            self._runs = {}
            warnings.warn(
                f"Logging to {self._service} failed, and training goes on without it: {error}",
                RuntimeWarning,
                stacklevel=3,
            )


def _means(rows: Sequence[Row], without: Collection[str]) -> Row:
    """Over the members that share a run, with flags as numbers."""
    means: Row = {}
    for name in dict.fromkeys(name for row in rows for name in row if name not in without):
        known = [x + 0 for row in rows if isinstance(x := row.get(name), int | float) and x == x]
        means[name] = fmean(known) if len(known) > 1 else next(iter(known), None)
    return means
