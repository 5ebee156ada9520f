"""CSV and its kin."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from lossmith.errors import InputError, warn
from lossmith.tables.files.description import File, flag
from lossmith.tables.files.grids import OPENING_ROWS, Grid, filled, header_among
from lossmith.tables.files.wanted import Wanted

MAX_ROW_BYTES = 2**22

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_SEPARATOR = re.compile("([,;\t|])")


def _pieces(line: str) -> list[str]:
    """Cells and the marks between them, by turns."""
    return [piece.strip('" \r\n') for piece in _SEPARATOR.split(line)]


class Delimited(Grid):
    unit = "line"

    def __init__(self, file: File, path: Path | None, wanted: Wanted) -> None:
        """With no `path`, the text comes from standard input."""
        self.file, self.path = file, path
        with self._explained():
            if path is None or not path.is_file() or file.encoding:
                self._copy_as_utf8()
            self.separator = file.separator or self._separator(wanted)
            super().__init__(file, wanted, self.separator)
        if len(self.header) == 1:
            self.advice += f" If the line holds several names, give {flag('separator', 'CHARACTER')}."

    def _bytes(self) -> Any:
        if self.path is None:
            return sys.stdin.buffer
        stream = pa.OSFile(os.fsencode(self.path)) if self.path.is_file() else self.path.open("rb")
        compression = COMPRESSIONS.get(self.path.suffix.lower())
        return pa.CompressedInputStream(stream, compression) if compression else stream

    def _text(self, encoding: str = "utf-8-sig") -> io.TextIOWrapper:
        return io.TextIOWrapper(self._bytes(), encoding, newline="")

    def _copy_as_utf8(self) -> None:
        """The reader goes over the text more than once, which a pipe does not allow."""
        descriptor, name = tempfile.mkstemp(prefix="lossmith-", suffix=".csv")
        weakref.finalize(self, Path(name).unlink, missing_ok=True)
        encoding = self.file.encoding or "utf-8"
        with os.fdopen(descriptor, "w", encoding="utf-8", newline="") as copy, self._text(encoding) as text:
            shutil.copyfileobj(text, copy)
        self.path = Path(name)

    def _lines(self) -> Iterator[str]:
        with self._text() as text:
            while line := text.readline(MAX_ROW_BYTES):
                if len(line) == MAX_ROW_BYTES:
                    raise InputError(f"A line of {self.file} is longer than the limit, {MAX_ROW_BYTES:,} characters.")
                yield line

    def _separator(self, wanted: Wanted) -> str:
        """Sniffed from the header alone, and from the marks beside the wanted names, since data hold commas too."""
        skip = self.file.skip or 0
        lines = list(itertools.islice(self._lines(), skip, skip + OPENING_ROWS)) or [""]
        pieces = list(map(_pieces, lines[:1] if wanted.is_header(_pieces(lines[0])[::2]) else lines))
        index = header_among([line[::2] for line in pieces], wanted if self.file.skip is None else Wanted())
        header = pieces[index]
        names = [k for k in range(0, len(header), 2) if wanted.found_in(header[k : k + 1])]
        marks = {header[j] for k in names for j in (k - 1, k + 1) if 0 < j < len(header)} or set(header[1::2])
        if len(marks) > 1:
            return csv.Sniffer().sniff(lines[index][:2000], "".join(marks)).delimiter
        return "".join(marks) or "\t"

    def records(self) -> Iterator[tuple[int, list[str]]]:
        with self._explained():
            reader = csv.reader(self._lines(), delimiter=self.separator, skipinitialspace=self.separator != " ")
            for cells in reader:
                yield reader.line_num, cells

    def _blocks(self) -> Iterator[Any]:
        names = [str(k) for k in range(len(self.header))]
        ragged: list[Any] = []
        block = min(MAX_ROW_BYTES, self.file.batch_bytes)

        def set_aside(row: Any) -> str:
            if row.text.strip(f' \t"{self.separator}'):
                ragged.append(row)
            return "skip"

        with self._explained(), self._bytes() as stream:
            reader = pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=block, skip_rows=self.header_line, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator, newlines_in_values=True, invalid_row_handler=set_aside
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
            for block in reader:
                self._refuse_ragged(ragged)
                yield pa.Table.from_batches([block])
        self._refuse_ragged(ragged)
        if ragged:
            more = f" and {len(ragged) - 1:,} more like it" if len(ragged) > 1 else ""
            warn(f"Left out the line {ragged[0].text!r:.80}{more}, as a note and not a row of {self.file}.")

    def _refuse_ragged(self, rows: list[Any]) -> None:
        """A row with too many cells or too few has them in the wrong columns, unless it is a line of words."""
        if all(row.actual_columns == 1 and not re.match(r'\s*[-+."\d]', row.text) for row in rows):
            return
        width = len(self.header)
        found = (
            f"line {line} has {len(cells)}: {self.separator.join(cells)!r:.80}"
            for line, cells in self.records()
            if line > self.header_line and len(cells) != width and filled(cells)
        )
        fault = next(found, f"this line has {rows[0].actual_columns}: {rows[0].text!r:.80}")
        raise InputError(
            f"The header of {self.file} has {width} cells, but {fault}. Correct that line. "
            f"A value with {self.separator!r} in it needs quotes directly around it."
        )

    def _check_last_row(self, batch: Any, row: int) -> None:
        # A quote that is never closed takes in the rest of the file.
        text = batch.columns[-1][-1].as_py()
        if self.separator in text.replace("\r", "\n").partition("\n")[2]:
            raise InputError(f"A quote in {self.file} is never closed, at {text!r:.60}. Remove it or close it.")
        super()._check_last_row(batch, row)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (UnicodeError, csv.Error, pa.ArrowInvalid, OSError) as error:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0]
            if isinstance(error, UnicodeError) or "UTF8" in reason:
                raise InputError(
                    f"Cannot read {self.file} as {self.file.encoding or 'UTF-8'} text. If it was saved on Windows, "
                    f"give its encoding: {flag('encoding', 'cp1252', 'utf-16')}. If it is not plain text, give a file "
                    "whose name says so: .gz, .parquet or .xlsx."
                ) from None
            if "straddl" in reason or "field limit" in reason:
                reason = "a cell is too long, perhaps because a quote is never closed"
            raise InputError(f"Cannot read {self.file}: {reason:.200}.") from None
