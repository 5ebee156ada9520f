"""Getting to the optimum in few passes over the rows.

Samples of growing size give a start and a stand-in for the Hessian. Convergence is always judged on all rows.
"""

from __future__ import annotations

import numpy as np

from lossmith.arrays import Array
from lossmith.model.objective import LikelihoodObjective
from lossmith.solvers import newton
from lossmith.solvers.objective import Restricted, Solution

_GROWTH = 16
# Squared distances from the optimum, in standard errors, from which one last Newton step is enough.
_SMALL_TOLERANCE, _LARGE_TOLERANCE = 1e-12, 1e-7
# Where a sample represents every column, every coefficient rests on many rows and the loss is nearly quadratic.
_REPRESENTED_TOLERANCE = 1e-5
# A sample's optimum is itself several standard errors from the true one.
_ROUGH_TOLERANCE = 0.5


def optimise(objective: LikelihoodObjective, start: Array, pilot: LikelihoodObjective | None = None) -> Solution:
    """Minimise the objective. `pilot` is the same objective on a sample that represents every column."""
    pilot = objective if pilot is None else pilot
    warm = _first_predictor_alone(pilot, start)
    tolerance = _LARGE_TOLERANCE if objective.loss.compiled else _SMALL_TOLERANCE
    if pilot is objective:
        return newton.minimise(objective, warm, tolerance=tolerance)
    tolerance = _REPRESENTED_TOLERANCE if objective.loss.compiled else tolerance
    sample, rough = pilot, _rough(pilot, warm)
    if objective.rows // _GROWTH >= 3 * pilot.rows:
        sample = objective.sample(objective.rows // _GROWTH)
        rough = _rough(sample, _carried_over(pilot, rough, sample, start, _ROUGH_TOLERANCE))
    return newton.minimise(objective, _carried_over(sample, rough, objective, start, tolerance), tolerance=tolerance)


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
    return _or_else(objective, restricted.whole(rough.point), start)


def _carried_over(
    sample: LikelihoodObjective, found: Solution, objective: LikelihoodObjective, cold: Array, tolerance: float
) -> Array:
    """A point near the optimum of `objective`, from the solution on a sample of its rows."""
    scale = objective.weight / sample.weight
    cold_value = scale * sample.evaluate(cold, 0).value
    warm = objective.evaluate(found.point, 1)
    # A sample with few events can be separated, or leave a row outside the domain.
    if not (warm.is_finite and (warm.value <= cold_value or not objective.evaluate(cold, 0).value < warm.value)):
        return cold
    if not found.succeeded or found.curvature is None or not found.curvature.is_definite:
        return found.point
    return newton.approach(objective, found.point, found.curvature, scale, tolerance)


def _or_else(objective: LikelihoodObjective, point: Array, fallback: Array) -> Array:
    return point if objective.evaluate(point, 2).is_finite else fallback
