"""Fitted predictors that have smooths or group effects, and what was learned about each such term."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.linear import LinearPredictors
from lossmith.hypotheses.path import Path
from lossmith.hypotheses.smooths import Groups, Penalised
from lossmith.records import record
from lossmith.tables.table import Table


@record("term")
class Term:
    """One curve, surface or set of group effects: the columns from `start` to `stop` of the predictor's encoder.

    It uses `degrees` of freedom of the `most` that it has. Curves have a Wald `statistic`, on `rank` degrees.
    """

    predictor: int
    label: str
    start: int
    stop: int
    degrees: float
    most: int
    statistic: float
    rank: float


@record("group_term")
class GroupTerm(Term):
    """Effects with standard deviation `std`, estimated with these `errors`.

    Their errors are the covariance's coordinates from `first` on or, where the groups are too many for it,
    `loadings` times its coordinates. The coordinate `spare`, of variance 1, stands for an unseen group's effect.
    """

    std: float
    errors: Array
    first: int
    loadings: Array | None
    spare: int


@record("additive_predictors")
class AdditivePredictors(LinearPredictors):
    """The bases keep all columns but those of group effects, which are therefore not among the coefficients.

    The covariance has `coordinates` rows: the coefficients, and then what `GroupTerm` describes.
    With a `path`, the plain columns were under a penalty.
    """

    terms: tuple[Term, ...]
    coordinates: int
    path: Path | None = None

    is_penalised = True

    def varies(self, k: int) -> bool:
        return super().varies(k) or any(term.predictor == k for term in self.terms)

    def curved_columns(self, k: int) -> dict[str, str]:
        terms = [term for term in reversed(self.terms) if term.predictor == k]
        return {name: term.label for term in terms for name in (term.label, *self.feature(term).columns)}

    def feature(self, term: Term) -> Penalised:
        parts = self.encoders[self._slot(term.predictor)].penalised
        return next(cast(Penalised, part.feature) for part, span in parts if span.start <= term.start < span.stop)

    def estimates(self, term: Term) -> Array:
        return np.asarray(self.values[term.predictor])[term.start : term.stop]

    def span(self, term: Term) -> slice:
        """Where the coefficients of a curve lie in the covariance."""
        kept = self.bases[self._slot(term.predictor)].kept
        start = self.spans[term.predictor].start + int(np.searchsorted(kept, term.start))
        return slice(start, start + term.stop - term.start)

    def jacobians(self, table: Table) -> dict[int, tuple[slice, Design]]:
        """With group effects, these give each row's own covariances, and not those between rows."""
        jacobians = super().jacobians(table)
        for k, (span, design) in jacobians.items():
            terms = [term for term in self.terms if term.predictor == k and isinstance(term, GroupTerm)]
            if terms:
                entries = tuple((term, *cast(Groups, self.feature(term)).entries(table)) for term in terms)
                whole = _WithGroups((), np.arange(self.coordinates), table.rows, design, span, entries)
                jacobians[k] = slice(0, self.coordinates), whole
        return jacobians


@dataclass(frozen=True, eq=False)
class _WithGroups(Design):
    """`inner` in the coordinates `span`, plus the groups' part. It is dense, so it is made only when asked for."""

    inner: Design
    span: slice
    entries: tuple[tuple[GroupTerm, Array, Array], ...]

    @property
    def is_constant(self) -> bool:
        return False

    def take(self, rows: Array) -> Design:
        entries: Any = tuple((term, codes[rows], values[rows]) for term, codes, values in self.entries)
        return dataclasses.replace(self, rows=len(rows), inner=self.inner.take(rows), entries=entries)

    def dense(self) -> Array:
        slopes = np.zeros((self.rows, self.size))
        slopes[:, self.span] = self.inner.dense()
        for term, codes, values in self.entries:
            seen = values * (codes >= 0)
            slopes[:, term.spare] = term.std * (values - seen)
            if term.loadings is None:
                slopes[np.arange(self.rows), term.first + np.maximum(codes, 0)] += seen
            else:
                slopes[:, : term.loadings.shape[1]] += seen[:, None] * term.loadings[codes]
        return slopes

    def __matmul__(self, coefficients: Array) -> Array:
        return self.dense() @ coefficients
