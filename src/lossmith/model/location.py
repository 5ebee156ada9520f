"""What least squares can do: the whole fit under Gaussian noise, exact fits, and faint noise."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import listed
from lossmith.families.catalogue.multivariate import MultivariateGaussian
from lossmith.families.catalogue.positive import lognormal
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.model import least_squares
from lossmith.model.assembly import assemble, has_constant_gaussian_noise, usual_uncertainty
from lossmith.model.fitted import Model, Uncertainty
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch, Problem
from lossmith.model.setup import Setup
from lossmith.solvers.curvature import Curvature

# Noise this much smaller than the fitted values would be blurred by their rounding.
_FAINT_NOISE = 1e-5
# The mean loss of standard Gaussian noise.
_ENTROPY = math.log(2 * math.pi * math.e) / 2


def by_least_squares(setup: Setup) -> Model | Setup:
    """The model if least squares settles it, and otherwise the setup from which a solver should go on."""
    problem, slot, links = setup.problem, setup.problem.slots[0], setup.problem.likelihood.link_names
    if isinstance(problem.family, MultivariateGaussian):
        return _joint_gaussian_fit(setup, problem.family) or setup
    if slot is None or links[0] != "identity":
        return setup
    if links[1:] == ("log",) and problem.family.log_density == lognormal.log_density and has_free_scale(problem):
        return _lognormal_fit(setup) or setup
    if not problem.family.is_location:
        return setup
    if links[1:] == ("log",) and has_constant_gaussian_noise(setup):
        solved = least_squares.solve(setup)
        if solved.exact:
            return _exact_fit(setup, solved)
        return _with_values(_gaussian_fit(setup, solved.regression, solved.squares), solved.values)
    rough = least_squares.regress(setup.pilot, slot, least_squares.response)
    if math.sqrt(rough.squares) > _FAINT_NOISE * rough.magnitude and not len(setup.bases[slot].replaced):
        return setup
    solved = least_squares.solve(setup)
    if solved.exact and has_free_scale(problem):
        return _exact_fit(setup, solved)
    return _on_residuals(setup, solved.regression.point)


def _gaussian_fit(setup: Setup, found: least_squares.Regression, squares: float, constant: float = 0.0) -> Model:
    """`constant` is what a transformation of the response adds to the loss."""
    weight, size = setup.objective.weight, setup.objective.size
    point, covariance = np.empty(size), np.zeros((size, size))
    point[:-1], point[-1] = found.point, (log_sigma := math.log(squares / weight) / 2)
    covariance[:-1, :-1], covariance[-1, -1] = found.inverse * (squares / weight), 1 / (2 * weight)
    uncertainty = usual_uncertainty(setup, covariance, np.zeros(size, dtype=bool))
    return assemble(setup, point, [weight * (_ENTROPY + log_sigma) + constant], uncertainty)


def _lognormal_fit(setup: Setup) -> Model | None:
    def logs(batch: Batch) -> Array:
        return np.log(batch.data[0]) if batch.offset is None else np.log(batch.data[0]) - batch.offset

    def jacobian(batch: Batch) -> float:
        return float(np.log(batch.data[0]).sum() if batch.weights is None else np.log(batch.data[0]) @ batch.weights)

    found = least_squares.regress_all(setup, logs)
    if not math.sqrt(found.squares) > _FAINT_NOISE * found.magnitude:
        return None
    return _gaussian_fit(setup, found, found.squares, setup.objective.batches.total(jacobian))


def _joint_gaussian_fit(setup: Setup, family: MultivariateGaussian) -> Model | None:
    """With one covariance for all rows, under the usual links."""
    objective, count = setup.objective, len(family.outcomes)
    slots, batch = setup.problem.slots, objective.batches.first
    is_usual = setup.problem.likelihood.link_names == tuple(p.link for p in family.parameters) and None not in slots
    if not (is_usual and batch.offset is None and len(set(slots[:count])) == 1):
        return None
    others = [batch.designs[slot] for k, slot in setup.hypothesis.used.items() if k >= count]
    if not all(design.is_constant and design.size == 1 for design in others):
        return None
    if (found := least_squares.regress_jointly(objective, setup.hypothesis.used[0], lambda b: b.data)) is None:
        return None
    points, inverse, root = found
    sigmas, phis = family.from_root(root)
    noise, weight = root @ root.T, objective.weight
    point, loss = np.concatenate([points.ravel(), np.log(sigmas), phis]), weight * (_ENTROPY + np.log(sigmas)).sum()
    blocks = [
        (noise[:, None, :, None] * inverse[:, None]).reshape(points.size, points.size),
        np.eye(count) / (2 * weight),
    ]
    blocks += [sigmas[j] ** 2 / weight * Curvature(noise[:j, :j]).inverse() for j in range(1, count)]
    covariance, end = np.zeros((len(point), len(point))), 0
    for block in blocks:
        span = slice(end, end := end + len(block))
        covariance[span, span] = block
    return assemble(setup, point, [float(loss)], Uncertainty(covariance, np.zeros(len(point), dtype=bool)))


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


def _with_values(model: Model, values: Array | None) -> Model:
    if values is None:
        return model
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
