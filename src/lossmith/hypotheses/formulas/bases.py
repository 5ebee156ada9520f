"""Polynomial and B-spline bases, as `poly(x, 2)` and `bs(x, df=5)` give them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, listed, warn
from lossmith.hypotheses.formulas.features import Scalar, Vector
from lossmith.hypotheses.formulas.summaries import extent, quantiles, row_count, sum_of
from lossmith.records import record
from lossmith.tables.table import Table

MAX_DEGREE = 30
MAX_SPLINE_COLUMNS = 1_000


@record("polynomial")
class Polynomial(Vector):
    """x p[k] = norms[k] p[k + 1] + centers[k] p[k] + norms[k - 1] p[k - 1], from p[0] = `first`.

    The polynomials are orthonormal over the training rows. With no `centers` they are plain powers.
    """

    inner: Scalar
    degree: int
    first: float
    centers: tuple[float, ...]
    norms: tuple[float, ...]

    def names(self, label: str) -> list[str]:
        return [f"{label}[{k + bool(self.centers)}]" for k in range(self.degree)]

    def matrix(self, table: Table) -> Array:
        x = self.inner.values(table)
        if not self.centers:
            return np.array([x**k for k in range(1, self.degree + 1)]).T
        return np.array(_recurrence(x, self.first, self.centers, self.norms)[1:]).T


def _recurrence(x: Array, first: float, centers: Sequence[float], norms: Sequence[float]) -> list[Array]:
    rows = [np.zeros_like(x), np.full_like(x, first)]
    for center, norm, last in zip(centers, norms, (0, *norms), strict=False):
        rows.append(((x - center) * rows[-1] - last * rows[-2]) / norm)
    return rows[1:]


def _moment(power: int, first: float, centers: Sequence[float], norms: Sequence[float], x: Array) -> float:
    """The sum of x ** power times the square of the last polynomial."""
    return float(x**power @ _recurrence(x, first, centers, norms)[-1] ** 2)


def poly(table: Table, x: Scalar, degree: int = 1, raw: bool = False) -> Polynomial:
    require_whole("The degree of poly", degree, 1, MAX_DEGREE)
    if raw:
        return Polynomial(x, degree, 1.0, (), ())
    values = x.values(table)
    if len(np.unique(values[:1000])) <= degree and len(np.unique(values)) <= degree:
        raise InputError(f"poly of degree {degree} needs more distinct values of {listed(x.columns)}. Lower it.")
    first, centers, norms = row_count(table) ** -0.5, list[float](), list[float]()
    for _ in range(degree):
        centers.append(sum_of(table, x, functools.partial(_moment, 1, first, centers[:], norms[:])))
        norms.append(sum_of(table, x, functools.partial(_moment, 0, first, centers[:], [*norms, 1])) ** 0.5)
    return Polynomial(x, degree, first, tuple(centers), tuple(norms))


@record("b_spline")
class Spline(Vector):
    """B-splines on `knots`, which include the repeated ends. Beyond the ends they continue as lines."""

    inner: Scalar
    knots: tuple[float, ...]
    degree: int
    include_intercept: bool

    def names(self, label: str) -> list[str]:
        return [f"{label}[{k}]" for k in range(not self.include_intercept, len(self.knots) - self.degree - 1)]

    def matrix(self, table: Table) -> Array:
        from scipy.interpolate import BSpline

        x = self.inner.values(table)
        splines = BSpline(self.knots, np.eye(len(self.knots) - self.degree - 1), self.degree)
        inside = np.clip(x, self.knots[0], self.knots[-1])
        basis = splines(inside)
        if (outside := np.flatnonzero(inside != x)).size:
            warn(
                f"{len(outside):,} value(s) of {listed(self.columns)} lie outside the range of its spline, "
                f"{self.knots[0]:g} to {self.knots[-1]:g}. The curve is extended as a straight line."
            )
            basis[outside] += splines(inside[outside], nu=1) * (x - inside)[outside, None]
        return basis if self.include_intercept else basis[:, 1:]


def bs(
    table: Table,
    x: Scalar,
    df: int | None = None,
    knots: Sequence[float] | None = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Spline:
    require_whole("The degree of bs", degree, 0, MAX_DEGREE)
    least, most = extent(table, x)
    low = least if lower_bound is None else float(lower_bound)
    high = most if upper_bound is None else float(upper_bound)
    if df is not None:
        if knots is not None:
            raise InputError("Give bs either df or knots, not both.")
        require_whole("The df of bs", df, degree + include_intercept, MAX_SPLINE_COLUMNS)
        shares = np.linspace(0, 1, df - degree - include_intercept + 2)[1:-1]
        knots = quantiles(table, x, shares, low, high).tolist() if len(shares) else []
    inner = sorted(map(float, knots or ()))
    if not low < high or any(not low <= knot <= high for knot in inner):
        raise InputError(f"bs needs {listed(x.columns)} to vary, and knots within its range, {low:g} to {high:g}.")
    # A knot on an end, as ties give, would leave the basis zero there.
    inner = [knot for knot in inner if low < knot < high]
    return Spline(x, (*[low] * (degree + 1), *inner, *[high] * (degree + 1)), degree, bool(include_intercept))


def require_whole(what: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}.")
