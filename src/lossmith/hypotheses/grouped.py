"""The linear hypothesis with effects for many groups, whose Hessian is an arrow (see `solvers.arrow`)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.designs.design import Design
from lossmith.hypotheses.designs.sums import CrossProduct
from lossmith.hypotheses.linear import Linear, LinearSweep


@dataclass(frozen=True, eq=False)
class Grouped(Linear):
    """Each of the `runs` is a predictor and a design: one CSR block with an entry a row, in its group's column.

    A run has a coefficient for each of the `groups`, and these follow the coefficients that `spans` covers.
    """

    runs: tuple[tuple[int, int], ...]
    groups: int

    @cached_property
    def shared(self) -> int:
        return sum(span.stop - span.start for span in self.spans.values())

    @cached_property
    def size(self) -> int:
        return self.shared + len(self.runs) * self.groups

    def effects(self, coefficients: Array) -> Array:
        return coefficients[self.shared :].reshape(len(self.runs), self.groups)

    def constant(self, designs: Sequence[Design]) -> dict[int, bool]:
        return super().constant(designs) | {k: False for k, _ in self.runs}

    def sweep(
        self, coefficients: Array, designs: Sequence[Design], pairs: Sequence[tuple[int, int]], compiled: bool
    ) -> LinearSweep:
        return GroupedSweep(self, coefficients, designs, pairs, compiled)


class GroupedSweep(LinearSweep):
    hypothesis: Grouped

    def __init__(
        self,
        hypothesis: Grouped,
        coefficients: Array,
        designs: Sequence[Design],
        pairs: Sequence[tuple[int, int]],
        compiled: bool,
    ) -> None:
        super().__init__(hypothesis, coefficients, designs, pairs, compiled)
        self.runs = [(k, designs[index]) for k, index in hypothesis.runs]
        self.effects = hypothesis.effects(coefficients)
        self.slopes = np.zeros_like(self.effects)
        self.lines = {ordered: line for line, pair in enumerate(pairs) for ordered in (pair, pair[::-1])}
        self.borders = {
            (run, other): CrossProduct(groups, design)
            for run, (k, groups) in enumerate(self.runs)
            for other, design in self.designs.items()
            if (k, other) in self.lines
        }
        self.own = np.zeros((len(self.runs), *self.effects.shape)) if pairs else np.zeros(0)

    def forward(self, k: int, rows: slice, out: Array) -> None:
        super().forward(k, rows, out)
        for (owner, groups), effects in zip(self.runs, self.effects, strict=True):
            if owner == k:
                self.using.add_product(groups.blocks[0], rows, effects, out)

    def backward(self, rows: slice, gradient: Array, hessian: Array) -> None:
        super().backward(rows, gradient, hessian)
        count, by_predictor = rows.stop - rows.start, dict(zip(self.designs, gradient, strict=False))
        for run, (k, groups) in enumerate(self.runs if by_predictor else ()):
            groups.add_transposed(by_predictor[k][:count], rows, self.slopes[run], self.using)
            for other, (j, others) in enumerate(self.runs):
                if (k, j) in self.lines:
                    weights = hessian[self.lines[k, j], :count] * others.blocks[0].data[rows]
                    groups.add_transposed(weights, rows, self.own[run, other], self.using)
        for (run, other), cross in self.borders.items():
            cross.add(hessian[self.lines[self.runs[run][0], other], :count], rows, self.using)

    def gradient(self) -> Array:
        return np.concatenate([super().gradient(), self.slopes.ravel()])

    def hessian(self) -> Array:
        hypothesis, runs = self.hypothesis, len(self.runs)
        hessian = np.zeros((hypothesis.size, hypothesis.shared + runs))
        if self.crosses:
            hessian[: hypothesis.shared, : hypothesis.shared] = super().hessian()
        below = hessian[hypothesis.shared :].reshape(runs, hypothesis.groups, hypothesis.shared + runs)
        for (run, other), cross in self.borders.items():
            below[run, :, hypothesis.spans[other]] = cross.matrix()
        if self.own.size:
            below[:, :, hypothesis.shared :] = self.own.transpose(0, 2, 1)
        return hessian
