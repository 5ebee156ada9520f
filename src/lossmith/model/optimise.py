"""Getting to the optimum in few passes over the rows.

Samples of growing size give a start and a stand-in for the Hessian. Convergence is always judged on all rows.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import cast

import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.curve import Curved
from lossmith.model.kinks import fitting as kink_fitting
from lossmith.model.kinks.corners import find_corners
from lossmith.model.kinks.information import information, sandwich_parts
from lossmith.model.objective import LikelihoodObjective
from lossmith.solvers import bounded, newton
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.objective import Restricted, Solution, Stop
from lossmith.solvers.views import View, Viewed
from lossmith.tables.large.partitions import PartitionedBatches

_GROWTH, _FEW_COEFFICIENTS = 16, 16
# Squared distances from the optimum, in standard errors, from which one last Newton step is enough.
# The Hessian is from before that step: in NumPy, near enough for standard errors to six digits.
_SMALL_TOLERANCE_PER_ROW, _LARGE_TOLERANCE = 4e-13, 1e-7
# Where a sample represents every column, every coefficient rests on many rows and the loss is nearly quadratic.
# The last step then moves the predictors by about 1e-4, and leaves under 1e-5 of a standard error.
_TOLERANCE_PER_ROW, _MOST_TOLERANCE = 4e-9, 4e-3
# A sample's optimum is itself several standard errors from the true one.
_ROUGH_TOLERANCE = 0.5
# With this little left to gain in a row, the Hessian has nearly stopped changing.
_PART_WAY = 0.01


def optimise(objective: LikelihoodObjective, start: Array, pilot: LikelihoodObjective | None = None) -> Solution:
    """Minimise the objective. `pilot` is the same objective on a sample that represents every column."""
    pilot = objective if pilot is None else pilot
    tolerance = _tolerance(objective)
    if _is_bounded(objective):
        return with_curvature(objective, optimise_within(objective, start, np.eye(len(start))), pilot)
    if (corners := find_corners(pilot, start)).switches:
        solution = kink_fitting.minimise(objective, corners, View(), start, tolerance, pilot)
        solution = kink_fitting.with_information(objective, corners, solution, pilot)
        return (
            dataclasses.replace(solution, stop=Stop.NO_DESCENT) if _has_sunk(objective, start, solution) else solution
        )
    warm = _first_predictor_alone(pilot, start)
    if pilot is objective:
        if _has_dear_hessian(objective):  # one from part of the way stands in, as a sample's would
            rough = newton.minimise(objective, warm, tolerance=_PART_WAY * objective.rows, steps=30, rough=True)
            warm = _carried_over(objective, rough, objective, warm, tolerance)
        return newton.minimise(objective, warm, tolerance=tolerance)
    if objective.loss.compiled and not any(design.rests_on_few_rows() for design in pilot.batches.first.designs):
        tolerance = min(_TOLERANCE_PER_ROW * objective.rows, _MOST_TOLERANCE)
    sample, rough = pilot, _rough(pilot, warm)
    if objective.rows // _GROWTH >= 3 * pilot.rows:
        sample = objective.sample(objective.rows // _GROWTH)
        rough = _rough(sample, _carried_over(pilot, rough, sample, start, _ROUGH_TOLERANCE))
    return newton.minimise(objective, _carried_over(sample, rough, objective, start, tolerance), tolerance=tolerance)


def optimise_within(objective: LikelihoodObjective, base: Array, directions: Array) -> Solution:
    """Minimise over `base` + `directions` @ u, from u = 0. The point and step are whole; the curvature is in u."""
    if _is_bounded(objective):
        hypothesis = cast(Curved, objective.loss.hypothesis)
        solve = functools.partial(_from_zero, objective)
        return bounded.minimise(solve, objective, base, directions, hypothesis.lower, hypothesis.upper)
    view = View(base, directions)
    found = _from_zero(objective, view)
    return dataclasses.replace(found, point=view.whole(found.point), step=view.whole_step(found.step))


def _has_sunk(objective: LikelihoodObjective, start: Array, solution: Solution) -> bool:
    """Whether the scale of some rows has run so far towards zero that rounding hides the others from the solver."""
    is_blind = solution.stop is Stop.CONVERGED and solution.curvature is not None and not solution.curvature.is_definite
    return is_blind and objective.reach(solution.point - start) > newton.RUN_OFF


def _is_bounded(objective: LikelihoodObjective) -> bool:
    hypothesis = objective.loss.hypothesis
    return isinstance(hypothesis, Curved) and bool(np.isfinite([hypothesis.lower, hypothesis.upper]).any())


def with_curvature(objective: LikelihoodObjective, found: Solution, pilot: LikelihoodObjective) -> Solution:
    """The solution for a curve, with its curvature in the coefficients that are not at a bound."""
    if not found.succeeded:
        return found
    hypothesis, corners = cast(Curved, objective.loss.hypothesis), find_corners(pilot, found.point)
    free = np.ix_(*[(hypothesis.lower < found.point) & (found.point < hypothesis.upper)] * 2)
    if corners.switches:
        parts = sandwich_parts(objective, found.point, pilot, corners.switches)
        curvature = Curvature(information(parts[0][free], parts[1][free]))
        return dataclasses.replace(found, curvature=curvature, method=kink_fitting.SANDWICH)
    return dataclasses.replace(found, curvature=Curvature(objective.evaluate(found.point, 2).hessian[free]))


def _from_zero(objective: LikelihoodObjective, view: View) -> Solution:
    """With kinks the solution has no curvature."""
    start = np.zeros(cast(Array, view.directions).shape[1])
    corners, tolerance = find_corners(objective, view.whole(start)), _tolerance(objective)
    if not len(start):
        value = Viewed(objective, view).evaluate(start, 0).value
        return Solution(start, value, Stop.CONVERGED if np.isfinite(value) else Stop.BAD_START, (value,), start)
    if not corners.switches:
        return newton.minimise(Viewed(objective, view), start, tolerance=tolerance)
    return dataclasses.replace(kink_fitting.minimise(objective, corners, view, start, tolerance), curvature=None)


def _tolerance(objective: LikelihoodObjective) -> float:
    return _LARGE_TOLERANCE if objective.loss.compiled else _SMALL_TOLERANCE_PER_ROW * objective.rows


def _has_dear_hessian(objective: LikelihoodObjective) -> bool:
    """Whether several passes for the gradient cost less than one for the Hessian."""
    in_memory = not isinstance(objective.batches, PartitionedBatches)
    return in_memory and objective.loss.compiled and objective.size > _FEW_COEFFICIENTS


def _rough(objective: LikelihoodObjective, start: Array) -> Solution:
    return newton.minimise(objective, start, tolerance=_ROUGH_TOLERANCE, steps=30, rough=True)


def _first_predictor_alone(objective: LikelihoodObjective, start: Array) -> Array:
    """Until the mean is roughly right, the data say little about spread or shape, and that little misleads."""
    likelihood, spans = objective.loss.likelihood, objective.loss.hypothesis.spans
    parameters = likelihood.family.parameters
    first = [spans[k] for k in likelihood.free if parameters[k].option == parameters[0].option]
    if len(first) in (0, len(spans)):
        return start
    restricted = Restricted(objective, start, np.r_[tuple(first)])
    rough = newton.minimise(restricted, start[restricted.free], tolerance=0.01 * objective.rows, steps=10, rough=True)
    if len(rough.history) <= 2:  # it was roughly right already
        return start
    point = restricted.whole(rough.point)
    return point if objective.evaluate(point, 2).is_finite else start


def _carried_over(
    sample: LikelihoodObjective, found: Solution, objective: LikelihoodObjective, cold: Array, tolerance: float
) -> Array:
    """A point near the optimum of `objective`, from the solution on a sample of its rows."""
    scale = objective.weight / sample.weight
    warm = objective.evaluate(found.point, 1)
    if not warm.is_finite:
        return cold
    stand_in = found.curvature if found.succeeded and found.curvature and found.curvature.is_definite else None
    # By chance alone, a sample's optimum is this far from the true one in squared standard errors.
    expected = objective.size * scale * objective.weight / objective.rows
    is_near = stand_in is not None and warm.gradient @ stand_in.solve(warm.gradient) / scale < 5 * expected
    # A sample with few events can be separated.
    if not is_near and objective.evaluate(cold, 0).value < warm.value:
        return cold
    if stand_in is None:
        return found.point
    # Newton's method would want two passes more, with a Hessian whose cost grows with its size.
    patience = (1 if objective.loss.compiled else 4) + objective.size // 12
    return newton.approach(objective, found.point, stand_in, scale, tolerance, patience)
