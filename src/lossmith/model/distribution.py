"""The predictive distribution: one member of a family per row."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import sympy

from lossmith.algebra.emit import evaluate
from lossmith.arrays import Array
from lossmith.errors import InputError, unknown
from lossmith.families.family import PROBABILITY, Family
from lossmith.families.likelihood import Likelihood


@dataclass(frozen=True, eq=False)
class Distribution:
    """Methods take one value for all rows, or an array with one per row, and return an array with one per row.

    A row that could not be predicted gives NaN. For classes, `classes` orders the columns of `mean()`.
    """

    likelihood: Likelihood
    predictors: tuple[Array, ...]
    known: tuple[Array, ...]
    rows: int
    classes: tuple[object, ...] | None = None

    def __len__(self) -> int:
        return self.rows

    def __repr__(self) -> str:
        return f"<{self.family.name} distribution for {self.rows:,} rows>"

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @cached_property
    def parameters(self) -> dict[str, Array]:
        """Each parameter on its natural scale."""
        return {p.name: self._evaluate(p.symbol) for p in self.family.parameters}

    def mean(self) -> Array:
        """E[y]; for a family of classes, a column of probabilities per class."""
        if self.family.support == "classes":
            return np.exp(np.column_stack([self._log_prob(k) for k in range(len(self.classes or ()))]))
        return self._evaluate(self._form("mean"))

    def variance(self) -> Array:
        return self._evaluate(self._form("variance"))

    def std(self) -> Array:
        return np.sqrt(self.variance())

    def log_prob(self, y: Any) -> Array:
        """The log-density, or log-probability, of `y`. It is minus infinity outside the support."""
        y = self._response(y)
        return self._blanked(np.where(self.family.domain.contains(y), self._log_prob(y), -np.inf), y)

    def cdf(self, y: Any) -> Array:
        """P(Y <= y)."""
        domain, y = self.family.domain, self._response(y)
        inside = self._evaluate(self._form("cdf"), {self.family.responses[0]: np.floor(y) if domain.discrete else y})
        below = y < domain.lower if domain.closed else y <= domain.lower
        return self._blanked(np.where(below, 0, np.where(y >= domain.upper, 1, inside)), y)

    def quantile(self, probability: Any) -> Array:
        """The smallest y with P(Y <= y) >= probability. A list or tuple gives a column per probability."""
        if isinstance(probability, list | tuple):
            return np.column_stack([self.quantile(each) for each in probability])
        probability = self._per_row(probability)
        if ((probability < 0) | (probability > 1)).any():
            raise InputError("A quantile's probability must lie between 0 and 1; for the 95th centile give 0.95.")
        if self.family.form("quantile") is None and self.family.domain.discrete:
            return self._blanked(self._count_quantile(probability), probability)
        return self._blanked(self._evaluate(self._form("quantile"), {PROBABILITY: probability}), probability)

    def sample(self, size: int | None = None, seed: int | np.random.Generator | None = None) -> Array:
        """One draw per row or, with `size`, an array of shape (size, rows). Classes come as their labels."""
        uniform = np.random.default_rng(seed).random(self.rows if size is None else (size, self.rows))
        if self.family.support != "classes":
            return self.quantile(uniform)
        index = (uniform[..., None] > self.mean().cumsum(axis=1)[:, :-1]).sum(axis=-1)
        return np.where(self._valid, np.array(self.classes, dtype=object)[index], None)  # type: ignore[call-overload]

    def _count_quantile(self, probability: Array) -> Array:
        """Bisect between bounds that Cantelli's inequality gives."""
        mean, std = self.mean(), self.std()
        with np.errstate(all="ignore"):
            odds = np.sqrt(probability / (1 - probability))
            low, high = np.maximum(np.floor(mean - std / odds) - 1, -1), np.ceil(mean + std * odds)
        high = np.where(probability == 0, 0, high)
        while (open_ := np.isfinite(high) & (high - low > np.maximum(1, 4 * np.spacing(high)))).any():
            middle = np.floor((low + high) / 2)
            reached = self.cdf(middle) >= probability
            low, high = np.where(open_ & ~reached, middle, low), np.where(open_ & reached, middle, high)
        return high

    def _form(self, name: str) -> sympy.Expr:
        if (form := self.family.form(name)) is None:
            raise InputError(f"The {self.family.name} family has no {name}.")
        return form

    def _log_prob(self, y: Any) -> Array:
        return self._evaluate(self.family.log_density, {self.family.responses[0]: y})

    def _evaluate(self, expression: sympy.Expr, extra: dict[sympy.Symbol, Any] | None = None) -> Array:
        values = {
            **dict(zip(self.likelihood.predictors, self.predictors, strict=True)),
            **dict(zip((known.symbol for known in self.family.known), self.known, strict=True)),
            **(extra or {}),
            None: np.broadcast_to(0.0, self.rows),  # so that a constant still comes once per row
        }
        return self._blanked(evaluate(self.likelihood.composed(expression), values))

    @cached_property
    def _valid(self) -> Array:
        """The rows whose parameters exist: a link such as the identity can leave their domain at new rows."""
        valid = ~functools.reduce(np.logical_or, map(np.isnan, (*self.predictors, *self.known)))
        if self.likelihood.feasible.free_symbols:
            values = dict(zip(self.likelihood.predictors, self.predictors, strict=True))
            valid = valid & (evaluate(self.likelihood.feasible, values) == 1)
        return np.asarray(valid)

    def _blanked(self, values: Array, argument: Array | None = None) -> Array:
        valid = self._valid if argument is None else self._valid & ~np.isnan(argument)
        return values if valid.all() else np.where(valid, values, np.nan)

    def _response(self, y: Any) -> Array:
        if self.classes is None or (self.family.support == "binary" and np.asarray(y).dtype.kind in "biuf"):
            return self._per_row(y)
        index = {label: k for k, label in enumerate(self.classes)}
        labels = np.asarray(y, dtype=object)
        for label in set(labels.flat) - set(index):
            raise unknown("class", label, map(str, self.classes))
        return self._per_row(np.vectorize(index.__getitem__, otypes=[float])(labels))

    def _per_row(self, values: Any) -> Array:
        array = np.asarray(values, dtype=float)
        if array.ndim and self.rows != 1 and array.shape[-1] not in (1, self.rows):
            raise InputError(
                f"Got {array.shape[-1]:,} values for {self.rows:,} rows. Give one value, one per row, "
                "or a column of shape (k, 1) to use each of k values for every row."
            )
        return array
