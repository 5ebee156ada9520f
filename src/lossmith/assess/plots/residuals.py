"""Plots that set the observations against their predicted distributions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy.special
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator

from lossmith.arrays import Array
from lossmith.assess import checks
from lossmith.assess.covariates import Covariate
from lossmith.assess.forecast import Forecast
from lossmith.assess.plots.canvas import (
    ALERT,
    CLASSES,
    DATA,
    FAINT,
    MODEL,
    dotted_rows,
    finish,
    grid_of,
    legend,
    literal,
    name_ticks,
    percent,
    place,
    whiskers,
)
from lossmith.errors import InputError
from lossmith.families.modifiers.recorded import TRUNCATION
from lossmith.tables.folds import generator

_MOST_DOTS, _MOST_BARS = 300, 40
# Each bar of a rootogram costs a pass of the distribution function.
_ROOTOGRAM_ROWS = 20_000
# A survival curve is the mean of this many rows' own, at this many times.
_SURVIVAL_ROWS, _SURVIVAL_TIMES = 2_000, 50


def qq(ax: Axes, forecast: Forecast, seed: int | None = 0) -> Axes:
    _residuals(ax, forecast, seed, detrended=False)
    return finish(ax, "QQ plot", "Gaussian quantile", "quantile residual", grid="both")


def worm(ax: Axes, forecast: Forecast, seed: int | None = 0) -> Axes:
    _residuals(ax, forecast, seed, detrended=True)
    return finish(ax, "Worm plot", "Gaussian quantile", "quantile residual less that expected")


def _residuals(ax: Axes, forecast: Forecast, seed: int | None, detrended: bool) -> None:
    residuals = checks.quantile_residuals(forecast, seed)
    count = len(residuals)
    expected = scipy.special.ndtri((np.arange(count) + 0.5) / count)
    # Evenly spaced dots: every row in the tails, and some of the crowd between.
    spaced = np.searchsorted(expected, np.linspace(expected[0], expected[-1], _MOST_DOTS)).clip(max=count - 1)
    shown = np.arange(count) if count <= _MOST_DOTS else np.unique(spaced)
    x = expected[shown]
    diagonal = x if detrended else 0
    low, high = (scipy.special.ndtri(scipy.special.betaincinv(shown + 1, count - shown, p)) for p in (0.025, 0.975))
    band = ax.fill_between(x, low - diagonal, high - diagonal, color=MODEL, alpha=0.16, linewidth=0)
    ax.plot(x, x - diagonal, color=MODEL, linewidth=1.2)
    outside = (residuals[shown] < low) | (residuals[shown] > high)
    for rows, color in ((~outside, DATA), (outside, ALERT)):
        ax.plot(x[rows], (residuals[shown] - diagonal)[rows], "o", color=color, markersize=3.3, markeredgewidth=0)
    legend(ax, {"95% range under the model": band}, loc="upper center" if detrended else "upper left")


def trend(ax: Axes, forecast: Forecast, covariate: Covariate, seed: int | None = 0) -> Axes:
    """Quantile residuals against a covariate, with their mean in each of its slices."""
    random, grid = generator(seed), grid_of(covariate)
    residuals = scipy.special.ndtri(checks.drawn_ranks(forecast, np.arange(forecast.rows), random))
    x, (rows, positions) = place(ax, covariate, grid), dotted_rows(covariate, grid, random)
    ax.scatter(positions, residuals[rows], s=13 if len(rows) < 500 else 7, color=FAINT, alpha=0.55, linewidths=0)
    if covariate.is_categorical:  # levels that are too rare to be shown share a last slice
        slices = np.where(np.isin(covariate.values, grid), np.searchsorted(grid, covariate.values), len(grid))
    else:
        slices = covariate.slices(forecast.weights, int(np.clip(forecast.effective_rows // 4, 2, 10)))[0]
        x = covariate.positions(checks.rates(forecast, covariate.values, 0, slices).observed)
    found = checks.rates(forecast, residuals, 0, slices)
    means, margin = found.observed[: len(x)], 1.96 / np.sqrt(found.counts[: len(x)])
    ax.axhline(0, color=MODEL, linewidth=1.2)
    dots = whiskers(ax, x, means, (means - margin, means + margin), np.where(np.abs(means) > margin, ALERT, DATA))
    legend(ax, {"mean, with its 95% interval": dots}, loc="upper center")
    ax.margins(y=0.12)
    return finish(ax, "Residuals", covariate.name, "quantile residual")


def pit(ax: Axes, forecast: Forecast) -> Axes:
    bins = 20 if forecast.effective_rows >= 1_000 else 10
    below = [forecast.mean_of(forecast.share_below(k / bins)) for k in range(1, bins)]
    heights, margin = bins * np.diff([0, *below, 1]), 1.96 * math.sqrt((bins - 1) / forecast.effective_rows)
    colors = np.where(np.abs(heights - 1) > margin, ALERT, FAINT)
    ax.bar((np.arange(bins) + 0.5) / bins, heights, 0.92 / bins, color=colors, alpha=0.8)
    band = ax.axhspan(max(1 - margin, 0), 1 + margin, color=MODEL, alpha=0.16, linewidth=0)
    ax.axhline(1, color=MODEL, linewidth=1.2)
    ax.set(xlim=(0, 1), ylim=(0, 1.2 * max(heights.max(), 1 + margin)))
    legend(ax, {"95% range under the model": band}, loc="upper center")
    return finish(ax, "PIT histogram", "predicted probability of a value below the one observed", "density")


def rootogram(ax: Axes, forecast: Forecast) -> Axes:
    """Bars of the observed frequencies hang from the expected ones, so that they should end at zero."""
    total, forecast = forecast.weights.sum(), forecast.at_most(_ROOTOGRAM_ROWS)
    edges, (low, high) = _edges(forecast), forecast.ranks
    observed, expected = [], []
    for edge in edges:
        predicted = forecast.distribution.cdf(edge)
        expected.append(forecast.mean_of(predicted))
        with np.errstate(all="ignore"):  # a censored row is shared out as the model would have it
            shared = np.where(high > low, np.clip((predicted - low) / (high - low), 0, 1), forecast.y <= edge)
        observed.append(forecast.mean_of(np.where(forecast.censored, shared, forecast.y <= edge)))
    seen, wanted = (np.sqrt(total * np.diff(values).clip(min=0)) for values in (observed, expected))
    width = edges[1] - edges[0]
    middles = edges[1:] - (width - 1 if forecast.model.family.domain.discrete else width) / 2
    # The root of a count has a standard deviation of about a half.
    bars = ax.bar(middles, seen, 0.86 * width, bottom=wanted - seen, color=FAINT, alpha=0.55)
    margin = 0.98 * math.sqrt(total / forecast.effective_rows)
    band = ax.axhspan(-margin, margin, color=MODEL, alpha=0.16, linewidth=0)
    ax.axhline(0, color=DATA, linewidth=0.8)
    (line,) = ax.plot(middles, wanted, "o-", color=MODEL, markersize=3.5, linewidth=1.3)
    ax.use_sticky_edges = False
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=forecast.model.family.domain.discrete))
    legend(ax, {"expected": line, "observed": bars, "where bars should end": band})
    return finish(ax, "Rootogram", forecast.label, "square root of the frequency")


def _edges(forecast: Forecast) -> Array:
    """Each bar is for values above one edge, up to and including the next. The farthest outliers get none."""
    low, high = np.quantile(forecast.y, [0.002, 0.995], weights=forecast.weights, method="inverted_cdf")
    domain = forecast.model.family.domain
    if domain.discrete:
        low, high = 0 if low < high / 4 else low, min(high + 1, domain.upper)
        width = math.ceil((high - low + 1) / _MOST_BARS)
        return np.arange(low - 1, high + width, width)
    bars = int(np.clip(math.sqrt(forecast.effective_rows), 6, 0.75 * _MOST_BARS))
    width = (high - low or abs(high) or 1) / bars
    if low - width < domain.lower and not forecast.is_mass[forecast.y == domain.lower].any():
        return np.linspace(domain.lower, max(high, domain.lower + width), bars + 1)
    # The first bar ends at the lowest value, which may hold a mass of its own.
    return low + width * np.arange(-1, bars + 1)


def calibration(ax: Axes, forecast: Forecast) -> Axes:
    if not forecast.has_classes:
        cuts = np.linspace(0.05, 0.95, 19)
        below = np.array([forecast.mean_of(forecast.share_below(cut)) for cut in cuts])
        curves = {"": checks.Rates(below, cuts, np.full(len(cuts), forecast.effective_rows))}
        words = ("centile of the predicted distribution", "share of rows below it")
    else:
        curves = checks.class_calibration(forecast)
        of = "the class" if len(curves) > 1 else next(iter(curves))
        words = (f"predicted probability of {of}", "share of rows where it occurred")
    dots = {}
    for (name, found), color in zip(curves.items(), CLASSES if len(curves) > 1 else [DATA], strict=False):
        ax.plot(found.expected, found.observed, color=color, linewidth=0.9, alpha=0.6)
        dots[name] = whiskers(ax, found.expected, found.observed, found.limits, color)
    top = min(1.05 * max(max(f.expected.max(), f.limits[1].max()) for f in curves.values()), 1)
    ax.plot([0, top], [0, top], color=MODEL if len(curves) == 1 else FAINT, linewidth=1.2)
    percent(ax.xaxis, ax.yaxis)
    if len(dots) > 1:
        legend(ax, dots, loc="upper left")
    return finish(ax, "Calibration", *words, grid="both")


def coverage(ax: Axes, forecast: Forecast, covariate: Covariate | None, level: float = 0.9) -> Axes:
    overall = checks.rates(forecast, inside := forecast.share_within(level), level)
    found, names = checks.by_slice(forecast, covariate, inside, level) if covariate else (overall, ["all rows"])
    low, high = found.limits
    ax.axhline(level, color=MODEL, linewidth=1.2)
    whiskers(ax, range(len(names)), found.observed, (low, high), np.where(found.deviations > 2, ALERT, DATA))
    for k, share in enumerate(found.observed):
        offset: Any = {"xytext": (5, 4 if share >= level else -10), "textcoords": "offset points"}
        ax.annotate(f"{share:.0%}", (k, share), fontsize=8, color=DATA, **offset)
    name_ticks(ax, names)
    ax.set_ylim(max(min(low.min(), 2.5 * level - 1.5) - 0.02, -0.02), 1.02)
    ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda share, _: f"{share:.0%}" if share < 1.001 else ""))
    title = f"Coverage by slice ({overall.observed[0]:.0%} overall)"
    return finish(ax, title, covariate.name if covariate else "", f"rows inside their {100 * level:g}% interval")


def has_survival_curve(forecast: Forecast) -> bool:
    """Whether the rows suit Kaplan and Meier's estimate: none is truncated, or censored other than from above."""
    truncated = any(known.name in TRUNCATION for known in forecast.model.family.known)
    return not (forecast.has_classes or truncated) and bool(np.isinf(forecast.bounds[1][forecast.censored]).all())


def survival(ax: Axes, forecast: Forecast, covariate: Covariate | None) -> Axes:
    """In each slice, Kaplan and Meier's curve beside the mean of the rows' predicted ones."""
    slices, names = covariate.slices(forecast.weights, 3) if covariate else (np.zeros(forecast.rows), ["model"])
    first, entries = forecast.bounds[0].min(), {}
    for (k, name), color in zip(enumerate(names), CLASSES, strict=False):
        part = forecast.take(np.flatnonzero(slices == k))
        times, place_of = np.unique(part.bounds[0], return_inverse=True)
        at_risk = np.cumsum(np.bincount(place_of, part.weights)[::-1])[::-1]
        shares = np.cumprod(1 - np.bincount(place_of, part.weights * ~part.censored) / at_risk)
        ax.step([first, *times], [1, *shares], where="post", color=color, linewidth=1, alpha=0.7)
        grid, part = np.linspace(first, times[-1], _SURVIVAL_TIMES), part.at_most(_SURVIVAL_ROWS)
        predicted = [part.mean_of(line) for line in part.distribution.sf(grid[:, None])]
        (entries[name],) = ax.plot(grid, predicted, color=color, linewidth=1.8)
    title = literal(covariate.name, 36) if covariate else None
    legend(
        ax,
        entries | {"Kaplan-Meier": Line2D([], [], color=FAINT, linewidth=1)},
        title=title,
        title_fontsize=8.5,
        loc="upper right",
    )
    percent(ax.yaxis)
    return finish(ax, "Survival", forecast.label, "rows that last longer")


def ordered(forecast: Forecast) -> Forecast:
    """The same forecast, if its response has the order that ranks need."""
    if forecast.model.family.support == "classes":
        raise InputError("This plot needs a response that is a number. For classes, use the calibration plot.")
    return forecast
