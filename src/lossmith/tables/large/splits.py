"""Holding rows out of a partitioned table. A row's side follows from the row alone, so every pass finds the same."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import pandas as pd

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.tables.columns import Labels
from lossmith.tables.folds import holdout
from lossmith.tables.large.partitioned import Partitioned, Tally, Usable
from lossmith.tables.large.partitions import needs_memory
from lossmith.tables.large.parts import Part


def split_parts(
    table: Partitioned,
    test: float,
    *,
    seed: int | None = 0,
    strata: str | None = None,
    group: str | None = None,
    time: str | None = None,
) -> tuple[Partitioned, Partitioned]:
    """The training rows and about this share of test rows. The options are those of `lossmith.split`."""
    if strata is not None or not 0 < test < 1:
        raise needs_memory("A split by strata, or by a count of rows,")
    columns = [name for name in (group, time) if name is not None]
    is_test: Callable[[Part], Array]
    if time is None:
        is_test = functools.partial(_drawn, group, np.random.default_rng(seed).integers(2**64, dtype=np.uint64), test)
    else:
        sample = table.survey(columns, _every_row).sampled
        first = sample.numbers(time).values[holdout(sample, test, group=group, time=time)[1]].min()
        is_test = functools.partial(_from, time, first)
    return table.filtered(lambda part: ~is_test(part), 1 - test, columns), table.filtered(is_test, test, columns)


def scrambled(values: Array, salt: np.uint64) -> Array:
    return pd.util.hash_array(pd.util.hash_array(values) ^ salt)


def row_keys(part: Part, group: str | None, salt: np.uint64) -> Array:
    """A random 64-bit key for each row: by its place or, with `group`, by its value in that column."""
    if group is None:
        return scrambled(np.asarray(part.places), salt)
    _refuse_gaps(part, group)
    if isinstance(column := part.column(group), Labels):
        return scrambled(np.array(list(map(str, column.levels)), dtype=object), salt)[column.codes]
    return scrambled(column.values + 0.0, salt)  # which makes -0.0 into 0.0


def _drawn(group: str | None, salt: np.uint64, share: float, part: Part) -> Array:
    return row_keys(part, group, salt) < share * 2.0**64


def _from(time: str, first: float, part: Part) -> Array:
    _refuse_gaps(part, time)
    return part.numbers(time).values >= first


def _refuse_gaps(part: Part, name: str) -> None:
    for gaps in part.missing([name]).values():
        raise InputError(
            f"Column {name!r} decides the split, but is missing in {part.describe_row(int(gaps.argmax()))}."
        )


def _every_row(part: Part) -> Usable:
    return part, Tally(given=part.rows, rows=part.rows)
