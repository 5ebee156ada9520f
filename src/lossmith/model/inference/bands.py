"""Confidence bands: how sure the fit is of a parameter, the mean or a quantile at each row."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable

import numpy as np
import scipy.special

from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.model.distribution import Distribution
from lossmith.model.fitted import Model
from lossmith.model.inference.propagation import Estimate, critical_value, limits_by_row, moved, require_uncertainty
from lossmith.tables.table import Table

Quantity = Callable[[Distribution], Array]

_MONOTONE_LINKS = ("identity", "log", "logit", "probit", "cloglog", "softplus")


def confidence_band(model: Model, table: Table, of: str | float = "mean", level: float = 0.95) -> tuple[Array, Array]:
    """Pointwise limits for "mean", a parameter by name, or the quantile at the probability `of`."""
    uncertainty = require_uncertainty(model)
    reach, names = critical_value(level, uncertainty.residual_degrees), [p.name for p in model.family.parameters]
    if of == "mean":
        limits = functools.partial(_band, lambda distribution: distribution.mean(), reach)
    elif of in names:
        limits = functools.partial(_parameter_band, names.index(of), reach)
    elif not isinstance(of, numbers.Real):
        raise unknown("quantity for a band called", of, ["mean", *names])
    elif not 0 < float(of) < 1:
        raise InputError(f"A number for `of` is a quantile's probability, such as 0.5 for the median; it is {of}.")
    else:
        limits = functools.partial(_quantile_band, float(of), reach)
    return limits_by_row(model, table, uncertainty, limits)


def _parameter_band(k: int, reach: float, estimate: Estimate) -> tuple[Array, Array]:
    fitted = estimate.distribution
    error = np.where(estimate.lost[k], np.nan, estimate.errors[k]) if k in estimate.errors else np.zeros(fitted.rows)
    link, predictor, parameter = fitted.likelihood.links[k], fitted.predictors[k], fitted.family.parameters[k]
    lower, upper = predictor - reach * error, predictor + reach * error
    # Links that are monotone only on one side of zero end there.
    if link.name == "sqrt" or (link.name == "inverse" and parameter.domain != "real"):
        lower = np.maximum(lower, np.finfo(float).tiny)
    ends = link.to_parameter(lower), link.to_parameter(upper)
    return np.minimum(*ends), np.maximum(*ends)


def _quantile_band(probability: float, reach: float, estimate: Estimate) -> tuple[Array, Array]:
    def quantile(distribution: Distribution) -> Array:
        return distribution.quantile(probability)

    if not estimate.distribution.family.domain.discrete:
        return _band(quantile, reach, estimate)
    # A count's quantile moves in steps and has no slopes, but the distribution function beside it has.
    y = quantile(estimate.distribution)
    slopes = estimate.slopes(lambda distribution: distribution.cdf(y) + distribution.cdf(y - 1))
    return _unless_lost(estimate, *_along(estimate, quantile, estimate.error_of(slopes)[1], reach))


def _band(quantity: Quantity, reach: float, estimate: Estimate) -> tuple[Array, Array]:
    """The delta method, on a scale where the limits cannot leave the range of the response."""
    value, slopes = quantity(estimate.distribution), estimate.slopes(quantity)
    moving = [k for k, slope in slopes.items() if np.nan_to_num(slope).any()]
    if value.ndim == 2:
        columns = [estimate.error_of({k: slope[:, j] for k, slope in slopes.items()}) for j in range(value.shape[1])]
        error = np.column_stack([column[0] for column in columns])
    elif len(moving) == 1 and estimate.distribution.likelihood.links[moving[0]].name in _MONOTONE_LINKS:
        ends = _along(estimate, quantity, {moving[0]: estimate.errors[moving[0]]}, reach)
        if not (np.isnan(ends).any(axis=0) & ~np.isnan(value)).any():
            return _unless_lost(estimate, *ends)
        error = estimate.error_of(slopes)[0]
    else:
        error = estimate.error_of(slopes)[0]
    family = estimate.distribution.family
    with np.errstate(all="ignore"):
        if family.support == "classes" or family.domain.upper == 1:
            margin = np.where(error == 0, 0, reach * error / (value * (1 - value)))
            lower, upper = (scipy.special.expit(scipy.special.logit(value) + sign * margin) for sign in (-1, 1))
        elif family.domain.lower == 0:
            factor = np.exp(np.where(error == 0, 0, reach * error / value))
            lower, upper = value / factor, value * factor
        else:
            lower, upper = value - reach * error, value + reach * error
    return _unless_lost(estimate, lower, upper)


def _along(estimate: Estimate, quantity: Quantity, moves: dict[int, Array], reach: float) -> tuple[Array, Array]:
    """The quantity `reach` times `moves` to either side of the fit, in order."""
    one, other = (
        quantity(moved(estimate.distribution, {k: sign * reach * move for k, move in moves.items()}))
        for sign in (-1, 1)
    )
    return np.minimum(one, other), np.maximum(one, other)


def _unless_lost(estimate: Estimate, lower: Array, upper: Array) -> tuple[Array, Array]:
    """A row whose main predictor is at a boundary gets no band. A shape at its limit counts as known."""
    parameters = estimate.distribution.family.parameters
    for k, lost in estimate.lost.items():
        if parameters[k].option == parameters[0].option:
            lower[lost] = upper[lost] = np.nan
    return lower, upper
