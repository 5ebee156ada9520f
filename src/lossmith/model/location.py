"""What least squares can do for a location family: the whole Gaussian fit, exact fits, and faint noise."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import listed
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.kernels.kernel import kernel_for
from lossmith.model import least_squares
from lossmith.model.assembly import assemble, has_constant_gaussian_noise, usual_uncertainty
from lossmith.model.fitted import Model, Uncertainty
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch, Problem
from lossmith.model.setup import Setup

# Noise this much smaller than the fitted values would be blurred by their rounding.
_FAINT_NOISE = 1e-5


def by_least_squares(setup: Setup) -> Model | Setup:
    """The model if least squares settles it, and otherwise the setup from which a solver should go on."""
    problem, slot = setup.problem, setup.problem.slots[0]
    if slot is None or not problem.family.is_location or problem.likelihood.link_names[0] != "identity":
        return setup
    if has_constant_gaussian_noise(setup):
        return _gaussian_fit(setup, least_squares.solve(setup))
    rough = least_squares.regress(setup.pilot, slot, least_squares.response)
    if math.sqrt(rough.squares) > _FAINT_NOISE * rough.magnitude and not len(setup.bases[slot].replaced):
        return setup
    solved = least_squares.solve(setup)
    if solved.exact and has_free_scale(problem):
        return _exact_fit(setup, solved)
    return _on_residuals(setup, solved.regression.point)


def _gaussian_fit(setup: Setup, solved: least_squares.LeastSquares) -> Model:
    if solved.exact:
        return _exact_fit(setup, solved)
    likelihood, weight = setup.problem.likelihood, setup.objective.weight
    sigma = math.sqrt(solved.squares / weight)
    # At the optimum, loss and curvature are on average those of one row whose residual is sigma.
    kernel = kernel_for(likelihood, (True, True), 2, False)
    sheet = kernel.sheet(1)
    sheet.data[0], sheet.predictors[0], sheet.predictors[1] = (sigma, 0, likelihood.links[1].to_predictor(sigma))
    kernel.run(sheet, 1)
    curvature = dict(zip(kernel.pairs, sheet.hessian[:, 0], strict=True))
    point = np.append(solved.regression.point, sheet.predictors[1])
    covariance = np.zeros((len(point), len(point)))
    np.divide(solved.regression.curvature.inverse(), curvature[0, 0], out=covariance[:-1, :-1])
    covariance[-1, -1] = 1 / (weight * curvature[1, 1])
    uncertainty = usual_uncertainty(setup, covariance, np.zeros(len(point), dtype=bool))
    return _with_values(assemble(setup, point, [weight * float(sheet.loss[0])], uncertainty), solved.values)


def _exact_fit(setup: Setup, solved: least_squares.LeastSquares) -> Model:
    """The limit in which the scale is zero and the likelihood infinite."""
    point = without_noise(setup, solved.regression.point)
    uncertainty = Uncertainty(np.zeros((len(point), len(point))), np.ones(len(point), dtype=bool))
    return _with_values(assemble(setup, point, [-math.inf], uncertainty, [exact_note(setup.problem)]), solved.values)


def without_noise(setup: Setup, coefficients: Array) -> Array:
    """The point that has the first predictor of `coefficients`, and a scale of zero."""
    spans, point = setup.hypothesis.spans, np.zeros(setup.objective.size)
    point[spans[0]] = coefficients[spans[0]]
    for k in list(spans)[1:]:
        point[spans[k].start] = setup.problem.likelihood.links[k].to_predictor(0.0 if k == 1 else 1e8)
    return point


def exact_note(problem: Problem) -> str:
    return (
        f"The residuals are all zero: the formula fits {listed(problem.inputs.labels)} exactly, so "
        f"{problem.family.parameters[1].name} is 0, the likelihood is infinite and there are no standard errors."
    )


def has_free_scale(problem: Problem) -> bool:
    slot = problem.slots[1] if len(problem.slots) > 1 else None
    return (
        slot is not None
        and problem.encoders[slot].names == ["Intercept"]
        and problem.family.parameters[1].domain == "positive"
    )


def _with_values(model: Model, values: Array) -> Model:
    assert isinstance(model.predictors, LinearPredictors)
    predictors = dataclasses.replace(model.predictors, values=(values, *model.predictors.values[1:]))
    return dataclasses.replace(model, predictors=predictors)


def _on_residuals(setup: Setup, coefficients: Array) -> Setup:
    """The same fit to the residuals from `coefficients`, whose rounding then no longer changes from step to step."""
    slot, origin = setup.hypothesis.used[0], setup.origin.copy()
    origin[setup.hypothesis.spans[0]] += coefficients
    # Taken off by itself, a large intercept does not round the other terms away.
    leading = np.where(np.arange(len(coefficients)) == 0, coefficients, 0)

    def shifted(batch: Batch) -> Batch:
        design = batch.designs[slot]
        residuals = (least_squares.response(batch) - design @ leading) - design @ (coefficients - leading)
        return dataclasses.replace(batch, data=(residuals, *batch.data[1:]), offset=None)

    objective = LikelihoodObjective(setup.objective.loss, setup.objective.batches.map(shifted))
    pilot = (
        objective
        if setup.pilot is setup.objective
        else LikelihoodObjective(objective.loss, setup.pilot.batches.map(shifted))
    )
    return dataclasses.replace(setup, objective=objective, pilot=pilot, origin=origin)
