"""Text files and workbooks: rows of cells, among which the table has to be found."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lossmith.errors import InputError
from lossmith.tables.columns import Column
from lossmith.tables.files.cells import Cells, Place
from lossmith.tables.files.description import File, flag
from lossmith.tables.files.wanted import Wanted

# The header is sought among this many rows.
OPENING_ROWS = 200
_OPENING_CELLS = 20_000
# Finding the line of a row means reading up to it again, which is not worth waiting for beyond this.
_MOST_ROWS_RECOUNTED = 1_000_000
_TOTALS = ("total", "totals", "grand total", "sum")


def filled(cells: Sequence[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def header_among(rows: Sequence[Sequence[str]], wanted: Wanted) -> int:
    """The first row with the most wanted names, or else the first that is not blank."""
    first = next((k for k, row in enumerate(rows) if filled(row)), 0)
    if wanted.is_header(rows[first]):
        return first
    scores = [(wanted.found_in(row), filled(row) > 1) for row in rows]
    best = scores.index(max(scores))
    if scores[best][0] > 1:
        return best
    # A single name, such as y, may be a value in a row of data. Then a row as full stands above it.
    return next(k for k, row in enumerate(rows) if filled(row) >= filled(rows[best])) if scores[best][0] else first


class Grid:
    """A subclass supplies `records` and `_blocks`. `used` are the places of the columns that are not blank."""

    unit = "row"
    advice = ""

    def __init__(self, file: File, wanted: Wanted, separator: str | None = None) -> None:
        self.file, self.wanted = file, wanted
        below_skipped = (record for record in self.records() if record[0] > (file.skip or 0))
        opening = list(itertools.islice(below_skipped, OPENING_ROWS))
        rows = [cells for _, cells in opening]
        if not any(map(filled, rows)):
            raise InputError(f"There are no rows in {file}: it is empty.")
        index = header_among(rows, wanted if file.skip is None else Wanted())
        self.header_line, header = opening[index]
        self.has_rows = index + 1 < len(rows)
        body = [row for row in rows[index + 1 :] if filled(row)]
        self.header = wanted.respelled(_as_wide_as(header, body[0]) if body else header)
        self.used = [k for k, name in enumerate(self.header) if name or any(filled(row[k : k + 1]) for row in body)]
        # Where a file has nothing but a model's predictors, a row of empty cells is a case with all of them missing.
        self.keeps_blank_rows = {self.header[k] for k in self.used} <= set(wanted.predictors)
        self.cells = Cells(file, itertools.islice(itertools.chain(*body), _OPENING_CELLS), separator)
        if not wanted.found_in(header):
            self.advice = f" If the header is further down, give {flag('skip', 'LINES')}."

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Every row from the top, with the number of the line on which it ends."""
        raise NotImplementedError

    def _blocks(self) -> Iterator[Any]:
        """The rows below the header, as Arrow tables of text."""
        raise NotImplementedError

    def batches(self, columns: Sequence[int]) -> Iterator[Any]:
        last, rows = None, 0
        for block in self._blocks() if self.has_rows else ():
            batch = block if self.keeps_blank_rows else _without_blank_rows(block)
            if len(batch):
                last, rows = batch, rows + len(batch)
                yield batch.select(columns)
        if last is None:
            yield pa.table({str(k): pa.array([], pa.string()) for k in columns})
        else:
            self._check_last_row(last, rows - 1)

    def column(self, name: str, cells: Any, place: Place) -> Column:
        return self.cells.column(name, cells, place, self.wanted.levels.get(name, ()))

    def place(self, row: int) -> str:
        """Where an editor shows this row of data."""
        if row < _MOST_ROWS_RECOUNTED:
            lines = (
                line
                for line, cells in self.records()
                if line > self.header_line
                and len(cells) == len(self.header)
                and (self.keeps_blank_rows or filled(cells))
            )
            for line in itertools.islice(lines, row, None):
                return f"{self.unit} {line}"
        return f"data row {row + 1:,}"

    def _check_last_row(self, batch: Any, row: int) -> None:
        if self.wanted.predictors or len(batch) < 3:
            return
        for cells in batch.columns:
            text = cells[-1].as_py()
            if text.strip(" :").lower() in _TOTALS and pc.sum(pc.equal(cells, text)).as_py() == 1:
                raise InputError(
                    f"The last row of {self.file} ({self.place(row)}) is headed {text!r}, so it seems to sum up the "
                    "others. Delete it, or if it is a row of data, move it up."
                )


def _as_wide_as(header: list[str], row: list[str]) -> list[str]:
    """A separator may end the header and not the rows, or the other way about."""
    width = len(row)
    if filled(header[width:]) or filled(row[len(header) :]):
        return header
    return (header + [""] * width)[:width]


def _without_blank_rows(batch: Any) -> Any:
    blank = pa.scalar(True)
    for cells in batch.columns:
        blank = pc.and_(blank, pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells)))
        if not pc.any(blank).as_py():
            return batch
    return batch.filter(pc.invert(blank))
