"""The per-row values that are not predictors (responses, known values, weights, offset), read and checked."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lossmith.algebra.domains import Domain, domain_named
from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.families.family import Family
from lossmith.hypotheses.features import Factor, Feature, Scalar
from lossmith.hypotheses.formula import Source
from lossmith.hypotheses.learning import factor, learn, learn_scalar
from lossmith.records import record
from lossmith.tables.table import Table

_REMEDIES = {
    "binary": "Recode it as 0 and 1, or write C(...) around a response with two other values.",
    "count": "For amounts that are not counts, use a family such as gamma or gaussian.",
    "positive": "Use a family that allows such values, such as tweedie for exact zeros, or gaussian.",
}


@record("inputs")
class Inputs:
    """`responses` by their label in the formula, and `sources` by the option that names them."""

    labels: tuple[str, ...]
    responses: tuple[Feature, ...]
    sources: dict[str, Scalar | float]

    @property
    def classes(self) -> tuple[object, ...] | None:
        first = self.responses[0]
        return first.levels if isinstance(first, Factor) else None

    def columns(self, options: Iterable[str]) -> list[str]:
        """The columns that these options read."""
        features = (self.sources.get(option) for option in options)
        return [name for feature in features if isinstance(feature, Scalar) for name in feature.columns]

    def response_values(self, table: Table, family: Family) -> tuple[Array, ...]:
        """One array per response: numbers within the support, or the indices of classes."""
        values = []
        for label, feature in zip(self.labels, self.responses, strict=True):
            if isinstance(feature, Factor):
                values.append(feature.codes(table).astype(float))
                continue
            assert isinstance(feature, Scalar)
            values.append(feature.values(table))
            remedy = _REMEDIES.get(family.support, "Correct it, or choose another family.")
            _require(values[-1], family.domain, f"Under the {family.name} family, {label!r}", table, remedy)
        return tuple(values)

    def known_values(self, table: Table, family: Family) -> tuple[Array, ...]:
        return tuple(self._values(known.name, domain_named(known.domain), table) for known in family.known)

    def weights(self, table: Table) -> Array | None:
        return self._values("weights", domain_named("nonnegative"), table) if "weights" in self.sources else None

    def offset(self, table: Table) -> Array | None:
        return self._values("offset", domain_named("real"), table) if "offset" in self.sources else None

    def _values(self, option: str, domain: Domain, table: Table) -> Array:
        source = self.sources[option]
        values = source.values(table) if isinstance(source, Scalar) else np.full(table.rows, source)
        place = f" (column {listed(source.columns)})" if isinstance(source, Scalar) else ""
        _require(values, domain, f"The {option}{place}", table, "Correct that value.")
        return values


def _require(values: Array, domain: Domain, what: str, table: Table, remedy: str) -> None:
    inside = domain.contains(values)
    if not inside.all():
        row, count = int(np.argmin(inside)), len(inside) - int(inside.sum())
        others = f", the first of {count:,} such rows" if count > 1 else ""
        raise InputError(
            f"{what} must be {domain.words}, but is {values[row]:.15g} in {table.describe_row(row)}{others}. {remedy}"
        )


def source_of(text: str, table: Table) -> Source:
    """An option's text as a column's name or, where it has brackets or operators, an expression."""
    return Source(text, text in table or not any(mark in text for mark in "(*/`=<>"))


def learn_sources(sources: dict[str, str | float], table: Table) -> dict[str, Scalar | float]:
    return {
        option: learn_scalar(source_of(value, table), table) if isinstance(value, str) else value
        for option, value in sources.items()
    }


def learn_responses(sources: tuple[Source, ...], table: Table, family: Family) -> tuple[tuple[Feature, ...], Family]:
    """The features that give the response, and the family adapted to them."""
    if family.support not in ("binary", "classes"):
        family = family.adapted(tuple(source.text for source in sources))
        return tuple(learn_scalar(source, table) for source in sources), family
    if len(sources) > 1:
        raise InputError(f"The {family.name} family takes one column of classes as its response.")
    feature = learn(sources[0], table)
    if not isinstance(feature, Factor):
        if family.support == "binary":
            return (learn_scalar(sources[0], table),), family
        feature = factor(table, sources[0].tree)
    if len(feature.levels) < 2 or (family.support == "binary" and len(feature.levels) > 2):
        raise InputError(
            f"The response {sources[0].text!r} has the classes {listed(feature.levels)}. The bernoulli family "
            "needs exactly two, and the categorical family two or more."
        )
    return (feature,), family.adapted(tuple(map(str, feature.levels)))
