"""The look that all plots share. Nothing here changes Matplotlib's own settings."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import FuncFormatter, PercentFormatter

from lossmith.algebra.notation import printable
from lossmith.arrays import Array
from lossmith.assess.covariates import Covariate
from lossmith.errors import InputError

# The model is blue, the data are dark, and what is amiss or singled out is orange.
MODEL, DATA, ALERT, FAINT = "#1f6fb2", "#2b3038", "#d9590f", "#8a929c"
CLASSES = (MODEL, ALERT, "#00916e", "#b0559c", "#c79a00", "#4fb0dc", "#7a5230", "#5c6470")
PANEL = (5.4, 3.7)
_COLUMNS, _POINTS, _MOST_DOTS = 3, 200, 1_500


def panels(ax: Any, count: int = 1, size: tuple[float, float] = PANEL) -> list[Axes]:
    """The caller's axes, or else those of a new figure."""
    if ax is not None:
        if len(given := list(np.ravel(ax))) < count:
            raise InputError(f"This plot has {count} panels, so ax must hold {count} axes; it holds {len(given)}.")
        if not all(isinstance(each, Axes) for each in given):
            raise InputError(f"ax takes Matplotlib axes, as from plt.subplots(), not {type(ax).__name__}.")
        return given[:count]
    import matplotlib.pyplot as plt

    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows, shrink = math.ceil(count / columns), 1 if count == 1 else 0.8
    figure = plt.figure(figsize=(shrink * size[0] * columns, shrink * size[1] * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, k + 1) for k in range(count)]


def literal(text: object, most: int = 60) -> str:
    """Text that Matplotlib shows as it is, dollar signs and all, cut short where it would crowd out the plot."""
    text = printable(str(text))
    return (text if len(text) <= most else f"{text[: most - 1]}…").replace("$", r"\$")


def finish(ax: Axes, title: str, x: str, y: str, *, grid: Any = "y") -> Axes:
    ax.set_title(literal(title), loc="left", fontsize=11, fontweight="bold", color=DATA)
    ax.set_xlabel(literal(x, 70), fontsize=9.5, color=DATA)
    ax.set_ylabel(literal(y, 42), fontsize=9.5, color=DATA)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(FAINT)
    ax.tick_params(which="both", labelsize=8.5, color=FAINT, labelcolor=DATA)
    ax.grid(axis=grid, color="#e8eaed", linewidth=0.7)
    ax.set_axisbelow(True)
    return ax


def legend(ax: Axes, entries: dict[str, Any], **options: Any) -> None:
    # Matplotlib hides a label that starts with an underscore.
    labels = [f" {literal(label, 36)}" for label in entries]
    style: Any = {"fontsize": 8.5, "framealpha": 0.75, "edgecolor": "none", "handletextpad": 0.3, "handlelength": 1.5}
    ax.legend(list(entries.values()), labels, **style, **options)


def percent(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(PercentFormatter(1))


def plain_numbers(axis: Axis) -> None:
    """Numbers in place of the powers of ten on a logarithmic axis."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def name_ticks(ax: Axes, names: Iterable[object]) -> None:
    """Names at 0, 1, 2, ... along the foot of the plot, slanted where they would collide."""
    labels = [literal(name, 24) for name in names]
    stacked = [label.replace(" to ", "\nto ") for label in labels]
    crowded = len(labels) * max(len(line) for label in stacked for line in label.split("\n")) > 50
    labels = labels if crowded else stacked
    slant: Any = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    ax.set_xticks(range(len(labels)), labels, **slant)
    ax.set_xlim(-0.6, len(labels) - 0.4)


def _decades(covariate: Covariate) -> tuple[float, float] | None:
    """The ends of a logarithmic axis, for values such as doses, most of which a linear one would pile up at zero."""
    values = covariate.values
    if covariate.is_categorical or values.min() < 0 or covariate.positions(values[:1]).dtype.kind == "M":
        return None
    low, middle, high = np.quantile(values[values > 0], [0.01, 0.5, 1], method="lower")
    return (low, high) if high > 20 * middle and high > 300 * low else None


def grid_of(covariate: Covariate) -> Array:
    """Values that are evenly spread along the axis that `place` gives the covariate."""
    grid, ends = covariate.grid(_POINTS), _decades(covariate)
    if ends is None or covariate.stepped:
        return grid
    return np.union1d(np.linspace(grid[0], ends[0], 20), np.geomspace(*ends, _POINTS))


def place(ax: Axes, covariate: Covariate, grid: Array) -> Array:
    """Set the horizontal axis up for a covariate, and give the positions of `grid` on it."""
    if covariate.is_categorical:
        name_ticks(ax, map(covariate.word, grid))
        return np.arange(len(grid))
    if (positions := covariate.positions(grid)).dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := AutoDateLocator(maxticks=7, minticks=3))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    elif ends := _decades(covariate):
        if covariate.values.min() > ends[0] / 100:
            ax.set_xscale("log")
        else:  # zero needs a linear stretch of its own
            ax.set_xscale("symlog", linthresh=10.0 ** math.floor(math.log10(ends[0])), linscale=0.5)
            ax.xaxis.get_major_locator().set_params(numticks=8)  # type: ignore[call-arg]
        plain_numbers(ax.xaxis)
    return positions


def dotted_rows(covariate: Covariate, grid: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """As many rows as a plot can show, and their positions on the axis of `grid`. Those of a level are jittered."""
    values = covariate.values
    rows = np.flatnonzero(np.isin(values, grid)) if covariate.is_categorical else np.arange(len(values))
    rows = np.sort(random.permutation(rows)[:_MOST_DOTS])
    if covariate.is_categorical:
        return rows, np.searchsorted(grid, values[rows]) + random.uniform(-0.25, 0.25, len(rows))
    return rows, covariate.positions(values[rows])


def whiskers(ax: Axes, x: Any, y: Array, limits: Sequence[Array] | None, color: Any) -> Any:
    """Dots, each with a line from its lower to its upper limit."""
    if limits is not None:
        ax.vlines(x, limits[0], limits[1], color=color, linewidth=1.4, alpha=0.75)
    return ax.scatter(x, y, s=26, color=color, zorder=3, linewidths=0)
