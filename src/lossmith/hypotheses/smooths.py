"""Terms whose coefficients have a Gaussian prior of unknown strength: `s(x)`, `te(x, z)` and `re(group)`."""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.errors import InputError, listed, unknown
from lossmith.hypotheses.designs.products import Fours
from lossmith.hypotheses.formulas.bases import require_whole
from lossmith.hypotheses.formulas.features import Factor, Feature, Scalar, Vector
from lossmith.hypotheses.formulas.summaries import distinct_values, levels_present, row_count
from lossmith.hypotheses.splines import ORDER, Margin
from lossmith.records import record
from lossmith.tables.table import Table
from lossmith.threads import chunks

MAX_SPLINES = 1_000
_SPLINES, _TENSOR_SPLINES = 20, 8
# A smooth that grows gives a sparse tail more than its share of knots, which would otherwise be the last to get any.
_EVENING, _MOST_CLAIM = 0.5, 30
_CHUNK_ROWS = 4_096
_DIRECTIONS = {"increasing": 1, "decreasing": -1}


class Penalised(Vector):
    """A feature that is a term by itself, and whose matrix is CSR."""


@record("smooth")
class Smooth(Penalised):
    """Products of the splines of one or two margins: a set for each level of `by`, or one set times its value.

    `direction` is 1 for a curve that may not fall, and -1 for one that may not rise. With `grows`, the number of
    splines was not the user's choice.
    """

    margins: tuple[Margin, ...]
    by: Factor | Scalar | None = None
    direction: int = 0
    grows: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        features = [margin.inner for margin in self.margins] + ([] if self.by is None else [self.by])
        return tuple(dict.fromkeys(name for feature in features for name in feature.columns))

    @property
    def size(self) -> int:
        """The coefficients of one curve."""
        return math.prod(margin.size for margin in self.margins)

    def curves(self, label: str) -> list[str]:
        return [f"{label}[{level}]" for level in self.by.levels] if isinstance(self.by, Factor) else [label]

    def names(self, label: str) -> list[str]:
        return [f"{curve}[{k}]" for curve in self.curves(label) for k in range(self.size)]

    def matrix(self, table: Table) -> Any:
        places, heights = self._bands([margin.values(table) for margin in self.margins])
        if isinstance(self.by, Factor):
            places += self.size * self.by.codes(table).astype(np.int32)[:, None]
        elif self.by is not None:
            heights *= self.by.values(table)[:, None]
        matrix = banded(places, heights, self.size * len(self.curves("")))
        return Fours(matrix) if len(self.margins) == 1 and not self.margins[0].cyclic else matrix

    def curve_at(self, values: Sequence[Array]) -> Any:
        """The matrix of one curve at these values of its margins."""
        return banded(*self._bands(values), self.size)

    def _bands(self, values: Sequence[Array]) -> tuple[Array, Array]:
        if len(self.margins) == 1:
            return self.margins[0].bands(values[0])
        first, second = self.margins
        places, heights = np.empty((len(values[0]), ORDER**2), np.int32), np.empty((len(values[0]), ORDER**2))
        for rows in chunks(slice(0, len(places)), _CHUNK_ROWS):
            (down, ours), (across, theirs) = first.bands(values[0][rows]), second.bands(values[1][rows])
            np.add(second.size * down.repeat(ORDER, axis=1), np.tile(across, ORDER), out=places[rows])
            np.multiply(ours.repeat(ORDER, axis=1), np.tile(theirs, ORDER), out=heights[rows])
        return places, heights

    @property
    def shapes(self) -> tuple[Array, Array]:
        """As for a margin, with a row of roughness for each."""
        if len(self.margins) == 1:
            return self.margins[0].shapes[0], self.margins[0].shapes[1][None]
        (first, along_first), (second, along_second) = (margin.shapes for margin in self.margins)
        return np.kron(first, second), np.array([along_first.repeat(len(second)), np.tile(along_second, len(first))])

    def finer(self, table: Table, times: Array) -> Smooth:
        """This smooth with so many times the splines in each margin, or as many as the values allow."""
        margins = (
            _margin(table, m.inner, round(growth * m.size), m.knots[-1] - m.knots[0] if m.cyclic else None, _EVENING)
            for m, growth in zip(self.margins, times.tolist(), strict=True)
        )
        return Smooth(tuple(margins), self.by, self.direction, self.grows)


@record("groups")
class Groups(Penalised):
    """An effect for each level of `factor`: an intercept, or a slope in `by`. An unseen level has none."""

    factor: Factor
    by: Scalar | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.factor.columns, *(() if self.by is None else self.by.columns))))

    def names(self, label: str) -> list[str]:
        return [f"{label}[{level}]" for level in self.factor.levels]

    def entries(self, table: Table) -> tuple[Array, Array]:
        """Each row's group, -1 if it is unseen, and what its effect is multiplied by."""
        codes = self.factor.codes(table, allow_unseen=True)
        return codes, np.ones(table.rows) if self.by is None else self.by.values(table)

    def matrix(self, table: Table) -> Any:
        codes, values = self.entries(table)
        return banded(np.maximum(codes, 0)[:, None], (values * (codes >= 0))[:, None], len(self.factor.levels))


def banded(places: Array, values: Array, width: int) -> Any:
    """A CSR matrix with the same number of entries in every row."""
    index_type = np.int32 if places.size < 2**31 else np.int64
    starts = np.arange(0, places.size + 1, places.shape[1], dtype=index_type)
    parts = (values.ravel(), places.ravel().astype(index_type, copy=False), starts)
    return scipy.sparse.csr_array(parts, shape=(len(places), width))


def s(
    table: Table,
    x: Scalar,
    z: Scalar | None = None,
    *,
    by: Feature | None = None,
    k: int | Sequence[int] | None = None,
    period: float | Sequence[float | None] | None = None,
    cyclic: bool = False,
    monotone: str | None = None,
) -> Smooth:
    inners = [x] if z is None else [x, z]
    if cyclic and period is None:
        raise InputError(
            f"A cyclic smooth needs the length of its cycle, which the values of {listed(x.columns)} cannot tell. "
            "Write, say, s(hour, period=24)."
        )
    if not (by is None or isinstance(by, Factor | Scalar)):
        raise InputError("The by of a smooth is a factor, for a curve per level, or one number per row.")
    if monotone is not None and monotone not in _DIRECTIONS:
        raise unknown("direction of a monotone smooth called", monotone, _DIRECTIONS)
    if monotone is not None and (z is not None or period is not None):
        raise InputError("Only a smooth of one variable, without a period, can be monotone.")
    if z is not None and not isinstance(period, Sequence | None):
        raise InputError("Give a smooth of two variables a period for each, as in period=(24, None).")
    usual = min(_SPLINES if z is None else _TENSOR_SPLINES, int(most_splines(table) ** (1 / len(inners))))
    sizes = _for_each(inners, "k", max(usual, ORDER) if k is None else k)
    for size in sizes:
        require_whole("The k of a smooth", size, ORDER, MAX_SPLINES if z is None else math.isqrt(4 * MAX_SPLINES))
    margins = (_margin(table, *each) for each in zip(inners, sizes, _for_each(inners, "period", period), strict=True))
    return Smooth(tuple(margins), by, _DIRECTIONS.get(monotone or "", 0), k is None)


def most_splines(table: Table) -> int:
    """For a smooth left to choose. With as many as rows, it could pass through them all and find no noise."""
    return row_count(table) * 4 // 5


def te(
    table: Table,
    x: Scalar,
    z: Scalar,
    *,
    by: Feature | None = None,
    k: int | Sequence[int] | None = None,
    period: Sequence[float | None] | None = None,
) -> Smooth:
    return s(table, x, z, by=by, k=k, period=period)


def re(table: Table, group: ast.expr, *, by: Scalar | None = None) -> Groups:
    if not isinstance(group, ast.Name):
        raise InputError(f"re takes the name of a column of groups, not {ast.unparse(group)}. Make it a column first.")
    levels = levels_present(table, group.id)
    if len(levels) < 2:
        raise InputError(f"re({group.id}) needs two groups or more, and every row is in {levels[0]!r}. Leave it out.")
    return Groups(Factor(group.id, levels), by)


def _for_each(inners: list[Scalar], option: str, value: Any) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * len(inners)
    if len(values) != len(inners):
        raise InputError(f"The smooth has {len(inners)} variable(s) and {len(values)} values of {option}.")
    return values


def _margin(table: Table, x: Scalar, size: int, period: float | None, evening: float = 0) -> Margin:
    """Each gap between values claims knots by its width to the power `evening`."""
    distinct = distinct_values(table, x)
    if len(distinct) < 3:
        raise InputError(
            f"A smooth needs three distinct values or more, and {listed(x.columns)} has {len(distinct)}. "
            "Use it as a plain term."
        )
    if period is not None:
        if isinstance(period, bool) or not isinstance(period, int | float) or not 0 < period < math.inf:
            raise InputError(f"The period of a smooth is a number above zero, not {period!r}.")
        count = max(min(size, len(distinct)), ORDER)
        return Margin(x, tuple(np.linspace(distinct[0], distinct[0] + period, count + 1).tolist()), True)
    # Knots follow the values, so that a long tail or an outlier does not take them from where the rows are.
    places = np.linspace(0, len(distinct) - 1, min(size - 2, len(distinct)))
    if evening and size - 2 < len(distinct):
        claims = np.diff(distinct) ** evening
        claimed = np.r_[0, np.minimum(claims, _MOST_CLAIM * np.median(claims)).cumsum()]
        places = np.interp(np.linspace(0, claimed[-1], len(places)), claimed, np.arange(len(distinct)))
    knots = distinct[places.round().astype(np.intp)]
    # Values that differ by rounding alone, as 0.3 and 0.1 + 0.2 do, are one knot.
    knots = knots[np.r_[True, np.diff(knots) > 1e-7 * np.diff(knots).mean()]]
    return Margin(x, (*knots[:-1].tolist(), float(distinct[-1])))
