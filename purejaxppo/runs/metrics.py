"""The table of metrics, as numbered Parquet files. The newest is replaced whole as it grows."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from purejaxppo.config import UsageError
from purejaxppo.config.writing import InUse, write_file

# Few enough that writing the newest file again takes milliseconds.
_ROWS_A_FILE = 20_000


class MetricFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._newest: list[pa.Table] = []
        self._written = 0  # of their rows
        self._number = 1 + max((int(path.stem) for path in self.paths()), default=-1)

    def paths(self) -> list[Path]:
        return sorted(path for path in self._folder.glob("*.parquet") if path.stem.isdecimal())

    def columns(self) -> list[str]:
        return [name for path in self.paths()[-1:] for name in _read(path, None).column_names]

    def read(self, columns: Sequence[str] | None = None) -> pa.Table | None:
        """All rows, by member and then by step."""
        parts = [_read(path, columns) for path in self.paths()]
        if not parts:
            return None
        table = pa.concat_tables(parts, promote_options="permissive")
        return table.sort_by([("member", "ascending"), ("step", "ascending")])

    def add(self, rows: pa.Table) -> None:
        self._newest.append(rows)

    def flush(self) -> None:
        if not self._newest:
            return
        table = pa.concat_tables(self._newest, promote_options="permissive").combine_chunks()
        try:
            _write(self._folder / f"{self._number:06}.parquet", table)
        except InUse:  # it keeps the rows that it has, and the rest begin the next file
            table, self._number = table[self._written :], self._number + 1
            _write(self._folder / f"{self._number:06}.parquet", table)
        self._newest, self._written = [table], len(table)
        if len(table) >= _ROWS_A_FILE:
            self._newest, self._written, self._number = [], 0, self._number + 1

    def rewind(self, steps: np.ndarray) -> None:
        """Drop each member's rows beyond `steps` [members], which will be trained again."""
        for path in self.paths():
            found = _read(path, ["member", "step"])
            kept = found["step"].to_numpy() <= steps[found["member"].to_numpy()]
            if not kept.all():
                _write(path, _read(path, None).filter(kept))


def _read(path: Path, columns: Sequence[str] | None) -> pa.Table:
    try:
        with path.open("rb") as file:  # pyarrow would read some paths as addresses
            # A thread of pyarrow's that still holds a Python buffer at exit hangs the process.
            reader = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            return reader.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise UsageError(
            f"{path} is damaged: {error}. Move it away to go on without its rows."
        ) from None


def _write(path: Path, table: pa.Table) -> None:
    buffer = pa.BufferOutputStream()
    # Measurements seldom repeat, so a dictionary of their values only costs time.
    repeating = [field.name for field in table.schema if field.type != pa.float32()]
    pq.write_table(table, buffer, use_dictionary=repeating, write_page_checksum=True)
    write_file(path, buffer.getvalue().to_pybytes())
