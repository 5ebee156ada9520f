"""From the terms of a formula to a design, with formulaic's column names and order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, cast

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.errors import InputError
from lossmith.hypotheses.designs.design import Design, Ones
from lossmith.hypotheses.formulas.features import Block, Factor, Feature, Scalar, Vector
from lossmith.hypotheses.formulas.learning import learn
from lossmith.hypotheses.formulas.parsing import Terms
from lossmith.hypotheses.smooths import Groups, Penalised
from lossmith.records import record
from lossmith.tables.table import Table

MAX_COEFFICIENTS, MAX_PENALISED_COEFFICIENTS = 10_000, 1_000_000


@record("part")
class Part:
    """A feature within a product. A `reduced` factor leaves out its reference level."""

    label: str
    feature: Feature
    reduced: bool = False

    @cached_property
    def names(self) -> list[str]:
        if isinstance(self.feature, Factor):
            prefix = "T." if self.reduced else ""
            return [f"{self.label}[{prefix}{level}]" for level in self.feature.levels[self.reduced :]]
        return self.feature.names(self.label) if isinstance(self.feature, Vector) else [self.label]


@record("product")
class Product:
    """Every product of one column from each part, the first part varying fastest."""

    parts: tuple[Part, ...]

    @property
    def term(self) -> str:
        return ":".join(part.label for part in self.parts) or "Intercept"

    @property
    def size(self) -> int:
        return math.prod(len(part.names) for part in self.parts)

    @property
    def names(self) -> list[str]:
        combinations = itertools.product(*(part.names for part in reversed(self.parts)))
        return [":".join(reversed(names)) or "Intercept" for names in combinations]

    @property
    def factors(self) -> list[Part]:
        return [part for part in self.parts if isinstance(part.feature, Factor)]

    @property
    def is_penalised(self) -> bool:
        return any(isinstance(part.feature, Penalised) for part in self.parts)


@record("encoder")
class Encoder:
    """All that is needed to give new rows the columns that the training rows had. Penalised terms are last."""

    products: tuple[Product, ...]

    @cached_property
    def names(self) -> list[str]:
        return [name for product in self.products for name in product.names]

    @cached_property
    def terms(self) -> list[str]:
        """For each column of the design, the term that it comes from."""
        return [
            name
            for p in self.products
            for name in (p.names if _is_block(p) else [p.term] * p.size)  # a given matrix has a term per column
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

    @property
    def plain(self) -> Encoder:
        """This encoder without them."""
        return Encoder(tuple(product for product in self.products if not product.is_penalised))

    def design(self, table: Table) -> Design:
        assembly = _Assembly(table)
        return assembly.design([assembly.add(product) for product in self.products])


def _is_block(product: Product) -> bool:
    return len(product.parts) == 1 and isinstance(product.parts[0].feature, Block)


def learn_encoder(terms: Terms, table: Table, limit: int = MAX_COEFFICIENTS) -> Encoder:
    """Learn every feature, and code the factors so that no term repeats what an earlier one spans."""
    features = {source: learn(source, table) for source in dict.fromkeys(itertools.chain(*terms))}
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


class _Assembly:
    """Gathers numeric columns into one dense block, and all that involves factors into one sparse block."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.blocks: dict[Any, Any] = {}
        self.dense: list[Array] = []
        self.entries: list[tuple[int, Array, Array | None]] = []  # first column, codes, values
        self.sparse_width = 0

    def add(self, product: Product) -> tuple[Any, Array]:
        """Which block gets the product, and its columns there."""
        if not product.parts or _is_block(product) or product.is_penalised:
            whole = cast(Vector, product.parts[0].feature).matrix(self.table) if product.parts else None
            self.blocks[product] = Ones(self.table.rows) if whole is None else whole
            return product, np.arange(product.size)
        if not product.factors:
            start = len(self.dense)
            self.dense.extend(cast(Array, values) for values in self._numeric(product))
            return "dense", np.arange(start, len(self.dense))
        codes, cells = np.zeros((), dtype=np.intp), 1
        for part in product.factors:
            factor = cast(Factor, part.feature)
            codes = factor.codes(self.table) if cells == 1 else codes + cells * factor.codes(self.table)
            cells *= len(factor.levels)
        start = self.sparse_width
        for values in self._numeric(product):
            self.entries.append((self.sparse_width, codes, values))
            self.sparse_width += cells
        return "sparse", start + _coded_columns(product, cells)

    def _numeric(self, product: Product) -> Iterator[Array | None]:
        """The products of the parts that are not factors, or one None if there are no such parts."""
        choices = [
            [f.values(self.table)] if isinstance(f, Scalar) else list(cast(Vector, f).matrix(self.table).T)
            for f in (part.feature for part in reversed(product.parts))
            if not isinstance(f, Factor)
        ]
        for columns in itertools.product(*choices):
            yield math.prod(columns[1:], start=columns[0]) if columns else None

    def design(self, places: list[tuple[Any, Array]]) -> Design:
        rows = self.table.rows
        if self.dense:
            self.blocks["dense"] = np.array(self.dense).T
        if self.entries:
            count = len(self.entries)
            index_type = np.int32 if rows * count < 2**31 else np.int64
            indices, data = np.empty((rows, count), index_type), np.ones((rows, count))
            for k, (first, codes, values) in enumerate(self.entries):
                np.add(codes, first, out=indices[:, k], casting="unsafe")
                if values is not None:
                    data[:, k] = values
            parts = (data.ravel(), indices.ravel(), np.arange(0, rows * count + 1, count, dtype=index_type))
            self.blocks["sparse"] = scipy.sparse.csr_array(parts, shape=(rows, self.sparse_width))
        widths = [block.shape[1] for block in self.blocks.values()]
        starts = dict(zip(self.blocks, itertools.accumulate(widths, initial=0), strict=False))
        columns = np.concatenate([np.zeros(0, np.intp), *(starts[key] + within for key, within in places)])
        return Design(tuple(self.blocks.values()), columns, rows)


def _coded_columns(product: Product, cells: int) -> Array:
    """The columns that a product uses, of the `cells` (every mix of levels) stored per numeric column."""
    columns, factor_stride, numeric_stride = np.zeros(1, np.intp), 1, cells
    for part in product.parts:
        if isinstance(part.feature, Factor):
            steps = factor_stride * np.arange(part.reduced, len(part.feature.levels))
            factor_stride *= len(part.feature.levels)
        else:
            steps = numeric_stride * np.arange(len(part.names))
            numeric_stride *= len(part.names)
        columns = np.add.outer(steps, columns).ravel()
    return columns
