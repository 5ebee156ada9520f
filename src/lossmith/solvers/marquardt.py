"""Nonlinear least squares: Levenberg-Marquardt in a trust region, with bounds and variable projection."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossmith.arrays import Array

# From a point to its residuals, and their slopes: a row per residual, a column per coefficient.
Residuals = Callable[[Array], tuple[Array, Array]]

_EPS = float(np.finfo(float).eps)
# With columns of length 1, a smaller singular value than this is rounding.
_RESOLVED = 1e-13


@dataclass(frozen=True, eq=False)
class Squares:
    """`shortfall` is the sum of squares that a Gauss-Newton step from `point` would still remove.

    `weakest` is the smallest singular value of the slopes, scaled to length 1, of the coefficients not at a bound.
    """

    point: Array
    squares: float
    shortfall: float
    weakest: float
    history: tuple[float, ...]


class _Linearised:
    """The residuals to first order, in the coefficients that no bound holds back."""

    def __init__(self, point: Array, found: tuple[Array, Array], bounds: tuple[Array, Array], scale: Array) -> None:
        self.point, (self.residuals, self.slopes), self.bounds = point, found, bounds
        self.squares, pull = float(self.residuals @ self.residuals), self.residuals @ self.slopes
        self.free = ~(((point <= bounds[0]) & (pull > 0)) | ((point >= bounds[1]) & (pull < 0)))
        size = int(self.free.sum())
        triangle: Any = np.linalg.qr(np.column_stack([self.slopes[:, self.free], self.residuals]), mode="r")
        self.triangle, self.target = triangle[:size, :size], triangle[:size, size]
        self.lengths = np.linalg.norm(self.slopes, axis=0)
        self.scale = np.maximum(scale, self.lengths)
        values, along, _ = self._decomposed(self.lengths)
        self.shortfall, self.weakest = (
            float(along[values > _RESOLVED] @ along[values > _RESOLVED]),
            values.min(initial=1),
        )

    def _decomposed(self, scale: Array) -> tuple[Array, Array, Array]:
        scale = np.where(scale > 0, scale, 1)[self.free]
        left, values, right = np.linalg.svd(self.triangle / scale, full_matrices=False)
        return values, self.target @ left, right.T / scale[:, None]

    def trial(self, radius: float) -> Array:
        """The best point within a scaled distance, brought back inside the bounds."""
        values, along, right = self._decomposed(self.scale if radius < math.inf else self.lengths)
        kept = values > _RESOLVED * values.max(initial=0)
        values, along, right, damping = values[kept], along[kept], right[:, kept], 0.0
        for _ in range(30):
            step = -values * along / (values**2 + damping)
            if (length := float(np.linalg.norm(step))) <= 1.1 * radius:
                break
            # Newton's method on 1 / length, which is nearly linear in the damping.
            damping += (length / radius - 1) / float(((step / length) ** 2 / (values**2 + damping)).sum())
        point = self.point.copy()
        point[self.free] += right @ step
        return np.clip(point, *self.bounds)


def minimise(residuals: Residuals, start: Array, lower: Array, upper: Array, *, steps: int = 1_000) -> Squares | None:
    """The least squares that can be reached from `start`, or None if the residuals are not finite there."""

    def at(point: Array, scale: Array, ceiling: float = math.inf) -> _Linearised | None:
        found = residuals(point) if np.isfinite(point).all() else None
        if found is None or not (found[0] @ found[0] < ceiling and np.isfinite(np.square(found[1]).sum())):
            return None
        return _Linearised(point, found, (lower, upper), scale)

    if (now := at(start, np.zeros(len(start)))) is None:
        return None
    history, radius = [now.squares], float(np.linalg.norm(now.scale * start)) or math.sqrt(now.squares)
    for _ in range(steps):
        if now.shortfall <= 1e-11 * now.squares or not radius > _EPS * np.linalg.norm(now.scale * now.point):
            break
        point = now.trial(radius)
        change, length = now.slopes @ (point - now.point), float(np.linalg.norm(now.scale * (point - now.point)))
        hoped, after = -float(change @ (2 * now.residuals + change)), at(point, now.scale, now.squares)
        ratio = 0 if after is None or hoped <= 0 else (now.squares - after.squares) / hoped
        radius = min(radius, length) / 4 if ratio < 0.25 else max(radius, 2 * length) if ratio > 0.75 else radius
        if after is not None:
            now = after
            history.append(now.squares)
    # The sum of squares is now too flat to judge a step by. What a step leaves to gain still shows.
    for _ in range(60):
        after = at(now.trial(math.inf), now.scale, now.squares + max(1e-9 * now.squares, 4 * now.shortfall))
        if after is None or after.shortfall >= 0.95 * now.shortfall or after.shortfall > 1e-3 * now.squares:
            break
        now = after
    return Squares(now.point, now.squares, now.shortfall, now.weakest, (*history[:-1], now.squares))


def minimise_separable(
    residuals: Residuals, start: Array, lower: Array, upper: Array, is_linear: Array, *, steps: int = 1_000
) -> Squares | None:
    """As `minimise`, but at every step the coefficients that enter linearly are solved for, whatever their start.

    This is variable projection (Golub and Pereyra, 1973), with the simpler slopes of Kaufman (1975).
    """

    def solved(others: Array) -> tuple[Array, Array]:
        point = np.zeros(len(start))
        point[~is_linear] = others
        offsets, slopes = residuals(point)
        lengths = np.linalg.norm(slopes[:, is_linear], axis=0)
        if not np.isfinite(lengths.sum() + offsets.sum()):
            return np.full(len(start), np.nan), np.zeros((len(offsets), 0))
        lengths = np.where(lengths > 0, lengths, 1)
        left, values, right = np.linalg.svd(slopes[:, is_linear] / lengths, full_matrices=False)
        kept = values > _RESOLVED
        point[is_linear] = -(offsets @ left[:, kept] / values[kept]) @ right[kept] / lengths
        return point, left[:, kept]

    def projected(others: Array) -> tuple[Array, Array]:
        point, span = solved(others)
        left_over, slopes = residuals(point)
        slopes = slopes[:, ~is_linear]
        apart = slopes - span @ (span.T @ slopes)
        # What is left of a coefficient that the linear ones can stand in for is rounding, and no way to go.
        return left_over, apart * (np.linalg.norm(apart, axis=0) > 100 * _RESOLVED * np.linalg.norm(slopes, axis=0))

    found = minimise(projected, start[~is_linear], lower[~is_linear], upper[~is_linear], steps=steps)
    whole = None if found is None else minimise(residuals, solved(found.point)[0], lower, upper, steps=min(steps, 20))
    if found is None or whole is None:
        return None
    return Squares(whole.point, whole.squares, whole.shortfall, whole.weakest, (*found.history[:-1], *whole.history))
