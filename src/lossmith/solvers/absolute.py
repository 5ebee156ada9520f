"""Minimising a quadratic plus a sum of absolute values, exactly.

A primal-dual interior point (Mehrotra's predictor and corrector) finds out which terms are zero at the minimum.
The minimum itself then comes from holding just those terms at zero, and is checked against the conditions for one.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.solvers.curvature import Curvature

_MOST_STEPS = 100
_TO_BOUNDARY = 0.9995
_EPS = float(np.finfo(float).eps)


@dataclass(frozen=True, eq=False)
class Pieces:
    """g'd + d'Hd / 2 + sum |r + A d|, in a step d. `offsets` is r, and `slopes` is A, dense or sparse.

    `typical` is the size of a term that is not at zero.
    """

    gradient: Array
    hessian: Array
    offsets: Array
    slopes: Any
    typical: float = 1.0

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.gradient.sum() + self.hessian.sum() + self.offsets.sum() + self.slopes.sum()))

    def gain(self, step: Array) -> float:
        """How much lower the function is at `step` than at zero."""
        corners = np.abs(self.offsets + self.slopes @ step) - np.abs(self.offsets)
        return -float(self.gradient @ step + step @ self.hessian @ step / 2 + corners.sum())


@dataclass(frozen=True, eq=False)
class Minimum:
    """Each of `signs` is the slope of its absolute value: -1 or 1, or in between for the terms `at_zero`."""

    step: Array
    signs: Array
    at_zero: Array


def gram(matrix: Any, weights: Array) -> Array:
    """A' diag(w) A, dense."""
    product = (matrix.T * weights) @ matrix
    return product.toarray() if scipy.sparse.issparse(product) else product


def minimise(pieces: Pieces, guess: Minimum | None = None) -> Minimum:
    """The minimum, for a positive definite Hessian. `guess` is that of a similar function with the same terms."""
    size, count = len(pieces.gradient), len(pieces.offsets)
    if not count:
        return Minimum(-Curvature(pieces.hessian).solve(pieces.gradient), np.zeros(0), np.zeros(0, dtype=bool))
    if guess is not None and (found := on_face(pieces, Minimum(np.zeros(size), guess.signs, guess.at_zero))):
        return found
    path, tried = _Path(pieces), np.zeros(0)
    first_gap = path.gap
    for _ in range(_MOST_STEPS):
        sizes, slack = path.above + path.below, path.room_up * path.room_down
        if not path.advance():
            break
        # A term on its way to zero shrinks while its sign stays inside; any other does the opposite.
        at_zero = (path.above + path.below) / sizes < path.room_up * path.room_down / slack
        settled, tried = np.array_equal(at_zero, tried), at_zero
        if settled and (found := on_face(pieces, path.minimum(at_zero))):
            return found
        if path.gap < _EPS**1.5 * first_gap:
            break
    return path.minimum(tried if len(tried) else np.zeros(count, dtype=bool))


def on_face(pieces: Pieces, near: Minimum) -> Minimum | None:
    """The minimum among steps that keep the signs of `near` and its terms at zero, if no other step is lower."""
    at_zero, step = near.at_zero, near.step
    rows = np.flatnonzero(at_zero)
    slopes, offsets, signs = pieces.slopes[rows], pieces.offsets[rows], near.signs.copy()
    # The method of multipliers needs no decision on the rank of the terms, which ties make doubtful.
    # Terms whose sign has little room left take little of the correction.
    whole = np.asarray((pieces.slopes**2).sum(axis=0)) / pieces.typical + np.abs(pieces.hessian.diagonal())
    lengths = (slopes**2) @ (1 / np.where(whole > 0, whole, 1))
    stiffness = 1e6 * np.maximum(1 - signs[rows] ** 2, 1e-3) / np.where(lengths > 0, lengths, 1)
    matrix = pieces.hessian + gram(slopes, stiffness)
    if not np.isfinite(matrix).all() or (curvature := Curvature(matrix)).downhill() is not None:
        return None
    for _ in range(3):
        force = pieces.gradient + pieces.hessian @ step + signs @ pieces.slopes
        miss = offsets + slopes @ step
        change = -curvature.solve(force + (stiffness * miss) @ slopes)
        step = step + change
        signs[rows] += stiffness * (miss + slopes @ change)
    values = pieces.offsets + pieces.slopes @ step
    blur = 1e3 * _EPS * (np.abs(pieces.offsets) + abs(pieces.slopes) @ np.abs(step))
    wrong = np.where(at_zero, np.abs(values), -signs * values) - blur
    if not (np.abs(signs).max(initial=0) <= 1 + 1e-9 and wrong.max(initial=0) <= 1e-13 * pieces.typical):
        return None
    return Minimum(step, np.clip(signs, -1, 1), at_zero)


class _Path:
    """Each term is `above - below`, both positive. Its sign is `room_down - 1`, and also `1 - room_up`."""

    def __init__(self, pieces: Pieces) -> None:
        self.pieces, self.step = pieces, np.zeros(len(pieces.gradient))
        offsets, margin = pieces.offsets, 0.3 * pieces.typical
        spread = np.sqrt(offsets**2 + margin**2) + margin
        self.above, self.below = (spread + offsets) / 2, (spread - offsets) / 2
        self.room_up, self.room_down = 2 * self.below / spread, 2 * self.above / spread
        self.gap = self._gap(self.above, self.below, self.room_up, self.room_down)

    def minimum(self, at_zero: Array) -> Minimum:
        signs = (self.room_down - self.room_up) / 2
        return Minimum(self.step, np.where(at_zero, signs, np.sign(self.above - self.below)), at_zero)

    def advance(self) -> bool:
        """Take one step along the central path, unless rounding has made that impossible."""
        pieces, above, below, up, down = self.pieces, self.above, self.below, self.room_up, self.room_down
        above_rate, below_rate = above / up, below / down
        weights = 1 / (above_rate + below_rate)
        matrix = pieces.hessian + gram(pieces.slopes, weights)
        if not np.isfinite(matrix).all():
            return False
        curvature, values = Curvature(matrix), pieces.offsets + pieces.slopes @ self.step
        force, signs = pieces.gradient + pieces.hessian @ self.step, (down - up) / 2

        def direction(above_aim: Any, below_aim: Any) -> tuple[Array, Array, Array, Array, float]:
            pull = weights * (values - above_aim + below_aim)
            step = -curvature.solve(force + (signs + pull) @ pieces.slopes)
            sign = pull + weights * (pieces.slopes @ step)
            rise, fall = above_aim - above + above_rate * sign, below_aim - below - below_rate * sign
            fastest = max(-(rise / above).min(), -(fall / below).min(), (sign / up).max(), -(sign / down).min())
            return step, sign, rise, fall, min(1, _TO_BOUNDARY / fastest) if fastest > 0 else 1

        _, sign, rise, fall, length = direction(0, 0)
        hoped = self._gap(above + length * rise, below + length * fall, up - length * sign, down + length * sign)
        aim = self.gap * (hoped / self.gap) ** 3
        step, sign, rise, fall, length = direction((aim + rise * sign) / up, (aim - fall * sign) / down)
        if not np.isfinite(step).all():
            return False
        self.step = self.step + length * step
        self.above, self.below = above + length * rise, below + length * fall
        self.room_up, self.room_down = up - length * sign, down + length * sign
        self.gap = self._gap(self.above, self.below, self.room_up, self.room_down)
        return True

    @staticmethod
    def _gap(above: Array, below: Array, up: Array, down: Array) -> float:
        return float(above @ up + below @ down) / (2 * len(above))
