"""How well a model predicts some rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from lossmith.algebra.notation import printable
from lossmith.arrays import Array
from lossmith.assess.forecast import CLASS_SUPPORTS, Forecast
from lossmith.assess.forecasts import Forecasts
from lossmith.model.inference.propagation import checked_level
from lossmith.threads import single_threaded_blas

_NAMES = ("nll", "std_error", "crps", "coverage", "rmse", "mae", "accuracy")


class Scores:
    """Means per row, weighted as in the fit. Each is worked out when first read, and is None where it does not apply.

    A censored row has no value to measure a distance from, and leaving such rows out would flatter short
    predictions. So where any row is censored there is no `crps`, `rmse` or `mae`.
    """

    def __init__(self, forecasts: Forecasts, level: float = 0.9) -> None:
        self._forecasts, self.level = forecasts, checked_level(level)
        self.rows, self.notes = forecasts.rows, forecasts.notes

    @property
    def nll(self) -> float:
        """The negative log-likelihood, all constants included. Lower is better."""
        return self._loss[0]

    @property
    def std_error(self) -> float | None:
        """The standard error of `nll`."""
        return self._loss[1]

    @cached_property
    def crps(self) -> float | None:
        """The continuous ranked probability score, in the response's units; for yes or no, the Brier score."""
        return None if self._support == "classes" else self._mean(_crps)

    @cached_property
    def coverage(self) -> float | None:
        """The share of rows inside the central interval of probability `level`, its ends included."""
        return None if self._support in CLASS_SUPPORTS else self._mean(functools.partial(_covered, self.level))

    @property
    def rmse(self) -> float | None:
        """The root mean squared distance from the predicted mean."""
        return self._distances[0]

    @property
    def mae(self) -> float | None:
        """The mean absolute distance from the predicted mean."""
        return self._distances[1]

    @cached_property
    def accuracy(self) -> float | None:
        """The share of rows whose class was the most probable one."""
        return self._mean(_correct) if self._support in CLASS_SUPPORTS else None

    @property
    def _support(self) -> str:
        return self._forecasts.model.family.support

    @cached_property
    def _loss(self) -> tuple[float, float | None]:
        weights, (means, variances, squares, repeats) = self._by_part(_loss_moments)
        nll, total = float(np.average(means, weights=weights)), weights.sum()
        count = total if repeats.all() else total**2 / squares.sum()
        if count <= 1 or not math.isfinite(nll):
            return nll, None
        with np.errstate(over="ignore"):
            return nll, math.sqrt(np.average(variances + (means - nll) ** 2, weights=weights) / (count - 1))

    @cached_property
    def _distances(self) -> tuple[float | None, float | None]:
        if self._support == "classes":
            return None, None
        weights, (rmse, mae) = self._by_part(_distances)
        return finite(_root_mean_square(rmse, weights)), finite(float(np.average(mae, weights=weights)))

    def _mean(self, score: Callable[[Forecast], float]) -> float | None:
        weights, (means,) = self._by_part(score)
        return None if np.isnan(means).any() else float(np.average(means, weights=weights))

    def _by_part(self, figures: Callable[[Forecast], Any]) -> tuple[Array, Array]:
        """The weight of each part, and a line for each of its figures."""
        found = np.array(self._forecasts.each(functools.partial(_weighed, figures))).T
        return found[0], found[1:]

    def as_dict(self) -> dict[str, Any]:
        """Every score, ready for JSON."""
        return {"rows": self.rows, "level": self.level, **{name: finite(getattr(self, name)) for name in _NAMES}}

    def __repr__(self) -> str:
        return side_by_side({"": self})


def _weighed(figures: Callable[[Forecast], Any], forecast: Forecast) -> Array:
    with single_threaded_blas():  # waking its threads takes longer than a weighted sum does
        return np.append(forecast.weights.sum(), figures(forecast))


def _loss_moments(forecast: Forecast) -> tuple[float, ...]:
    mean, weights = forecast.mean_of(forecast.losses), forecast.weights
    with np.errstate(all="ignore"):
        return mean, forecast.mean_of((forecast.losses - mean) ** 2), float(weights @ weights), forecast.counts_repeats


def _crps(forecast: Forecast) -> float:
    if forecast.censored.any():
        return math.nan
    return fmean(part.mean_of(part.distribution.crps(part.y)) for part in forecast.by_response)


def _covered(level: float, forecast: Forecast) -> float:
    return fmean(part.mean_of(part.covered(level)) for part in forecast.by_response)


def _correct(forecast: Forecast) -> float:
    return forecast.mean_of(forecast.class_probabilities.argmax(axis=1) == forecast.y)


def _distances(forecast: Forecast) -> tuple[float, float]:
    """Not finite where the distribution has no mean, as Cauchy's has not."""
    if forecast.censored.any():
        return math.nan, math.nan
    errors = np.abs([part.y - part.distribution.mean() for part in forecast.by_response])
    weights = np.broadcast_to(forecast.weights, errors.shape)
    return _root_mean_square(errors, weights), forecast.mean_of(errors.mean(axis=0))


def _root_mean_square(sizes: Array, weights: Array) -> float:
    if not 0 < (largest := float(sizes.max())) < math.inf:
        return largest
    return largest * math.sqrt(np.average((sizes / largest) ** 2, weights=weights))


def finite(value: Any) -> Any:
    """None in place of what JSON cannot hold."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def score_rows(scores: Mapping[str, Scores]) -> list[tuple[str, ...]]:
    """Cells of text: the headings, then a row for each score that applies."""
    sets = list(scores.values())
    rows = [("", *scores), ("rows", *(f"{each.rows:,}" for each in sets))]
    for name in _NAMES:
        values = [getattr(each, name) for each in sets]
        if any(value is not None for value in values):
            label = {"coverage": f"coverage of {100 * sets[0].level:g}% intervals", "std_error": "std error of nll"}
            style = {"coverage": ".1%", "accuracy": ".1%", "std_error": ".2g"}.get(name, ".6g")
            rows.append((label.get(name, name), *("-" if value is None else format(value, style) for value in values)))
    return rows


def side_by_side(scores: Mapping[str, Scores]) -> str:
    """Several sets of scores as text, in a column each under its title."""
    rows = score_rows(scores)
    return aligned(rows if any(rows[0]) else rows[1:])


def aligned(rows: Sequence[Sequence[str]], words: Sequence[int] = (0,)) -> str:
    """Cells as text for a terminal. The columns `words` are set left, and the others right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join(cell.ljust(widths[k]) if k in words else cell.rjust(widths[k]) for k, cell in enumerate(row))
        for row in cells
    )
    return "\n".join(line.rstrip() for line in lines)
