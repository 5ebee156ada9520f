"""The covariance of the coefficients by the method that the user chooses.

A sandwich is B M B, where B is the inverse information and M the covariance of the rows' scores. A row of weight w
counts as w identical rows throughout.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from lossmith.arrays import Array
from lossmith.errors import InputError, unknown, warn
from lossmith.hypotheses.design import CHUNK_CELLS, CrossProduct, backend
from lossmith.model.fitted import Model, Training, Uncertainty
from lossmith.model.kink_information import sandwich_parts
from lossmith.model.kinks import is_kinked
from lossmith.model.problem import Batch
from lossmith.model.propagation import Jacobians, covariances, require_uncertainty
from lossmith.model.revisit import expansion, only_batch, revisited, training_jacobians
from lossmith.solvers.curvature import Curvature
from lossmith.tables.columns import Matrix, as_column
from lossmith.tables.table import Table
from lossmith.threads import chunks, single_threaded_blas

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
    training, usual = revisited(model, purpose), require_uncertainty(model)
    objective, meat = training.setup.objective, None
    bread, batches = _observed(model).covariance, objective.batches
    if is_kinked(objective, training.point):
        # The usual covariance is then a sandwich already, whose meat allows for the rows that lie on a kink.
        hessian, meat = sandwich_parts(objective, training.point, training.setup.pilot)
        bread = Curvature(hessian).inverse()
    count, spent = model.observations, _coefficients_spent(model, bread)
    if kind == "HC1" and count <= spent:
        raise InputError(f"HC1 needs more observations ({count:g}) than coefficients ({spent}). Use 'HC0'.")
    if cluster is None:
        if meat is None or kind == "HC3":
            meat = batches.total(functools.partial(_meat, model, training, bread if kind == "HC3" else None))
        factor, method, degrees = count / (count - spent) if kind == "HC1" else 1, kind, usual.residual_degrees
    else:
        batch = only_batch(batches, purpose)
        codes = _cluster_codes(training.setup.problem.table, cluster)
        groups = int(codes.max()) + 1
        scores = objective.loss.by_row(training.point, 1, batch)[1]
        meat = _cluster_meat(training_jacobians(model, training, batch), scores, codes, len(bread))
        factor = groups / (groups - 1) * (count - 1) / (count - spent) if kind == "HC1" else 1
        method, degrees = f"{kind} over {groups:,} clusters", groups - 1
    covariance, undetermined = factor * bread @ meat @ bread, usual.undetermined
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


def _coefficients_spent(model: Model, bread: Array) -> int:
    """The p of n - p. A constant dispersion that the rest do not depend on, as in least squares, is not counted."""
    errors = np.sqrt(np.abs(bread.diagonal()))
    first = model.predictors.spans.get(0, slice(0))
    idle = [
        span
        for k, span in model.predictors.spans.items()
        if k > 0
        and span.stop - span.start == 1
        and (np.abs(bread[span.start, first]) <= 1e-5 * errors[span.start] * errors[first]).all()
    ]
    return len(bread) - len(idle)


def _meat(model: Model, training: Training, bread: Array | None, batch: Batch) -> Array:
    """The sum of the outer products of the rows' scores, which given `bread` are first freed of their own pull."""
    loss, jacobians = training.setup.objective.loss, training_jacobians(model, training, batch)
    _, scores, curvatures = loss.by_row(training.point, 1 if bread is None else 2, batch)
    weights = 1.0 if batch.weights is None else batch.weights
    if bread is not None:
        scores = {k: scores[k] / (1 - _leverages(model, jacobians, bread, curvatures, weights, k)) for k in scores}
    meat = np.zeros((len(training.point),) * 2)
    for a, b in itertools.combinations_with_replacement(scores, 2):
        (left, first), (right, second) = jacobians[a], jacobians[b]
        cross, products = CrossProduct(first, second), scores[a] * scores[b] / weights
        for rows in chunks(slice(0, batch.rows), max(CHUNK_CELLS // (first.cells_per_row + 4), 256)):
            cross.add(products[rows], rows, backend(loss.compiled))
        meat[left, right] = cross.matrix()
        meat[right, left] = meat[left, right].T
    return meat


def _leverages(
    model: Model,
    jacobians: Jacobians,
    bread: Array,
    curvatures: Mapping[tuple[int, int], Array],
    weights: Array | float,
    k: int,
) -> Array:
    """How much of its own value each observation puts into predictor k."""
    span, variances = jacobians[k][0], np.abs(covariances(jacobians, bread, {k: 1.0})[k])
    if (k, k) in curvatures and curvatures[k, k].any():
        leverages = np.maximum(curvatures[k, k], 0) / weights * variances
    else:  # a kinked loss has no curvature by row, and leverages add up to the number of coefficients
        leverages = variances * (span.stop - span.start) / np.sum(weights * variances)
    alone = np.abs(leverages - 1) < 1e-7
    if k == 0 and alone.any() and not require_uncertainty(model).undetermined[span].any():
        row = model.require_training("HC3").setup.problem.table.describe_row(int(np.argmax(alone)))
        raise InputError(
            f"HC3 is undefined, as {row} alone settles a coefficient. Merge levels of one row, or use 'HC1'."
        )
    # Only beside other parameters, or at a boundary, can a curvature by row give a share of 1 or more.
    return np.where(leverages < 1 - 1e-7, leverages, 0.5)


def _cluster_meat(jacobians: Jacobians, scores: Mapping[int, Array], codes: Array, size: int) -> Array:
    order = np.argsort(codes, kind="stable")
    meat, carried, last = np.zeros((size, size)), np.zeros(size), -1
    for part in chunks(slice(0, len(order)), max(CHUNK_CELLS // (size + 1), 64)):
        rows = order[part]
        by_row = np.zeros((len(rows), size))
        for k, (span, design) in jacobians.items():
            by_row[:, span] += design.take(rows).dense() * scores[k][rows, None]
        sums = np.add.reduceat(by_row, np.flatnonzero(np.diff(codes[rows], prepend=-1)))
        if codes[rows[0]] == last:
            sums[0] += carried
        else:
            meat += np.outer(carried, carried)
        meat += sums[:-1].T @ sums[:-1]
        carried, last = sums[-1], codes[rows[-1]]
    return meat + np.outer(carried, carried)


def _cluster_codes(table: Table, cluster: Any) -> Array:
    """Each fitted row's cluster, numbered from 0, from a column or from an array over the rows given or fitted."""
    name = cluster if isinstance(cluster, str) else "cluster"
    column = table.column(cluster) if isinstance(cluster, str) else as_column(name, cluster)
    if isinstance(column, Matrix):
        raise InputError(f"{name!r} must be one column, with a cluster's label for each row.")
    if not isinstance(cluster, str) and np.asarray(cluster).dtype.kind in "iu":
        codes = pd.factorize(np.ravel(cluster))[0]  # as floats, long identifiers would fall together
    else:
        codes = column.labels.codes
    if len(codes) != table.rows:
        if table.positions is None or len(codes) != table.given_rows:
            raise InputError(
                f"cluster has {len(codes):,} values for {table.given_rows:,} rows. Give one for each row of the "
                "table that was fitted, or the name of a column."
            )
        codes = codes[table.positions]
    if (codes < 0).any():
        raise InputError(
            f"The cluster {name!r} is missing in {table.describe_row(int(np.argmax(codes < 0)))}. "
            "Fill it in, or leave such rows out of the fit."
        )
    codes = pd.factorize(codes)[0]
    if not codes.any():
        raise InputError(f"Every row is in the same cluster of {name!r}. Errors by cluster need at least two.")
    if codes.max() < 9:
        warn(
            f"With only {codes.max() + 1} clusters of {name!r}, the standard errors are rough and tend to be too small."
        )
    return codes
