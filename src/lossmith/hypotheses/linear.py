"""The linear hypothesis: each predictor is a design times its own run of coefficients."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse

from lossmith.arrays import Array, Sparse
from lossmith.hypotheses.designs.conditioning import Basis
from lossmith.hypotheses.designs.design import Design, backend
from lossmith.hypotheses.designs.sums import CrossProduct
from lossmith.hypotheses.formulas.encoder import Encoder
from lossmith.hypotheses.formulas.features import Block, Plain
from lossmith.hypotheses.predictors import Predictors
from lossmith.records import record
from lossmith.tables.table import Table


@record("linear_predictors")
class LinearPredictors(Predictors):
    """Fitted linear predictors. Predictor k uses encoder `slots[k]`; a held one has the slot None.

    `values[k]` are its coefficients of that encoder's columns, 0 for one that the basis dropped.
    """

    encoders: tuple[Encoder, ...]
    bases: tuple[Basis, ...]
    slots: tuple[int | None, ...]
    values: tuple[Array | None, ...]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for encoder in self.encoders for name in encoder.columns))

    @cached_property
    def spans(self) -> dict[int, slice]:
        return spans_of(self.slots, [len(basis.kept) for basis in self.bases])

    def names(self, k: int) -> list[str]:
        slot = self._slot(k)
        return [self.encoders[slot].names[j] for j in self.bases[slot].kept]

    def coefficients(self, k: int) -> Array:
        return np.asarray(self.values[k])[self.bases[self._slot(k)].kept]

    def expand(self, k: int, rows: Array) -> Array:
        basis = self.bases[self._slot(k)]
        return basis.expand(rows)[basis.kept]

    def variances(self, k: int, covariance: Array) -> Array:
        """The variance of each named coefficient of predictor k, from the covariance of all the solver's."""
        basis, own = self.bases[self._slot(k)], covariance[self.spans[k], self.spans[k]]
        if not len(basis.replaced):
            return own.diagonal()
        mixes, is_plain = basis.combinations[basis.kept], ~np.isin(np.arange(len(own)), basis.replaced)
        across = own[:, basis.replaced]
        plain = own.diagonal() + 2 * (mixes * across).sum(axis=1)
        return is_plain * plain + (mixes @ across[basis.replaced] * mixes).sum(axis=1)

    def predict(self, table: Table) -> dict[int, Array]:
        found = {}
        for k in self.spans:
            encoder, values = self.encoders[self._slot(k)], np.asarray(self.values[k])
            is_constant = not any(product.parts for product in encoder.products)
            found[k] = np.asarray(values.sum()) if is_constant else encoder.times(table, values)
        return found

    @cached_property
    def telltale(self) -> frozenset[str]:
        plain, others = set[str](), set[str]()
        for k in self.spans:
            # BLAS may skip the columns whose coefficient is zero.
            kinds = (Plain, Block) if np.all(self.values[k]) else Plain
            for product in self.encoders[self._slot(k)].products:
                for part in product.parts:
                    (plain if isinstance(part.feature, kinds) and product.size else others).update(part.feature.columns)
        return frozenset(plain - others)

    def jacobians(self, table: Table) -> dict[int, tuple[slice, Design]]:
        designs = [basis.apply(e.design(table)) for e, basis in zip(self.encoders, self.bases, strict=True)]
        return {k: (span, designs[self._slot(k)]) for k, span in self.spans.items()}

    def _slot(self, k: int) -> int:
        slot = self.slots[k]
        assert slot is not None, "a held predictor has no coefficients"
        return slot


def spans_of(slots: Sequence[int | None], sizes: Sequence[int]) -> dict[int, slice]:
    free = {k: sizes[slot] for k, slot in enumerate(slots) if slot is not None}
    ends = itertools.pairwise(itertools.accumulate(free.values(), initial=0))
    return {k: slice(*pair) for k, pair in zip(free, ends, strict=True)}


@dataclass(frozen=True, eq=False)
class Linear:
    """The hypothesis while it is fitted. Per design: `grams`, the mean of x x' over rows, and `is_level`."""

    slots: tuple[int | None, ...]
    grams: tuple[Array, ...]
    is_level: tuple[Array, ...]

    @cached_property
    def spans(self) -> dict[int, slice]:
        return spans_of(self.slots, [len(gram) for gram in self.grams])

    @cached_property
    def used(self) -> dict[int, int]:
        """The design of each free predictor."""
        return {k: slot for k, slot in enumerate(self.slots) if slot is not None}

    @cached_property
    def size(self) -> int:
        return sum(span.stop - span.start for span in self.spans.values())

    @cached_property
    def is_sparse(self) -> bool:
        """Whether a Gram matrix is sparse, in which case so is the Hessian."""
        return Sparse in map(type, self.grams)

    def constant(self, designs: Sequence[Design]) -> dict[int, bool]:
        """Whether each free predictor is the same in every row."""
        return {k: designs[slot].is_constant for k, slot in self.used.items()}

    def joined(self, blocks: dict[tuple[int, int], Array]) -> Array:
        """The Hessian from its blocks on and above the diagonal, by pair of predictors. Those left out are zero."""
        if len(blocks) == len(self.spans) == 1:
            return next(iter(blocks.values()))
        if self.is_sparse:
            return _sparse_joined(blocks, {k: span.stop - span.start for k, span in self.spans.items()})
        spans, size = self.spans, max((span.stop for span in self.spans.values()), default=0)
        hessian = np.zeros((size, size))
        for (a, b), block in blocks.items():
            hessian[spans[a], spans[b]] = block
            if a != b:
                hessian[spans[b], spans[a]] = block.T
        return hessian

    def typical_change(self, step: Array, k: int) -> float:
        """The root mean square of the change that `step` makes to predictor k."""
        part = step[self.spans[k]]
        return math.sqrt(abs(part @ self.grams[self.used[k]] @ part))

    def level_change(self, step: Array, k: int) -> float:
        """The largest change that `step` makes to one level of a factor in predictor k."""
        changes = step[self.spans[k]][1:][self.is_level[self.used[k]][1:]]
        return float(np.abs(changes).max()) if len(changes) else 0.0

    def sweep(
        self, coefficients: Array, designs: Sequence[Design], pairs: Sequence[tuple[int, int]], compiled: bool
    ) -> LinearSweep:
        return LinearSweep(self, coefficients, designs, pairs, compiled)


def _sparse_joined(blocks: dict[tuple[int, int], Array], sizes: dict[int, int]) -> Array:
    both = {(b, a): block.T for (a, b), block in blocks.items()} | blocks
    grid = [[scipy.sparse.csr_array(both.get((a, b), (sizes[a], sizes[b]))) for b in sizes] for a in sizes]
    return scipy.sparse.block_array(grid, format="csr")


class LinearSweep:
    """One thread's pass over rows: predictors out, and derivatives in the predictors back in."""

    def __init__(
        self,
        hypothesis: Linear,
        coefficients: Array,
        designs: Sequence[Design],
        pairs: Sequence[tuple[int, int]],
        compiled: bool,
    ) -> None:
        self.hypothesis, self.using = hypothesis, backend(compiled)
        self.designs = {k: designs[slot] for k, slot in hypothesis.used.items()}
        self.stored = {k: d.stored(coefficients[hypothesis.spans[k]]) for k, d in self.designs.items()}
        self.gradients = {k: np.zeros(d.width) for k, d in self.designs.items()}
        self.crosses = {(a, b): CrossProduct(self.designs[a], self.designs[b]) for a, b in pairs}

    def forward(self, k: int, rows: slice, out: Array) -> None:
        """Write predictor k for these rows. `out` has one cell where a single value will do."""
        self.designs[k].product(self.stored[k], rows, out, self.using)

    def backward(self, rows: slice, gradient: Array, hessian: Array) -> None:
        count = rows.stop - rows.start
        for (k, design), line in zip(self.designs.items(), gradient, strict=False):
            design.add_transposed(line[:count], rows, self.gradients[k], self.using)
        for cross, line in zip(self.crosses.values(), hessian, strict=True):
            cross.add(line[:count], rows, self.using)

    def gradient(self) -> Array:
        return np.concatenate([np.zeros(0), *(self.gradients[k][d.columns] for k, d in self.designs.items())])

    def hessian(self) -> Array:
        sparse = self.hypothesis.is_sparse
        return self.hypothesis.joined({pair: cross.matrix(sparse) for pair, cross in self.crosses.items()})
