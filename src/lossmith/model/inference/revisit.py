"""Going back to the training rows: that they are still the same, and the best fit to them under a constraint."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import scipy.linalg

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.likelihood import Likelihood
from lossmith.hypotheses.curve import Curved
from lossmith.hypotheses.linear import Linear, LinearPredictors
from lossmith.kernels.kernel import kernel_for
from lossmith.model.fitted import Model, Training
from lossmith.model.inference.propagation import Jacobians, require_uncertainty
from lossmith.model.objective import RowLoss
from lossmith.model.optimise import optimise_within
from lossmith.model.penalties.firth import Jeffreys
from lossmith.model.problem import Batch
from lossmith.model.starts.values import start_values
from lossmith.model.usable import complete_rows
from lossmith.solvers import newton
from lossmith.solvers.objective import Objective, Solution, Stop
from lossmith.solvers.views import View, Viewed
from lossmith.tables.batches import Batches
from lossmith.tables.large.partitioned import Surveyed
from lossmith.tables.large.partitions import PartitionedBatches, needs_memory
from lossmith.tables.table import Table

_EPS = float(np.finfo(float).eps)


def revisited(model: Model, purpose: str) -> Training:
    """The training rows of a fit that has standard errors and no shrinkage, once known to be as they were."""
    require_uncertainty(model)
    if model.predictors.is_penalised:
        raise InputError(
            f"{purpose} does not hold for a fit with smooths, group effects or a ridge, which are shrunk. Use its "
            "standard errors and confidence_band, or write bs(x, df=5) for a spline without a penalty."
        )
    training = noisy_training(model, purpose)
    require_same_rows(model, purpose, training)
    return training


def noisy_training(model: Model, purpose: str) -> Training:
    """The training rows, of which the caller has yet to see that they are unchanged."""
    training = model.require_training(purpose)
    if not math.isfinite(model.log_likelihood):
        raise InputError(f"{purpose} needs some noise, and the residuals of this fit are all zero.")
    return training


def require_same_rows(model: Model, purpose: str, training: Training) -> None:
    objective = training.setup.objective
    sums = objective.batches.total(functools.partial(_sums, objective.loss, training.point))
    require_unchanged(model, purpose, *sums)


def _sums(loss: RowLoss, point: Array, batch: Batch) -> tuple[float, float]:
    return scored_batch(loss, point, 1, batch)[0]


def scored_batch(
    loss: RowLoss, point: Array, order: int, batch: Batch
) -> tuple[tuple[float, float], dict[int, Array], dict[tuple[int, int], Array]]:
    """As `scored`, for rows of the objective; at the second `order`, with each row's curvatures too."""
    losses, scores, curvatures = loss.by_row(point, order, batch)
    return _loss_and_rounding(loss.likelihood, batch.data[0], losses, scores), scores, curvatures


def _loss_and_rounding(
    likelihood: Likelihood, y: Array, losses: Array, scores: dict[int, Array]
) -> tuple[float, float]:
    rounding = 1e-11 * float(np.abs(losses).sum())
    if 0 in scores and not likelihood.unit_free[0]:
        # A response far from zero leaves few digits for its residual.
        rounding += 64 * _EPS * float(np.abs(scores[0]) @ np.abs(y))
    return float(losses.sum()), rounding


def scored(model: Model, table: Table) -> tuple[tuple[float, float], dict[int, Array]]:
    """The loss of complete rows with its rounding, and each row's weighted score by predictor."""
    inputs, family, predictors = model.inputs, model.family, model.predictor_values(table)
    kernel = kernel_for(model.likelihood, tuple(not np.ndim(values) for values in predictors), 1, False)
    sheet, weights = kernel.sheet(table.rows), inputs.weights(table)
    sheet.data[:] = (*inputs.response_values(table, family), *inputs.known_values(table, family))
    sheet.weights[:] = 1 if weights is None else weights
    for line, values in zip(sheet.predictors, predictors, strict=True):
        line[:] = values
    kernel.run(sheet, table.rows)
    scores = dict(zip(model.likelihood.free, sheet.gradient, strict=True))
    return _loss_and_rounding(model.likelihood, sheet.data[0], sheet.loss, scores), scores


def original_table(model: Model, purpose: str) -> Table:
    """The rows that were fitted. The objective may hold a copy, so in memory these are checked in their own right."""
    table = revisited(model, purpose).setup.problem.table
    if not isinstance(table, Surveyed):
        require_unchanged(model, purpose, *scored(model, table)[0])
    return table


def linear_predictors(model: Model) -> LinearPredictors:
    """The predictors of a model that is known to have standard errors, which networks and trees have not."""
    assert isinstance(model.predictors, LinearPredictors)
    return model.predictors


def surveyed_with(model: Model, table: Surveyed, columns: Iterable[str]) -> Surveyed:
    """The streamed rows of a fit, with more of their columns. A row with a gap in one of those is left out."""
    return cast(Surveyed, complete_rows(model.recipe, table, [*model.columns_read, *columns])[0])


def is_unchanged(model: Model, loss: float, rounding: float) -> bool:
    return abs(loss + model.log_likelihood) <= rounding + 1e-4 * model.observations / model.rows


def require_unchanged(model: Model, purpose: str, loss: float, rounding: float) -> None:
    if not is_unchanged(model, loss, rounding):
        raise InputError(
            f"{purpose} needs the training rows, which are not copied and have been changed since the fit. "
            "Fit it again, to a copy if they are to change again."
        )


def only_batch(batches: Batches[Batch], purpose: str) -> Batch:
    if isinstance(batches, PartitionedBatches):
        raise needs_memory(purpose)
    return batches.first


def batch_jacobians(loss: RowLoss, point: Array, batch: Batch) -> Jacobians:
    """The slopes of each free predictor in the solver's coefficients, for rows of the objective."""
    hypothesis = loss.hypothesis
    designs = {k: batch.designs[slot] for k, slot in hypothesis.used.items()}
    if isinstance(hypothesis, Curved):
        designs[0] = hypothesis.slopes(point, batch.designs)
    return {k: (span, designs[k]) for k, span in hypothesis.spans.items()}


def is_firth(model: Model) -> bool:
    return model.recipe.methods.get("penalty") == "firth"


@dataclass(frozen=True, eq=False)
class Refits:
    """The fit made again with some coefficients fixed. They are numbered in the order of `model.coefficients`."""

    model: Model
    training: Training

    @cached_property
    def objective(self) -> Objective:
        return Jeffreys(self.training.setup.objective) if is_firth(self.model) else self.training.setup.objective

    @cached_property
    def best(self) -> float:
        return self.objective.evaluate(self.training.point, 0).value

    @cached_property
    def estimates(self) -> Array:
        return np.array([value for values in self.model.coefficients.values() for value in values.values()])

    @cached_property
    def _expansion(self) -> Array:
        return expansion(self.model)

    @cached_property
    def _cold_start(self) -> Array:
        setup = self.training.setup
        return start_values(setup.pilot) if type(setup.hypothesis) is Linear else self.training.point

    def fixing(self, fixed: Array, values: Array, near: Array | None = None) -> Solution | None:
        """The optimum with the coefficients `fixed` at `values`, or None if none is found. It may lie `near`."""
        uncertainty, point = require_uncertainty(self.model), self.training.point
        constraints = self._expansion[fixed]
        # Each constraint is solved for the solver's coefficient that matters most to it.
        errors = np.sqrt(np.abs(uncertainty.covariance.diagonal()))
        order = scipy.linalg.qr(constraints * np.where(errors > 0, errors, 1), mode="r", pivoting=True)[1]
        bound, free = order[: len(fixed)], np.sort(order[len(fixed) :])
        directions = np.eye(len(point))[:, free]
        directions[bound] = -np.linalg.solve(constraints[:, bound], constraints[:, free])

        def shortfall(start: Array) -> Array:
            return values - self.estimates[fixed] - constraints @ (start - point)

        def placed(start: Array) -> Array:
            start = start.copy()
            start[bound] += np.linalg.solve(constraints[:, bound], shortfall(start))
            return start

        warm, pulls = point if near is None else near, uncertainty.covariance @ constraints.T
        predicted = warm + pulls @ np.linalg.lstsq(constraints @ pulls, shortfall(warm))[0]
        starts = [placed(start) for start in (predicted, warm, self._cold_start)]
        losses = np.array([self.objective.evaluate(start, 0).value for start in starts])
        # A profile keeps to its own optimum, which a fresh start could swap for one with a mixture's labels exchanged.
        ranked, best = np.argsort(losses) if near is None else [*np.argsort(losses[:2]), 2], None
        for start in (starts[j] for j in ranked if np.isfinite(losses[j])):
            found = self._within(start, directions)
            if found.succeeded and (best is None or found.value < best.value):
                best = found
            # A start on the plateau of a boundary cannot leave it, so then every start is tried.
            if found.stop is Stop.CONVERGED and not uncertainty.undetermined.any():
                break
        return best

    def _within(self, start: Array, directions: Array) -> Solution:
        if not is_firth(self.model):
            return optimise_within(self.training.setup.objective, start, directions)
        view = View(start, directions)
        found = newton.minimise(Viewed(self.objective, view), np.zeros(directions.shape[1]), rough=True)
        return dataclasses.replace(found, point=view.whole(found.point))


def expansion(model: Model) -> Array:
    """The slopes of the named coefficients in the solver's, a row for each."""
    predictors = model.predictors
    blocks = (predictors.expand(k, np.eye(span.stop - span.start)) for k, span in predictors.spans.items())
    return scipy.linalg.block_diag(np.zeros((0, 0)), *blocks)
