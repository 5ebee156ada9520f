"""Getting to the exact optimum of a loss with kinks or cusps."""

from __future__ import annotations

import dataclasses

import numpy as np

from lossmith.arrays import Array
from lossmith.model.kinks import pinball
from lossmith.model.kinks.corners import Corners, find_corners, typical_widths, with_widths
from lossmith.model.kinks.information import information, sandwich_parts
from lossmith.model.kinks.near import RowKinks
from lossmith.model.kinks.probe import Switch
from lossmith.model.objective import LikelihoodObjective
from lossmith.solvers import kinked, newton
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.objective import Evaluation, Solution, Stop
from lossmith.solvers.views import View, Viewed, viewed_kinks

SANDWICH = "a sandwich, with the kink smoothed"
# Up to this many rows, looking for those that are near a kink costs more than taking them all.
_ALL_NEAR_ROWS = 4_000
_FIRST_WIDTH, _NARROWING, _ROUNDS = 0.3, 0.1, 15


def minimise(
    objective: LikelihoodObjective,
    corners: Corners,
    view: View,
    start: Array,
    tolerance: float,
    pilot: LikelihoodObjective | None = None,
) -> Solution:
    """The minimum in a view's terms. The solution's curvature, if any, is not that of the loss."""
    is_plain = view.directions is None
    if is_plain and (solution := pinball.minimise(objective, start, pilot or objective)):
        return solution
    if corners.cusps:
        return _through_cusps(objective, corners, view, start, tolerance)
    kinks = RowKinks(objective, corners.kinks)
    if corners.kinks and objective.rows > _ALL_NEAR_ROWS:
        if pilot is not None and pilot is not objective:
            start = _from_pilot(objective, pilot, corners, view, start)
        smoothed = _Smoothed(objective, pilot or objective, corners.kinks)
        start = newton.minimise(Viewed(smoothed, view), start, tolerance=0.05 * len(start), steps=8, rough=True).point
        if smoothed.parts is not None and np.isfinite(smoothed.parts).all():
            covariance = Curvature(information(*smoothed.parts)).inverse()
            kinks = RowKinks(objective, corners.kinks, smoothed.metric, covariance)
    return kinked.minimise(Viewed(objective, view), viewed_kinks(kinks, view), start, tolerance=tolerance)


def _from_pilot(
    objective: LikelihoodObjective, pilot: LikelihoodObjective, corners: Corners, view: View, start: Array
) -> Array:
    """The pilot's optimum, unless the other rows find it worse than the start."""
    if pilot.rows > _ALL_NEAR_ROWS:
        found = minimise(pilot, corners, view, start, 1.0)
    else:
        kinks = viewed_kinks(RowKinks(pilot, corners.kinks), view)
        found = kinked.minimise(Viewed(pilot, view), kinks, start, tolerance=len(start), steps=30, rough=True)
    whole = Viewed(objective, view)
    value = whole.evaluate(found.point, 1).value
    is_plausible = value / objective.weight <= found.value / pilot.weight + 0.5
    is_better = is_plausible or value <= whole.evaluate(start, 0).value
    return found.point if found.succeeded and is_better else start


def with_information(
    objective: LikelihoodObjective, corners: Corners, solution: Solution, pilot: LikelihoodObjective | None
) -> Solution:
    """The solution with the curvature whose inverse is the covariance of its coefficients."""
    if not solution.succeeded:
        return solution
    parts = sandwich_parts(objective, solution.point, pilot, corners.switches)
    return dataclasses.replace(solution, curvature=Curvature(information(*parts)), method=SANDWICH)


class _Smoothed:
    """The objective with a smoothed Hessian. From afar many small kinks look like curvature, so Newton gets near."""

    def __init__(self, objective: LikelihoodObjective, pilot: LikelihoodObjective, kinks: tuple[Switch, ...]) -> None:
        self.objective, self.pilot, self.kinks = objective, pilot, kinks
        self.rows, self.weight = objective.rows, objective.weight
        self.reach, self.drift = objective.reach, objective.drift
        self.parts: tuple[Array, Array] | None = None

    @property
    def metric(self) -> Array:
        assert self.parts is not None
        return kinked.convex(self.parts[0], self.parts[0])

    def evaluate(self, point: Array, order: int) -> Evaluation:
        found = self.objective.evaluate(point, min(order, 1))
        if order < 2 or not found.is_finite:
            return found
        if self.parts is None or self.pilot is self.objective:
            hessian, products = sandwich_parts(self.pilot, point, None, self.kinks)
            self.parts = hessian * (self.weight / self.pilot.weight), products * (self.weight / self.pilot.weight)
        return dataclasses.replace(found, hessian=self.parts[0])


def _through_cusps(
    objective: LikelihoodObjective, corners: Corners, view: View, start: Array, tolerance: float
) -> Solution:
    """Follow the minimum while the cusps are rounded less and less, until the true loss no longer changes.

    A power near 1 has its minimum closer to some rows than floating point can tell, so no finite set of rows is
    exactly at a cusp. A power below 1 has a local minimum at each; narrowing slowly finds a good one.
    """
    cusps, true = Corners(cusps=corners.cusps), Viewed(objective, view)
    widths = _FIRST_WIDTH * typical_widths(objective, view.whole(start), cusps)
    others = find_corners(with_widths(objective, cusps, widths), view.whole(start)).kinks if corners.kinks else ()
    point, before, history = start, start, [true.evaluate(start, 0).value]
    solved: list[Solution] = []
    for _ in range(_ROUNDS):
        softer = with_widths(objective, cusps, widths)
        viewed, guess = Viewed(softer, view), point + _NARROWING * (point - before)
        guess = guess if viewed.evaluate(guess, 0).value < viewed.evaluate(point, 0).value else point
        if others:
            found = minimise(softer, Corners(others), view, guess, tolerance)
        else:
            found = newton.minimise(viewed, guess, tolerance=tolerance)
        value = true.evaluate(found.point, 0).value
        # At the narrowest widths rounding can stop Newton, when there is next to nothing left to gain.
        if not found.succeeded and len(solved) < _ROUNDS // 2:
            return found
        solved.append(dataclasses.replace(found, value=value, stop=found.stop if found.succeeded else Stop.CONVERGED))
        before, point, widths = point if len(solved) > 1 else found.point, found.point, widths * _NARROWING
        history.append(min(value, history[-1]) if len(solved) > 1 else value)
        noise = newton.rounding(objective, value)
        if len(solved) > 1 and max(1e-3 * abs(found.value - value), abs(value - solved[-2].value)) <= 10 * noise:
            break
    best = min(solved, key=lambda solution: solution.value)
    return dataclasses.replace(best, history=tuple(history))
