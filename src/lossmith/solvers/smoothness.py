"""Gaussian priors whose strengths maximise the marginal likelihood, by the generalised Fellner-Schall update.

Prior j adds strength[j] * sum(roughness[j] * b**2) / 2 to the loss. At the optimum, twice what it adds equals the
degrees of freedom that it leaves to its coefficients, and the update multiplies the strength by their ratio. It is
run to convergence on the quadratic model of each Newton step, so that it costs no passes over the rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers import newton
from lossmith.solvers.arrow import Arrow, diagonal_places, parts, plus_diagonal, unbent
from lossmith.solvers.objective import Evaluation, Objective, Solution, Stop

_ROUNDS, _UPDATES = 120, 40
# After each run of this many rounds, updates are taken in smaller parts, which ends any cycle.
_PATIENCE = 20
# How far the log of a strength may move on the word of one quadratic model, and in one update.
_TRUST, _STRIDE = 2.0, 2.0
# With fewer degrees of freedom than this a term is as good as gone, and its strength need grow no further.
_VANISHED = 1e-4
# Degrees of freedom further below zero than this are not rounding.
_STARVED = 1e-3
# A fall in the penalised loss, after the strengths have moved, that is not worth another round.
_SETTLED = 2e-4
# The stiffness of a constraint, in multiples of the precision with which the data estimate what it constrains.
_STIFFNESS = (1e1, 1e4, 1e7)


@dataclass(frozen=True, eq=False)
class Posterior:
    """The objective plus sum(precision * b**2) / 2 + tilt @ b, and a spring on each negative entry of walls @ b.

    Its Hessian is an arrow of `runs` runs. `damping` is added to the diagonal to keep some coefficients in place.
    """

    objective: Objective
    runs: int
    precision: Array
    tilt: Array
    walls: Array = field(default_factory=lambda: np.zeros((0, 0)))
    damping: Array | float = 0.0

    @property
    def rows(self) -> int:
        return self.objective.rows

    @property
    def weight(self) -> float:
        return self.objective.weight

    def reach(self, step: Array) -> float:
        return self.objective.reach(step)

    def drift(self, step: Array) -> float:
        return self.objective.drift(step)

    def pressed(self, point: Array) -> Array:
        return self.walls[self.walls @ point[: self.walls.shape[1]] < 0]

    def evaluate(self, point: Array, order: int) -> Evaluation:
        found, pressed, count = self.objective.evaluate(point, order), self.pressed(point), self.walls.shape[1]
        pull = self.precision * point
        pull[:count] += pressed @ point[:count] @ pressed
        gradient, hessian = found.gradient + pull + self.tilt if order else found.gradient, found.hessian
        if order == 2:
            hessian = plus_diagonal(hessian, self.runs, self.precision + self.damping)
            hessian[:count, :count] += pressed.T @ pressed
        return Evaluation(found.value + float((pull / 2 + self.tilt) @ point), gradient, hessian)

    def minimise(self, start: Array, tolerance: float, steps: int = 300, rough: bool = False) -> Solution:
        factorise = functools.partial(Arrow, runs=self.runs)
        return newton.minimise(self, start, tolerance=tolerance, steps=steps, rough=rough, factorise=factorise)

    def degrees(self, point: Array) -> Array:
        """The effective degrees of freedom of each coefficient."""
        pressed, count = self.pressed(point), self.walls.shape[1]
        information = _information(self.objective.evaluate(point, 2).hessian, self.runs, self.precision)
        hessian = plus_diagonal(information, self.runs, self.precision)
        hessian[:count, :count] += pressed.T @ pressed
        arrow = Arrow(hessian, self.runs)
        degrees = 1 - self.precision * arrow.variances()
        degrees[:count] -= np.einsum("ij,ij->j", pressed @ arrow.covariance[:count, :count], pressed)
        return degrees


@dataclass(frozen=True, eq=False)
class Priors:
    """`roughness` has a row per prior, and `fixed` is precision of known strength.

    `leading` marks the coefficients that start with more freedom. `tilt` gives the gradient of the marginal
    likelihood's determinant, from a point, its degrees of freedom and its curvature.
    """

    roughness: Array
    fixed: Array
    runs: int
    leading: Array
    tilt: Callable[[Array, Array, Arrow], Array]

    def precision(self, logs: Array) -> Array:
        return np.exp(logs) @ self.roughness + self.fixed


def first_guess(objective: Objective, priors: Priors, start: Array, stages: Sequence[Array]) -> Array:
    """A point near enough for the quadratic model to tell something, reached under moderate priors.

    Each of the `stages` marks the coefficients that move in it.
    """
    point, zero = start, np.zeros(len(start))
    for moving in stages:
        found = objective.evaluate(point, 2)
        if moving.any() and found.is_finite:
            sizes = np.abs(found.hessian[diagonal_places(found.hessian, priors.runs)])
            precision = priors.precision(_moderate(found.hessian, priors))
            damping = np.where(moving, 0, 1e6 * np.minimum(sizes, 1e300))
            posterior = Posterior(objective, priors.runs, precision, zero, damping=damping)
            point = stepped(posterior, point, 0.01 * objective.rows, 30).point
    return point


def choose(
    objective: Objective, priors: Priors, start: Array, is_near: bool = False, settled: float = _SETTLED
) -> tuple[Posterior, Solution]:
    """The posterior under the best strengths, and a point close to its mode."""
    point, found, tilt = start, objective.evaluate(start, 2), np.zeros(len(start))
    if not found.is_finite:
        stuck = Solution(point, found.value, Stop.BAD_START, (found.value,), tilt)
        return Posterior(objective, priors.runs, tilt, tilt), stuck
    logs, history = _moderate(found.hessian, priors), [found.value]
    caution, last, floor = np.ones(len(logs)), np.zeros(len(logs)), logs - 40
    for turn in range(_ROUNDS):
        trust = 4 * _TRUST if is_near and not turn else _TRUST
        wanted, degrees, arrow = _updated(
            found, point, tilt, priors, logs, np.maximum(logs - trust, floor), logs + trust
        )
        change = wanted - logs
        # A strength that swings back as far as it came is being misled by the quadratic model.
        caution = np.where(
            change * last < -0.5 * last**2, caution / 2, np.minimum(1.2 * caution, 1 / (1 + turn // _PATIENCE))
        )
        logs, last = logs + caution * change, change
        tilt = tilt + (priors.tilt(point, degrees, arrow) - tilt) / (1 + turn // _PATIENCE)
        posterior = Posterior(objective, priors.runs, priors.precision(logs), tilt)
        solution = stepped(posterior, point, 0, 1)
        point, found = solution.point, objective.evaluate(solution.point, 2)
        history.append(found.value)
        fall = solution.history[0] - solution.value - newton.rounding(objective, found.value)
        if fall < settled and (change > -0.99 * trust).all():
            return posterior, dataclasses.replace(solution, stop=Stop.CONVERGED, history=tuple(history))
    return posterior, dataclasses.replace(solution, stop=Stop.STEP_LIMIT, history=tuple(history))


def stepped(posterior: Posterior, start: Array, tolerance: float, steps: int) -> Solution:
    """A few Newton steps. The last is taken on trust, and so is taken back if it leaves the domain."""
    solution = posterior.minimise(start, tolerance, steps, rough=True)
    if posterior.objective.evaluate(solution.point, 2).is_finite:
        return solution
    return dataclasses.replace(solution, point=solution.point - solution.step)


def confine(posterior: Posterior, point: Array, constraints: Array) -> tuple[Posterior, Array]:
    """The posterior with springs so stiff that constraints @ b is not below zero, and a point near its mode."""
    covariance = Arrow(posterior.evaluate(point, 2).hessian, posterior.runs).covariance
    errors = np.sqrt(np.einsum("ij,ij->i", constraints @ covariance, constraints))
    for stiffness in _STIFFNESS:
        posterior = dataclasses.replace(posterior, walls=constraints * (np.sqrt(stiffness) / errors[:, None]))
        point = stepped(posterior, point, 1e-8, 100).point
    return posterior, point


def _moderate(hessian: Array, priors: Priors) -> Array:
    """Log strengths that leave half the freedom of a leading term, and a fifth of any other's."""
    sizes, logs = np.abs(hessian[diagonal_places(hessian, priors.runs)]), []
    for roughness in priors.roughness:
        used = (roughness > 0) & (sizes > 0)
        share = 0.5 if priors.leading[used].any() else 0.8
        logs.append(np.quantile(np.log(sizes[used] / roughness[used]), share) if used.any() else 0.0)
    return np.array(logs)


def _information(hessian: Array, runs: int, precision: Array) -> Array:
    """The Hessian without the negative curvature that the observed one can have where only the prior holds it."""
    information = hessian.copy()
    square, _, own = parts(information, runs)
    own[:] = unbent(own)
    left = square
    if runs:
        on_groups = precision * (np.arange(len(precision)) >= len(square))
        left = Arrow(plus_diagonal(information, runs, on_groups), runs).hessian
    square += unbent(left) - left
    return information


def _updated(
    found: Evaluation, point: Array, tilt: Array, priors: Priors, logs: Array, low: Array, high: Array
) -> tuple[Array, Array, Arrow]:
    """The best log strengths within bounds for the quadratic model at `point`, with the freedom and curvature there."""
    roughness, runs = priors.roughness, priors.runs
    information = _information(found.hessian, runs, priors.precision(logs))
    boost, last = np.ones(len(logs)), np.zeros(len(logs))
    for _ in range(_UPDATES):
        strengths, precision = np.exp(logs), priors.precision(logs)
        arrow = Arrow(plus_diagonal(information, runs, precision), runs)
        mode = point - arrow.solve(found.gradient + tilt + precision * point)
        degrees = 1 - precision * arrow.variances()
        left = strengths * (roughness @ (degrees / np.where(precision > 0, precision, 1)))
        with np.errstate(all="ignore"):
            wish = np.nan_to_num(np.log(np.maximum(left, 1e-3 * _VANISHED) / (strengths * (roughness @ mode**2))))
        # Freedom well below zero means that the scale is still taking up what these effects should explain.
        is_idle = (left > -_STARVED) & (left <= 0)
        wish = np.where(left < _VANISHED, np.minimum(wish, 0) * ~is_idle, wish).clip(-_STRIDE, _STRIDE)
        # The plain update creeps where the optimum is flat or at infinity, so a run of like steps lengthens.
        boost = np.where(wish * last > 0, 2 * boost, np.maximum(boost / 4, 1))
        moved = np.clip(logs + np.clip(boost * wish, -_STRIDE, _STRIDE), low, high)
        if (np.minimum(np.abs(wish), np.abs(moved - logs)) * np.sqrt(np.maximum(left, 1)) < 2e-3).all():
            break
        logs, last = moved, wish
    return logs, degrees, arrow
