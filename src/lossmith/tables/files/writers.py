"""Writing batches of rows as CSV or Parquet."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from lossmith.errors import InputError
from lossmith.tables.disguises import NUMBER
from lossmith.tables.files.cells import plain_floats
from lossmith.tables.files.delimited import COMPRESSIONS
from lossmith.tables.files.reader import PARQUET_SUFFIXES, WORKBOOK_SUFFIXES
from lossmith.threads import over_spans
from lossmith.writing import replacing


def write_batches(batches: Iterable[Any], target: str | os.PathLike[str]) -> int:
    """Write one or more Arrow tables of the same columns, atomically, in the suffix's format. Count the rows."""
    suffixes = [suffix.lower() for suffix in Path(target).suffixes[-2:]] or [""]
    if suffixes[-1] in (*WORKBOOK_SUFFIXES, ".json", ".zip"):
        raise InputError(f"Cannot write rows as {suffixes[-1]}. Give a name that ends in .csv, .tsv or .parquet.")
    rows = 0

    def counted() -> Iterator[Any]:
        nonlocal rows
        for batch in batches:
            rows += len(batch)
            yield batch

    with replacing(target) as scratch, scratch.open("wb") as file:
        if suffixes[-1] in PARQUET_SUFFIXES:
            _write_parquet(counted(), file)
        else:
            with pa.output_stream(file, compression=COMPRESSIONS.get(suffixes[-1])) as stream:
                for text in csv_text(counted(), "\t" if ".tsv" in suffixes else ","):
                    stream.write(text)
    return rows


def _write_parquet(batches: Iterator[Any], file: Any) -> None:
    import pyarrow.parquet

    first = next(batches)
    # Looking for repeats among floats takes most of the time, and seldom finds any.
    repeating = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    with pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=repeating) as writer:
        for batch in itertools.chain([first], batches):
            try:
                writer.write_table(batch.cast(first.schema))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                raise InputError(
                    f"A column to copy has another type in a later file ({error}). Leave it out."
                ) from None


def csv_text(batches: Iterable[Any], separator: str = ",") -> Iterator[bytes]:
    """The header and then each batch, in UTF-8."""
    for k, batch in enumerate(batches):
        if k == 0:
            yield _lines([pa.chunked_array([[name]]) for name in batch.column_names], separator)
        if len(batch):
            yield from over_spans(lambda span, rows=batch: _lines(rows[span].columns, separator), len(batch))  # type: ignore[misc]


def _lines(columns: list[Any], separator: str) -> bytes:
    # A line with nothing on it would be passed over by whatever reads the file.
    gap = '""' if len(columns) == 1 else ""
    rows = pc.binary_join_element_wise(*(_cells(column).fill_null(gap) for column in columns), separator)
    whole = pa.LargeListArray.from_arrays([0, len(rows)], rows.combine_chunks())
    return pc.binary_join(whole, "\n")[0].as_buffer().to_pybytes() + b"\n"


def _cells(column: Any) -> Any:
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column.cast(pa.string())
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:  # lists, structures or bytes
        text = pa.chunked_array([[None if cell is None else str(cell) for cell in column.to_pylist()]], pa.string())
    if plain_floats(text) is not None:
        return text
    # A spreadsheet runs a cell that starts with one of these signs, unless an apostrophe says that it is text.
    if pc.any(formulas := pc.match_substring_regex(text, r"^(\s*[-+=@]|[\t\r])")).as_py():
        numbers = pc.match_substring_regex(text, rf"^\s*({'|'.join(NUMBER.values())})\s*$")
        text = pc.if_else(pc.and_not(formulas, numbers), pc.binary_join_element_wise("'", text, ""), text)
    if pc.any(special := pc.match_substring_regex(text, '[",;\t\r\n]')).as_py():
        text = pc.if_else(
            special, pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', ""), text
        )
    return text
