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
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.catalogue.real import gaussian
from lossmith.model.distribution import Distribution
from lossmith.model.fitted import Model
from lossmith.model.propagation import Estimate, critical_value, limits_by_row, moved
from lossmith.tables.table import Table

# The nodes needed once a standard error of the first predictor shifts the normal score by this much.
_NODES_FROM = {0.0: 1, 0.04: 2, 0.2: 5, 0.6: 21, 2.0: 101, 20.0: 601}
# Beyond this normal score, a probability cannot be told from 1.
_FARTHEST = 7.5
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
        return _whole_limits(lambda _: _Blurred(distribution), score)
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
    mu, sigma = estimate.distribution.parameters.values()
    margin = critical_value(level, degrees) * np.hypot(sigma * math.sqrt(observations / degrees), estimate.errors[0])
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
    allowed = getattr(model.predictors, "is_penalised", False)
    return (1 if allowed else max(model.observations / degrees, 1)) * (1 + 0.5 / degrees)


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
    error = estimate.error_of(estimate.slopes(lambda joint: _score(joint.marginal(response).cdf(y))))[0]
    return _Blurred(fitted, np.sqrt((1 + error**2) * inflation)).quantile(score)


def _blurred(estimate: Estimate, degrees: float, inflation: float, score: float) -> _Blurred:
    """The distribution of a new response, as it is near the quantile with this normal score."""
    fitted = estimate.distribution
    y = fitted.quantile(ndtr(score))
    if fitted.family.domain.discrete:  # the lower limit is settled by the mass below it
        y = np.maximum(y - (score < 0), 0)
    slopes = {k: np.nan_to_num(each) for k, each in estimate.slopes(lambda d: _score(d.cdf(y))).items()}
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
    return _Blurred(fitted, np.sqrt(variance * inflation), error, nodes)


def _score(probability: Array) -> Array:
    return np.clip(ndtri(probability), -_FARTHEST, _FARTHEST)


@dataclass(frozen=True, eq=False)
class _Blurred:
    """A distribution averaged over `nodes` values of its first predictor, with its normal scores then stretched."""

    fitted: Distribution
    stretch: Array | float = 1.0
    error: Array | float = 0.0
    nodes: Array | int = 1

    def cdf(self, y: Array) -> Array:
        found = np.empty(self.fitted.rows)
        for rows, count in self._groups():
            found[rows] = self._averaged(rows, count, y[rows])
        return ndtr(ndtri(found) / self.stretch)

    def quantile(self, score: Array | float) -> Array:
        target = np.broadcast_to(np.clip(score * self.stretch, -_FARTHEST, _FARTHEST), self.fitted.rows)
        found = np.empty(self.fitted.rows)
        for rows, count in self._groups():
            part, probability = self.fitted.take(rows), ndtr(target[rows])
            if count == 1:
                found[rows] = part.quantile(probability)
                continue
            reach = _rule(count)[0][-1] * np.asarray(self.error)[rows]
            ends = [moved(part, {0: sign * reach}).quantile(probability) for sign in (-1, 1)]
            if np.isnan(ends).any():  # the link lets the parameter leave its range
                ends.append(part.quantile(probability))
            found[rows] = self._root(rows, count, target[rows], np.fmin.reduce(ends), np.fmax.reduce(ends))
        return found

    def _groups(self) -> list[tuple[Array, int]]:
        nodes = np.broadcast_to(self.nodes, self.fitted.rows)
        return [(np.flatnonzero(nodes == count), count) for count in np.unique(nodes).tolist()]

    def _averaged(self, rows: Array, count: int, y: Array) -> Array:
        part, error = self.fitted.take(rows), np.broadcast_to(self.error, self.fitted.rows)[rows]
        total, mass = np.zeros(len(rows)), np.zeros(len(rows))
        for node, weight in zip(*_rule(count), strict=True):
            below = moved(part, {0: node * error}).cdf(y)
            total += weight * np.nan_to_num(below)
            mass += weight * ~np.isnan(below)
        return np.divide(total, mass, out=np.full(len(rows), np.nan), where=mass > 0)

    def _root(self, rows: Array, count: int, target: Array, low: Array, high: Array) -> Array:
        """The least y from `low` to `high` whose normal score reaches the target, by the Illinois rule."""
        discrete, ends = self.fitted.family.domain.discrete, np.array([low, high])
        logarithmic = self.fitted.family.domain.lower == 0
        gaps = np.array([_score(self._averaged(rows, count, end)) - target for end in ends])
        found, last = np.where(gaps[0] >= 0, low, high), np.full(len(rows), -1)
        open_ = np.flatnonzero((gaps[0] < 0) & (gaps[1] > 0) & np.isfinite(high))
        for _ in range(100):
            open_ = open_[ends[1, open_] - ends[0, open_] > np.maximum(discrete, 4 * np.spacing(np.abs(found[open_])))]
            if not len(open_):
                break
            (a, b), share = ends[:, open_], gaps[0, open_] / (gaps[0, open_] - gaps[1, open_])
            y = np.where(logarithmic & (a > 0), np.abs(a) ** (1 - share) * np.abs(b) ** share, a + share * (b - a))
            y = np.clip(np.round(y), a + 1, b - 1) if discrete else y
            gap = _score(self._averaged(rows[open_], count, y)) - target[open_]
            side = (gap >= 0).astype(int)
            gaps[1 - side, open_] /= np.where(side == last[open_], 2, 1)
            ends[side, open_], gaps[side, open_], last[open_] = y, gap, side
            found[open_] = ends[1, open_] if discrete else y
            open_ = open_ if discrete else open_[np.abs(gap) > 1e-7]
        return found


@functools.cache
def _rule(count: int) -> tuple[Array, Array]:
    """Nodes and weights for a standard normal. Even spacing does better where the integrand is nearly a step."""
    if count <= 5:
        nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    else:
        nodes = np.linspace(-4.5, 4.5, count)
        weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def _whole_limits(blurred_at: Callable[[float], _Blurred], score: float) -> tuple[Array, Array]:
    """Two quantiles of a count hold far more than their level, so the upper limit takes what the lower leaves."""
    misses, below, above = 2 * ndtr(-score), blurred_at(-score), blurred_at(score)
    lower = below.quantile(-score)
    left = np.minimum(below.cdf(lower - 1), misses / 2)
    upper = np.maximum(above.quantile(-ndtri(misses - left)), lower)
    wide, narrow = (left + 1 - above.cdf(end) for end in (upper, upper - 1))
    nearer = (narrow - misses < misses - wide) & (narrow <= _MOST_MISSES * misses) & (upper > lower)
    return lower, upper - nearer
