"""One part of a partitioned table, and the joining of parts into a table."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.tables.columns import Codes, Column, Labels, Numbers
from lossmith.tables.table import Table


class Part(Table):
    """Columns that are already read, so that it can be sent and stored. `places` count rows of `origin` from 0."""

    def __init__(self, columns: dict[str, Column], origin: str, places: Array | range) -> None:
        # Not a method: in a cycle with its own part, every batch would wait for the garbage collector.
        describe = functools.partial(_described, origin, places)
        super().__init__(list(columns), len(places), columns.__getitem__, describe)
        self.loaded, self.origin, self.places = columns, origin, places

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.loaded, self.origin, self.places)

    def take(self, rows: Array | slice) -> Part:
        if not isinstance(self.places, range):
            places = self.places[rows]
        elif isinstance(rows, np.ndarray) and rows.dtype != bool:
            places = self.places.start + rows
        else:
            places = np.arange(self.places.start, self.places.stop)[rows]
        return Part({name: column.take(rows) for name, column in self.loaded.items()}, self.origin, places)


def _described(origin: str, places: Array | range, row: int) -> str:
    return f"data row {places[row] + 1:,} of {origin}"


def part_of(table: Table, names: Sequence[str], origin: str, start: int = 0) -> Part:
    try:
        return Part({name: table.column(name) for name in names}, origin, range(start, start + table.rows))
    except InputError as error:
        raise InputError(f"In {origin}: {error}") from None


def joined(parts: Sequence[Table]) -> Table:
    """The rows of parts that have the same columns, in order."""
    starts = np.cumsum([0, *(part.rows for part in parts)])

    def describe(row: int) -> str:
        k = int(np.searchsorted(starts, row, side="right")) - 1
        return parts[k].describe_row(row - int(starts[k]))

    return Table(parts[0].names, int(starts[-1]), lambda name: _joined_column(name, parts), describe)


def _joined_column(name: str, parts: Sequence[Table]) -> Column:
    columns: list[Any] = [part.column(name) for part in parts]
    if all(type(column) is Numbers and column.kind == columns[0].kind for column in columns):
        return Numbers(np.concatenate([column.values for column in columns]), columns[0].kind)
    # A part in which the column is all gaps says nothing of its type.
    filled = [(part, column) for part, column in zip(parts, columns, strict=True) if _first_value(column) is not None]
    if not filled:
        return Numbers(np.full(sum(map(len, columns)), np.nan))
    for part, column in filled:
        if _content(column) != _content(filled[0][1]):
            raise InputError(
                f"Column {name!r} holds {_example(name, *filled[0])}, but {_example(name, part, column)}. "
                "Give it one type throughout."
            )
    if isinstance(filled[0][1], Numbers):
        kinds = {column.kind for _, column in filled}
        values = [column.values if isinstance(column, Numbers) else np.full(len(column), np.nan) for column in columns]
        whole = Numbers(np.concatenate(values), kinds.pop() if len(kinds) == 1 else "number")
        if whole.kind != "integer" or not any(isinstance(column, Codes) for column in columns):
            return whole
        return Codes(whole.values, whole.kind, written=_joined_labels([as_codes(c).labels for c in columns], False))
    return _joined_labels([column.labels for column in columns], all(column.declared for _, column in filled))


def as_codes(column: Any) -> Any:
    """Whole numbers with text for their levels, as they have in a part where some are written like 007."""
    if isinstance(column, Codes | Labels):
        return column
    return Codes(column.values, column.kind, written=Labels(column.labels.codes, tuple(map(str, column.labels.levels))))


def _joined_labels(columns: Sequence[Labels], declared: bool) -> Labels:
    met = dict.fromkeys(level for column in columns for level in column.levels)
    first = next((column.levels for column in columns if column.levels), ())
    same_order = declared and (len(met) == len(first) or not all(map(_is_sorted, columns)))
    index = {level: code for code, level in enumerate(met if same_order else sorted(met, key=_order))}
    doubt = next((column.doubt for column in columns if column.doubt), None)
    # The code -1 picks the last entry, and so stays -1.
    codes = [np.array([*map(index.get, c.levels), -1])[c.codes] for c in columns]
    return Labels(np.concatenate(codes).astype(np.intp), tuple(index), declared, doubt)


def _order(level: Any) -> tuple[bool, Any]:
    return isinstance(level, str), level


def _is_sorted(column: Any) -> bool:
    return list(column.labels.levels) == sorted(column.labels.levels, key=_order)


def _first_value(column: Any) -> int | None:
    present = column.codes >= 0 if isinstance(column, Labels) else ~np.isnan(column.values)
    return int(np.argmax(present)) if present.any() else None


def _content(column: Any) -> str:
    return "text" if isinstance(column, Labels) else "dates" if column.kind == "date" else "numbers"


def _example(name: str, part: Table, column: Any) -> str:
    if isinstance(column, Labels):
        try:
            part.require_labels(name)
        except InputError as error:  # numbers with a stray word, which is the row to name
            raise error from None
    row = _first_value(column) or 0
    value = column.levels[column.codes[row]] if isinstance(column, Labels) else column.as_level(column.values[row])
    return f"{_content(column)} such as {value!r} in {part.describe_row(row)}"
