"""Under Gaussian noise of one spread, a single pass over the rows tells the loss of every linear mean."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lossmith.arrays import Array
from lossmith.families.catalogue.real import gaussian
from lossmith.hypotheses.grouped import Grouped
from lossmith.model.objective import LikelihoodObjective
from lossmith.solvers.arrow import diagonal_places, parts
from lossmith.solvers.objective import Evaluation

# Terms this many times larger than the loss that they add up to would blur it, and the rows are read again.
_CANCELLING = 300.0
_FAR_SCALE = 100.0


@dataclass(frozen=True, eq=False)
class Quadratic:
    """The loss near `point`: `value` there, with the `gradient` and `hessian` (an arrow) of its mean's coefficients.

    `scale` is the place of log sigma, if that is free, and `squares` the part of the value that shrinks as it grows.
    """

    point: Array
    value: float
    gradient: Array
    hessian: Array
    runs: int
    weight: float
    scale: int | None = None
    squares: float = 0.0

    @staticmethod
    def through(point: Array, found: Evaluation, runs: int, weight: float, scale: int | None) -> Quadratic:
        if scale is None:
            return Quadratic(point.copy(), found.value, found.gradient, found.hessian, runs, weight)
        gradient, hessian = found.gradient.copy(), found.hessian.copy()
        gradient[scale] = hessian[scale] = hessian[:, scale] = 0
        return Quadratic(
            point.copy(), found.value, gradient, hessian, runs, weight, scale, found.hessian[scale, scale] / 4
        )

    @cached_property
    def _diagonal(self) -> Array:
        return self.hessian[diagonal_places(self.hessian, self.runs)]

    def at(self, point: Array, order: int) -> Evaluation | None:
        """None where the point is too far away to be judged from here."""
        step, runs = point - self.point, self.runs
        shift = 0.0 if self.scale is None else float(step[self.scale])
        if not abs(shift) < _FAR_SCALE:
            return None
        factor, bend = math.exp(-2 * shift), _times(self.hessian, runs, step)
        squares = factor * (self.squares + float(step @ (self.gradient + bend / 2)))
        value = self.value - self.squares + squares + self.weight * shift
        terms = self.squares + factor * (self.squares + self._diagonal @ step**2)
        if not terms < _CANCELLING * (abs(squares) + self.weight) or (self.scale is not None and squares < 0):
            return None
        gradient, hessian = factor * (self.gradient + bend), factor * self.hessian if order == 2 else np.zeros(0)
        if self.scale is not None:
            if order == 2:
                shared = hessian.shape[1] - runs
                hessian[:, self.scale], hessian[self.scale, :shared] = -2 * gradient, -2 * gradient[:shared]
                hessian[self.scale, self.scale] = 4 * squares
            gradient[self.scale] = self.weight - 2 * squares
        return Evaluation(value, gradient if order else np.zeros(0), hessian)


def _times(hessian: Array, runs: int, vector: Array) -> Array:
    if not runs:
        return hessian @ vector
    square, border, own = parts(hessian, runs)
    shared, effects = vector[: len(square)], vector[len(square) :].reshape(runs, -1)
    below = border @ shared + np.einsum("gab,bg->ag", own, effects)
    return np.concatenate([square @ shared + sum(e @ b for e, b in zip(effects, border, strict=True)), below.ravel()])


@dataclass(frozen=True, eq=False)
class SquaresObjective(LikelihoodObjective):
    """It reads the rows only when asked about a point that fits them far better than the last one it read them at."""

    _known: list[Quadratic] = field(default_factory=list, init=False, repr=False)

    def evaluate(self, point: Array, order: int) -> Evaluation:
        with np.errstate(all="ignore"):
            if self._known and (known := self._known[0].at(point, order)) is not None:
                return known
        if (found := super().evaluate(point, 2)).is_finite:
            hypothesis = self.loss.hypothesis
            scale = hypothesis.spans[1].start if 1 in hypothesis.spans else None
            runs = len(hypothesis.runs) if isinstance(hypothesis, Grouped) else 0
            self._known[:] = [Quadratic.through(point, found, runs, self.weight, scale)]
        return found


def by_squares(objective: LikelihoodObjective) -> SquaresObjective | None:
    """The same objective of a linear hypothesis, in a form that needs fewer passes if it has one."""
    likelihood, hypothesis = objective.loss.likelihood, objective.loss.hypothesis
    if likelihood.family.log_density != gaussian.log_density or likelihood.link_names[0] != "identity":
        return None
    if (span := hypothesis.spans.get(1)) is not None:
        is_constant = hypothesis.constant(objective.batches.first.designs)[1] and span.stop - span.start == 1
        if not (is_constant and likelihood.link_names[1] == "log"):
            return None
    return SquaresObjective(objective.loss, objective.batches)
