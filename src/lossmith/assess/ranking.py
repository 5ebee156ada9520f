"""From held-out losses to a ranking: who leads, by how much, and who cannot be told from the leader."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.assess.candidates import Candidate
from lossmith.assess.validation import Evidence, Trial
from lossmith.errors import InputError
from lossmith.model.fitted import Model

# A candidate is told apart from the leader at this many standard errors.
_APART = 2.0
# Whatever its standard error, a gap is nothing if all rows together make the first, and real if each makes the second.
_SLIGHT_TOTAL, _GROSS_PER_ROW = 2.0, 1.0


@dataclass(frozen=True, eq=False)
class Standing:
    """`difference` is from the leader's nll, and `std_error` that of the difference. `model` is one fold's fit."""

    candidate: Candidate
    model: Model
    nll: float
    difference: float
    std_error: float
    crps: float
    coverage: float
    tied: bool

    @property
    def coefficients(self) -> int:
        predictors = self.model.predictors
        return sum(len(predictors.names(k)) for k in predictors.spans)

    @property
    def complexity(self) -> tuple[float, int, int]:
        """Coefficients, then parameters, then unusual links. Networks and trees count as more than any formula."""
        parameters = len(self.model.likelihood.free) + (self.candidate.spread == "modelled")
        size = math.inf if "hypothesis" in self.candidate.recipe.methods else self.coefficients
        return size, parameters, len(self.model.recipe.links)


@dataclass(frozen=True, eq=False)
class Ranking:
    """Standings from the lowest nll up, on this many held-out `rows`."""

    standings: tuple[Standing, ...]
    rows: int

    @property
    def choice(self) -> Standing:
        """The simplest of those tied with the leader; of equally simple ones, that which scored best."""
        return min((s for s in self.standings if s.tied), key=lambda standing: standing.complexity)


def rank(trials: list[Trial], evidence: Evidence) -> Ranking:
    if evidence.rows < max(evidence.unscored, 1):
        raise InputError(
            "Most held-out rows have a level that the other folds lack, so they cannot be predicted. Leave out the "
            "factor that identifies rows, groups or periods, or write it as re(...)."
        )
    losses, weights = np.array([evidence.losses[trial] for trial in trials]), evidence.weights
    means = losses @ weights / weights.sum()
    order = np.argsort(means, kind="stable")
    if not np.isfinite(means[order[0]]):
        raise InputError(
            "Each candidate rules out some held-out row, so they cannot be ranked. "
            "Use families and links that allow every value of the response."
        )
    standings = []
    for k in order:
        trial, difference = trials[k], float(means[k] - means[order[0]])
        std_error, deviations = _paired(losses[k] - losses[order[0]], weights, evidence.units)
        slight = difference * evidence.count < _SLIGHT_TOTAL
        tied = slight or (deviations < _APART and difference < _GROSS_PER_ROW)
        checks = np.array(trial.checks or [(1, math.nan, math.nan)])
        crps, coverage = np.average(checks[:, 1:], axis=0, weights=checks[:, 0]).tolist()
        assert trial.model is not None
        scores = (float(means[k]), difference, std_error, crps, coverage)
        standings.append(Standing(trial.candidate, trial.model, *scores, bool(tied)))
    return Ranking(tuple(standings), evidence.rows)


def _paired(gaps: Array, weights: Array, units: Array | None) -> tuple[float, float]:
    """The standard error of the mean gap, and how many such errors its distance above zero is worth.

    Rows of one unit count as one. Without units, each row counts as many times as its weight.
    """
    if not np.isfinite(gaps).all():
        return math.nan, math.inf
    if not (largest := float(np.abs(gaps).max())):
        return 0.0, 0.0
    sums: Array = gaps / largest
    sizes: Array = np.ones(len(gaps))
    counts = weights
    if units is not None:
        sums, sizes = np.bincount(units, weights * sums), np.bincount(units, weights)
        counts = np.ones(len(sums))
    count, weight = counts.sum(), counts @ sizes
    squares = counts @ (sums - sizes * (counts @ sums / weight)) ** 2
    std_error = largest * math.sqrt(squares * count / (count - 1)) / weight if count > 1 else math.nan
    return float(std_error), _deviations(sums, counts)


def _deviations(sums: Array, counts: Array) -> float:
    """The mean over its standard error, in a form that holds for skewed values too.

    A few rows on which a candidate fails badly swell the standard error as much as the mean, so that the plain
    ratio stays small, and would excuse least squares for the very outliers that condemn it. This is instead the
    exponent of the chance that a bootstrap sample has a mean below zero, which is the same for Gaussian values.
    """
    import scipy.optimize

    # One made-up value on the other side keeps a handful of groups from seeming certain.
    size = counts @ np.abs(sums) / counts.sum()
    values, counts = np.append(sums / (size or 1), -1), np.append(counts, 1)
    if counts @ values <= 0:
        return 0.0

    def exponent(log_tilt: float) -> float:
        exponents = -math.exp(log_tilt) * values
        return float(exponents.max() + np.log(counts @ np.exp(exponents - exponents.max()) / counts.sum()))

    lowest = scipy.optimize.minimize_scalar(exponent, bounds=(-12, 25), method="bounded", options={"xatol": 0.02}).fun
    return math.sqrt(max(-2 * counts.sum() * lowest, 0))
