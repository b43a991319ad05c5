"""TensorBoard logs: a copy of the table of metrics, with a folder for each member."""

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
    """Its files are open only while written to, since there may be thousands."""

    def __init__(
        self, folder: Path, labels: Mapping[str, Sequence[Any]], earlier_rows: pa.Table | None
    ) -> None:
        self._folder, self._labels, self._began = folder, labels, time.time()
        # Written anew, the logs hold no step twice, wherever the run had stopped.
        shutil.rmtree(folder, ignore_errors=True)
        for part in earlier_rows.to_batches(20_000) if earlier_rows else ():
            self.add(part)

    def add(self, rows: pa.Table | pa.RecordBatch) -> None:
        metrics = [n for n in rows.schema.names if n not in (*self._labels, "step", "seconds")]
        records: dict[int, list[bytes]] = {}
        for row in rows.to_pylist():
            known = (name for name in metrics if row[name] is not None and row[name] == row[name])
            event = Event(
                step=row["step"],
                wall_time=self._began + row["seconds"],
                summary={"value": [{"tag": name, "simple_value": row[name]} for name in known]},
            )
            records.setdefault(row["member"], []).append(_record(event))
        for member, own in records.items():
            path = self._folder / self._name(member) / f"events.out.tfevents.{self._began:.0f}"
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("ab") as file:
                    if not file.tell():
                        file.write(_record(Event(file_version="brain.Event:2")))
                    file.writelines(own)

    def _name(self, member: int) -> str:
        """TensorBoard selects runs by name, so the name carries the swept values."""
        text = ",".join(f"{name}={values[member]}" for name, values in self._labels.items())
        return re.sub(r"[^A-Za-z0-9_=,.+-]", "_", text)[:200]


def _record(event: Event) -> bytes:
    data = event.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
