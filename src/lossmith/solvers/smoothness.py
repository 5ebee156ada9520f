"""Gaussian priors whose strengths maximise the marginal likelihood, by the generalised Fellner-Schall update.

Prior j adds strength[j] * sum(roughness[j] * b**2) / 2 to the loss. At the optimum, twice what it adds equals the
degrees of freedom that it leaves to its coefficients, and the update multiplies the strength by their ratio. It is
run to convergence on the quadratic model of each Newton step, so that it costs no passes over the rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.solvers import newton
from lossmith.solvers.arrow import Arrow, diagonal_places, parts, plus_diagonal, unbent
from lossmith.solvers.objective import Evaluation, Objective, Solution, Stop

_ROUNDS, _UPDATES = 120, 40
# The change in the log of a strength by which a derivative is taken.
_NUDGE = 1e-3
_ROUNDING = 4 * float(np.finfo(float).eps)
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
# A squared distance from the mode, in standard errors, at which a search that can go no further has failed.
_STUCK = 0.1
# A wall counts as holding to one part in this many of a standard error, so that two which nearly coincide are one.
_STIFFNESS = 100.0


@dataclass(frozen=True, eq=False)
class Posterior:
    """The objective plus sum(precision * b**2) / 2 + tilt @ b.

    Its Hessian is an arrow of `runs` runs. `damping` is added to the diagonal to keep some coefficients in place.
    """

    objective: Objective
    runs: int
    precision: Array
    tilt: Array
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

    def evaluate(self, point: Array, order: int) -> Evaluation:
        found, pull = self.objective.evaluate(point, order), self.precision * point
        gradient = found.gradient + pull + self.tilt if order else found.gradient
        hessian = (
            plus_diagonal(found.hessian, self.runs, self.precision + self.damping) if order == 2 else found.hessian
        )
        return Evaluation(found.value + float((pull / 2 + self.tilt) @ point), gradient, hessian)

    def minimise(self, start: Array, tolerance: float, steps: int = 300, rough: bool = False) -> Solution:
        factorise = functools.partial(Arrow, runs=self.runs)
        return newton.minimise(self, start, tolerance=tolerance, steps=steps, rough=rough, factorise=factorise)

    def degrees(self, point: Array, walls: Array | None = None) -> Array:
        """The effective degrees of freedom of each coefficient. `walls`, in standard errors, hold the shared ones."""
        information = _information(self.objective.evaluate(point, 2).hessian, self.runs, self.precision)
        hessian, count = plus_diagonal(information, self.runs, self.precision), information.shape[1] - self.runs
        springs = np.zeros((0, count)) if walls is None else _STIFFNESS * walls
        hessian[:count, :count] += springs.T @ springs
        arrow = Arrow(hessian, self.runs)
        degrees = 1 - self.precision * arrow.variances()
        degrees[:count] -= np.einsum("ij,ij->j", springs @ arrow.covariance, springs)
        return degrees


@dataclass(frozen=True, eq=False)
class Priors:
    """`roughness` has a row per prior, and `fixed` is precision of known strength.

    `leading` marks the coefficients that start with more freedom. `tilt` gives the gradient of the marginal
    likelihood's determinant, from a point, its degrees of freedom and its curvature. The priors numbered as `bending`
    move the curvature enough, as they shrink their coefficients, for that to count in their strength.
    """

    roughness: Array
    fixed: Array
    runs: int
    leading: Array
    tilt: Callable[[Array, Array, Arrow], Array]
    bending: Sequence[int] = ()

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
    costs = np.ones(len(logs))
    for turn in range(_ROUNDS):
        trust = 4 * _TRUST if is_near and not turn else _TRUST
        bounds = np.maximum(logs - trust, floor), logs + trust
        wanted, degrees, arrow = _updated(found, point, tilt, priors, logs, bounds, costs)
        costs = _costs(objective, priors, point, wanted, arrow)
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
        if fall < max(settled, blur(posterior, point)) and (change > -0.99 * trust).all():
            # A step that failed gains nothing either, however much there was to gain.
            left = -float(posterior.evaluate(point, 2).gradient @ solution.step)
            is_stuck = solution.stop is Stop.NO_DESCENT and left > max(_STUCK, settled)
            stop = Stop.NO_DESCENT if is_stuck else Stop.CONVERGED
            return posterior, dataclasses.replace(solution, stop=stop, history=tuple(history))
    return posterior, dataclasses.replace(solution, stop=Stop.STEP_LIMIT, history=tuple(history))


def blur(posterior: Posterior, point: Array) -> float:
    """How far from the mode, in squared standard errors, the rounding of the coefficients alone can leave a point."""
    hessian = posterior.objective.evaluate(point, 2).hessian
    return float(np.abs(hessian[diagonal_places(hessian, posterior.runs)]) @ (_ROUNDING * point) ** 2)


def stepped(posterior: Posterior, start: Array, tolerance: float, steps: int) -> Solution:
    """A few Newton steps. The last is taken on trust, and so is taken back if it leaves the domain."""
    solution = posterior.minimise(start, tolerance, steps, rough=True)
    if posterior.objective.evaluate(solution.point, 2).is_finite:
        return solution
    return dataclasses.replace(solution, point=solution.point - solution.step)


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


def _costs(objective: Objective, priors: Priors, point: Array, logs: Array, arrow: Arrow) -> Array:
    """What a greater strength costs in marginal likelihood, as a multiple of what the update takes it to cost.

    The update holds the curvature still. But shrinking the effect of a few binary rows raises their curvature, and
    without that part the spread of such effects comes out too low.
    """
    costs, precision = np.ones(len(logs)), priors.precision(logs)

    def log_determinant(at: Array) -> float:
        hessian = _information(objective.evaluate(at, 2).hessian, priors.runs, precision)
        there = Arrow(plus_diagonal(hessian, priors.runs, precision), priors.runs)
        return float(np.linalg.slogdet(there.hessian)[1] - np.linalg.slogdet(there.own_inverse)[1].sum())

    for j in priors.bending:
        pull = np.exp(logs[j]) * priors.roughness[j] * point
        if (squares := float(pull @ point)) > _VANISHED:
            change = -log_determinant(point) + log_determinant(point - _NUDGE * arrow.solve(pull))
            costs[j] = np.clip(1 + change / (_NUDGE * squares), 0.25, 4)
    return costs


def _updated(
    found: Evaluation, point: Array, tilt: Array, priors: Priors, logs: Array, bounds: tuple[Array, Array], costs: Array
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
            wish = np.nan_to_num(
                np.log(np.maximum(left, 1e-3 * _VANISHED) / (costs * strengths * (roughness @ mode**2)))
            )
        # Freedom well below zero means that the scale is still taking up what these effects should explain.
        is_idle = (left > -_STARVED) & (left <= 0)
        wish = np.where(left < _VANISHED, np.minimum(wish, 0) * ~is_idle, wish).clip(-_STRIDE, _STRIDE)
        # The plain update creeps where the optimum is flat or at infinity, so a run of like steps lengthens.
        boost = np.where(wish * last > 0, 2 * boost, np.maximum(boost / 4, 1))
        moved = np.clip(logs + np.clip(boost * wish, -_STRIDE, _STRIDE), *bounds)
        if (np.minimum(np.abs(wish), np.abs(moved - logs)) * np.sqrt(np.maximum(left, 1)) < 2e-3).all():
            break
        logs, last = moved, wish
    return logs, degrees, arrow
