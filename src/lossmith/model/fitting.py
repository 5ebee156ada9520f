"""From a recipe and a table to a model at the maximum of its likelihood."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.families.catalogue.real import gaussian
from lossmith.kernels.kernel import kernel_for
from lossmith.model import diagnosis, least_squares
from lossmith.model.fitted import Model, Training, Uncertainty
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.optimise import optimise
from lossmith.model.problem import Batch, Problem, prepare
from lossmith.model.progress import progress
from lossmith.model.recipe import Recipe
from lossmith.model.setup import Setup, set_up
from lossmith.model.starts import start_values
from lossmith.solvers.objective import Solution
from lossmith.tables.table import Table
from lossmith.threads import single_threaded_blas

# From this many coefficients, factorising the Hessian is worth BLAS's own threads.
_THREADED_BLAS_FROM = 600
# Noise this much smaller than the fitted values would be blurred by their rounding.
_FAINT_NOISE = 1e-5


def fit_model(recipe: Recipe, table: Table) -> Model:
    """Fit by maximum likelihood. What the user should be warned of is in the model's `notes`."""
    with progress(f"Fitting {recipe.family.name}"), contextlib.ExitStack() as blas:
        blas.enter_context(single_threaded_blas())
        problem = prepare(recipe, table)
        if sum(len(encoder.names) for encoder in problem.encoders) >= _THREADED_BLAS_FROM:
            blas.close()
        _refuse_constant_response(problem)
        return fit_setup(set_up(problem))


def fit_setup(setup: Setup) -> Model:
    problem = setup.problem
    if problem.family.is_location and problem.likelihood.link_names[0] == "identity" and 0 in setup.hypothesis.used:
        if has_constant_gaussian_noise(setup):
            return _by_least_squares(setup, least_squares.solve(setup))
        rough = least_squares.regress(setup.pilot, setup.hypothesis.used[0], least_squares.response)
        if math.sqrt(rough.squares) <= _FAINT_NOISE * rough.magnitude or len(
            setup.bases[setup.hypothesis.used[0]].replaced
        ):
            solved = least_squares.solve(setup)
            if solved.exact and _has_free_scale(problem):
                return _exact_fit(setup, solved)
            setup = _on_residuals(setup, solved.regression.point)
    start = start_values(setup.pilot)
    return model_at(setup, start, optimise(setup.objective, start, setup.pilot))


def model_at(setup: Setup, start: Array, solution: Solution) -> Model:
    """The model for a solver's result, or the error that explains why there is none."""
    if not solution.succeeded or solution.curvature is None:
        raise diagnosis.failure(setup, start, solution)
    undetermined, notes = diagnosis.boundaries(setup, solution)
    uncertainty = _uncertainty(setup, solution.curvature.inverse(), undetermined)
    return assemble(setup, solution.point, solution.history, uncertainty, notes)


def assemble(
    setup: Setup, point: Array, losses: Sequence[float], uncertainty: Uncertainty | None, notes: Sequence[str] = ()
) -> Model:
    """`losses` are the negative log-likelihoods on the way to `point`, ending with its own."""
    problem, objective = setup.problem, setup.objective
    return Model(
        problem.recipe,
        problem.likelihood,
        problem.inputs,
        problem.held,
        setup.predictors(point),
        -losses[-1],
        objective.rows,
        objective.weight,
        objective.size,
        uncertainty,
        tuple(loss / objective.weight for loss in losses),
        (*problem.notes, *setup.notes, *notes),
        Training(setup, point),
    )


def has_constant_gaussian_noise(setup: Setup) -> bool:
    problem = setup.problem
    if problem.family.log_density != gaussian.log_density or (slot := problem.slots[1]) is None:
        return False
    return problem.encoders[slot].names == ["Intercept"] and problem.slots[0] is not None


def _uncertainty(setup: Setup, covariance: Array, undetermined: Array) -> Uncertainty:
    if not has_constant_gaussian_noise(setup):
        return Uncertainty(covariance, undetermined)
    span, weight = setup.hypothesis.spans[0], setup.objective.weight
    degrees = weight - span.stop
    if degrees <= 0:
        raise InputError(
            f"The weights add up to {weight:g}, no more than the {span.stop} coefficients. They count repeated "
            "rows, so scale them to add up to the number of observations."
        )
    covariance[span, span] *= weight / degrees
    return Uncertainty(covariance, undetermined, "least squares, with n - p degrees of freedom", degrees)


def _by_least_squares(setup: Setup, solved: least_squares.LeastSquares) -> Model:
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
    covariance[:-1, :-1] = solved.regression.curvature.inverse() / curvature[0, 0]
    covariance[-1, -1] = 1 / (weight * curvature[1, 1])
    uncertainty = _uncertainty(setup, covariance, np.zeros(len(point), dtype=bool))
    return _with_values(assemble(setup, point, [weight * float(sheet.loss[0])], uncertainty), solved.values)


def _exact_fit(setup: Setup, solved: least_squares.LeastSquares) -> Model:
    """The limit in which the scale is zero and the likelihood infinite."""
    problem, spans = setup.problem, setup.hypothesis.spans
    point = np.zeros(setup.objective.size)
    point[spans[0]] = solved.regression.point
    for k in list(spans)[1:]:
        point[spans[k].start] = problem.likelihood.links[k].to_predictor(0.0 if k == 1 else 1e8)
    note = (
        f"The residuals are all zero: the formula fits {listed(problem.inputs.labels)} exactly, so "
        f"{problem.family.parameters[1].name} is 0, the likelihood is infinite and there are no standard errors."
    )
    uncertainty = Uncertainty(np.zeros((len(point), len(point))), np.ones(len(point), dtype=bool))
    return _with_values(assemble(setup, point, [-math.inf], uncertainty, [note]), solved.values)


def _has_free_scale(problem: Problem) -> bool:
    slot = problem.slots[1] if len(problem.slots) > 1 else None
    return (
        slot is not None
        and problem.encoders[slot].names == ["Intercept"]
        and problem.family.parameters[1].domain == "positive"
    )


def _with_values(model: Model, values: Array) -> Model:
    predictors = dataclasses.replace(model.predictors, values=(values, *model.predictors.values[1:]))
    return dataclasses.replace(model, predictors=predictors)


def _on_residuals(setup: Setup, coefficients: Array) -> Setup:
    """The same fit to the residuals from `coefficients`, whose rounding then no longer changes from step to step."""
    slot, origin = setup.hypothesis.used[0], setup.origin.copy()
    origin[setup.hypothesis.spans[0]] += coefficients

    def shifted(batch: Batch) -> Batch:
        residuals = least_squares.response(batch) - batch.designs[slot] @ coefficients
        return dataclasses.replace(batch, data=(residuals, *batch.data[1:]), offset=None)

    objective = LikelihoodObjective(setup.objective.loss, setup.objective.batches.map(shifted))
    pilot = (
        objective
        if setup.pilot is setup.objective
        else LikelihoodObjective(objective.loss, setup.pilot.batches.map(shifted))
    )
    return dataclasses.replace(setup, objective=objective, pilot=pilot, origin=origin)


def _refuse_constant_response(problem: Problem) -> None:
    if problem.family.domain.discrete or not any(k > 0 for k in problem.likelihood.free):
        return
    for index, label in enumerate(problem.inputs.labels):
        ends = problem.batches.total(lambda batch, k=index: [batch.data[k].min(), batch.data[k].max()])  # type: ignore[misc]
        if min(ends) == max(ends):
            raise InputError(
                f"The response {label!r} is {ends[0]:g} in every row, so it has no spread to fit and the likelihood "
                "is unbounded. Check that it is the right column."
            )
