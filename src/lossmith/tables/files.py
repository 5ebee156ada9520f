"""Reading a file into a data frame."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import duckdb

from lossmith.errors import InputError

_MISSING = ["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A"]


def read_file(source: str | os.PathLike[str]) -> Any:
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"There is no file {str(path)!r}.")
    try:
        with duckdb.connect() as connection:
            if path.suffix.lower() in (".parquet", ".pq"):
                return connection.read_parquet(str(path)).df()
            return connection.read_csv(str(path), header=True, na_values=_MISSING, sample_size=-1).df()
    except duckdb.Error as error:
        raise InputError(f"Cannot read {str(path)!r}: {str(error).splitlines()[0]}") from None
