"""A model's predictions set beside what was observed. Every score and every check starts here."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lossmith.algebra.emit import evaluate
from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.families.numerics.structure import has_atom
from lossmith.model.distribution import Distribution
from lossmith.model.fitted import Model
from lossmith.model.recipe import given_name
from lossmith.tables.table import Table

# Plots and the checks of a report look at no more rows than this.
PLOTTED_ROWS = 100_000
CLASS_SUPPORTS = ("binary", "classes")


@dataclass(frozen=True, eq=False)
class Forecast:
    """`table` has only complete rows of positive weight, and `data` follows the family's `data_symbols`.

    Of several responses, `y`, `distribution` and the ranks are those of the one numbered `response`.
    """

    model: Model
    table: Table
    data: tuple[Array, ...]
    weights: Array
    joint: Distribution
    notes: tuple[str, ...] = ()
    response: int = 0

    @property
    def rows(self) -> int:
        return self.table.rows

    @property
    def y(self) -> Array:
        """Numbers, or the indices of classes."""
        return self.data[self.response]

    @property
    def label(self) -> str:
        label = self.model.inputs.labels[self.response]
        return "y" if label == given_name("y") else label

    @cached_property
    def distribution(self) -> Distribution:
        return self.joint.marginal(self.response)

    def predicted_at(self, table: Table) -> Distribution:
        return self.model.distribution(table).marginal(self.response)

    @cached_property
    def by_response(self) -> list[Forecast]:
        count = len(self.model.inputs.labels)
        return [self] if count == 1 else [dataclasses.replace(self, response=k) for k in range(count)]

    @property
    def has_classes(self) -> bool:
        return self.model.family.support in CLASS_SUPPORTS

    @cached_property
    def class_probabilities(self) -> Array:
        """A column per class, also where there are just two."""
        mean = self.distribution.mean()
        return np.column_stack([1 - mean, mean]) if mean.ndim == 1 else mean

    @cached_property
    def counts_repeats(self) -> bool:
        return are_repeats(self.weights)

    @cached_property
    def effective_rows(self) -> float:
        """The number of rows of equal weight that would tell as much."""
        total = self.weights.sum()
        return float(total if self.counts_repeats else total**2 / (self.weights @ self.weights))

    def mean_of(self, values: Array) -> float:
        with np.errstate(invalid="ignore"):
            return float(self.weights @ values / self.weights.sum())

    @cached_property
    def losses(self) -> Array:
        """Each row's negative log-likelihood, as the fit counts it: infinite where the model rules the row out."""
        likelihood = self.model.likelihood
        values = dict(zip(likelihood.predictors, self.joint.predictors, strict=True))
        values |= dict(zip(likelihood.family.data_symbols, self.data, strict=True))
        losses = evaluate(likelihood.loss, values)
        possible = ~np.isnan(losses)
        if likelihood.feasible.free_symbols:
            possible &= evaluate(likelihood.feasible, values) == 1
        return np.where(possible, losses, math.inf)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """Equal for an exact observation. A censored row says only that lower < Y <= upper."""
        return (self.y, self.y) if self.response else self.model.family.bounds(self.data)

    @cached_property
    def censored(self) -> Array:
        return np.not_equal(*self.bounds)

    @cached_property
    def is_mass(self) -> Array:
        """The rows whose likelihood is a probability. The others' is a density, which has the response's units."""
        family = self.model.family.predictive
        return self.censored | family.domain.discrete | ((self.y == 0) & has_atom(family))

    @cached_property
    def ranks(self) -> tuple[Array, Array]:
        """The predicted probability below each observation, and up to and including it.

        They are equal under a density. Under a right model, a uniform draw between them is uniform on (0, 1).
        """
        (lower, upper), cdf = self.bounds, self.distribution.cdf
        high = cdf(upper)
        if not self.is_mass.any():
            return high, high
        low = high - self.distribution.mass(self.y)
        if self.censored.any():
            low = np.where(self.censored, cdf(lower), low)
        return np.clip(low, 0, high), high

    def share_below(self, probability: float | Array) -> Array:
        """Per row, how much of the span between its `ranks` lies below `probability`."""
        low, high = self.ranks
        with np.errstate(all="ignore"):
            return np.where(high > low, np.clip((probability - low) / (high - low), 0, 1), high <= probability)

    def share_within(self, level: float) -> Array:
        """Per row, how much of it lies in the central interval. Under a right model the mean is `level`."""
        return self.share_below((1 + level) / 2) - self.share_below((1 - level) / 2)

    def covered(self, level: float) -> Array:
        """Whether each row lies in its central interval, ends included. A censored row counts in proportion."""
        fitted = self.distribution
        is_one_shape = not any(map(np.ndim, fitted.predictors[1:]))
        if is_one_shape and fitted.family.form("quantile") is not None and not self.is_mass.any():  # cheaper than ranks
            return 1.0 * ((fitted.quantile((1 - level) / 2) <= self.y) & (self.y <= fitted.quantile((1 + level) / 2)))
        low, high = self.ranks
        inside = (high >= (1 - level) / 2) & (low < (1 + level) / 2)
        return np.where(self.censored, self.share_within(level), inside) if self.censored.any() else inside * 1.0

    def take(self, rows: Array) -> Forecast:
        data = tuple(values[rows] for values in self.data)
        table, joint = self.table.take(rows), self.joint.take(rows)
        return dataclasses.replace(self, table=table, data=data, weights=self.weights[rows], joint=joint)

    def at_most(self, rows: int) -> Forecast:
        """These rows or, where there are more, always the same random sample of them."""
        if self.rows <= rows:
            return self
        return self.take(np.sort(np.random.default_rng(0).choice(self.rows, rows, replace=False)))


def are_repeats(weights: Array) -> bool:
    """Whole weights stand for that many rows. Others, such as exposures, say only how much a row matters."""
    return bool((weights == np.floor(weights)).all() and weights.max() < 2**53)


def forecast(model: Model, table: Table) -> Forecast:
    """The model's predictions for the rows of `table` that can be scored. The note counts the others."""
    usable, missing = scorable(model, table)
    return forecast_of_all(model, usable, notes_on(table.rows, missing, usable.rows))


def forecast_of_all(model: Model, usable: Table, notes: tuple[str, ...] = ()) -> Forecast:
    """The same for rows that are all complete, whatever their weights."""
    inputs, family, weights = model.inputs, model.family, model.inputs.weights(usable)
    # Copies, since scores are worked out on demand and the caller's table may have changed by then.
    data = tuple(map(np.array, (*inputs.response_values(usable, family), *inputs.known_values(usable, family))))
    weights = np.ones(usable.rows) if weights is None else np.array(weights)
    return Forecast(model, usable, data, weights, model.distribution(usable), notes)


def scorable(model: Model, table: Table) -> tuple[Table, int]:
    """The complete rows that have a weight above zero, and the number of rows with a missing value."""
    complete = model.complete_rows(table, also=model.columns_read) if table.rows else None
    usable = table if complete is None else table.take(complete)
    weights, missing = model.inputs.weights(usable) if usable.rows else None, table.rows - usable.rows
    return usable if weights is None or weights.all() else usable.take(weights > 0), missing


def notes_on(given: int, missing: int, usable: int) -> tuple[str, ...]:
    """What to say of the rows that were left out. That none is left is an error."""
    if not given:
        raise InputError("The table has no rows to score.")
    if missing == given:
        raise InputError("Every row has a missing value in the response or a predictor, so none can be scored.")
    if not usable:
        raise InputError("The weights of these rows are all zero, so none can be scored.")
    return (f"Left {missing:,} of {given:,} rows out of the scores, for missing values.",) if missing else ()
