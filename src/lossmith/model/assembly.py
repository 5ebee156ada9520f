"""A solver's result as a model."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.catalogue.real import gaussian
from lossmith.families.family import Family
from lossmith.model import diagnosis
from lossmith.model.fitted import Model, Training, Uncertainty
from lossmith.model.setup import Setup
from lossmith.solvers.history import History
from lossmith.solvers.objective import Solution


def model_at(setup: Setup, start: Array, solution: Solution) -> Model:
    """The model for a solver's result, or the error that explains why there is none."""
    if not solution.succeeded or solution.curvature is None:
        raise diagnosis.failure(setup, start, solution)
    undetermined, notes = diagnosis.boundaries(setup, solution, start)
    uncertainty = usual_uncertainty(setup, solution.curvature.inverse(), undetermined, solution.method)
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
        History.of(loss / objective.weight for loss in losses),
        (*problem.notes, *setup.notes, *notes),
        Training(setup, point),
    )


@functools.lru_cache(maxsize=512)
def _is_gaussian(family: Family) -> bool:
    return bool(family.log_density == gaussian.log_density)


def has_constant_gaussian_noise(setup: Setup) -> bool:
    problem = setup.problem
    if not _is_gaussian(problem.family) or (slot := problem.slots[1]) is None:
        return False
    return problem.encoders[slot].names == ["Intercept"] and problem.slots[0] is not None


def usual_uncertainty(
    setup: Setup, covariance: Array, undetermined: Array, method: str = Uncertainty.method
) -> Uncertainty:
    if not has_constant_gaussian_noise(setup):
        return Uncertainty(covariance, undetermined, method)
    span, weight = setup.hypothesis.spans[0], setup.objective.weight
    degrees = weight - span.stop
    if degrees <= 0:
        raise InputError(
            f"The weights add up to {weight:g}, no more than the {span.stop} coefficients. They count repeated "
            "rows, so scale them to add up to the number of observations."
        )
    covariance[span, span] *= weight / degrees
    return Uncertainty(covariance, undetermined, "least squares, with n - p degrees of freedom", degrees)
