"""A file as a table: whole, or a batch of rows at a time."""

from __future__ import annotations

import itertools
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from lossmith.errors import InputError, unknown
from lossmith.tables.columns import Column, as_column
from lossmith.tables.files.cells import Place
from lossmith.tables.files.delimited import Delimited
from lossmith.tables.files.description import File
from lossmith.tables.files.grids import Grid
from lossmith.tables.files.wanted import Wanted, folded
from lossmith.tables.files.workbooks import Workbook
from lossmith.tables.table import Table

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# Without a buffer, a column is read a whole row group at a time, however large that is.
_PARQUET_BUFFER_BYTES = 2**20


class Parquet:
    """Its columns come typed, and are taken as they are."""

    advice = ""

    def __init__(self, file: File, path: Path, wanted: Wanted) -> None:
        self.file, self.path = file, path
        with self._opened() as parquet:
            self.schema, about = parquet.schema_arrow, parquet.metadata
            self.group_rows = [about.row_group(k).num_rows for k in range(about.num_row_groups)]
        self.rows = sum(self.group_rows)
        self.header = wanted.respelled(self.schema.names)
        self.used = [k for k, name in enumerate(self.header) if not name.startswith("__index_level_")]

    def runs(self, rows: int) -> list[tuple[int, range]]:
        """The file cut between row groups into runs of about so many rows: each one's first row, and its groups."""
        starts = list(itertools.accumulate(self.group_rows, initial=0))
        firsts = [0]
        for k in range(1, len(self.group_rows)):
            if starts[k + 1] - starts[firsts[-1]] > rows:
                firsts.append(k)
        return [(starts[a], range(a, b)) for a, b in itertools.pairwise([*firsts, len(self.group_rows)])]

    def batches(self, columns: Sequence[int], groups: range | None = None) -> Iterator[Any]:
        groups = range(len(self.group_rows)) if groups is None else groups
        names = [self.schema.names[k] for k in columns]
        with self._opened() as parquet:
            if not any(self.group_rows[k] for k in groups):
                yield self.schema.empty_table().select(columns)
                return
            rows = self.file.batch_bytes // (8 * len(names))
            for batch in parquet.iter_batches(max(rows, 1), list(groups), names, use_threads=not self.file.dask):
                yield pa.Table.from_batches([batch]).select(names)

    def column(self, name: str, cells: Any, place: Place) -> Column:
        if pa.types.is_floating(cells.type) or (pa.types.is_integer(cells.type) and not cells.null_count):
            return as_column(name, cells.to_numpy())
        # Categories go by way of pandas, which keeps their order and so the reference level.
        return as_column(name, cells.to_pandas() if pa.types.is_dictionary(cells.type) else cells)

    def place(self, row: int) -> str:
        return f"data row {row + 1:,}"

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow.parquet

        try:
            with pa.OSFile(os.fsencode(self.path)) as stream:
                yield pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=_PARQUET_BUFFER_BYTES)
        except (pa.ArrowException, OSError, KeyError, UnicodeError) as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            raise InputError(f"Cannot read {self.file} as Parquet: {reason:.200}.") from None


class Reader:
    """`columns` has each column's place in the header. One without a name, such as an index, is not among `names`."""

    def __init__(self, file: File, wanted: Wanted, among_many: bool = False) -> None:
        self.file, self.wanted, self.among_many, self.source = file, wanted, among_many, _source(file, wanted)
        self.names = [self.source.header[k] for k in self.source.used if self.source.header[k]]
        self.columns = {self.source.header[k]: k for k in self.source.used}

    @property
    def wanted_names(self) -> list[str]:
        named = [name for name in self.columns if name in self.wanted.names]
        return named if named and not self.wanted.every_column else list(self.columns)

    def names_like(self, given: Sequence[str]) -> list[str]:
        """The columns that have these names, in any letter case."""
        by_folded = {folded(name): name for name in self.columns}
        return [name if name in self.columns else by_folded.get(folded(name), name) for name in given]

    def table(self) -> Table:
        """All the rows. Only the wanted columns are kept; to use another reads the file again."""
        if not self.columns:
            raise InputError(f"There are no columns in {self.file}.")
        cells = self._read(self.wanted_names)
        unread = [name for name in self.columns if name not in cells]
        stamp = self._stamp()

        def load(name: str) -> Column:
            if name not in cells:
                if self._stamp() != stamp:
                    raise InputError(
                        f"Cannot read column {name!r}, as {self.file} has changed since it was first read."
                    )
                cells.update(self._read(unread if name in unread else [name]))
                unread.clear()
            return self.source.column(name, cells.pop(name), self.place)

        return self._table(len(next(iter(cells.values()))), load, self.place)

    def batches(self, names: Sequence[str], groups: range | None = None) -> Iterator[tuple[dict[str, Any], Table]]:
        """These columns, a batch of rows at a time: as Arrow arrays of what the file has, and as a table.

        `groups` chooses some of a Parquet file's row groups.
        """
        for name in names:
            if name not in self.columns:
                raise InputError(f"{unknown('column', name, self.names)}{self.advice}")
        columns = [self.columns[name] for name in names] or self.source.used[:1]
        if groups is None or not isinstance(self.source, Parquet):
            start, batches = 0, self.source.batches(columns)
        else:
            start, batches = sum(self.source.group_rows[: groups.start]), self.source.batches(columns, groups)
        for batch in batches:
            cells = dict(zip(names, batch.columns, strict=False))
            yield cells, self._batch(cells, start, len(batch))
            start += len(batch)

    def row_groups(self, names: Sequence[str], groups: range) -> Table:
        """These columns of some row groups of a Parquet file."""
        assert isinstance(self.source, Parquet)
        whole = pa.concat_tables(self.source.batches([self.columns[name] for name in names], groups))
        start = sum(self.source.group_rows[: groups.start])
        return self._batch(dict(zip(names, whole.columns, strict=True)), start, len(whole))

    def place(self, row: int) -> str:
        return f"{self.source.place(row)} of {self.file}" if self.among_many else self.source.place(row)

    @property
    def advice(self) -> str:
        return f" The file is {self.file}.{self.source.advice}" if self.among_many else self.source.advice

    def _batch(self, cells: dict[str, Any], start: int, rows: int) -> Table:
        def place(row: int) -> str:
            return self.place(start + row)

        return self._table(rows, lambda name: self.source.column(name, cells[name], place), place)

    def _table(self, rows: int, load: Any, place: Place) -> Table:
        table = Table(self.names, rows, load, place)
        table.advice = self.advice
        return table

    def _read(self, names: list[str]) -> dict[str, Any]:
        whole = pa.concat_tables(self.source.batches([self.columns[name] for name in names]))
        return dict(zip(names, whole.columns, strict=True))

    def _stamp(self) -> tuple[int, int] | None:
        path = getattr(self.source, "path", None)
        return (path.stat().st_mtime_ns, path.stat().st_size) if path and path.exists() else None


def _source(file: File, wanted: Wanted) -> Grid | Parquet:
    if file.path == "-":
        return Delimited(file, None, wanted)
    try:
        path = Path(file.path).expanduser().absolute()
        is_folder = stat.S_ISDIR(path.stat().st_mode)
    except PermissionError:
        raise InputError(f"Cannot read {file}: permission is denied.") from None
    except (OSError, ValueError, RuntimeError):
        swapped = (
            " That looks like the formula: swap the two." if re.search(r"\w[)` ]* ~|\w~ ?[a-z]", str(file)) else ""
        )
        raise InputError(f"There is no file {file!s:.300}.{swapped}") from None
    if is_folder:
        raise InputError(f"{file} is a folder with no Parquet files. Give a file, or a pattern such as 'data/*.csv'.")
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return Parquet(file, path, wanted)
    return (Workbook if path.suffix.lower() in WORKBOOK_SUFFIXES else Delimited)(file, path, wanted)
