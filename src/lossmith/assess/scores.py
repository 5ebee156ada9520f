"""How well a model predicts some rows."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.assess.forecast import Forecast
from lossmith.errors import InputError
from lossmith.model.summary import printable

_NAMES = ("nll", "std_error", "crps", "coverage", "rmse", "mae", "accuracy")


class Scores:
    """Means per row, weighted as in the fit. Each is worked out when first read, and is None where it does not apply.

    A censored row has no value to measure a distance from, and leaving such rows out would flatter short
    predictions. So where any row is censored there is no `crps`, `rmse` or `mae`.
    """

    def __init__(self, forecast: Forecast, level: float = 0.9) -> None:
        self._forecast, self.level = forecast, checked_level(level)
        self.rows, self.notes = forecast.rows, forecast.notes

    @cached_property
    def nll(self) -> float:
        """The negative log-likelihood, all constants included. Lower is better."""
        return self._forecast.mean_of(self._forecast.losses)

    @cached_property
    def std_error(self) -> float | None:
        """The standard error of `nll`."""
        count = self._forecast.effective_rows
        if count <= 1 or not math.isfinite(self.nll):
            return None
        with np.errstate(over="ignore"):
            return math.sqrt(self._forecast.mean_of((self._forecast.losses - self.nll) ** 2) / (count - 1))

    @cached_property
    def crps(self) -> float | None:
        """The continuous ranked probability score, in the response's units; for yes or no, the Brier score."""
        if not self._is_measured:
            return None
        return self._over_responses(lambda part: part.distribution.crps(part.y))

    @cached_property
    def coverage(self) -> float | None:
        """The share of rows inside the central interval of probability `level`, its ends included."""
        return None if self._forecast.has_classes else self._over_responses(lambda part: part.covered(self.level))

    @cached_property
    def rmse(self) -> float | None:
        """The root mean squared distance from the predicted mean."""
        if not self._has_errors:
            return None
        largest = float(np.abs(self._errors).max()) or 1.0
        return largest * math.sqrt(self._forecast.mean_of(np.square(self._errors / largest).mean(axis=1)))

    @cached_property
    def mae(self) -> float | None:
        """The mean absolute distance from the predicted mean."""
        return self._forecast.mean_of(np.abs(self._errors).mean(axis=1)) if self._has_errors else None

    @cached_property
    def accuracy(self) -> float | None:
        """The share of rows whose class was the most probable one."""
        if not self._forecast.has_classes:
            return None
        return self._forecast.mean_of(self._forecast.class_probabilities.argmax(axis=1) == self._forecast.y)

    def _over_responses(self, by_row: Callable[[Forecast], Array]) -> float:
        return float(np.mean([part.mean_of(by_row(part)) for part in self._forecast.by_response]))

    @property
    def _is_measured(self) -> bool:
        return self._forecast.model.family.support != "classes" and not self._forecast.censored.any()

    @property
    def _has_errors(self) -> bool:
        """False also where the distribution has no mean, as Cauchy's has not."""
        return self._is_measured and bool(np.isfinite(self._errors).all())

    @cached_property
    def _errors(self) -> Array:
        """A column per response."""
        return np.column_stack([part.y - part.distribution.mean() for part in self._forecast.by_response])

    def as_dict(self) -> dict[str, Any]:
        """Every score, ready for JSON."""
        return {"rows": self.rows, "level": self.level, **{name: finite(getattr(self, name)) for name in _NAMES}}

    def __repr__(self) -> str:
        return side_by_side({"": self})


def checked_level(level: Any) -> float:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.9, and is {level!r}.")
    return float(level)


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
