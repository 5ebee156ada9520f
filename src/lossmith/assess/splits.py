"""Splitting a user's table into training and test rows, each of the kind that was given."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from lossmith.arrays import Array
from lossmith.tables.files.description import File
from lossmith.tables.files.wanted import named_in
from lossmith.tables.folds import holdout
from lossmith.tables.opening import as_table
from lossmith.tables.table import Table, as_frame


def split(
    table: Any,
    test: float = 0.2,
    *,
    seed: int | None = 0,
    strata: str | None = None,
    group: str | None = None,
    time: str | None = None,
) -> tuple[Any, Any]:
    """The training rows and the test rows, each in its original order. `test` is a share or a number of rows.

    By default the test rows are drawn at random. The other ways each name a column:

    - `strata`: each of its values (or, for a measurement, each twentieth of the rows by size) keeps its share
    - `group`: rows with the same value stay on the same side
    - `time`: the test rows are the latest, and rows of the same time stay together

    The parts are tables of the same library as `table`. A path gives pandas tables.

    >>> train, test = split({"day": [3, 1, 4, 2]}, test=0.25, time="day")
    >>> test["day"].tolist()
    [4]
    """
    if isinstance(table, str | os.PathLike | File):
        table = as_frame(as_table(table, named_in(strata, group, time)))
    elif isinstance(lazy := nw.from_native(table, pass_through=True), nw.LazyFrame):
        table = lazy.collect().to_native()
    training, held_out = holdout(as_table(table), test, seed=seed, strata=strata, group=group, time=time)
    return _rows_of(table, training), _rows_of(table, held_out)


def _rows_of(table: Any, rows: Array) -> Any:
    if isinstance(table, Table):
        return table.take(rows)
    if isinstance(table, pd.DataFrame | pd.Series):
        return table.iloc[rows]
    if isinstance(table, Mapping):
        checked = as_table(table)
        for name in checked.names:
            checked.column(name)  # refuses columns of unequal length
        return {name: _rows_of(values, rows) for name, values in table.items()}
    native = nw.from_native(table, allow_series=True, pass_through=True)
    if isinstance(native, nw.DataFrame | nw.Series):
        return native[rows].to_native()
    return (table if isinstance(table, np.ndarray) else pd.Series(table).to_numpy())[rows]
