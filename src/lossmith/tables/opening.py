"""Whatever is given as rows, as a table: in memory, in files or on a cluster."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import pandas as pd

from lossmith.tables.columns import as_column
from lossmith.tables.files.description import File
from lossmith.tables.files.wanted import Wanted, named_in
from lossmith.tables.table import Table, in_memory, is_dask_frame

_PATHS = str | File | os.PathLike


def table_for(source: Any, *arguments: object) -> Table:
    """`as_table`, for a source that is used with these formulas and options."""
    return as_table(source, named_in(*arguments) if isinstance(source, _PATHS) else None)


def as_table(source: Any, wanted: Wanted | None = None) -> Table:
    """A table from anything that `lossmith.fit` accepts as one. `wanted` helps in reading a file."""
    if isinstance(source, dict):
        return in_memory(_repeated(source) if wanted and wanted.predictors else source)
    # The readers load on use, so that a fit to rows in memory does not wait for them.
    if is_dask_frame(source) or (isinstance(source, File) and source.dask):
        from lossmith.tables.large.cluster import from_files, from_frame

        return from_files(source, wanted or Wanted()) if isinstance(source, File) else from_frame(source)
    if isinstance(source, _PATHS):
        from lossmith.tables.large.streams import open_files

        return open_files(source if isinstance(source, File) else File(source), wanted or Wanted())
    return in_memory(source)


def _repeated(columns: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Among rows to predict, a single value stands for every row."""
    single = {name: value for name, value in columns.items() if pd.api.types.is_scalar(value)}
    if not single:
        return columns
    rows = next((len(as_column(str(name), values)) for name, values in columns.items() if name not in single), 1)
    return {**columns, **{name: [value] * rows for name, value in single.items()}}
