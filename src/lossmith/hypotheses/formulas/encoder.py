"""From the terms of a formula to a design, with formulaic's column names and order."""

from __future__ import annotations

import functools
import itertools
import math
from functools import cached_property
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.formulas.features import Block, Factor, Feature, Plain
from lossmith.hypotheses.formulas.layout import Layout, Part, Product
from lossmith.hypotheses.formulas.learning import learn
from lossmith.hypotheses.formulas.parsing import Source, Terms
from lossmith.hypotheses.smooths import Groups, Penalised
from lossmith.records import record
from lossmith.tables.table import Table

__all__ = ["MAX_COEFFICIENTS", "MAX_PENALISED_COEFFICIENTS", "Encoder", "Part", "Product", "learn_encoder"]

MAX_COEFFICIENTS, MAX_PENALISED_COEFFICIENTS = 10_000, 1_000_000


@record("encoder")
class Encoder:
    """All that is needed to give new rows the columns that the training rows had. Penalised terms are last."""

    products: tuple[Product, ...]

    @cached_property
    def names(self) -> list[str]:
        return [name for product in self.products for name in product.names]

    @cached_property
    def size(self) -> int:
        return sum(product.size for product in self.products)

    @cached_property
    def terms(self) -> list[str]:
        """For each column of the design, the term that it comes from."""
        return [
            name
            for p in self.products
            for name in (p.names if p.is_given else [p.term] * p.size)  # a given matrix has a term per column
        ]

    @cached_property
    def is_level(self) -> Array:
        """Which columns of the design only mark a group of rows: the intercept and the levels of factors."""
        marks = [len(product.factors) == len(product.parts) for product in self.products]
        return np.repeat(np.array(marks, dtype=bool), [product.size for product in self.products])

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns of the table that are read."""
        parts = (part for product in self.products for part in product.parts)
        return tuple(dict.fromkeys(name for part in parts for name in part.feature.columns))

    @cached_property
    def penalised(self) -> list[tuple[Part, slice]]:
        """The smooths and group effects, each with its columns."""
        ends = itertools.pairwise(itertools.accumulate((product.size for product in self.products), initial=0))
        return [(p.parts[0], slice(*pair)) for p, pair in zip(self.products, ends, strict=True) if p.is_penalised]

    @cached_property
    def plain(self) -> Encoder:
        """This encoder without them."""
        return Encoder(tuple(product for product in self.products if not product.is_penalised))

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.products)

    def design(self, table: Table) -> Design:
        return self._layout.design(table)

    def times(self, table: Table, coefficients: Array) -> Array:
        """`design(table) @ coefficients` for a vector, without making the design."""
        return self._layout.times(table, coefficients)


def learn_encoder(terms: Terms, table: Table, limit: int = MAX_COEFFICIENTS) -> Encoder:
    """Learn every feature, and code the factors so that no term repeats what an earlier one spans."""
    learned = tuple([(source, learn(source, table)) for source in dict.fromkeys(itertools.chain(*terms))])
    # Columns that are used as they are learn nothing from their rows, so fits to other rows can share the encoder.
    is_shared = all(isinstance(feature, Plain | Block) for _, feature in learned)
    return (_shared_encoder if is_shared else _encoder)(terms, learned, limit)


def _encoder(terms: Terms, learned: tuple[tuple[Source, Feature], ...], limit: int) -> Encoder:
    features = dict(learned)
    spanned: set[frozenset[Any]] = set()
    products = []
    for term in terms:
        if len(term) > 1 and any(isinstance(features[source], Penalised) for source in term):
            raise InputError(
                f"{':'.join(source.text for source in term)} crosses a smooth or a group effect with another term. "
                "Write s(x, by=g) for a curve per level, te(x, z) for a surface, or re(g, by=x) for random slopes."
            )
        factors = [source for source in term if isinstance(features[source], Factor)]
        if len(factors) > math.log2(MAX_COEFFICIENTS):
            raise InputError(f"A term crosses {len(factors)} factors, which gives too many columns. Cross fewer.")
        numeric = frozenset(term) - frozenset(factors)
        subsets = (frozenset(s) for k in range(len(factors) + 1) for s in itertools.combinations(factors, k))
        fresh = [subset for subset in subsets if subset | numeric not in spanned]
        spanned.update(subset | numeric for subset in fresh)
        for coding in _merged(fresh):
            used = (source for source in term if source in numeric or source in coding)
            products.append(Product(tuple(Part(s.text, features[s], coding.get(s, False)) for s in used)))
    counted = [p for p in products if not any(isinstance(part.feature, Groups) for part in p.parts)]
    if (size := sum(product.size for product in counted)) > limit:
        largest = max(counted, key=lambda product: product.size)
        raise InputError(
            f"The formula has {size:,} coefficients, {largest.size:,} of them from {largest.term!r}; the limit is "
            f"{limit:,}. If that is an identifier, leave it out or put it in re(); otherwise merge its rare levels."
        )
    return Encoder(tuple(sorted(products, key=lambda product: product.is_penalised)))


_shared_encoder = functools.lru_cache(maxsize=16)(_encoder)


def _merged(subsets: list[frozenset[Any]]) -> list[dict[Any, bool]]:
    """A product with a reduced factor, plus the same without it, is that product with the factor whole.

    Each coding maps a factor to whether it stays reduced.
    """
    codings: list[dict[Any, bool]] = []
    for subset in subsets:
        coding = dict.fromkeys(subset, True)
        while smaller := [c for c in codings if _lacks_one_reduced(c, coding)]:
            codings.remove(smaller[0])
            coding = dict.fromkeys(coding, False) | smaller[0]
        codings.append(coding)
    return codings


def _lacks_one_reduced(smaller: dict[Any, bool], larger: dict[Any, bool]) -> bool:
    return smaller.items() < larger.items() and [r for f, r in larger.items() if f not in smaller] == [True]
