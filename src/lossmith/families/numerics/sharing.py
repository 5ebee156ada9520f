"""A costly law at many rows, worked out as few times as the ways in which those rows differ allow."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import pandas as pd

from lossmith.arrays import Array
from lossmith.families.numerics.continuous import Axis
from lossmith.families.numerics.interpolation import along_line, over_plane
from lossmith.families.numerics.members import Members
from lossmith.threads import single_threaded_blas

# From members and one argument for all rows or for each: a value for each.
Law = Callable[[Members, Array], Array]

# The last terms of a series, as a share of its value. What is left out is smaller still.
_OF_INTEGRALS, _OF_FORMS = 3e-10, 1e-12
_FEW_ROWS, _LINE_LENGTH = 64, 24


def completed(found: Array, law: Law, members: Members, argument: Array) -> Array:
    """Values that were found by a short cut, with the law's own in place of any NaN."""
    if not np.count_nonzero(gaps := np.isnan(found)):
        return found
    rows = np.flatnonzero(gaps)
    found[rows] = law(members.take(rows), argument[rows] if argument.ndim else argument)
    return found


def tabulated(law: Law, members: Members, argument: Array, axis: Axis, signed: bool = False) -> Array | None:
    """A closed form from a table of it, to about 1e-13. None unless the rows differ in just one number."""
    if sum(column.ndim for column in (*members.values, argument)) != 1:
        return None
    return completed(_interpolated(law, members, argument, axis, _OF_FORMS, signed), law, members, argument)


@single_threaded_blas()
def integrated(law: Law, members: Members, argument: Array, axis: Axis | None = None, signed: bool = False) -> Array:
    """A law that takes an integral or a sum. Given the `axis` of its argument, it takes a line of those too."""
    *values, argument = map(_collapsed, (*members.values, argument))
    members, varying = (
        Members(members.likelihood, tuple(values), members.rows),
        [c for c in (*values, argument) if c.ndim],
    )
    if not varying:
        return np.repeat(law(members.take(np.zeros(1, np.intp)), argument), members.rows)
    if axis is not None and not members.family.domain.discrete and not any(value.ndim for value in values):
        law = functools.partial(_in_lines, law)
    if members.rows <= _FEW_ROWS:
        return law(members, argument)
    # Rows are often alike where only factors predict.
    few = _kinds([column[:: members.rows // 512 + 1] for column in varying])
    if few.max() < len(few) // 2:
        kinds = _kinds(varying)
        rows = np.empty(kinds.max() + 1, np.intp)
        rows[kinds] = np.arange(members.rows)
        return law(members.take(rows), argument[rows] if argument.ndim else argument)[kinds]
    if len(varying) > 2 or members.family.domain.discrete:
        return law(members, argument)
    return completed(_interpolated(law, members, argument, axis, _OF_INTEGRALS, signed), law, members, argument)


def _in_lines(law: Law, members: Members, argument: Array) -> Array:
    """For rows that differ only in their argument: one integral serves a line of them."""
    order = np.argsort(argument)  # so that neighbours in a line need about the same accuracy
    lines = np.pad(argument[order], (0, -len(order) % _LINE_LENGTH), mode="edge").reshape(-1, _LINE_LENGTH)
    found = np.empty(len(order))
    found[order] = law(members.take(slice(0, len(lines))), lines).ravel()[: len(order)]
    return found


def _collapsed(column: Array) -> Array:
    return column[0] if column.ndim and len(column) and (column == column[0]).all() else column


def _kinds(columns: list[Array]) -> Array:
    """A number from 0 for each row, the same for rows that are alike."""
    codes = [pd.factorize(column, use_na_sentinel=False)[0] for column in columns]
    return functools.reduce(lambda kinds, more: pd.factorize(kinds * len(more) + more)[0], codes)


def _interpolated(
    law: Law, members: Members, argument: Array, axis: Axis | None, tolerance: float, signed: bool
) -> Array:
    """NaN where no series serves. The argument is stretched, so that the law is smooth up to the ends of its axis."""
    axis = axis if argument.ndim else None
    columns = [*members.values, argument if axis is None else axis.to_u(argument)]
    varying = [k for k, column in enumerate(columns) if column.ndim]

    def at(*points: Array) -> Array:
        *values, last = (points[varying.index(k)] if k in varying else column for k, column in enumerate(columns))
        return law(
            Members(members.likelihood, tuple(values), len(points[0])), last if axis is None else axis.to_y(last)
        )

    def through(*points: Array) -> Array:
        if len(points) == 1:
            return along_line(at, points[0], tolerance, signed)
        return over_plane(at, np.array(points), tolerance, signed, by_lines=axis is not None)

    is_finite = functools.reduce(np.logical_and, (np.isfinite(columns[k]) for k in varying))
    if is_finite.all():
        return through(*(columns[k] for k in varying))
    found = np.full(members.rows, np.nan)
    if is_finite.any():
        found[is_finite] = through(*(columns[k][is_finite] for k in varying))
    return found
