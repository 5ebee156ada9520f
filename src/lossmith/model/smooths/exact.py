"""The limit in which the curves pass through every row: the scale is zero and the likelihood infinite."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.additive import GroupTerm, Term
from lossmith.hypotheses.smooths import Groups
from lossmith.model import least_squares
from lossmith.model.assembly import assemble
from lossmith.model.fitted import Model, Training, Uncertainty
from lossmith.model.location import exact_note, has_free_scale, without_noise
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.problem import Batch
from lossmith.model.smooths.posterior import additive_predictors
from lossmith.model.smooths.setup import Piece, SmoothSetup
from lossmith.solvers.arrow import Arrow, diagonal_places, plus_diagonal

# What rounding leaves of a residual, as a share of the response.
_ROUNDING = 100 * float(np.finfo(float).eps)
# Residuals this faint, in so many rows, are worth a closer look.
_FAINT, _GLANCED = 1e-8, 100
_STEPS, _DAMPING = 12, 1e-7


def exact_fit(setup: SmoothSetup, start: Array, reached: Array) -> Model | None:
    """The limiting model, if a search from `start` has `reached` a point that leaves next to no residual."""
    problem, batches, loss = setup.whole.problem, setup.whole.objective.batches, setup.whole.objective.loss
    is_location = problem.family.is_location and problem.likelihood.link_names[0] == "identity"
    if not (is_location and has_free_scale(problem) and all(piece.predictor == 0 for piece in setup.pieces)):
        return None
    few = batches.first.take(np.arange(min(batches.first.rows, _GLANCED)))
    residuals, responses = _squares(loss, setup.objective.to_raw(reached), few)
    if not residuals <= _FAINT**2 * responses:
        return None
    point = start if reached is start else _unshrunk(setup, start)
    residuals, responses = batches.total(functools.partial(_squares, loss, setup.objective.to_raw(point)))
    if not residuals <= _ROUNDING**2 * responses:
        return None
    return _limit(setup, point, math.sqrt(responses / batches.rows))


def _limit(setup: SmoothSetup, point: Array, size: float) -> Model | None:
    problem, shared, raw = setup.whole.problem, setup.hypothesis.shared, setup.objective.to_raw(point)
    terms = tuple(_term(piece, point, size, shared) for piece in sorted(setup.pieces, key=lambda p: p.columns.start))
    degrees = len(setup.plain_places) + sum(term.degrees for term in terms)
    if degrees > setup.objective.rows:  # curves that are free to meet any rows say nothing of the noise
        return None
    predictors = additive_predictors(setup, raw, terms, shared + 1)
    limit = setup.plain.predictors(without_noise(setup.plain, point[setup.plain_places]))
    predictors = dataclasses.replace(predictors, values=(predictors.values[0], *limit.values[1:]))
    uncertainty = Uncertainty(np.zeros((shared + 1, shared + 1)), np.ones(shared + 1, dtype=bool))
    model = assemble(setup.plain, point[setup.plain_places], [-math.inf], uncertainty, [exact_note(problem)])
    return dataclasses.replace(
        model, predictors=predictors, degrees_of_freedom=degrees, training=Training(setup.whole, raw)
    )


def _unshrunk(setup: SmoothSetup, start: Array) -> Array:
    """The mean that comes nearest to the rows, under the scale of `start`. Priors only settle what the rows do not."""
    point, runs = start, len(setup.hypothesis.runs)
    # Each step must read the rows afresh, if it is to mend the rounding of the last.
    rows = LikelihoodObjective(setup.objective.raw.loss, setup.objective.raw.batches)
    objective = dataclasses.replace(setup.objective, raw=rows, is_parted=True)
    for _ in range(_STEPS):
        if not (found := objective.evaluate(point, 2)).is_finite:
            break
        sizes = np.abs(found.hessian[diagonal_places(found.hessian, runs)])
        damping = _DAMPING * sizes * setup.roughness.any(axis=0) + ~setup.leading
        point = point - setup.leading * Arrow(plus_diagonal(found.hessian, runs, damping), runs).solve(found.gradient)
    return point


def _term(piece: Piece, point: Array, size: float, spare: int) -> Term:
    """Without noise nothing is shrunk, so the penalised coefficients count in full unless all are rounding."""
    values, is_rough = point[piece.mixed], piece.roughness.any(axis=0)
    is_needed = np.ptp(values[is_rough]) > 100 * _ROUNDING * size
    degrees = float(len(values) if is_needed else np.count_nonzero(~is_rough))
    basics = (0, piece.label, piece.columns.start, piece.columns.stop, degrees, len(values), math.nan, math.nan)
    if not isinstance(piece.feature, Groups):
        return Term(*basics)
    return GroupTerm(*basics, float(values.std(ddof=1)), np.zeros(len(values)), 0, np.zeros((len(values), 0)), spare)


def _squares(loss: RowLoss, raw: Array, batch: Batch) -> tuple[float, float]:
    """The sums of squares of the residuals and of the response."""
    fitted = np.empty(batch.rows)
    loss.hypothesis.sweep(raw, batch.designs, (), loss.compiled).forward(0, slice(0, batch.rows), fitted)
    return float(np.sum((least_squares.response(batch) - fitted) ** 2)), float(np.sum(batch.data[0] ** 2))
