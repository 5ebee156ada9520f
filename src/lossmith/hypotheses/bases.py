"""Polynomial and B-spline bases, as `poly(x, 2)` and `bs(x, df=5)` give them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, listed, warn
from lossmith.hypotheses.features import Scalar, Vector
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
        rows = [np.zeros_like(x), np.full_like(x, self.first)]
        for center, norm, last in zip(self.centers, self.norms, (0, *self.norms), strict=False):
            rows.append(((x - center) * rows[-1] - last * rows[-2]) / norm)
        return np.array(rows[2:]).T


def poly(table: Table, x: Scalar, degree: int = 1, raw: bool = False) -> Polynomial:
    require_whole("The degree of poly", degree, 1, MAX_DEGREE)
    if raw:
        return Polynomial(x, degree, 1.0, (), ())
    values = x.values(table)
    if len(np.unique(values[:1000])) <= degree and len(np.unique(values)) <= degree:
        raise InputError(f"poly of degree {degree} needs more distinct values of {listed(x.columns)}. Lower it.")
    first = len(values) ** -0.5
    older, newer = np.zeros_like(values), np.full_like(values, first)
    centers, norms = list[float](), [0.0]
    for _ in range(degree):
        centers.append(float(values @ newer**2))
        following = (values - centers[-1]) * newer - norms[-1] * older
        norms.append(float(np.linalg.norm(following)))
        older, newer = newer, following / norms[-1]
    return Polynomial(x, degree, first, tuple(centers), tuple(norms[1:]))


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
    values = x.values(table)
    low = float(values.min() if lower_bound is None else lower_bound)
    high = float(values.max() if upper_bound is None else upper_bound)
    if df is not None:
        if knots is not None:
            raise InputError("Give bs either df or knots, not both.")
        require_whole("The df of bs", df, degree + include_intercept, MAX_SPLINE_COLUMNS)
        shares = np.linspace(0, 1, df - degree - include_intercept + 2)[1:-1]
        knots = np.quantile(np.clip(values, low, high), shares).tolist()
    inner = sorted(map(float, knots or ()))
    if not low < high or any(not low <= knot <= high for knot in inner):
        raise InputError(f"bs needs {listed(x.columns)} to vary, and knots within its range, {low:g} to {high:g}.")
    # A knot on an end, as ties give, would leave the basis zero there.
    inner = [knot for knot in inner if low < knot < high]
    return Spline(x, (*[low] * (degree + 1), *inner, *[high] * (degree + 1)), degree, bool(include_intercept))


def require_whole(what: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise InputError(f"{what} must be a whole number from {least} to {most:,}, not {value!r}.")
