"""TensorBoard logs: a copy of the table of metrics, with a folder for each member."""

import math
import re
import shutil
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from purejaxppo.config.writing import writing


class TensorBoardLogs:
    """Writes TensorBoard's event files.

    A run may have thousands of members, so a file is open only while rows are added to it.

    Args:
        folder: Where the logs go. What it holds is deleted.
        labels: The columns that tell members apart, as in `RunDirectory.labels`.
        earlier_rows: The metrics from before this launch, which are written first.
    """

    def __init__(
        self, folder: Path, labels: Mapping[str, Sequence[Any]], earlier_rows: pa.Table | None
    ) -> None:
        self._folder = folder
        self._labels = labels
        self._start_time = time.time()
        # The logs are rewritten from the start, so that a resumed run logs no step twice.
        shutil.rmtree(folder, ignore_errors=True)
        if earlier_rows:
            for rows in earlier_rows.to_batches(20_000):
                self.add(rows)

    def add(self, rows: pa.Table | pa.RecordBatch) -> None:
        """Append each of these rows of metrics to its member's file."""
        not_metrics = {*self._labels, "step", "seconds"}
        metrics = [name for name in rows.schema.names if name not in not_metrics]
        records_by_member: dict[int, list[bytes]] = {}
        for row in rows.to_pylist():
            record = _as_record(self._event(row, metrics))
            records_by_member.setdefault(row["member"], []).append(record)
        for member, records in records_by_member.items():
            self._append(member, records)

    def _event(self, row: Mapping[str, Any], metrics: Sequence[str]) -> Event:
        """One row's `metrics` as a TensorBoard event, without those that are missing or NaN."""
        scalars = []
        for name in metrics:
            value = row[name]
            if value is not None and not math.isnan(value):
                scalars.append({"tag": name, "simple_value": value})
        wall_time = self._start_time + row["seconds"]
        return Event(step=row["step"], wall_time=wall_time, summary={"value": scalars})

    def _append(self, member: int, records: Sequence[bytes]) -> None:
        """Add encoded events to the member's file, after a header if the file is new."""
        file_name = f"events.out.tfevents.{self._start_time:.0f}"
        path = self._folder / self._folder_name(member) / file_name
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if file.tell() == 0:
                    file.write(_as_record(Event(file_version="brain.Event:2")))
                file.writelines(records)

    def _folder_name(self, member: int) -> str:
        """A name with the member's swept values, since TensorBoard filters runs by name."""
        text = ",".join(f"{name}={values[member]}" for name, values in self._labels.items())
        return re.sub(r"[^A-Za-z0-9_=,.+-]", "_", text)[:200]


def _as_record(event: Event) -> bytes:
    """An event in the TFRecord format: its length and its data, each followed by a checksum."""
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", masked_crc32c(data))
