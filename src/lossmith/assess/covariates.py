"""The columns that a model predicts from, as things to slice the rows by and to vary one at a time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.assess.forecast import Forecast
from lossmith.errors import InputError, unknown
from lossmith.hypotheses.formulas.features import Factor
from lossmith.model.reading import records_in
from lossmith.model.recipe import given_name
from lossmith.tables.columns import Column, Labels, Matrix, Numbers
from lossmith.tables.table import Table

# Of a model with more columns than this, only the first are looked at unless another is asked for by name.
_MOST_SCREENED = 100


@dataclass(frozen=True, eq=False)
class Covariate:
    """A column, or column `index` of a matrix. One that is `stepped` may take only values that it has."""

    name: str
    source: str
    column: Column
    index: int = 0
    stepped: bool = False

    @cached_property
    def values(self) -> Array:
        """A number per row; for text, its code."""
        if not isinstance(self.column, Matrix):
            return self.column.codes if isinstance(self.column, Labels) else self.column.values
        part = self.column.values[:, [self.index]]
        return (part.toarray() if scipy.sparse.issparse(part) else part)[:, 0].astype(float)

    @cached_property
    def distinct(self) -> tuple[Array, Array]:
        return np.unique(self.values, return_counts=True)

    @property
    def is_categorical(self) -> bool:
        return isinstance(self.column, Labels) or len(self.distinct[0]) <= (12 if self.stepped else 2)

    def commonest(self, most: int) -> Array:
        values, counts = self.distinct
        return values[np.sort(np.argsort(-counts, kind="stable")[:most])]

    def grid(self, points: int, most_levels: int = 20) -> Array:
        if self.is_categorical:
            return self.commonest(most_levels)
        values = self.distinct[0]
        if self.stepped:
            return values[np.unique(np.linspace(0, len(values) - 1, points).astype(int))]
        return np.linspace(values[0], values[-1], points)

    def word(self, value: float) -> str:
        if isinstance(self.column, Labels):
            return str(self.column.levels[int(value)])
        if isinstance(self.column, Numbers) and self.column.kind in ("date", "boolean"):
            return str(self.column.as_level(value))
        # Enough digits to tell values apart, however far they are from zero.
        width = float(np.ptp(self.distinct[0])) or abs(value) or 1.0
        digits = int(np.clip(np.ceil(np.log10(max(abs(value), width) / width)) + 3, 3, 15))
        rounded = float(f"{value:.{digits}g}")
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e7 and digits > 2 and width > 100 else f"{rounded:.15g}"

    def positions(self, values: Array) -> Array:
        """Values as an axis takes them: dates as dates."""
        if isinstance(self.column, Numbers) and self.column.kind == "date":
            return np.datetime64("1970-01-01") + np.round(values * 86_400_000).astype("timedelta64[ms]")
        return values

    def slices(self, weights: Array, most: int) -> tuple[Array, list[str]]:
        """Each row's slice, and the slices' names. Numbers are cut into runs of about equal weight."""
        if self.is_categorical or len(self.distinct[0]) <= most:
            shown = self.commonest(max(most, 10))
            kept = np.isin(self.values, shown)
            names = [self.word(value) for value in shown] + ([] if kept.all() else ["(others)"])
            return np.where(kept, np.searchsorted(shown, self.values), len(shown)), names
        codes = equal_slices(self.values, weights, most)
        ends = [(part.min(), part.max()) for part in (self.values[codes == k] for k in range(codes.max() + 1))]
        return codes, [" to ".join(dict.fromkeys(map(self.word, pair))) for pair in ends]


def equal_slices(values: Array, weights: Array, count: int) -> Array:
    """Up to `count` slices, numbered from 0 without a gap. Equal values stay together."""
    codes = np.unique(values, return_inverse=True)[1]
    totals = np.bincount(codes, weights)
    middles = (np.cumsum(totals) - totals / 2) / totals.sum()
    return np.unique((middles * count).astype(int), return_inverse=True)[1][codes]


@dataclass(frozen=True, eq=False)
class Covariates:
    """Those of a forecast. A typical row has each number's median and each text's commonest value."""

    forecast: Forecast

    @cached_property
    def all(self) -> dict[str, Covariate]:
        model, table, found = self.forecast.model, self.forecast.table, {}
        factors = [part for part in records_in(model.predictors) if isinstance(part, Factor)]
        stepped = {name for factor in factors for name in factor.columns}
        for source in model.predictors.columns:
            if not isinstance(column := table.column(source), Matrix):
                found[source] = Covariate(source, source, column, stepped=source in stepped)
                continue
            prefix = "" if source == given_name("X") else f"{source} "
            for k in range(column.values.shape[1]):
                found[f"{prefix}x{k}"] = Covariate(f"{prefix}x{k}", source, column, k)
        return found

    def named(self, name: str, *, any_column: bool = False) -> Covariate:
        """With `any_column`, also one that the model does not use."""
        table = self.forecast.table
        if name in self.all:
            return self.all[name]
        if not (any_column and name in table):
            raise unknown("predictor", name, dict.fromkeys([*self.all, *(table.names if any_column else ())]))
        if table.missing([name]):
            raise InputError(f"Column {name!r} has missing values. Fill them in, or leave such rows out.")
        return Covariate(name, name, table.column(name))

    def leading(self, most: int) -> list[Covariate]:
        """In the model's order, those that move its first predictor most."""
        screened = list(self.all.values())[:_MOST_SCREENED]
        if len(screened) <= most:
            return screened
        strongest = np.argsort([-self.influence(covariate) for covariate in screened], kind="stable")[:most]
        return [screened[k] for k in sorted(strongest)]

    def main(self) -> Covariate:
        """The most influential, or where there are numbers, the most influential of those."""
        screened = list(self.all.values())[:_MOST_SCREENED]
        if not screened:
            raise InputError("This model has no predictor to plot against. Use the rootogram to see its fit.")
        return max(screened, key=lambda covariate: (not covariate.is_categorical, self.influence(covariate)))

    def influence(self, covariate: Covariate, k: int = 0) -> float:
        """How far predictor k moves over the bulk of the covariate."""
        middle = np.quantile(covariate.values, np.linspace(0.05, 0.95, 9), method="nearest")
        table = self.typical(covariate, covariate.commonest(9) if covariate.is_categorical else middle)
        return float(np.nan_to_num(np.ptp(self.forecast.model.predictor_values(table)[k])))

    def typical(self, varied: Covariate | None = None, values: Array | None = None) -> Table:
        """The typical row or, with a covariate to vary, that row once for each of its `values`."""
        rows, table = 1 if values is None else len(values), self.forecast.table

        def load(name: str) -> Column:
            column = self._typical_cell(name).take(np.zeros(rows, dtype=np.intp))
            if varied is None or values is None or name != varied.source:
                return column
            if isinstance(column, Matrix):
                column.values[:, varied.index] = values
                return column
            return Labels(values, column.levels) if isinstance(column, Labels) else Numbers(values, column.kind)

        return Table(table.names, rows, load)

    @cached_property
    def _cells(self) -> dict[str, Column]:
        return {}

    def _typical_cell(self, name: str) -> Column:
        if name not in self._cells:
            column, weights = self.forecast.table.column(name), self.forecast.weights
            if isinstance(column, Matrix):
                self._cells[name] = Matrix(np.reshape(column.values.T @ weights / weights.sum(), (1, -1)))
            elif isinstance(column, Labels):
                self._cells[name] = Labels(np.array([np.bincount(column.codes, weights).argmax()]), column.levels)
            else:
                median = np.quantile(column.values, [0.5], weights=weights, method="inverted_cdf")
                self._cells[name] = Numbers(median, column.kind)
        return self._cells[name]
