"""A file of rows, and what its reader cannot know unless told."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass

from lossmith.errors import InputError


@dataclass(frozen=True)
class File:
    """A file to use as a table. A plain path does as well, unless a message asks for one of these options.

    - `path`: CSV or TSV (also .gz, .bz2, .zst), Parquet or a workbook; "-" is standard input
    - `encoding`: of a text file that is not UTF-8, such as "cp1252"
    - `separator`: the character between cells
    - `decimal`: "." or ","
    - `date_format`: such as "%d/%m/%Y"
    - `missing`: the spellings of a missing value, in place of the usual ones. An empty cell is always missing.
    - `skip`: the number of lines above the header
    - `sheet`: the name of a workbook's sheet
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

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark must be '.' or ',', not {self.decimal!r}.")
        if self.separator is not None and not (
            len(self.separator) == 1 and self.separator.isascii() and self.separator not in '"\r\n\0'
        ):
            raise InputError(f"The separator must be one plain character, such as ';', not {self.separator!r}.")
        if self.skip is not None and self.skip < 0:
            raise InputError(f"The number of lines to skip cannot be {self.skip}.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"There is no encoding {self.encoding!r}. Common ones are cp1252 and utf-16.") from None

    def __str__(self) -> str:
        return "standard input" if self.path == "-" else repr(os.fspath(self.path))


def flag(option: str, *values: str) -> str:
    """An option of `File`, worded for the command and for Python."""
    flags = " or ".join(f"--{option.replace('_', '-')} {value}" for value in values)
    return f"{flags} (in Python, ls.File(path, {option}=...))"
