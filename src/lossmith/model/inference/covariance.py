"""The covariance of the coefficients by the method that the user chooses.

A sandwich is B M B, where B is the inverse information and M the covariance of the rows' scores. Under a Gaussian
prior, its precision is added both to the information and to M. A row of weight w counts as w identical rows throughout.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from typing import Any

import numpy as np
import pandas as pd

from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.hypotheses.designs.design import CHUNK_CELLS, backend, worth_threads
from lossmith.hypotheses.designs.sums import CrossProduct
from lossmith.model.fitted import Model, Uncertainty
from lossmith.model.inference.clusters import cluster_meat
from lossmith.model.inference.propagation import Jacobians, covariances, require_uncertainty
from lossmith.model.inference.revisit import (
    batch_jacobians,
    expansion,
    noisy_training,
    require_same_rows,
    require_unchanged,
    scored,
    scored_batch,
)
from lossmith.model.inference.shrinkage import Shrunk, own_coordinates, row_scores
from lossmith.model.kinks.corners import is_kinked
from lossmith.model.kinks.information import sandwich_parts
from lossmith.model.objective import RowLoss
from lossmith.model.problem import Batch
from lossmith.solvers.curvature import Curvature
from lossmith.tables.batches import add
from lossmith.tables.large.partitioned import Surveyed, each_part
from lossmith.tables.table import Table
from lossmith.threads import chunks, over_spans, single_threaded_blas

KINDS = ("observed", "robust", "HC0", "HC1", "HC3")


def with_errors(model: Model, kind: str | None = None, cluster: Any = None) -> Model:
    """The same model, whose `uncertainty` is of this kind. With `cluster` the default kind is HC1."""
    if kind is None and cluster is None:
        return model
    by_folded = {each.casefold(): each for each in KINDS}
    if kind is not None and str(kind).casefold() not in by_folded:
        raise unknown("kind of standard error", kind, KINDS)
    name = by_folded[(kind or "robust").casefold()]
    if name == "robust":
        name = "HC0" if cluster is None else "HC1"
    if cluster is not None and name not in ("HC0", "HC1"):
        raise InputError(f"Errors by cluster are of the kind 'HC1', the default, or 'HC0', and not {name!r}.")
    if name == "observed":
        return dataclasses.replace(model, uncertainty=_observed(model))
    with single_threaded_blas():
        return dataclasses.replace(model, uncertainty=_sandwich(model, name, cluster))


def covariance_table(model: Model) -> pd.DataFrame:
    """The covariance of the named coefficients, NaN for those that have no standard error."""
    uncertainty, slopes = require_uncertainty(model), expansion(model)
    size = slopes.shape[1]
    matrix, lost = slopes @ uncertainty.covariance[:size, :size] @ slopes.T, uncertainty.undetermined[:size]
    matrix = (matrix + matrix.T) / 2
    matrix[lost] = matrix[:, lost] = np.nan
    return pd.DataFrame(matrix, index=coefficient_index(model), columns=coefficient_index(model))


def coefficient_index(model: Model) -> pd.MultiIndex:
    names = [(parameter, name) for parameter, values in model.coefficients.items() for name in values]
    return pd.MultiIndex.from_tuples(names, names=["parameter", "name"])


def _observed(model: Model) -> Uncertainty:
    uncertainty = require_uncertainty(model)
    if uncertainty.residual_degrees == math.inf:
        return uncertainty
    covariance, span = uncertainty.covariance.copy(), model.predictors.spans[0]
    covariance[span, span] *= uncertainty.residual_degrees / model.observations
    return Uncertainty(covariance, uncertainty.undetermined)


def _sandwich(model: Model, kind: str, cluster: Any) -> Uncertainty:
    purpose = "A robust standard error" if cluster is None else "A standard error by cluster"
    usual, training = require_uncertainty(model), noisy_training(model, purpose)
    objective, meat = training.setup.objective, None
    bread, batches = _observed(model).covariance, objective.batches
    if not isinstance(training, Shrunk) and is_kinked(objective, training.point):
        require_same_rows(model, purpose, training)
        # The usual covariance is then a sandwich already, whose meat allows for the rows that lie on a kink.
        hessian, meat = sandwich_parts(objective, training.point, training.setup.pilot)
        bread = Curvature(hessian).inverse()
    count, spent = model.observations, _coefficients_spent(model, bread)
    if kind == "HC1" and count <= spent:
        raise InputError(f"HC1 needs more observations ({count:g}) than coefficients ({spent:g}). Use 'HC0'.")
    if cluster is None:
        if own_coordinates(model):
            meat = _meat_beside_groups(model, purpose, kind, training.setup.problem.table)
        elif meat is None or kind == "HC3":
            work = functools.partial(_meat, objective.loss, training.point, bread if kind == "HC3" else None)
            meat, alone, *sums = batches.total(work)
            require_unchanged(model, purpose, *sums)
            if alone and not usual.undetermined.any():
                _refuse_lone_row(training.setup.problem.table, alone[0])
        factor, method, degrees = count / (count - spent) if kind == "HC1" else 1, kind, usual.residual_degrees
    else:
        meat, groups = cluster_meat(model, purpose, training, cluster)
        factor = groups / (groups - 1) * (count - 1) / (count - spent) if kind == "HC1" else 1
        method, degrees = f"{kind} over {groups:,} clusters", groups - 1
    own = slice(len(meat) - own_coordinates(model), len(meat))
    meat[own] = meat[:, own] = 0
    covariance, undetermined = factor * bread @ meat @ bread, usual.undetermined
    if isinstance(training, Shrunk):
        covariance = training.weight**2 * covariance + training.prior_share
    if undetermined.any():
        # What is left of the information on a coefficient at a boundary must still show that it is lost.
        covariance += _lost_part(bread, undetermined, meat)
    return Uncertainty(covariance, undetermined, f"sandwich, {method}", degrees)


def _lost_part(bread: Array, undetermined: Array, meat: Array) -> Array:
    """The part of the inverse information that lies along directions in which the scores have vanished."""
    block = np.ix_(undetermined, undetermined)
    values, vectors = np.linalg.eigh(bread[block])
    vanished = np.einsum("ij,ik,kj->j", vectors, meat[block], vectors) * values < 1e-4
    part = np.zeros_like(bread)
    part[block] = (vectors[:, vanished] * values[vanished]) @ vectors[:, vanished].T
    return part


def _coefficients_spent(model: Model, bread: Array) -> float:
    """The p of n - p. A constant dispersion that the rest do not depend on, as in least squares, is not counted."""
    errors, first = np.sqrt(np.abs(bread.diagonal())), model.predictors.spans.get(0, slice(0))
    idle = [
        span
        for k, span in model.predictors.spans.items()
        if k > 0
        and span.stop - span.start == 1
        and (np.abs(bread[span.start, first]) <= 1e-5 * errors[span.start] * errors[first]).all()
    ]
    return (model.degrees_of_freedom if model.predictors.is_penalised else len(bread)) - len(idle)


def _meat(loss: RowLoss, point: Array, bread: Array | None, batch: Batch) -> tuple[Array, list[int], float, float]:
    """The sum of the outer products of the rows' scores, which given `bread` are first freed of their own pull.

    With it comes the first row, if any, that alone settles a coefficient of the first predictor, and then the loss
    and its rounding.
    """
    jacobians = batch_jacobians(loss, point, batch)
    sums, scores, curvatures = scored_batch(loss, point, 1 if bread is None else 2, batch)
    weights, alone = 1.0 if batch.weights is None else batch.weights, []
    for k in scores if bread is not None else ():
        variances = np.abs(covariances(jacobians, np.asarray(bread), {k: 1.0})[k])
        if (k, k) in curvatures and curvatures[k, k].any():
            leverages = np.maximum(curvatures[k, k], 0) / weights * variances
        else:  # a kinked loss has no curvature by row, but its squared score has the same mean
            leverages = np.sum(scores[k] ** 2 / weights) / batch.weight * variances
        alone += np.flatnonzero((np.abs(leverages - 1) < 1e-7) & (k == 0))[:1].tolist()
        # Only beside other parameters, or at a boundary, can a curvature by row give a share of 1 or more.
        scores[k] = scores[k] / (1 - np.where(leverages < 1 - 1e-7, leverages, 0.5))
    work = functools.partial(_products, jacobians, scores, batch.weights, len(point), loss.compiled)
    threaded = worth_threads(batch.rows, sum(design.cells_per_row for _, design in jacobians.values()))
    return functools.reduce(add, over_spans(work, batch.rows, threaded)), alone, *sums


def _meat_beside_groups(model: Model, purpose: str, kind: str, table: Table) -> Array:
    """A row's score counts for the shared coefficients after its group's effect has taken its share."""
    if kind == "HC3":
        raise InputError(
            "HC3 is not offered beside re(). Use 'HC1', which allows for the effective degrees of freedom."
        )
    meat, *sums = functools.reduce(add, each_part(table, functools.partial(_part_meat, model.without_rows())))
    require_unchanged(model, purpose, *sums)
    return meat


def _part_meat(model: Model, table: Table) -> tuple[Array, float, float]:
    (sums, scores), weights = scored(model, table), model.inputs.weights(table)
    chunked = row_scores(model.predictors.jacobians(table), scores, len(require_uncertainty(model).covariance))
    products = (found.T @ (found if weights is None else found / weights[rows, None]) for rows, found in chunked)
    return functools.reduce(np.add, products), *sums


def _products(
    jacobians: Jacobians, scores: dict[int, Array], weights: Array | None, size: int, compiled: bool, span: slice
) -> Array:
    meat = np.zeros((size, size))
    for a, b in itertools.combinations_with_replacement(scores, 2):
        (left, first), (right, second) = jacobians[a], jacobians[b]
        cross = CrossProduct(first, second)
        for rows in chunks(span, max(CHUNK_CELLS // (8 * first.cells_per_row + 8), 1_024)):
            products = scores[a][rows] * scores[b][rows]
            cross.add(products if weights is None else products / weights[rows], rows, backend(compiled))
        meat[left, right] = cross.matrix()
        meat[right, left] = meat[left, right].T
    return meat


def _refuse_lone_row(table: Table, row: int) -> None:
    place = "one row" if isinstance(table, Surveyed) else table.describe_row(row)
    raise InputError(
        f"HC3 is undefined, as {place} alone settles a coefficient. Merge levels of one row, or use 'HC1'."
    )
