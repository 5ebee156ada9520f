"""Plots of what the model predicts as one covariate varies and the others stay typical."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lossmith.arrays import Array
from lossmith.assess import checks
from lossmith.assess.covariates import Covariate, Covariates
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
    name_ticks,
    percent,
    place,
    plain_numbers,
    whiskers,
)
from lossmith.errors import unknown
from lossmith.model.distribution import Distribution
from lossmith.model.inference.bands import confidence_band
from lossmith.tables.folds import generator

FAN_LEVELS = (0.5, 0.9, 0.98)


def fan(
    ax: Axes, covariates: Covariates, covariate: Covariate, levels: Sequence[float] = FAN_LEVELS, seed: int | None = 0
) -> Axes:
    forecast = covariates.forecast
    if forecast.has_classes:
        return _class_shares(ax, covariates, covariate)
    grid = grid_of(covariate)
    x, predicted = place(ax, covariate, grid), forecast.predicted_at(covariates.typical(covariate, grid))
    # Counts are jittered, and their bands widened to hold the jitter.
    entries, discrete = dict[str, Any](), predicted.family.domain.discrete
    if discrete:
        ax.yaxis.set_major_locator(MaxNLocator(7, integer=True))
    for level, opacity in zip(sorted(levels, reverse=True), np.geomspace(0.12, 0.27, len(levels)), strict=True):
        low, high = (predicted.quantile((1 + sign * level) / 2) + sign * discrete / 3 for sign in (-1, 1))
        style: Any = {"color": MODEL, "alpha": opacity, "linewidth": 0}
        entries[f"{100 * level:g}%"] = (
            ax.bar(x, high - low, 0.7, bottom=low, **style)
            if covariate.is_categorical
            else ax.fill_between(x, low, high, **style)
        )
    median = predicted.quantile(0.5)
    if covariate.is_categorical:
        entries["median"] = ax.hlines(median, x - 0.35, x + 0.35, color=MODEL, linewidth=2)
    else:
        (entries["median"],) = ax.plot(x, median, color=MODEL, linewidth=1.8)
    ax.use_sticky_edges = False
    marks, moved = _dots(ax, covariates, covariate, grid, generator(seed))
    if predicted.family.support == "positive" and ax.dataLim.y1 > 20 * np.median(forecast.y) > 0:
        ax.set_yscale("log")  # or most rows would lie flat along the foot
        plain_numbers(ax.yaxis)
    legend(ax, dict(reversed(entries.items())) | marks)
    typical = " (rows moved to typical values of the rest)" if moved else ""
    return finish(ax, "Data and predicted range", covariate.name + typical, forecast.label)


def _dots(
    ax: Axes, covariates: Covariates, covariate: Covariate, grid: Array, random: np.random.Generator
) -> tuple[dict[str, Any], bool]:
    """Draw the rows, and say whether they had to be moved.

    The fan is for typical values of the other columns, so each row is put at the centile that it has in its own
    distribution. Without that, a right model would seem to miss most of its rows.
    """
    forecast, model = covariates.forecast, covariates.forecast.model
    rows, x = dotted_rows(covariate, grid, random)
    values, (lower, upper) = covariate.values[rows], (bound[rows] for bound in forecast.bounds)
    y, censored = forecast.y[rows], forecast.censored[rows]
    others = model.inputs.columns(["offset", *(known.name for known in model.family.predictive.known)])
    if moved := bool({*covariates.all, *others} - {covariate.name}):
        low, high = (ranks[rows] for ranks in forecast.ranks)
        ends = np.where(np.isinf(upper), low, np.where(np.isinf(lower), high, (low + high) / 2)).clip(1e-16, 1 - 1e-16)
        ranks = np.where(censored, ends, checks.drawn_ranks(forecast, rows, random))
        y = forecast.predicted_at(covariates.typical(covariate, values)).quantile(ranks)
    else:
        y = np.where(censored & np.isfinite(lower) & np.isfinite(upper), (lower + upper) / 2, y)
    if model.family.domain.discrete:
        y = y + random.uniform(-0.25, 0.25, len(y))
    sizes = (13 if len(y) < 500 else 7) * np.clip(np.sqrt(forecast.weights[rows] / forecast.weights.mean()), 0.3, 6)
    style: Any = {"alpha": 0.65 if len(y) < 500 else 0.45, "linewidths": 0, "zorder": 3}
    exact = sizes[~censored] if np.ptp(sizes) else sizes[0]  # with one size, an SVG stores the dot only once
    ax.scatter(x[~censored], y[~censored], s=exact, color=DATA, **style)
    above, below = np.isinf(upper), np.isinf(lower)
    kinds = {
        "at least this": (above, "^"),
        "at most this": (below, "v"),
        "near this": (censored & ~above & ~below, "D"),
    }
    marks = {
        name: ax.scatter(x[kind], y[kind], s=1.4 * sizes[kind], marker=marker, color=ALERT, **style)
        for name, (kind, marker) in kinds.items()
        if kind.any()
    }
    return marks, moved


def _class_shares(ax: Axes, covariates: Covariates, covariate: Covariate) -> Axes:
    """In slices of the covariate, the share of each class beside its mean predicted probability."""
    forecast, entries = covariates.forecast, dict[str, Any]()
    slices, names = covariate.slices(forecast.weights, checks.slice_count(forecast, 12))
    if covariate.is_categorical:
        name_ticks(ax, names)
        x = np.arange(len(names))
    else:
        x = place(ax, covariate, checks.rates(forecast, covariate.values, 0, slices).observed)
    classes = checks.shown_classes(forecast)
    for (k, name), color in zip(classes.items(), CLASSES, strict=False):
        found = checks.rates(forecast, forecast.y == k, forecast.class_probabilities[:, k], slices)
        if covariate.is_categorical:
            line: Any = ax.hlines(found.expected, x - 0.3, x + 0.3, color=color, linewidth=1.8)
        else:
            (line,) = ax.plot(x, found.expected, color=color, linewidth=1.8)
        dots = whiskers(ax, x, found.observed, found.limits, color if len(classes) > 1 else DATA)
        entries |= {name: (line, dots)} if len(classes) > 1 else {"predicted": line, "observed": dots}
    legend(ax, entries)
    percent(ax.yaxis)
    of = "in each class" if len(classes) > 1 else f"with {classes[1]}"
    return finish(ax, "Observed and predicted shares", covariate.name, f"rows {of}")


def usual_quantity(covariates: Covariates) -> str | float:
    """The mean or, for a distribution that has none, the median."""
    return "mean" if np.isfinite(covariates.forecast.predicted_at(covariates.typical()).mean()).all() else 0.5


def effect(ax: Axes, covariates: Covariates, covariate: Covariate, of: str | float, level: float = 0.95) -> Axes:
    forecast, grid = covariates.forecast, grid_of(covariate)
    table, model = covariates.typical(covariate, grid), forecast.model
    x, values = place(ax, covariate, grid), _quantity(model.distribution(table), of)
    limits = None if model.uncertainty is None else confidence_band(model, table, of, level)
    columns, entries = {0: ""}, {}
    if values.ndim == 2:
        columns = checks.shown_classes(forecast) if forecast.has_classes else {forecast.response: ""}
    for place_, ((k, name), color) in enumerate(zip(columns.items(), CLASSES, strict=False)):
        middle, *ends = (part.reshape(len(grid), -1)[:, k] for part in (values, *(limits or ())))
        if covariate.is_categorical:
            entries[name] = whiskers(ax, x + 0.08 * (place_ - (len(columns) - 1) / 2), middle, ends or None, color)
            continue
        (entries[name],) = ax.plot(x, middle, color=color, linewidth=1.8)
        if ends:
            ax.fill_between(x, ends[0], ends[1], color=color, alpha=0.18, linewidth=0)
    if not covariate.is_categorical:
        rug = covariate.positions(np.unique(np.quantile(covariate.values, np.linspace(0, 1, 100), method="nearest")))
        style: Any = {"color": FAINT, "markersize": 9, "markeredgewidth": 0.6, "transform": ax.get_xaxis_transform()}
        ax.plot(rug, np.zeros(len(rug)), "|", **style)
    if len(entries) > 1:
        legend(ax, entries)
    title = f"Effect of {covariate.name}" + (f" on {of}" if isinstance(of, str) and of != "mean" else "")
    return finish(ax, title, covariate.name, _quantity_words(forecast, of))


def _quantity(distribution: Distribution, of: str | float) -> Array:
    if of == "mean":
        return distribution.mean()
    if isinstance(of, numbers.Real):
        return distribution.quantile(float(of))
    if str(of) not in distribution.parameters:
        raise unknown("quantity to plot called", of, ["mean", *distribution.parameters])
    return distribution.parameters[str(of)]


def _quantity_words(forecast: Forecast, of: str | float) -> str:
    if of == "mean" and forecast.has_classes:
        classes = checks.shown_classes(forecast)
        return f"probability of {classes[1] if len(classes) == 1 else 'each class'}"
    if isinstance(of, str):
        return f"mean of {forecast.label}" if of == "mean" else of
    return f"{'median' if of == 0.5 else f'{100 * of:g}% quantile'} of {forecast.label}"
