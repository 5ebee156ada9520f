"""A file of rows, and what its reader cannot know unless told."""

from __future__ import annotations

import dataclasses
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from lossmith.errors import InputError
from lossmith.threads import thread_count

DEFAULT_BUDGET = 2 * 10**9

_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?) ?(?:([kmgt])(i?))?b?")
# A batch is copied a few times on its way to a design, and each thread has one in hand and one waiting.
_BATCHES_PER_THREAD, _LEAST_BATCH_BYTES, _MOST_BATCH_BYTES = 32, 2**16, 2**24


@dataclass(frozen=True)
class File:
    """A file to use as a table. A plain path does as well, unless a message asks for one of these options.

    - `path`: CSV or TSV (also .gz, .bz2, .zst), Parquet or a workbook; "-" is standard input. A pattern such as
      "data/*.parquet", or a folder of Parquet files, means them all.
    - `encoding`: of a text file that is not UTF-8, such as "cp1252"
    - `separator`: the character between cells
    - `decimal`: "." or ","
    - `date_format`: such as "%d/%m/%Y"
    - `missing`: the spellings of a missing value, in place of the usual ones. An empty cell is always missing.
    - `skip`: the number of lines above the header
    - `sheet`: the name of a workbook's sheet
    - `memory`: in bytes, or as "8GB". Rows that would take more than this, by default 2 GB, are streamed.
    - `dask`: whether Dask's workers read the files and keep the rows. Each must see them at the same path.
    """

    path: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: str | Sequence[str] | None = None
    skip: int | None = None
    sheet: str | None = None
    memory: str | float | None = None
    dask: bool = False

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark must be '.' or ',', not {self.decimal!r}.")
        if self.separator is not None and not (
            len(self.separator) == 1 and self.separator.isascii() and self.separator not in '"\r\n\0'
        ):
            raise InputError(f"The separator must be one plain character, such as ';', not {self.separator!r}.")
        if self.skip is not None and self.skip < 0:
            raise InputError(f"The number of lines to skip cannot be {self.skip}.")
        if not self.budget:
            raise InputError(f"The memory to use is a size such as '500MB' or '8GB', not {self.memory!r}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"There is no encoding {self.encoding!r}. Common ones are cp1252 and utf-16.") from None

    @property
    def budget(self) -> int:
        """`memory` in bytes."""
        if self.memory is None:
            return DEFAULT_BUDGET
        text = f"{self.memory:.0f}" if isinstance(self.memory, float) else str(self.memory)
        if not (size := _SIZE.fullmatch(text.strip().lower())):
            return 0
        return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))

    @property
    def batch_bytes(self) -> int:
        share = self.budget // (_BATCHES_PER_THREAD * thread_count())
        return min(max(share, _LEAST_BATCH_BYTES), _MOST_BATCH_BYTES)

    def __str__(self) -> str:
        return "standard input" if self.path == "-" else repr(os.fspath(self.path))


def flag(option: str, *values: str) -> str:
    """An option of `File`, worded for the command and for Python."""
    flags = " or ".join(f"--{option.replace('_', '-')} {value}" for value in values)
    return f"{flags} (in Python, ls.File(path, {option}=...))"
