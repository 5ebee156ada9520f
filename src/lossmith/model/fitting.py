"""From a recipe and a table to a model: the choice of method."""

from __future__ import annotations

import contextlib
import functools

import numpy as np

from lossmith.errors import InputError
from lossmith.families.modifiers.mixture import Mixture
from lossmith.families.modifiers.recorded import underlying
from lossmith.model.assembly import model_at
from lossmith.model.censored_limits import refuse_one_sided
from lossmith.model.curves.fitting import fit_curve_problem
from lossmith.model.curves.problem import prepare_curve
from lossmith.model.descent_fitting import fit_by_descent
from lossmith.model.diagnosis import with_runaways
from lossmith.model.fitted import Model
from lossmith.model.flexible.fitting import fit_flexible
from lossmith.model.kinks.probe import switches_of
from lossmith.model.location import by_least_squares
from lossmith.model.methods import way_of_fitting
from lossmith.model.mixtures.fitting import fit_mixture
from lossmith.model.optimise import optimise
from lossmith.model.penalties.firth import fit_firth
from lossmith.model.penalties.fitting import fit_penalised
from lossmith.model.problem import Batch, Problem, prepare
from lossmith.model.progress import progress
from lossmith.model.recipe import Recipe
from lossmith.model.setup import set_up
from lossmith.model.smooths.fitting import fit_smooths
from lossmith.model.starts.values import start_values
from lossmith.model.unchecked import fit_before_checking
from lossmith.tables.large.partitioned import Partitioned
from lossmith.tables.large.partitions import needs_memory
from lossmith.tables.table import Table
from lossmith.threads import single_threaded_blas

# From this many coefficients, factorising the Hessian is worth BLAS's own threads.
_THREADED_BLAS_FROM = 600
# Up to this size BLAS starts no threads, and forbidding them would be a twentieth of the fit.
_FEW_ROWS, _FEW_COEFFICIENTS = 1_000, 8


def fit_model(recipe: Recipe, table: Table) -> Model:
    """Fit by maximum likelihood. What the user should be warned of is in the model's `notes`."""
    return fit_before_checking(_fit_table, recipe, table)


def _fit_table(recipe: Recipe, table: Table) -> Model:
    way = way_of_fitting(recipe.methods)
    if way == "hypothesis" and isinstance(table, Partitioned):
        raise needs_memory("Training a network or boosted trees")
    with progress(f"Fitting {recipe.family.name}"):
        is_short = type(table) is Table and table.rows <= _FEW_ROWS
        with contextlib.nullcontext() if is_short else single_threaded_blas():
            problem = (prepare_curve if way == "start" else prepare)(recipe, table)
        return fit_problem(problem)


def fit_problem(problem: Problem) -> Model:
    way = way_of_fitting(problem.recipe.methods)
    if _is_tiny(problem, way) or _is_wide(problem, way):
        return _fit(problem, way)
    with single_threaded_blas():
        return _fit(problem, way)


def _fit(problem: Problem, way: str | None) -> Model:
    _refuse_constant_response(problem)
    _refuse_logistic_for_yes_or_no(problem)
    refuse_one_sided(problem)
    match way:
        case "hypothesis":
            return fit_flexible(problem)
        case "start":
            return fit_curve_problem(problem)
        case "solver":
            return fit_by_descent(problem)
        case "penalty":
            return fit_penalised(problem)
        case "firth":
            return fit_firth(set_up(problem))
    return fit_smooths(problem) if problem.has_smooths else _by_likelihood_alone(problem)


def _is_tiny(problem: Problem, way: str | None) -> bool:
    sizes = [problem.encoders[slot].size for slot in problem.slots if slot is not None]
    return way is None and problem.batches.rows <= _FEW_ROWS and sum(sizes) <= _FEW_COEFFICIENTS


def _is_wide(problem: Problem, way: str | None) -> bool:
    return way != "penalty" and sum([encoder.plain.size for encoder in problem.encoders]) >= _THREADED_BLAS_FROM


def _by_likelihood_alone(problem: Problem) -> Model:
    if isinstance(underlying(problem.family), Mixture):
        return fit_mixture(set_up(problem))
    by_newton_alone = len(problem.inputs.labels) == 1 and not switches_of(problem.likelihood)
    settled = by_least_squares(set_up(problem, may_be_sparse=by_newton_alone))
    if isinstance(settled, Model):
        return settled
    start = start_values(settled.pilot)
    solution = optimise(settled.objective, start, settled.pilot)
    if not solution.succeeded and settled.pilot is not settled.objective:
        # A start that suits the sample can be absurd for a far row that it missed.
        start = start_values(settled.objective)
        solution = optimise(settled.objective, start)
    return model_at(settled, start, with_runaways(settled, solution))


def _refuse_constant_response(problem: Problem) -> None:
    if problem.family.domain.discrete or not any(k > 0 for k in problem.likelihood.free):
        return
    for index, label in enumerate(problem.inputs.labels):
        first = problem.batches.first.data[index][:100]
        value = first[0]
        if (first == value).all() and not problem.batches.total(functools.partial(_differing, index, value)):
            raise InputError(
                f"The response {label!r} is {value:g} in every row, so it has no spread to fit and the likelihood "
                "is unbounded. Check that it is the right column."
            )


def _refuse_logistic_for_yes_or_no(problem: Problem) -> None:
    if problem.family.name == "logistic" and not problem.batches.total(_beyond_zero_and_one):
        raise InputError(
            f"The response {problem.inputs.labels[0]!r} is only 0 or 1, and the logistic family is a law for "
            "measurements. For logistic regression, use family='bernoulli'."
        )


def _beyond_zero_and_one(batch: Batch) -> int:
    return int(np.count_nonzero((batch.data[0] != 0) & (batch.data[0] != 1)))


def _differing(index: int, value: float, batch: Batch) -> int:
    return int(np.count_nonzero(batch.data[index] != value))
