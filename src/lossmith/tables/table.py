"""One view of pandas, Polars and Arrow tables, dicts of columns and files."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.tables.columns import Column, Labels, Matrix, Numbers, as_column, as_series
from lossmith.tables.disguises import disguised_numbers, identifier, not_numbers


class Table:
    """Named columns of equal length, each converted when first used. Rows are known by position alone.

    `positions` are the places of its rows among the `given_rows` that the user gave, or None if it has them all.
    """

    def __init__(
        self,
        names: Sequence[str],
        rows: int,
        load: Callable[[str], Any],
        describe_row: Callable[[int], str] = lambda row: f"row {row} (counting from 0)",
    ) -> None:
        self.names, self.rows, self.describe_row = tuple(names), rows, describe_row
        self.positions: Array | None = None
        self.given_rows = rows
        self.advice = ""  # for a column that is not found
        self._load = load
        self._known = set(self.names)
        self._columns: dict[str, Column] = {}

    def __len__(self) -> int:
        return self.rows

    def __contains__(self, name: object) -> bool:
        return name in self._known

    def column(self, name: str) -> Column:
        if name not in self._columns:
            if name not in self._known:
                raise InputError(f"{unknown('column', name, self.names)}{self.advice}")
            if len(self._known) < len(self.names) and (uses := self.names.count(name)) > 1:
                raise InputError(f"The table has {uses} columns named {name!r}. Rename the others.")
            column = as_column(name, self._load(name))
            if len(column) != self.rows:
                raise InputError(f"{name!r} has {len(column):,} rows where {self.rows:,} were expected.")
            self._columns[name] = column
        return self._columns[name]

    def numbers(self, name: str) -> Numbers:
        """A column that has to be numeric."""
        column = self.column(name)
        if isinstance(column, Matrix):
            raise InputError(f"{name!r} must be one column, not a matrix.")
        if isinstance(column, Numbers):
            return column
        if not column.present:
            return Numbers(np.full(self.rows, np.nan))
        raise InputError(column.doubt or not_numbers(name, column, self.describe_row, ", or convert the column"))

    def require_labels(self, name: str) -> None:
        """Refuse to take a column of text for a factor when it was probably meant to hold something else."""
        column = self.column(name)
        if not isinstance(column, Labels):
            return
        doubt = None if column.declared else column.doubt or disguised_numbers(name, column, self.describe_row)
        if doubt := doubt or identifier(name, column):
            written = name if name.isidentifier() else f"`{name}`"
            raise InputError(f"{doubt} If its values are categories as they stand, write C({written}).")

    def take(self, rows: Array | slice) -> Table:
        """Some rows, by position or mask. Messages still name them by their place in this table."""
        positions = np.arange(self.rows)[rows]
        taken = Table(
            self.names,
            len(positions),
            lambda name: self.column(name).take(rows),
            lambda row: self.describe_row(int(positions[row])),
        )
        taken.positions = positions if self.positions is None else self.positions[positions]
        taken.given_rows, taken.advice = self.given_rows, self.advice
        return taken

    def with_columns(self, added: Mapping[str, Any]) -> Table:
        names = [*(name for name in self.names if name not in added), *added]
        wider = Table(names, self.rows, lambda n: added[n] if n in added else self.column(n), self.describe_row)
        wider.positions, wider.given_rows, wider.advice = self.positions, self.given_rows, self.advice
        return wider

    def missing(self, names: Iterable[str], may_be_infinite: Container[str] = ()) -> dict[str, Array]:
        """A mask for each of these columns that has gaps. An infinite value is an error."""
        gaps = {}
        for name in names:
            if (faults := self.column(name).faults) is None:
                continue
            missing, infinite = faults
            if infinite.any() and name not in may_be_infinite:
                raise InputError(
                    f"Column {name!r} has an infinite value in {self.describe_row(int(np.argmax(infinite)))}. "
                    "Correct it, or leave it empty to have the row left out."
                )
            if missing.any():
                gaps[name] = missing
        return gaps


def in_memory(source: Any) -> Table:
    """A table from a data frame of any library, a dict of columns, or records."""
    if isinstance(source, Table):
        return source
    if isinstance(source, dict | Mapping):
        return _from_mapping(source)
    if isinstance(source, pd.DataFrame):
        # Columns load on use, by when the caller may have sorted the original in place.
        source, given = source.copy(deep=False), source.columns.tolist()
        names = list(map(str, given))
        keys = dict(zip(names, given, strict=True))
        return Table(names, len(source), lambda name: source[keys[name]])
    if isinstance(source, pd.Series) and source.index.inferred_type == "string":  # one row of a frame
        return in_memory(source.to_frame().T.infer_objects())
    if isinstance(source, list) and source and all(isinstance(row, Mapping) for row in source):
        return in_memory(pd.DataFrame(source))
    frame = nw.from_native(source, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        raise InputError(
            f"Cannot use a {type(source).__name__} as a table. Give a pandas, Polars or Arrow table, a dict of "
            "columns or the path of a file; for arrays there is lossmith.fit_arrays."
        )
    return Table(frame.columns, len(frame), frame.get_column)


def is_dask_frame(source: Any) -> bool:
    return type(source).__module__.partition(".")[0] in ("dask", "dask_expr") and hasattr(source, "columns")


def as_frame(table: Table) -> pd.DataFrame:
    """The table in pandas, each column in the type that it was read as."""
    return pd.DataFrame({name: as_series(table.column(name)) for name in table.names})


def _from_mapping(source: Mapping[Any, Any]) -> Table:
    names, rows = list(map(str, source)), 0
    columns = dict(zip(names, source.values(), strict=True))
    if names:
        columns[names[0]] = as_column(names[0], columns[names[0]])
        rows = len(columns[names[0]])
    return Table(names, rows, columns.__getitem__)
