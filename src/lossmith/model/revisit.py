"""Going back to the training rows: that they are still the same, and the best fit to them under a constraint."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.linear import Linear
from lossmith.kernels.kernel import kernel_for
from lossmith.model.firth import Jeffreys
from lossmith.model.fitted import Model, Training
from lossmith.model.optimise import optimise_within
from lossmith.model.problem import Batch
from lossmith.model.propagation import Jacobians, require_uncertainty
from lossmith.model.starts import start_values
from lossmith.solvers import newton
from lossmith.solvers.objective import Objective, Solution, Stop
from lossmith.solvers.views import View, Viewed
from lossmith.tables.batches import Batches

_EPS = float(np.finfo(float).eps)


def revisited(model: Model, purpose: str) -> Training:
    """The training rows of a fit that has standard errors and no shrinkage, once known to be as they were."""
    require_uncertainty(model)
    if model.predictors.is_penalised:
        raise InputError(
            f"{purpose} does not hold for a fit with smooths, group effects or a ridge, which are shrunk. Use its "
            "default errors and confidence_band, or write bs(x, df=5) for a spline without a penalty."
        )
    training = model.require_training(purpose)
    if not math.isfinite(model.log_likelihood):
        raise InputError(f"{purpose} needs some noise, and the residuals of this fit are all zero.")
    loss = training.setup.objective.loss

    def sums(batch: Batch) -> tuple[float, float]:
        losses, slopes, _ = loss.by_row(training.point, 1, batch)
        return _loss_and_rounding(model, losses, slopes.get(0), batch)

    _require_unchanged(model, purpose, *training.setup.objective.batches.total(sums))
    return training


def original_rows(model: Model, purpose: str) -> Batch:
    """The rows as they were encoded. The objective may hold a copy, so these are checked in their own right."""
    problem = revisited(model, purpose).setup.problem
    batch, predictors = only_batch(problem.batches, purpose), model.predictor_values(problem.table)
    kernel = kernel_for(model.likelihood, tuple(not np.ndim(values) for values in predictors), 1, False)
    sheet = kernel.sheet(batch.rows)
    sheet.data[:], sheet.weights[:] = batch.data, 1 if batch.weights is None else batch.weights
    for line, values in zip(sheet.predictors, predictors, strict=True):
        line[:] = values
    kernel.run(sheet, batch.rows)
    slopes = None if model.likelihood.fixed[0] else sheet.gradient[0]
    _require_unchanged(model, purpose, *_loss_and_rounding(model, sheet.loss, slopes, batch))
    return batch


def _loss_and_rounding(model: Model, losses: Array, slopes: Array | None, batch: Batch) -> tuple[float, float]:
    rounding = 1e-11 * float(np.abs(losses).sum())
    if slopes is not None and not model.likelihood.unit_free[0]:
        # A response far from zero leaves few digits for its residual.
        rounding += 64 * _EPS * float(np.abs(slopes) @ np.abs(batch.data[0]))
    return float(losses.sum()), rounding


def _require_unchanged(model: Model, purpose: str, loss: float, rounding: float) -> None:
    if not abs(loss + model.log_likelihood) <= rounding + 1e-4 * model.observations / model.rows:
        raise InputError(
            f"{purpose} needs the training rows, which are not copied and have been changed since the fit. "
            "Fit it again, to a copy if they are to change again."
        )


def only_batch(batches: Batches[Batch], purpose: str) -> Batch:
    if type(batches) is not Batches or len(batches.batches) != 1:
        raise InputError(f"{purpose} needs the training rows in memory. Fit them as a table.")
    return batches.batches[0]


def training_jacobians(model: Model, training: Training, batch: Batch) -> Jacobians:
    hypothesis = training.setup.hypothesis
    if type(hypothesis) is not Linear:
        return model.predictors.jacobians(training.setup.problem.table)
    return {k: (span, batch.designs[hypothesis.used[k]]) for k, span in hypothesis.spans.items()}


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
