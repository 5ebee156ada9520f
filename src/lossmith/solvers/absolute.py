"""Minimising a quadratic plus a sum of absolute values, exactly.

A primal-dual interior point (Mehrotra's predictor and corrector) finds out which terms are zero at the minimum.
The minimum itself then comes from holding just those terms at zero, and is checked against the conditions for one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers.curvature import Curvature

_MOST_STEPS = 100
_TO_BOUNDARY = 0.9995
_SIDES = np.array([[1.0], [-1.0]])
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
    """Each of `signs` is the slope of its absolute value: -1 or 1, or in between for the terms `at_zero`.

    One that `is_exact` has met the conditions for a minimum. Any other is as near as rounding let the path come.
    """

    step: Array
    signs: Array
    at_zero: Array
    is_exact: bool = False


def gram(matrix: Any, weights: Array) -> Array:
    """A' diag(w) A, dense."""
    product = (matrix.T * weights) @ matrix
    return product if isinstance(product, np.ndarray) else product.toarray()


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
        if (at_zero := path.advance()) is None:
            break
        settled, tried = at_zero.tobytes() == tried.tobytes(), at_zero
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
    return Minimum(step, np.clip(signs, -1, 1), at_zero, is_exact=True)


class _Path:
    """`state` has four positive lines. A term is `above - below`, and its sign is `down - 1` and also `1 - up`."""

    def __init__(self, pieces: Pieces) -> None:
        self.pieces, self.step = pieces, np.zeros(len(pieces.gradient))
        offsets, margin = pieces.offsets, 0.3 * pieces.typical
        spread = np.sqrt(offsets**2 + margin**2) + margin
        parts = (spread + _SIDES * offsets) / 2
        self.state = np.concatenate([parts, 2 * parts[::-1] / spread])
        self.gap = self._gap(self.state)

    def minimum(self, at_zero: Array) -> Minimum:
        above, below, up, down = self.state
        return Minimum(self.step, np.where(at_zero, (down - up) / 2, np.sign(above - below)), at_zero)

    def advance(self) -> Array | None:
        """Take one step along the central path, unless rounding forbids, and say which terms are heading for zero."""
        pieces, state, slopes = self.pieces, self.state, self.pieces.slopes
        parts, rooms = state[:2], state[2:]
        rates = parts / rooms
        weights = 1 / (rates[0] + rates[1])
        matrix = pieces.hessian + gram(slopes, weights)
        if not math.isfinite(matrix.sum()):
            return None
        curvature, values, change = Curvature(matrix), pieces.offsets + slopes @ self.step, np.empty_like(state)
        force, signs = pieces.gradient + pieces.hessian @ self.step, (rooms[1] - rooms[0]) / 2

        def direction(pull: Array, aims: Array) -> tuple[Array, float]:
            step = -curvature.solve(force + (signs + pull) @ slopes)
            np.add(pull, weights * (slopes @ step), out=change[3])
            np.negative(change[3], out=change[2])
            np.subtract(aims, rates * change[2:], out=change[:2])
            fastest = -float((change / state).min())
            return step, min(1, _TO_BOUNDARY / fastest) if fastest > 0 else 1

        length = direction(weights * values, -parts)[1]
        aim = self.gap * (self._gap(state + length * change) / self.gap) ** 3
        aims = (aim - change[:2] * change[2:]) / rooms
        step, length = direction(weights * (values - aims[0] + aims[1]), aims - parts)
        if not math.isfinite(step.sum()):
            return None
        self.step, self.state = self.step + length * step, state + length * change
        self.gap, (above, below, up, down) = self._gap(self.state), self.state
        # A term on its way to zero shrinks while its sign stays inside; any other does the opposite.
        return (above + below) / (parts[0] + parts[1]) < up * down / (rooms[0] * rooms[1])

    @staticmethod
    def _gap(state: Array) -> np.float64:
        return np.vdot(state[:2], state[2:]) / state[:2].size
