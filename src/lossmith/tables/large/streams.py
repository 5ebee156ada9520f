"""Files, or patterns that match many, as one table: in memory where that fits the budget, and streamed otherwise."""

from __future__ import annotations

import dataclasses
import functools
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from lossmith.errors import InputError, listed
from lossmith.tables.files.description import File
from lossmith.tables.files.reader import PARQUET_SUFFIXES, Parquet, Reader
from lossmith.tables.files.wanted import Wanted
from lossmith.tables.large.partitioned import Partitioned
from lossmith.tables.large.partitions import Partitions, Streamed
from lossmith.tables.large.parts import Part, joined, part_of
from lossmith.tables.large.spill import Spill
from lossmith.tables.table import Table

# A value in memory is held as read, as a column and in a design. A byte of text takes about as much, or more if packed.
_BYTES_PER_CELL, _BYTES_PER_BYTE, _PACKING = 24, 4, 4


def files_of(file: File) -> list[File]:
    """The files that a path means, in order of name: itself, a pattern's matches, or a folder's Parquet files."""
    path = Path(file.path).expanduser()
    if path.is_dir():
        found = [str(p) for p in path.iterdir() if p.suffix.lower() in PARQUET_SUFFIXES and p.name[0] not in "._"]
    elif os.path.lexists(path) or not any(mark in str(path) for mark in "*?["):
        found = []
    elif not (found := glob.glob(str(path), recursive=True)):  # noqa: PTH207  (the pattern may be absolute)
        raise InputError(f"There is no file that matches {file}.")
    return [dataclasses.replace(file, path=name) for name in sorted(found)] or [file]


def open_files(file: File, wanted: Wanted) -> Table:
    files = files_of(file)
    first = Reader(files[0], wanted)
    if file.path == "-" or sum(_bytes_in_memory(each, first) for each in files) <= file.budget:
        if len(files) == 1:
            return first.table()
        return _in_memory(files, first)
    return Partitioned(first.names, functools.partial(_streamed, files, wanted), file.budget)


def _bytes_in_memory(file: File, first: Reader) -> int:
    path = Path(file.path).expanduser()
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _parquet_rows(file, first.wanted) * len(first.wanted_names) * _BYTES_PER_CELL
    share = max(len(first.wanted_names) / max(len(first.columns), 1), 0.1)
    packed = path.suffix.lower() in (".gz", ".bz2", ".zst")
    size = path.stat().st_size if path.is_file() else 0
    return int(size * share * _BYTES_PER_BYTE * (_PACKING if packed else 1))


def _parquet_rows(file: File, wanted: Wanted) -> int:
    source = Reader(file, wanted).source
    assert isinstance(source, Parquet)
    return source.rows


def _in_memory(files: Sequence[File], first: Reader) -> Table:
    def read(names: Sequence[str]) -> Table:
        return joined([whole_file(file, first.wanted, names) for file in files])

    used = read(first.wanted_names)
    return Table(first.names, used.rows, lambda n: (used if n in used else read([n])).column(n), used.describe_row)


def whole_file(file: File, wanted: Wanted, names: Sequence[str]) -> Part:
    return part_of(reader_of(file, wanted, names).table(), names, str(file))


def reader_of(file: File, wanted: Wanted, names: Sequence[str]) -> Reader:
    reader = Reader(file, dataclasses.replace(wanted, names=tuple(names), every_column=False), among_many=True)
    if absent := [name for name in names if name not in reader.columns]:
        raise InputError(f"{file} lacks the column {listed(absent)}, which the other files have.")
    return reader


def _streamed(files: Sequence[File], wanted: Wanted, names: tuple[str, ...]) -> tuple[Partitions[Part], int]:
    stamps = [_stamp(file) for file in files]

    def read() -> Iterator[Part]:
        for file, stamp in zip(files, stamps, strict=True):
            if _stamp(file) != stamp:
                raise InputError(f"{file} has changed since it was first read. Start again once it is complete.")
            start = 0
            for _, table in reader_of(file, wanted, names).batches(names):
                yield part_of(table, names, str(file), start)
                start += table.rows

    if all(Path(file.path).suffix.lower() in PARQUET_SUFFIXES for file in files):
        return Streamed(read), sum(_parquet_rows(file, wanted) for file in files)
    spill = Spill(read())
    return Streamed(spill.read), spill.rows


def _stamp(file: File) -> tuple[int, int] | None:
    path = Path(file.path).expanduser()
    return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else None
