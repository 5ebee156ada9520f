"""Minimising a smooth objective plus sum(absolute * |b| + squared * b**2 / 2), with exact zeros.

Each step minimises a quadratic model plus the penalty exactly, by searching over the signs of the coefficients.
Along a path of penalties the model is kept, corrected by BFGS, and made afresh only when it stops predicting well.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from lossmith.arrays import Array
from lossmith.solvers.arrow import unbent
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.newton import rounding
from lossmith.solvers.objective import Evaluation, Objective

_STEPS, _REACH, _OVERFLOWING = 150, 3.0, 1e290
# A zero whose gradient is less than this share of its threshold is not expected to move in one step.
_NEARLY_FREE = 0.8
# Gives repeated columns, or more columns than rows, a unique step. It does not move the optimum.
_DAMPING = 1e-10
# A step that leaves more than this share of the decrement came from a Hessian that is out of date.
_STALE = 0.05


@dataclass(frozen=True)
class Weights:
    absolute: Array
    squared: Array

    def __getitem__(self, places: Array) -> Weights:
        return Weights(self.absolute[places], self.squared[places])

    def __call__(self, point: Array) -> float:
        return float(self.absolute @ np.abs(point) + self.squared @ point**2 / 2)


def _among(square: Array, marks: Array) -> Array:
    return square.compress(marks, axis=0).compress(marks, axis=1)


def _definite(hessian: Array, marks: Array, added: Array) -> Array:
    """Some rows and columns, with `added` on the diagonal, such that a step on them is unique and descends."""
    part = _among(hessian, marks)
    diagonal = part.reshape(-1)[:: len(part) + 1]
    diagonal += added[marks]
    diagonal *= 1 + _DAMPING
    if not len(part) or not lapack.dpotrf(part)[1]:
        return part
    part = unbent(part)
    return part + np.diag(_DAMPING * part.diagonal())


def along_quadratic(
    found: Evaluation, origin: Array, weights: Callable[[float], Weights], strengths: Array
) -> Iterator[Array]:
    """The minimum at each strength, for a quadratic that is `found` at `origin`. The weights are linear in strength.

    While its signs last, a lasso's minimum moves along a line, so one search serves many strengths.
    """
    point, everything, done = origin, np.ones(len(origin), dtype=bool), 0
    rates = weights(1.0).absolute
    is_lasso = np.array_equal(weights(1.0).squared, weights(0.0).squared)
    while done < len(strengths):
        if not (done and is_lasso):
            squared = weights(strengths[done]).squared
            hessian = _definite(found.hessian, everything, squared)
        gradient = found.gradient + found.hessian @ (point - origin) + squared * point
        start, point, done = point, sign_search(hessian, gradient, point, strengths[done] * rates), done + 1
        yield point
        if is_lasso and done < len(strengths):
            active, direction = (point != 0) | (rates == 0), np.zeros(len(point))
            direction[active] = Curvature(_among(hessian, active)).solve((rates * np.sign(point))[active])
            falls = strengths[done - 1] - strengths[done:, None]
            points = point + falls * direction
            slopes = gradient + hessian @ (point - start) + falls * (hessian @ direction)
            holds = np.where(
                active, (points * point > 0) | (rates == 0), np.abs(slopes) <= strengths[done:, None] * rates
            )
            if count := int(np.append(holds.all(axis=1), False).argmin()):
                point, done = points[count - 1], done + count
                yield from points[:count]


def sign_search(hessian: Array, gradient: Array, start: Array, absolute: Array) -> Array:
    """The minimum of the quadratic with this gradient at `start`, plus sum(absolute * |b|)."""
    if not absolute.any():
        return start - Curvature(hessian).solve(gradient)

    def value(at: Array) -> float:
        return float((at - start) @ (gradient + hessian @ (at - start) / 2) + absolute @ np.abs(at))

    point, signs, is_best_for_signs, one_at_a_time = start.copy(), np.sign(start), False, False
    for _ in range(100 + 10 * len(start)):
        slopes = gradient + hessian @ (point - start)
        active = (point != 0) | (absolute == 0)
        if is_best_for_signs:
            excess = np.where(active, 0, np.abs(slopes) / np.where(active, 1, absolute) - 1)
            if not (entering := excess > 1e-10).any():
                break
            # The worst zero alone is sure to move the right way; several together may not.
            entering &= excess == excess.max() if one_at_a_time else True
            signs[entering], active = -np.sign(slopes[entering]), active | entering
        while True:
            step = np.zeros(len(point))
            step[active] = -Curvature(_among(hessian, active)).solve((slopes + absolute * signs)[active])
            backwards = active & (absolute > 0) & (point == 0) & (step * signs <= 0)
            if not backwards.any():
                break
            active &= ~backwards
        if is_best_for_signs and not (active & entering).any():
            if one_at_a_time:
                break
            one_at_a_time = True
            continue
        crossing = (absolute > 0) & (point != 0) & ((point + step) * signs <= 0)
        is_best_for_signs, one_at_a_time = not crossing.any(), False
        if is_best_for_signs:
            point += step
            continue
        shares = np.where(crossing, -point / np.where(crossing, step, 1), np.inf)
        first = np.where(shares == shares.min(), 0, point + shares.min() * step)
        point = min(first, np.where(crossing, 0, point + step), key=value)
    return point


class Follower:
    """Follows the minimum as the penalty changes. It remembers the last point at which it saw the objective."""

    def __init__(self, objective: Objective, start: Array) -> None:
        self.objective, self.steps = objective, 0
        self.move_to(start)

    def move_to(self, point: Array) -> None:
        self.point, self.now, self.is_exact = point, self.objective.evaluate(point, 2), True

    def expected(self, point: Array) -> float:
        """The objective's own value at a point close by."""
        step = point - self.point
        return self.now.value + float(step @ (self.now.gradient + self.now.hessian @ step / 2))

    def minimise(self, weights: Weights, tolerance: float, movable: Array) -> Array | None:
        """The minimum over the coefficients marked as `movable`, or None if there is none within reach."""
        previous, unit = np.inf, min(self.objective.weight / self.objective.rows, 1)
        for _ in range(_STEPS):
            self.steps += 1
            if not (self.now.is_finite and np.abs(self.now.hessian).max(initial=0) < _OVERFLOWING):
                return None
            target, noise = self._target(weights, movable), rounding(self.objective, self.now.value)
            change = weights.absolute @ (np.abs(target) - np.abs(self.point))
            decrement = -float((self.now.gradient + weights.squared * self.point) @ (target - self.point) + change)
            is_stale = decrement > _STALE * previous
            if decrement <= max(tolerance * unit, noise * (is_stale and self.is_exact), 1e-3 * noise):
                return target
            if is_stale and not self.is_exact:
                self.move_to(self.point)
            elif self._advance(target, weights, decrement, exactly=is_stale):
                previous = decrement
            elif self.is_exact:
                return self.point if decrement < 1e3 * noise else None
            else:
                self.move_to(self.point)
        return None

    def _target(self, weights: Weights, movable: Array) -> Array:
        point, gradient = self.point, self.now.gradient + weights.squared * self.point
        free = movable & ((point != 0) | (np.abs(gradient) >= _NEARLY_FREE * weights.absolute))
        hessian, target = _definite(self.now.hessian, free, weights.squared), point.copy()
        target[free] = sign_search(hessian, gradient[free], point[free], weights.absolute[free])
        return target

    def _advance(self, target: Array, weights: Weights, decrement: float, exactly: bool) -> bool:
        step, before = target - self.point, self.now.value + weights(self.point)
        length, noise = _REACH / max(self.objective.reach(step), _REACH), rounding(self.objective, before)
        for _ in range(40):
            point = target if length == 1 else self.point + length * step
            found = self.objective.evaluate(point, 2 if exactly else 1)
            if found.is_finite and found.value + weights(point) <= before - 1e-4 * length * decrement + noise:
                hessian = found.hessian if exactly else self._corrected(length * step, found.gradient)
                self.point, self.now, self.is_exact = point, Evaluation(found.value, found.gradient, hessian), exactly
                return True
            length /= 3
            if not self.is_exact or length * decrement < noise:
                break
        return False

    def _corrected(self, step: Array, gradient: Array) -> Array:
        hessian, seen = self.now.hessian, gradient - self.now.gradient
        expected = hessian @ step
        if not 0 < 0.2 * (expected @ step) < seen @ step < 5 * (expected @ step):
            return hessian
        return hessian + np.outer(seen, seen / (seen @ step)) - np.outer(expected, expected / (expected @ step))


def freedom(hessian: Array, point: Array, weights: Weights) -> Array:
    """The effective degrees of freedom of each coefficient."""
    active = (point != 0) | (weights.absolute == 0)
    degrees = 1.0 * active
    if (squared := weights.squared[active]).any():
        degrees[active] -= squared * Curvature(unbent(_among(hessian, active)) + np.diag(squared)).inverse().diagonal()
    return degrees
