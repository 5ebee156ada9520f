"""Products of features, and the blocks of a design that hold their columns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.hypotheses.designs.design import Design, Ones, worth_threads
from lossmith.hypotheses.designs.products import Levels
from lossmith.hypotheses.formulas.features import Block, Factor, Feature, Scalar, Vector
from lossmith.hypotheses.smooths import Penalised
from lossmith.records import record
from lossmith.tables.table import Table
from lossmith.threads import chunks, over_spans

# From this many cells, it pays to know that a factor's cross product with itself is diagonal.
_MANY_CELLS = 500
_ROWS_IN_CACHE = 32_768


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

    @property
    def size(self) -> int:
        if isinstance(self.feature, Factor):
            return max(len(self.feature.levels) - self.reduced, 0)
        return len(self.names) if isinstance(self.feature, Vector) else 1


@record("product")
class Product:
    """Every product of one column from each part, the first part varying fastest."""

    parts: tuple[Part, ...]

    @property
    def term(self) -> str:
        return ":".join(part.label for part in self.parts) or "Intercept"

    @cached_property
    def size(self) -> int:
        return math.prod([part.size for part in self.parts])

    @property
    def names(self) -> list[str]:
        if len(self.parts) == 1:
            return self.parts[0].names
        combinations = itertools.product(*(part.names for part in reversed(self.parts)))
        return [":".join(reversed(names)) or "Intercept" for names in combinations]

    @cached_property
    def factors(self) -> list[Factor]:
        return [part.feature for part in self.parts if isinstance(part.feature, Factor)]

    @property
    def is_penalised(self) -> bool:
        return len(self.parts) == 1 and isinstance(self.parts[0].feature, Penalised)

    @property
    def is_given(self) -> bool:
        """Whether it is a matrix that came whole."""
        return len(self.parts) == 1 and isinstance(self.parts[0].feature, Block)

    @property
    def cells(self) -> int:
        """The mixes of its factors' levels, reference levels included."""
        return math.prod([len(factor.levels) for factor in self.factors])

    def codes(self, table: Table) -> Array:
        """Each row's cell."""
        *others, last = self.factors
        codes = last.codes(table)
        for factor in reversed(others):
            codes = factor.codes(table) + len(factor.levels) * codes
        return codes

    def numbers(self, table: Table) -> Iterator[Array | None]:
        """The products of the parts that are not factors, or one None if there are no such parts."""
        choices = [
            [f.values(table)] if isinstance(f, Scalar) else list(cast(Vector, f).matrix(table).T)
            for f in [part.feature for part in reversed(self.parts)]
            if not isinstance(f, Factor)
        ]
        for columns in itertools.product(*choices):
            yield math.prod(columns[1:], start=columns[0]) if columns else None

    def stored(self) -> tuple[Array, int]:
        """Which stored columns it uses, and how many there are: one for each cell and each of its `numbers`."""
        if not self.factors:
            return np.arange(self.size), self.size
        columns, factor_stride, numeric_stride = np.zeros(1, np.intp), 1, self.cells
        for part in self.parts:
            if isinstance(part.feature, Factor):
                steps = factor_stride * np.arange(part.reduced, len(part.feature.levels))
                factor_stride *= len(part.feature.levels)
            else:
                steps = numeric_stride * np.arange(part.size)
                numeric_stride *= part.size
            columns = np.add.outer(steps, columns).ravel()
        return columns, numeric_stride


class Layout:
    """Numeric columns share one dense block, and what involves factors one sparse block.

    The intercept, a given matrix, a penalised term and a factor of many levels each have a block to themselves.
    """

    def __init__(self, products: Sequence[Product]) -> None:
        self.alone, self.dense, self.sparse = list[Product](), list[Product](), list[Product]()
        for product in products:
            (self.alone if _stands_alone(product) else self.sparse if product.factors else self.dense).append(product)
        self.spans: list[tuple[Product, slice]] = []
        places, self.width = {}, 0
        for product in (*self.alone, *self.dense, *self.sparse):
            used, count = product.stored()
            places[id(product)] = self.width + used
            self.spans.append((product, slice(self.width, self.width + count)))
            self.width += count
        self.columns = np.concatenate([np.zeros(0, np.intp), *(places[id(product)] for product in products)])

    def design(self, table: Table) -> Design:
        blocks = [_own_block(product, table) for product in self.alone]
        if numbers := [values for product in self.dense for values in product.numbers(table)]:
            blocks.append(_side_by_side(cast(list[Array], numbers)))
        if self.sparse:
            blocks.append(_coded(self.sparse, table, scipy.sparse.csr_array))
        return Design(tuple(blocks), self.columns, table.rows)

    def times(self, table: Table, coefficients: Array) -> Array:
        """The design times a vector, from the columns where they lie."""
        stored = np.zeros(self.width)
        stored[self.columns] = coefficients
        constant, blocks, terms = 0.0, list[tuple[Array, Array]](), list[tuple[Array, Any, Any]]()
        total = np.zeros(table.rows)
        for product, span in self.spans:
            if not product.parts:
                constant += stored[span.start]
            elif product.is_given or product.is_penalised:
                if isinstance(block := _own_block(product, table), np.ndarray):
                    blocks.append((block, stored[span]))
                else:
                    total += block @ stored[span]
            else:
                codes, effects = (
                    product.codes(table) if product.factors else None,
                    stored[span].reshape(-1, product.cells),
                )
                terms += [(line, codes, values) for line, values in zip(effects, product.numbers(table), strict=True)]

        def add_up(span: slice) -> None:
            for rows in chunks(span, _ROWS_IN_CACHE):
                out = total[rows]
                out += constant
                for block, slopes in blocks:
                    out += block[rows] @ slopes
                for effects, codes, values in terms:
                    effect = effects[0] if codes is None else effects.take(codes[rows])
                    out += effect if values is None else effect * values[rows]

        over_spans(add_up, table.rows, worth_threads(table.rows, len(terms) + sum([len(b) for _, b in blocks])))
        return total


def _stands_alone(product: Product) -> bool:
    if len(product.factors) == len(product.parts):
        return not product.parts or product.cells >= _MANY_CELLS
    return product.is_given or product.is_penalised


def _own_block(product: Product, table: Table) -> Any:
    if not product.parts:
        return Ones(table.rows)
    return _coded([product], table, Levels) if product.factors else cast(Vector, product.parts[0].feature).matrix(table)


def _side_by_side(columns: list[Array]) -> Array:
    """The columns as a matrix. Where they lie so already, as those of a data frame often do, nothing is copied."""
    first, shape = columns[0], (len(columns), len(columns[0]))
    if not worth_threads(*shape):
        return np.array(columns).T
    owner = first.base
    if isinstance(owner, np.ndarray) and owner.flags.forc and all(c.base is owner and c.flags.forc for c in columns):
        offsets = np.array([column.ctypes.data - owner.ctypes.data for column in columns])
        if (np.diff(offsets) == first.nbytes).all():
            return np.ndarray(shape, first.dtype, owner, int(offsets[0])).T
    lines = np.empty(shape)
    over_spans(lambda rows: np.stack([column[rows] for column in columns], out=lines[:, rows]), len(first))
    return lines.T


def _coded(products: Sequence[Product], table: Table, kind: Any) -> Any:
    """A CSR block in which each row has one entry for each of the `numbers` of each product."""
    entries, width, rows = list[tuple[int, Array, Array | None]](), 0, table.rows
    for product in products:
        codes = product.codes(table)
        for values in product.numbers(table):
            entries.append((width, codes, values))
            width += product.cells
    count = len(entries)
    index_type = np.int32 if rows * count < 2**31 else np.int64
    indices, data = np.empty((rows, count), index_type), np.empty((rows, count))

    def fill(span: slice) -> None:
        for some in chunks(span, _ROWS_IN_CACHE):
            data[some] = 1
            for k, (first, codes, values) in enumerate(entries):
                np.add(codes[some], first, out=indices[some, k], casting="unsafe")
                if values is not None:
                    data[some, k] = values[some]

    over_spans(fill, rows, worth_threads(rows, count))
    return kind((data.ravel(), indices.ravel(), np.arange(0, rows * count + 1, count, dtype=index_type)), (rows, width))
