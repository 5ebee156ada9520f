"""From the solver's mode and curvature to the predictors, terms and covariance that a model keeps."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import scipy.linalg

from lossmith.arrays import Array
from lossmith.hypotheses.additive import AdditivePredictors, GroupTerm, Term
from lossmith.hypotheses.designs.conditioning import Basis
from lossmith.hypotheses.formulas.encoder import Encoder
from lossmith.hypotheses.smooths import Groups, Smooth
from lossmith.model.smooths.setup import Piece, SmoothSetup
from lossmith.solvers.arrow import Arrow, parts
from lossmith.solvers.smoothness import Posterior


def describe(
    setup: SmoothSetup, posterior: Posterior, arrow: Arrow, at: Array, mode: Array, degrees: Array, lost: Array
) -> tuple[AdditivePredictors, Array, Array]:
    """The predictors, their covariance, and its undetermined coordinates, of which `lost` has the plain ones.

    `arrow` is the posterior's curvature at the point `at`.
    """
    hypothesis, mixing, raw = setup.hypothesis, setup.objective.mixing, setup.objective.to_raw(mode)
    shared, runs = hypothesis.shared, len(hypothesis.runs)
    covariance = mixing @ (mixing @ arrow.covariance).T
    groupings = [piece for piece in setup.pieces if isinstance(piece.feature, Groups)]
    order, undetermined = _order(setup), np.zeros(shared, dtype=bool)
    for k, span in setup.plain.hypothesis.spans.items():
        undetermined[hypothesis.spans[k]][: span.stop - span.start] = lost[span]
    loadings = _loadings(setup, arrow, at, order) if runs else np.zeros(0)
    errors, terms = np.sqrt(np.abs(arrow.variances())), list[Term]()
    for piece in setup.pieces:
        used, most = float(np.clip(degrees[piece.mixed].sum(), 0, None)), piece.roughness.shape[1]
        basics = (piece.predictor, piece.label, piece.columns.start, piece.columns.stop, used, most)
        if piece not in groupings:
            terms.append(Term(*basics, *_wald(setup, piece, raw, covariance, used)))
            continue
        std, spare = float(posterior.precision[piece.mixed.start]) ** -0.5, shared + runs + groupings.index(piece)
        if piece.raw.start < shared:
            place = int(np.argmax(order == piece.raw.start)), None
        else:
            place = 0, loadings[(piece.raw.start - shared) // hypothesis.groups]
        terms.append(GroupTerm(*basics, math.nan, math.nan, std, errors[piece.mixed], *place, spare))
    covariance = _in_coordinates(setup, covariance)
    terms.sort(key=lambda term: (term.predictor, term.start))
    predictors = additive_predictors(setup, raw, tuple(terms), len(covariance))
    return predictors, covariance, np.pad(undetermined[order], (0, len(covariance) - shared))


def prior_share(setup: SmoothSetup, posterior: Posterior, arrow: Arrow) -> Array:
    """The part of the covariance that is owed to the priors. That is all of it beyond the shared coefficients."""
    count, (runs, groups, _) = len(arrow.covariance), arrow.regressions.shape
    regressions, precision = arrow.regressions.reshape(runs * groups, count), posterior.precision
    spread = setup.objective.mixing @ arrow.covariance
    share = spread @ (np.diag(precision[:count]) + regressions.T * precision[count:] @ regressions) @ spread.T
    return _in_coordinates(setup, share)


def _order(setup: SmoothSetup) -> Array:
    """The shared coefficients as the covariance has them, with group effects last."""
    is_hidden = np.zeros(setup.hypothesis.size, dtype=bool)
    for piece in setup.pieces:
        is_hidden[piece.raw] = isinstance(piece.feature, Groups)
    return np.argsort(is_hidden[: setup.hypothesis.shared], kind="stable")


def _in_coordinates(setup: SmoothSetup, shared: Array) -> Array:
    extra = len(setup.hypothesis.runs) + sum(isinstance(piece.feature, Groups) for piece in setup.pieces)
    return scipy.linalg.block_diag(shared[np.ix_(*[_order(setup)] * 2)], np.eye(extra))


def _loadings(setup: SmoothSetup, arrow: Arrow, at: Array, order: Array) -> Array:
    """An eliminated effect errs with the shared coefficients, and by an amount of its own: (runs, groups, both)."""
    hessian = setup.objective.raw_evaluation(at, 2).hessian
    border = parts(hessian, len(setup.hypothesis.runs))[1]
    own = np.linalg.cholesky(arrow.own_inverse).transpose(1, 0, 2)
    return np.concatenate([-arrow.eliminated(border)[:, :, order], own], axis=2)


def additive_predictors(
    setup: SmoothSetup, raw: Array, terms: tuple[Term, ...], coordinates: int
) -> AdditivePredictors:
    problem, linear = setup.whole.problem, setup.whole.predictors(raw)
    for piece in setup.pieces:
        np.asarray(linear.values[piece.predictor])[piece.columns] = raw[piece.raw]
    bases = tuple(map(without_groups, problem.encoders, linear.bases))
    return AdditivePredictors(problem.encoders, bases, problem.slots, linear.values, terms, coordinates)


def without_groups(encoder: Encoder, basis: Basis) -> Basis:
    shown = np.ones(basis.size, dtype=bool)
    for part, span in encoder.penalised:
        shown[span] = isinstance(part.feature, Smooth)
    return dataclasses.replace(basis, kept=basis.kept[shown[basis.kept]])


def _wald(setup: SmoothSetup, piece: Piece, raw: Array, covariance: Array, degrees: float) -> tuple[float, float]:
    """The test that a curve is zero at the rows, in the directions that the prior has not shrunk away."""
    span = setup.hypothesis.spans[piece.predictor]
    own = slice(piece.raw.start - span.start, piece.raw.stop - span.start)
    values, vectors = np.linalg.eigh(setup.hypothesis.grams[setup.hypothesis.used[piece.predictor]][own, own])
    root = (vectors * np.sqrt(np.abs(values))).T
    variances, directions = np.linalg.eigh(root @ covariance[piece.raw, piece.raw] @ root.T)
    rank = min(max(math.ceil(degrees - 0.05), 1), int((variances > 1e-12 * variances[-1]).sum()))
    if not rank:
        return math.nan, math.nan
    return float(((root @ raw[piece.raw] @ directions[:, -rank:]) ** 2 / variances[-rank:]).sum()), float(rank)
