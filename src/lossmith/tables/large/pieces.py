"""Rows on their way through to an output: in pieces that can be read apart, with their columns as they came."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from lossmith.errors import InputError, unknown
from lossmith.tables.files.description import File
from lossmith.tables.files.reader import Parquet, Reader
from lossmith.tables.files.wanted import Wanted
from lossmith.tables.large.streams import files_of
from lossmith.tables.table import Table, in_memory, is_dask_frame

# For a cluster, a Parquet file is cut into runs of about this many rows.
_RUN_ROWS = 1_000_000


class Piece:
    """A file, or its row `groups` from row `start` on. Messages name it if it is `among_many`."""

    # Not a dataclass, which Dask would take apart in search of its own collections.
    def __init__(self, file: File, among_many: bool, start: int = 0, groups: range | None = None) -> None:
        self.file, self.among_many, self.start, self.groups = file, among_many, start, groups


def is_on_dask(source: Any) -> bool:
    return is_dask_frame(source) or (isinstance(source, File) and source.dask)


def pieces_of(source: Any) -> list[Any]:
    """Each is a `Piece`, a table in memory, or what Dask will turn into one."""
    if is_dask_frame(source):
        return list(source.to_delayed())
    if not isinstance(source, str | os.PathLike | File):
        return [source]
    files = files_of(source if isinstance(source, File) else File(source))
    if not files[0].dask:
        return [Piece(file, len(files) > 1) for file in files]
    if files[0].path == "-":
        raise InputError("Dask's workers cannot read standard input. Give the path of a file that they can see.")
    pieces = []
    for file in files:
        located = dataclasses.replace(file, path=str(Path(file.path).expanduser().absolute()))
        found = Reader(located, Wanted()).source
        runs = found.runs(_RUN_ROWS) if isinstance(found, Parquet) else [(0, None)]
        pieces += [Piece(located, True, *run) for run in runs]
    return pieces


def batches_of(piece: Any, wanted: Wanted, keep: Sequence[str] | None) -> Iterator[tuple[dict[str, Any], Table]]:
    """The columns to `keep`, by default all, as Arrow arrays; and the same rows as a table."""
    if not isinstance(piece, Piece):
        yield _from_memory(piece, keep)
        return
    reader = Reader(piece.file, wanted, piece.among_many)
    kept = list(reader.columns) if keep is None else reader.names_like(keep)
    named = [name for name in reader.columns if name in wanted.names]
    for cells, table in reader.batches(list(dict.fromkeys([*kept, *wanted.predictors, *named])), piece.groups):
        yield {name: cells[name] for name in kept}, table


def _from_memory(source: Any, keep: Sequence[str] | None) -> tuple[dict[str, Any], Table]:
    table = in_memory(source)
    for name in set(keep or ()).difference(table.names):
        raise unknown("column", name, table.names)
    try:
        whole = (
            pa.Table.from_pandas(source, preserve_index=False) if isinstance(source, pd.DataFrame) else pa.table(source)
        )
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"Cannot copy the columns of this table ({error}). Give each one type.") from None
    return {name: whole[name] for name in (table.names if keep is None else keep)}, table
