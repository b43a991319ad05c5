"""The table of metrics, stored as numbered Parquet files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from purejaxppo.config import UsageError
from purejaxppo.config.writing import InUse, write_file

# This is few enough that rewriting the newest file takes milliseconds.
_ROWS_PER_FILE = 20_000


class MetricFiles:
    """A folder of Parquet files, with a row for each member and iteration.

    A Parquet file can't be appended to. So the newest is rewritten at each `flush`, until it is
    full and the next one begins.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._newest_rows: list[pa.Table] = []  # All rows of the newest file, written or not.
        self._rows_written = 0
        numbers = [int(path.stem) for path in self.paths()]
        self._newest_number = max(numbers, default=-1) + 1

    def paths(self) -> list[Path]:
        """The files, oldest first."""
        return sorted(path for path in self._folder.glob("*.parquet") if path.stem.isdecimal())

    def columns(self) -> list[str]:
        """The names of the newest file's columns."""
        paths = self.paths()
        if not paths:
            return []
        return _read(paths[-1], None).column_names

    def read(self, columns: Sequence[str] | None = None) -> pa.Table | None:
        """All written rows, sorted by member and then by step, or None if there is no file."""
        tables = [_read(path, columns) for path in self.paths()]
        if not tables:
            return None
        table = pa.concat_tables(tables, promote_options="permissive")
        return table.sort_by([("member", "ascending"), ("step", "ascending")])

    def add(self, rows: pa.Table) -> None:
        """Hold `rows` in memory until the next `flush`."""
        self._newest_rows.append(rows)

    def flush(self) -> None:
        """Write the rows that have been added."""
        if not self._newest_rows:
            return
        table = pa.concat_tables(self._newest_rows, promote_options="permissive").combine_chunks()
        try:
            _write(self._newest_path(), table)
        except InUse:
            # A reader has the file open. It keeps the rows that it has, and the rest begin a new
            # file.
            table = table[self._rows_written :]
            self._newest_number += 1
            _write(self._newest_path(), table)
        if len(table) < _ROWS_PER_FILE:
            self._newest_rows = [table]
            self._rows_written = len(table)
        else:
            self._newest_rows = []
            self._rows_written = 0
            self._newest_number += 1

    def rewind(self, steps: np.ndarray) -> None:
        """Drop each member's rows beyond `steps` [members], since those will be trained again."""
        for path in self.paths():
            table = _read(path, ["member", "step"])
            last_steps = steps[table["member"].to_numpy()]
            is_kept = table["step"].to_numpy() <= last_steps
            if not is_kept.all():
                _write(path, _read(path, None).filter(is_kept))

    def _newest_path(self) -> Path:
        return self._folder / f"{self._newest_number:06}.parquet"


def _read(path: Path, columns: Sequence[str] | None) -> pa.Table:
    """Read these `columns` of one Parquet file, or with None, all of them."""
    try:
        # pyarrow gets an open file, because it would take some paths for URLs.
        with path.open("rb") as file:
            # Threads are off, because one that still holds a Python buffer at exit hangs the
            # process.
            reader = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
            return reader.read(columns, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise UsageError(
            f"{path} is damaged: {error}. Move it away to go on without its rows."
        ) from None


def _write(path: Path, table: pa.Table) -> None:
    buffer = pa.BufferOutputStream()
    # Measured floats seldom repeat, so dictionary encoding would only cost time there.
    repeating_columns = [field.name for field in table.schema if field.type != pa.float32()]
    pq.write_table(table, buffer, use_dictionary=repeating_columns, write_page_checksum=True)
    write_file(path, buffer.getvalue().to_pybytes())
