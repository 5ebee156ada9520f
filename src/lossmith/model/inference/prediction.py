"""Intervals for a new observation, with the uncertainty of the coefficients included.

A fitted quantile is too narrow on three counts, each of order 1/n, and each is undone in turn. The fitted spread
is short by the factor sqrt((n - p) / n). The errors of the further parameters blur the quantile's normal score.
And the first predictor is uncertain, far from the data even more so than the response itself, so the distribution
is averaged over it by quadrature. Only slopes in the further parameters are used: those do not depend on the link,
where a normal law for, say, the log of Student's degrees of freedom would be absurd.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy.special import ndtr, ndtri

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.catalogue.real import gaussian
from lossmith.model.fitted import Model
from lossmith.model.inference.blurring import Blurred, normal_score
from lossmith.model.inference.propagation import Estimate, covariances, critical_value, limits_by_row
from lossmith.tables.table import Table

# The nodes needed once a standard error of the first predictor shifts the normal score by this much.
_NODES_FROM = {0.0: 1, 0.05: 2, 0.2: 3, 0.4: 5, 0.8: 13, 1.2: 21, 2.0: 101, 20.0: 601}
# An interval of whole numbers may miss this many times as often as asked, where that brings it nearer its level.
_MOST_MISSES = 1.2


def prediction_interval(model: Model, table: Table, level: float = 0.9) -> tuple[Array, Array]:
    """Limits that hold a new response with probability `level`, for each row."""
    score, family = critical_value(level), model.family.predictive
    if family.support == "classes":
        raise InputError("Classes have no interval. predict gives each class's probability.")
    if model.uncertainty is None or not model.uncertainty.covariance.any():
        distribution = model.distribution(table)
        if not family.domain.discrete:
            return distribution.quantile((1 - level) / 2), distribution.quantile((1 + level) / 2)
        return _whole_limits(lambda side: Blurred(distribution, distribution.quantile(ndtr(side))), score)
    degrees = model.uncertainty.residual_degrees
    if (
        degrees < math.inf
        and family.log_density == gaussian.log_density
        and model.likelihood.link_names[0] == "identity"
    ):
        limits = functools.partial(_least_squares_limits, model.observations, degrees, level)
    else:
        limits = functools.partial(_limits, _residual_degrees(model), _inflation(model), score)
    return limits_by_row(model, table, model.uncertainty, limits)


def _least_squares_limits(observations: float, degrees: float, level: float, estimate: Estimate) -> tuple[Array, Array]:
    fitted = estimate.distribution
    mu, sigma = fitted.predictors[0], float(fitted.likelihood.links[1].to_parameter(fitted.predictors[1]))
    share = covariances(estimate.jacobians, estimate.uncertainty.covariance / sigma / sigma, {0: 1.0})[0]
    margin = critical_value(level, degrees) * sigma * np.sqrt(observations / degrees + share)
    return mu - margin, mu + margin


def _residual_degrees(model: Model) -> float:
    """n - p if the size of the noise was estimated from the residuals, and otherwise infinity."""
    parameters = model.family.parameters
    further = [k for k in model.likelihood.free if parameters[k].option != parameters[0].option]
    spent = (model.degrees_of_freedom - len(further)) / len(model.family.responses)
    return max(model.observations - spent, 1) if further else math.inf


def _inflation(model: Model) -> float:
    """By how much the fitted variance falls short. A penalised fit has allowed for its coefficients already."""
    degrees = _residual_degrees(model)
    return (1 if model.predictors.is_penalised else max(model.observations / degrees, 1)) * (1 + 0.5 / degrees)


def _limits(degrees: float, inflation: float, score: float, estimate: Estimate) -> tuple[Array, Array]:
    if (count := len(estimate.distribution.family.responses)) > 1:
        lower, upper = (
            np.column_stack([_marginal_limit(estimate, inflation, j, side) for j in range(count)])
            for side in (-score, score)
        )
        return lower, upper
    blurred_at = functools.partial(_blurred, estimate, degrees, inflation)
    if estimate.distribution.family.domain.discrete:
        return _whole_limits(blurred_at, score)
    return blurred_at(-score).quantile(-score), blurred_at(score).quantile(score)


def _marginal_limit(estimate: Estimate, inflation: float, response: int, score: float) -> Array:
    """For one of several responses there is no first predictor, and every error goes into the normal score."""
    fitted = estimate.distribution.marginal(response)
    y = fitted.quantile(ndtr(score))
    error = estimate.error_of(estimate.slopes(lambda joint: normal_score(joint.marginal(response).cdf(y))))[0]
    return Blurred(fitted, y, np.sqrt((1 + error**2) * inflation)).quantile(score)


def _blurred(estimate: Estimate, degrees: float, inflation: float, score: float) -> Blurred:
    """The distribution of a new response, as it is near the quantile with this normal score."""
    fitted = estimate.distribution
    near = fitted.quantile(ndtr(score))
    # The lower limit of a count is settled by the mass below it.
    y = np.maximum(near - 1, 0) if fitted.family.domain.discrete and score < 0 else near
    slopes = {k: np.nan_to_num(each) for k, each in estimate.slopes(lambda d: normal_score(d.cdf(y))).items()}
    variance, nodes = 1 + estimate.error_of(slopes)[0] ** 2, np.ones(fitted.rows, dtype=int)
    error = estimate.errors.get(0, np.zeros(fitted.rows))
    if 0 in slopes:
        own = np.abs(slopes[0]) * error
        # A rare count hardly responds to its predictor where it is fitted, and does further out.
        shift = np.maximum(own, error * fitted.likelihood.unit_free[0])
        nodes = np.array(list(_NODES_FROM.values()))[np.digitize(shift, list(_NODES_FROM)[1:])]
        # Quadrature takes over this predictor's share, whose standard error is itself only as sure as the spread.
        share = np.where(nodes > 1, own**2 / (1 + own**2), 0)
        variance = variance * (1 - share) + share * score**2 / (2 * degrees)
    return Blurred(fitted, near, np.sqrt(variance * inflation), error, nodes)


def _whole_limits(blurred_at: Callable[[float], Blurred], score: float) -> tuple[Array, Array]:
    """Two quantiles of a count hold far more than their level, so the upper limit takes what the lower leaves."""
    misses = 2 * ndtr(-score)
    lower, left, _ = blurred_at(-score).count_quantile(-score)
    upper, below, up_to = blurred_at(score).count_quantile(-ndtri(misses - np.minimum(left, misses / 2)))
    wide, narrow = left + 1 - up_to, left + 1 - below
    nearer = (narrow - misses < misses - wide) & (narrow <= _MOST_MISSES * misses)
    return lower, np.maximum(upper - nearer, lower)
