"""Excel and OpenDocument workbooks."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from lossmith.errors import InputError, listed, unknown, warn
from lossmith.extras import require
from lossmith.tables.files.description import File, flag
from lossmith.tables.files.grids import OPENING_ROWS, Grid
from lossmith.tables.files.wanted import Wanted


class Workbook(Grid):
    def __init__(self, file: File, path: Path, wanted: Wanted) -> None:
        calamine = require("python_calamine", "excel", "Reading a workbook")
        self.has_merges = path.suffix.lower() != ".ods"
        try:
            with path.open("rb") as stream:
                book = calamine.CalamineWorkbook.from_filelike(stream)
                self.rows = self._rows(book, file.sheet or self._likeliest_sheet(book, wanted))
        except (calamine.CalamineError, OSError) as error:
            raise InputError(f"Cannot read {file} as a workbook: {str(error).rstrip('.'):.200}.") from None
        super().__init__(file, wanted)

    def records(self) -> Iterator[tuple[int, list[str]]]:
        return enumerate(self.rows, start=1)

    def _blocks(self) -> Iterator[Any]:
        columns = zip(*self.rows[self.header_line :], strict=True)
        yield pa.table({str(k): pa.array(cells, pa.string()) for k, cells in enumerate(columns)})

    def _likeliest_sheet(self, book: Any, wanted: Wanted) -> str:
        """The first sheet that has the most of the wanted names in one row."""
        if len(book.sheet_names) == 1:
            return book.sheet_names[0]
        found = {
            name: max(map(wanted.found_in, self._rows(book, name, OPENING_ROWS)), default=0)
            for name in book.sheet_names
        }
        first, *others = (name for name, count in found.items() if count == max(found.values()))
        if others and found[first]:
            warn(f"Read the sheet {first!r} and not {listed(others)}. For another, give {flag('sheet', 'NAME')}.")
        return first

    def _rows(self, book: Any, name: str, most: int | None = None) -> list[list[str]]:
        if name not in book.sheet_names:
            raise unknown("sheet", name, book.sheet_names)
        sheet = book.get_sheet_by_name(name, load_merged_cells=self.has_merges)
        rows = sheet.to_python(skip_empty_area=False, nrows=most)
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1]:  # a label merged down several rows belongs to each of them
                if top and left < len(row) and isinstance(rows[top][left], str):
                    row[left] = rows[top][left]
        return [list(map(_text, row)) for row in rows]


def _text(value: Any) -> str:
    """A cell as text that reads back as the same value, since a column may mix numbers with numbers typed as text."""
    if not isinstance(value, float):
        return str(value)
    text = repr(value).removesuffix(".0")
    return f"{text}0" if text[-4:-3] == "." else text  # 1.234 could be taken for a thousand and more
