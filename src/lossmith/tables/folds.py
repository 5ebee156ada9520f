"""Choosing rows to hold out: at random, within strata, by whole groups, or the latest in time."""

from __future__ import annotations

import itertools
import numbers
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.tables.columns import Labels, Matrix
from lossmith.tables.table import Table

# A numeric column with more distinct values than this is cut into this many strata of equal size.
_MOST_NUMERIC_STRATA = 20

Fold = tuple[Array, Array]


def holdout(
    table: Table,
    test: float = 0.2,
    *,
    seed: int | None = 0,
    strata: str | None = None,
    group: str | None = None,
    time: str | None = None,
) -> Fold:
    """The positions of the training rows and of the test rows. `test` is a share of the rows, or a count."""
    is_count = isinstance(test, numbers.Integral) and not isinstance(test, bool)
    if not isinstance(test, numbers.Real) or not 0 < test < (table.rows if is_count else 1):
        raise InputError(
            f"test must be a share between 0 and 1, or a number of rows below {table.rows:,}; not {test!r}."
        )
    share = test / table.rows if is_count else float(test)
    units = _units(table, 2, seed, strata, group, time)
    if units.stratified:
        wanted = min(max(round(share * len(units.sizes)), 1), len(units.sizes) - 1)
        chosen = np.zeros(len(units.sizes), dtype=bool)
        chosen[((np.arange(wanted) + units.phase) * len(chosen) / wanted).astype(np.intp)] = True
    else:
        ends = np.cumsum(units.sizes)[:-1]
        chosen = np.arange(len(units.sizes)) > np.abs(ends - (1 - share) * table.rows).argmin()
    return _fold(chosen[units.of_row])


def folds(
    table: Table,
    count: int = 5,
    *,
    seed: int | None = 0,
    strata: str | None = None,
    group: str | None = None,
    time: str | None = None,
) -> list[Fold]:
    """Training and test positions for cross-validation. In time order, each fold trains on earlier rows only."""
    if not isinstance(count, numbers.Integral) or count < 2:
        raise InputError(f"The number of folds must be a whole number from 2, not {count!r}.")
    units = _units(table, count + (time is not None), seed, strata, group, time)
    if time is not None:
        ends, cuts = np.cumsum(units.sizes), [0]
        for k in range(1, count + 1):
            nearest = int(np.abs(ends - k * table.rows / (count + 1)).argmin()) + 1
            cuts.append(min(max(nearest, cuts[-1] + 1), len(ends) - (count + 1 - k)))
        return [
            (np.flatnonzero(units.of_row < start), np.flatnonzero((units.of_row >= start) & (units.of_row < stop)))
            for start, stop in itertools.pairwise([*cuts[1:], len(ends)])
        ]
    number = np.arange(len(units.sizes)) % count
    if group is not None and not units.stratified:  # the largest groups first, each to the emptiest fold
        filled = [0] * count
        for unit in np.argsort(-units.sizes, kind="stable").tolist():
            number[unit] = emptiest = filled.index(min(filled))
            filled[emptiest] += int(units.sizes[unit])
    return [_fold(number[units.of_row] == k) for k in range(count)]


@dataclass(frozen=True)
class _Units:
    """Sets of rows that stay together, numbered in time order, or else shuffled within their strata."""

    of_row: Array
    sizes: Array
    stratified: bool = False
    phase: float = 0.0


def _units(
    table: Table, least: int, seed: int | None, strata: str | None, group: str | None, time: str | None
) -> _Units:
    if time is not None:
        if strata is not None or group is not None:
            raise InputError("A split in time order cannot also be by strata or group. Give time alone.")
        _refuse_gaps(table, time, "time")
        of_row = np.unique(table.numbers(time).values, return_inverse=True)[1]
        units = _Units(of_row, np.bincount(of_row))
    else:
        if group is not None:
            _refuse_gaps(table, group, "group")
        members = np.arange(table.rows) if group is None else _numbered(_labels(table, group).codes)
        random = generator(seed)
        order = random.permutation(members.max(initial=-1) + 1)
        if strata is not None:
            keys = _stratum_keys(table, strata)
            means = np.bincount(members, keys) / np.bincount(members)
            order = order[np.argsort(means[order], kind="stable")]
        of_row = np.argsort(order)[members]
        units = _Units(of_row, np.bincount(of_row), strata is not None, random.random())
    if len(units.sizes) < least:
        what = f"distinct values of {time or group!r}" if time or group else "rows"
        raise InputError(f"This split needs at least {least} {what}, and the table has {len(units.sizes)}.")
    return units


def generator(seed: int | None) -> np.random.Generator:
    """The generator for a seed that the user gave."""
    if seed is not None and not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise InputError(f"seed must be a whole number from 0, not {seed!r}.")
    return np.random.default_rng(seed)


def _labels(table: Table, name: str) -> Labels:
    column = table.column(name)
    if isinstance(column, Matrix):
        raise InputError(f"{name!r} must be one column, not a matrix.")
    return column.labels


def _numbered(codes: Array) -> Array:
    return np.unique(codes, return_inverse=True)[1]


def _stratum_keys(table: Table, name: str) -> Array:
    """Missing values are a stratum of their own."""
    labels = _labels(table, name)
    if isinstance(table.column(name), Labels) or len(labels.levels) <= _MOST_NUMERIC_STRATA:
        return labels.codes
    below = np.cumsum(labels.counts) - labels.counts
    return np.where(labels.codes < 0, -1, below[labels.codes] * _MOST_NUMERIC_STRATA // table.rows)


def _refuse_gaps(table: Table, name: str, option: str) -> None:
    if not isinstance(name, str):
        raise InputError(f"{option} must be the name of a column, not {type(name).__name__}.")
    if gaps := table.missing([name]):
        raise InputError(
            f"Column {name!r} gives the {option} of each row, but is missing in "
            f"{table.describe_row(int(gaps[name].argmax()))}. Fill it in, or leave such rows out."
        )


def _fold(is_test: Array) -> Fold:
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)
