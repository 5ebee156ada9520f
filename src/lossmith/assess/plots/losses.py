"""Plots of losses: the one that a family implies, its fall during training, and several candidates' side by side."""

from __future__ import annotations

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from lossmith.arrays import Array
from lossmith.assess.covariates import Covariates
from lossmith.assess.plots.canvas import (
    ALERT,
    DATA,
    FAINT,
    MODEL,
    finish,
    legend,
    literal,
    name_ticks,
    percent,
    plain_numbers,
)
from lossmith.assess.ranking import Ranking
from lossmith.families.numerics.structure import has_atom
from lossmith.model.distribution import Distribution
from lossmith.model.fitted import Model

_MOST_CLASSES = 20
# A Gaussian's quartiles are this many standard deviations apart.
_QUARTILE_SPAN = 1.349


def density(ax: Axes, covariates: Covariates) -> Axes:
    """The distribution of the response in a typical row."""
    forecast = covariates.forecast
    typical = forecast.predicted_at(covariates.typical())
    if forecast.has_classes:
        mean, classes = np.ravel(typical.mean()), forecast.model.inputs.classes or (0, 1)
        shares = np.append(1 - mean, mean) if len(mean) == 1 else mean
        shown = np.sort(np.argsort(-shares)[:_MOST_CLASSES])
        ax.bar(range(len(shown)), shares[shown], 0.6, color=MODEL, alpha=0.8)
        name_ticks(ax, (classes[k] for k in shown))
    elif typical.family.domain.discrete:
        y = _values(typical)
        ax.bar(y, np.exp(typical.log_prob(y)), 0.8 * np.diff(y).min(initial=max(np.ptp(y), 1)), color=MODEL, alpha=0.8)
        ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    else:
        y = _values(typical)
        heights = np.exp(typical.log_prob(y))
        ax.fill_between(y, heights, color=MODEL, alpha=0.16, linewidth=0)
        (line,) = ax.plot(y, heights, color=MODEL, linewidth=1.8)
        entries = {typical.family.name: line}
        if (usual := _gaussian_loss(typical, y)) is not None:
            (entries["gaussian, same quartile range"],) = ax.plot(y, np.exp(-usual), "--", color=FAINT, linewidth=1.2)
        if has_atom(typical.family):
            entries[f"exactly 0: {typical.mass(0)[0]:.0%} of rows"] = ax.axvline(0, color=ALERT, linewidth=2.5)
        ax.set_ylim(0, 1.3 * np.quantile(heights[np.isfinite(heights)], 0.99))
        legend(ax, entries, loc="upper right")
    kind = "probability" if typical.family.domain.discrete else "density"
    return finish(ax, "The assumed noise", f"{forecast.label}, in a typical row", kind)


def loss(ax: Axes, covariates: Covariates) -> Axes:
    """What each possible observation would cost that row: minus the logarithm of the density."""
    forecast = covariates.forecast
    if forecast.has_classes:
        probability = np.geomspace(0.005, 1, 200)
        ax.plot(probability, -np.log(probability), color=MODEL, linewidth=1.8)
        percent(ax.xaxis)
        return finish(ax, "The loss that it implies", "probability given to the class that occurred", "loss")
    typical = forecast.predicted_at(covariates.typical())
    y = _values(typical)
    losses = -typical.log_prob(y)
    marker = "o" if typical.family.domain.discrete and len(y) < 60 else ""
    (line,) = ax.plot(y, losses, color=MODEL, linewidth=1.8, marker=marker, markersize=3.5)
    if (usual := _gaussian_loss(typical, y)) is not None:
        ax.set_ylim(ax.get_ylim()[0], ax.get_ylim()[1] + 0.2 * np.ptp(ax.get_ylim()))
        (squares,) = ax.plot(y, usual, "--", color=FAINT, linewidth=1.2)
        legend(ax, {typical.family.name: line, "squared error": squares}, loc="upper center")
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=typical.family.domain.discrete))
    kind = "probability" if typical.family.domain.discrete else "density"
    return finish(ax, "The loss that it implies", f"{forecast.label}, in a typical row", f"loss: minus the log {kind}")


def _values(typical: Distribution) -> Array:
    """Values over the bulk of one distribution, and enough of its tails to show their kind."""
    start = 0.0 if typical.family.domain.discrete else float(typical.mass(0)[0])
    low, first, third, high = (float(typical.quantile(start + (1 - start) * p)[0]) for p in (1e-3, 0.25, 0.75, 0.999))
    if typical.family.domain.discrete:
        return np.arange(low, high + 1, math.ceil((high + 1 - low) / 100))
    return np.linspace(max(low, first - 4 * (third - first)), min(high, third + 4 * (third - first)), 400)


def _gaussian_loss(typical: Distribution, y: Array) -> Array | None:
    """That of the Gaussian with the same median and quartile range, where it makes a useful contrast."""
    if typical.family.name == "gaussian" or typical.family.domain.discrete or has_atom(typical.family):
        return None
    first, median, third = typical.quantile([0.25, 0.5, 0.75])[0]
    sigma = (third - first) / _QUARTILE_SPAN
    return ((y - median) / sigma) ** 2 / 2 + np.log(sigma * math.sqrt(2 * math.pi))


def history(ax: Axes, model: Model) -> Axes:
    past, entries = model.history, {}
    for name, losses, color in (("training", past.training, MODEL), ("held out", past.held_out, ALERT)):
        if len(losses):
            marker = "o" if len(losses) <= 30 else ""
            (entries[name],) = ax.plot(past.steps, losses, color=color, linewidth=1.6, marker=marker, markersize=3.5)
    if past.best is not None:
        entries["step that was kept"] = ax.axvline(past.steps[past.best], color=FAINT, linestyle="--", linewidth=1.2)
    if len(entries) > 1:
        legend(ax, entries)
    ax.xaxis.set_major_locator(MaxNLocator(7, integer=True))
    return finish(ax, "Learning curve", "step", "mean loss")


def comparison_size(ranking: Ranking) -> tuple[float, float]:
    return 7.0, 1.3 + 0.27 * len(ranking.standings)


def comparison(ax: Axes, ranking: Ranking) -> Axes:
    standings = [standing for standing in ranking.standings if math.isfinite(standing.difference)]
    gaps, errors = np.array([(s.difference, np.nan_to_num(s.std_error)) for s in standings]).T
    groups = {
        "chosen": ([s is ranking.choice for s in standings], ALERT),
        "tied with the top": ([s.tied and s is not ranking.choice for s in standings], MODEL),
        "clearly worse": ([not s.tied for s in standings], FAINT),
    }
    entries, places = {}, np.arange(len(standings))
    for name, (members, color) in groups.items():
        if any(members):
            ax.hlines(places[members], (gaps - 2 * errors)[members], (gaps + 2 * errors)[members], color, linewidth=1.6)
            entries[name] = ax.scatter(gaps[members], places[members], s=34, color=color, zorder=3, linewidths=0)
    ax.axvline(0, color=DATA, linewidth=0.8)
    ax.set_yticks(places, [literal(standing.candidate.name, 56) for standing in standings])
    ax.set_ylim(len(standings) - 0.4, -0.6)
    # The close race at the top matters most, and the hopeless can be a thousand times further off.
    near = float(np.quantile((gaps + 2 * errors)[1:], 0.2)) if len(gaps) > 1 else 0
    if near > 0 and gaps.max() > 12 * near:
        ax.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(3 * near)))
        plain_numbers(ax.xaxis)
        ax.xaxis.get_major_locator().set_params(numticks=7)  # type: ignore[call-arg]
        ax.set_xlim(left=max((gaps - 2 * errors).min(), -near) - 0.1 * near)
    legend(ax, entries, loc="upper right")
    return finish(ax, "Held-out loss above the best", "nll per row, ± 2 standard errors", "", grid="x")
