"""Nonlinear least squares: Levenberg-Marquardt in a trust region, with bounds and variable projection."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from lossmith.arrays import Array

# From a point to its residuals, and their slopes: a row per residual, a column per coefficient. Any rotation of the
# residuals will do, so that a few may stand for very many.
Residuals = Callable[[Array], tuple[Array, Array]]

_EPS = float(np.finfo(float).eps)
# With columns of length 1, a smaller singular value than this is rounding.
_RESOLVED = 1e-13
# Shortfalls as shares of the sum of squares: one that gives ten digits, and one that the sum can no longer show.
EXACT, FLAT = 1e-22, 1e-11


@dataclass(frozen=True, eq=False)
class Squares:
    """`shortfall` is the sum of squares that a Gauss-Newton step from `point` would still remove.

    `weakest` is the smallest singular value of the slopes, scaled to length 1, of the coefficients not at a bound.
    `slopes` are those at the point, or one short step before it.
    """

    point: Array
    squares: float
    shortfall: float
    weakest: float
    history: tuple[float, ...]
    slopes: Array


class _Linearised:
    """The residuals to first order, in the coefficients that no bound holds back."""

    def __init__(self, point: Array, found: tuple[Array, Array], bounds: tuple[Array, Array], scale: Array) -> None:
        self.point, (self.residuals, self.slopes), self.bounds = point, found, bounds
        self.squares, pull = float(self.residuals @ self.residuals), self.residuals @ self.slopes
        self.free = ~np.where(pull > 0, point <= bounds[0], (point >= bounds[1]) & (pull < 0))
        self.lengths = _lengths(self.slopes)
        self.scale = np.maximum(scale, self.lengths)
        self.natural = values, along, _ = self._decomposed(self.lengths)
        along = along[values > _RESOLVED]
        self.shortfall, self.weakest = float(along @ along), values.min(initial=1)

    def _decomposed(self, scale: Array) -> tuple[Array, Array, Array]:
        scale = np.where(scale > 0, scale, 1)[self.free]
        left, values, right = _svd(self.slopes[:, self.free] / scale)
        return values, self.residuals @ left, right.T / scale[:, None]

    def result(self, history: list[float]) -> Squares:
        return Squares(
            self.point, self.squares, self.shortfall, self.weakest, (*history[:-1], self.squares), self.slopes
        )

    def trial(self, radius: float) -> Array:
        """The best point within a scaled distance, brought back inside the bounds."""
        values, along, right = self._decomposed(self.scale) if radius < math.inf else self.natural
        kept = values > _RESOLVED * values.max(initial=0)
        values, along, right, damping = values[kept], along[kept], right[:, kept], 0.0
        for _ in range(30):
            step = -values * along / (values**2 + damping)
            if (length := math.hypot(*step)) <= 1.1 * radius:
                break
            # Newton's method on 1 / length, which is nearly linear in the damping.
            damping += (length / radius - 1) / float(((step / length) ** 2 / (values**2 + damping)).sum())
        point = self.point.copy()
        point[self.free] += right @ step
        return point.clip(*self.bounds)


def _lengths(columns: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->j", columns, columns))


def _svd(matrix: Array) -> tuple[Array, Array, Array]:
    """NumPy's checks cost more than a small matrix does."""
    return lapack.dgesvd(matrix, full_matrices=False)[:3] if matrix.size else np.linalg.svd(matrix, full_matrices=False)


def minimise(
    residuals: Residuals,
    start: Array,
    lower: Array,
    upper: Array,
    *,
    steps: int = 1_000,
    enough: float = EXACT,
    short: float = FLAT,
) -> Squares | None:
    """The least squares that can be reached from `start`, or None if the residuals are not finite there.

    A shortfall that is the share `enough` of them ends the search. The step that will leave it is taken on trust
    if it gains no more than the share `short`.
    """

    def at(point: Array, scale: Array, ceiling: float = math.inf) -> _Linearised | None:
        found = residuals(point) if math.isfinite(point.sum()) else None
        if found is None or not (found[0] @ found[0] < ceiling and math.isfinite(np.square(found[1]).sum())):
            return None
        return _Linearised(point, found, (lower, upper), scale)

    if (now := at(start, np.zeros(len(start)))) is None:
        return None
    history, radius, before = [now.squares], math.hypot(*now.scale * start) or math.sqrt(now.squares), math.nan
    for _ in range(steps):
        if now.shortfall <= max(FLAT, enough) * now.squares or not radius > _EPS * math.hypot(*now.scale * now.point):
            break
        if (last := _on_trust(now, before, enough, short, history)) is not None:
            return last
        point = now.trial(radius)
        change, length = now.slopes @ (point - now.point), math.hypot(*now.scale * (point - now.point))
        hoped, after = -float(change @ (2 * now.residuals + change)), at(point, now.scale, now.squares)
        ratio = 0 if after is None or hoped <= 0 else (now.squares - after.squares) / hoped
        radius = min(radius, length) / 4 if ratio < 0.25 else max(radius, 2 * length) if ratio > 0.75 else radius
        if after is not None:
            now, before = after, now.shortfall
            history.append(now.squares)
    # The sum of squares is now too flat to judge a step by. What a step leaves to gain still shows.
    for _ in range(60):
        if now.shortfall <= enough * now.squares:
            break
        if (last := _on_trust(now, before, enough, short, history)) is not None:
            return last
        after = at(now.trial(math.inf), now.scale, now.squares + max(1e-9 * now.squares, 4 * now.shortfall))
        if after is None or after.shortfall >= 0.95 * now.shortfall or after.shortfall > 1e-3 * now.squares:
            break
        now, before = after, now.shortfall
    return now.result(history)


def _on_trust(now: _Linearised, before: float, enough: float, short: float, history: list[float]) -> Squares | None:
    """The end of the next step, if that is short and will leave enough, going by what the last step left."""
    left = now.shortfall * (now.shortfall / before)
    if not (left <= enough * now.squares and now.shortfall <= short * now.squares and now.weakest > math.sqrt(_EPS)):
        return None
    point, squares = now.trial(math.inf), now.squares - now.shortfall
    is_inside = ((now.bounds[0] < point) & (point < now.bounds[1]))[now.free].all()
    return Squares(point, squares, left, now.weakest, (*history, squares), now.slopes) if is_inside else None


def minimise_separable(
    residuals: Residuals,
    start: Array,
    lower: Array,
    upper: Array,
    is_linear: Array,
    *,
    steps: int = 1_000,
    enough: float = EXACT,
) -> Squares | None:
    """As `minimise`, but at every step the coefficients that enter linearly are solved for, whatever their start.

    This is variable projection (Golub and Pereyra, 1973), with the simpler slopes of Kaufman (1975).
    """

    def solved(others: Array) -> Array:
        point = np.zeros(len(start))
        point[~is_linear] = others
        offsets, slopes = residuals(point)
        if (span := _span(slopes[:, is_linear])) is None or not math.isfinite(offsets.sum()):
            return np.full(len(start), np.nan)
        point[is_linear] = -(offsets @ span[0]) @ span[1]
        return point

    def projected(others: Array) -> tuple[Array, Array]:
        left_over, slopes = residuals(solved(others))
        if (span := _span(slopes[:, is_linear])) is None:
            return np.full(1, np.nan), slopes
        slopes = slopes[:, ~is_linear]
        apart = slopes - span[0] @ (span[0].T @ slopes)
        # What is left of a coefficient that the linear ones can stand in for is rounding, and no way to go.
        return left_over, apart * (_lengths(apart) > 100 * _RESOLVED * _lengths(slopes))

    found = minimise(
        projected, start[~is_linear], lower[~is_linear], upper[~is_linear], steps=steps, enough=max(enough, FLAT)
    )
    if found is None:
        return None
    whole = minimise(residuals, solved(found.point), lower, upper, steps=min(steps, 20), enough=enough)
    return whole and dataclasses.replace(whole, history=(*found.history[:-1], *whole.history))


def _span(columns: Array) -> tuple[Array, Array] | None:
    """An orthonormal frame for the columns, and the matrix from places in it to their coefficients."""
    if not math.isfinite((lengths := _lengths(columns)).sum()):
        return None
    lengths[lengths == 0] = 1
    left, values, right = _svd(columns / lengths)
    kept = values > _RESOLVED
    return left[:, kept], right[kept] / values[kept, None] / lengths
