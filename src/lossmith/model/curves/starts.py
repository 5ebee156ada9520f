"""Least squares for a curve on rows in memory: the whole fit under Gaussian noise, and the start of any other."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.hypotheses.curve import Curve
from lossmith.hypotheses.designs.design import Design
from lossmith.solvers import marquardt
from lossmith.solvers.marquardt import Squares

_EPS = float(np.finfo(float).eps)
# Slopes that are nearer to dependent than this leave some parameter undetermined.
_DETERMINED = 1e-6
_RETRY_FACTORS, _RETRY_STEPS, _MOST_RETRIES = (10, 0.1, 1e3, 1e-3), 100, 24
_MOST_REORDERED = 12


@dataclass(frozen=True, eq=False)
class CurveSquares:
    """`start` is NaN for a parameter that was given none. `roots` are the square roots of the weights."""

    curve: Curve
    inputs: Design
    target: Array
    roots: Array
    start: Array
    lower: Array
    upper: Array

    def residuals(self, point: Array) -> tuple[Array, Array]:
        lines = self.curve.lines(point, self.inputs, 1)
        lines[0] -= self.target
        lines *= self.roots
        return lines[0], lines[1:].T

    @cached_property
    def is_linear(self) -> Array:
        return linear_parameters(self.curve, self.start, self.lower, self.upper)

    def blur(self, point: Array) -> float:
        """The sum of squares that rounding alone would leave."""
        sizes = np.abs(self.target * self.roots) + np.abs(self.residuals(point)[1]) @ np.abs(point)
        return _EPS**2 * float(sizes @ sizes)

    def has_converged(self, found: Squares) -> bool:
        """Within 1e-4 of a standard error, or of rounding."""
        return found.shortfall <= 1e-8 * found.squares / len(self.target) + self.blur(found.point)

    @np.errstate(all="ignore")
    def solve(self) -> Squares | None:
        """The best of the attempts, which end with the first that converges with every parameter determined."""
        best = None
        for found in filter(None, self._attempts()):
            is_sound = found.weakest > _DETERMINED and self.has_converged(found)
            if best is None or found.squares < best.squares * (1 + (1e-9 if is_sound else -1e-9)):
                best = found
                if is_sound:
                    break
        return None if best is None else self._as_started(best)

    def _as_started(self, found: Squares) -> Squares:
        """Two decays can swap places, and a width its sign, and the curve is the same. Keep to the start's choice."""
        others, start = np.flatnonzero(~self.is_linear), self.start
        changes = [([j], -1) for j in others] + [([a, b], 1) for a, b in itertools.combinations(others, 2)]
        for places, sign in changes * 2 if len(others) <= _MOST_REORDERED else ():
            point = found.point.copy()
            point[places] = sign * point[places[::-1]]
            is_inside = (self.lower <= point).all() and (point <= self.upper).all()
            if is_inside and (point - found.point)[places] @ start[places] > 0:
                other = marquardt.minimise_separable(
                    self.residuals, point, self.lower, self.upper, self.is_linear, steps=0
                )
                if other is not None and other.squares <= found.squares * (1 + 1e-9) + self.blur(found.point):
                    found = dataclasses.replace(other, history=found.history[:-1] + other.history[-1:])
        return found

    def _attempts(self) -> Iterator[Squares | None]:
        start, bounds = np.where(np.isnan(self.start), 1, self.start), (self.lower, self.upper)
        if self.is_linear.any():
            yield marquardt.minimise_separable(self.residuals, start, *bounds, self.is_linear)
        yield marquardt.minimise(self.residuals, start, *bounds)
        # A start in the wrong units leaves the curve flat, and a start at zero often does.
        for other in _rescaled(start, np.flatnonzero(~self.is_linear))[:_MOST_RETRIES]:
            other = np.clip(other, *bounds)
            yield marquardt.minimise_separable(self.residuals, other, *bounds, self.is_linear, steps=_RETRY_STEPS)


def _rescaled(start: Array, among: Array) -> list[Array]:
    groups: Sequence[Array] = [among, *among[:, None]] if len(among) > 1 else list(among[:, None])
    starts = []
    for factor in _RETRY_FACTORS:
        for group in groups:
            starts.append(start.copy())
            starts[-1][group] = factor * np.where(start[group], start[group], 0.1)
    return starts


def linear_parameters(curve: Curve, start: Array, lower: Array, upper: Array) -> Array:
    """Which parameters can be solved for: they enter linearly and have no bounds. Any without a start must."""
    unbounded = np.flatnonzero((lower == -math.inf) & (upper == math.inf))
    is_linear = np.zeros(len(start), dtype=bool)
    is_linear[curve.linear_among(sorted(unbounded.tolist(), key=lambda j: not math.isnan(start[j])))] = True
    if lacking := [curve.parameters[j] for j in np.flatnonzero(np.isnan(start) & ~is_linear)]:
        raise InputError(f"{listed(lacking)} needs a start value, since the curve is not linear in it.")
    return is_linear
