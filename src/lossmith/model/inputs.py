"""The per-row values that are not predictors (responses, known values, weights, offset), read and checked."""

from __future__ import annotations

import ast
from collections.abc import Iterable

import numpy as np

from lossmith.algebra.domains import Domain, domain_named
from lossmith.arrays import Array
from lossmith.errors import InputError, listed
from lossmith.families.catalogue.classes import Ordinal
from lossmith.families.family import Family
from lossmith.hypotheses.formulas.features import Factor, Feature, Scalar, labels_of
from lossmith.hypotheses.formulas.learning import factor, learn, learn_scalar
from lossmith.hypotheses.formulas.parsing import Source
from lossmith.records import record
from lossmith.tables.columns import Labels
from lossmith.tables.table import Table

_REMEDIES = {
    "binary": "Recode it as 0 and 1, or write C(...) around a response with two other values.",
    "count": "For amounts that are not counts, use a family such as gamma or gaussian.",
    "positive": "Use a family that allows such values, such as tweedie for exact zeros, or gaussian.",
    "unit": "For exact zeros use zero_inflated_beta; for a number of successes, binomial with trials.",
    "angle": "Multiply degrees by pi/180.",
}
_OPTION_REMEDIES = {"event": "Code an observed event as 1 and a censored row as 0, as in event='status == 2'."}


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
        values = tuple(
            feature.values(table) if isinstance(feature, Scalar) else feature.codes(table).astype(float)  # type: ignore[attr-defined]
            for feature in self.responses
        )
        if self.classes is not None:
            return values
        data = (*values, *self.known_values(table, family))
        low, high = family.bounds(data)
        subjects = [f"Under the {family.name} family, {label!r}" for label in self.labels]
        for subject, y in zip(subjects, values, strict=True):
            inside = family.domain.contains(y) if low is high else family.domain.contains(y) | (low != high)
            remedy = _REMEDIES.get(family.support, "Correct it, or choose another family.")
            _require(inside, y, f"{subject} must be {family.domain.words}", table, remedy)
        for holds, relation, option, remedy in family.requirements(data):
            limit = f" {option}{self._place(option)}" if option else ""
            _require(holds, values[0], f"{subjects[0]} must be {relation}{limit}", table, remedy)
        return values

    def known_values(self, table: Table, family: Family) -> tuple[Array, ...]:
        return tuple(self._values(known.name, domain_named(known.domain), table) for known in family.known)

    def weights(self, table: Table) -> Array | None:
        return self._values("weights", domain_named("nonnegative"), table) if "weights" in self.sources else None

    def offset(self, table: Table) -> Array | None:
        return self._values("offset", domain_named("real"), table) if "offset" in self.sources else None

    def _values(self, option: str, domain: Domain, table: Table) -> Array:
        source = self.sources[option]
        values = source.values(table) if isinstance(source, Scalar) else np.full(table.rows, source)
        rule = f"The {option}{self._place(option)} must be {domain.words}"
        _require(domain.contains(values), values, rule, table, _OPTION_REMEDIES.get(option, "Correct that value."))
        return values

    def _place(self, option: str) -> str:
        source = self.sources[option]
        return f" (column {listed(source.columns)})" if isinstance(source, Scalar) else f" ({source:.15g})"


def _require(holds: Array, values: Array, rule: str, table: Table, remedy: str) -> None:
    if not holds.all():
        row, count = int(np.argmin(holds)), len(holds) - int(holds.sum())
        others = f", the first of {count:,} such rows" if count > 1 else ""
        raise InputError(f"{rule}, but is {values[row]:.15g} in {table.describe_row(row)}{others}. {remedy}")


def source_of(text: str, table: Table) -> Source:
    """An option's text as a column's name or, where it has brackets or operators, an expression."""
    return Source(text, text in table or not any(mark in text for mark in "(*/`=<>"))


def learn_sources(sources: dict[str, str | float], table: Table) -> dict[str, Scalar | float]:
    event = sources.get("event")
    if (
        isinstance(event, str)
        and event in table
        and isinstance(column := table.column(event), Labels)
        and column.present
    ):
        raise InputError(
            f"The event (column {event!r}) must be 0 or 1, but is {column.levels[column.codes[0]]!r} in "
            f"{table.describe_row(0)}. Name the label that was observed, as in event=\"{event} == 'dead'\"."
        )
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
    elif isinstance(family, Ordinal):
        _refuse_unordered(sources[0], feature, table)
    if len(feature.levels) < 2 or (family.support == "binary" and len(feature.levels) > 2):
        raise InputError(
            f"The response {sources[0].text!r} has the classes {listed(feature.levels)}. The bernoulli family "
            "needs exactly two, and the categorical family two or more."
        )
    return (feature,), family.adapted(tuple(map(str, feature.levels)))


def _refuse_unordered(source: Source, feature: Factor, table: Table) -> None:
    """Words sort by the alphabet, which is no order to fit a model to."""
    if len(feature.levels) < 3 or not any(isinstance(level, str) for level in feature.levels):
        return
    call = source.tree
    is_listed = isinstance(call, ast.Call) and (len(call.args) > 1 or "levels" in (k.arg for k in call.keywords))
    if not (is_listed or labels_of(table, feature.source).declared):
        raise InputError(
            f"The ordinal family needs the order of the classes of {source.text!r}. List them from lowest to "
            f"highest, as in C({feature.columns[0]}, levels={list(feature.levels[:12])}), or code them as numbers."
        )
