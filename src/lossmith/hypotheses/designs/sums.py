"""Sums over the rows of a design: weighted cross products, and the normal equations of least squares."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.hypotheses.designs import products
from lossmith.hypotheses.designs.design import (
    CHUNK_CELLS,
    COMPACT_CELLS,
    Design,
    Ones,
    add_transposed_block,
    are_fusable,
    backend,
    fused_passes,
    fused_rows_per_thread,
    worth_threads,
)
from lossmith.tables.batches import add
from lossmith.threads import chunks, over_spans

# So few that a copy of them costs less than setting up a sweep.
_FEW_CELLS = 50_000


class CrossProduct:
    """A running sum of A' diag(w) B. That of a block of levels with itself is kept as its diagonal."""

    def __init__(self, left: Design, right: Design) -> None:
        self.left, self.right = left, right
        pairs = itertools.product(enumerate(left.blocks), enumerate(right.blocks))
        self.sums = {
            (i, j): np.zeros(a.shape[1] if a is b and isinstance(a, products.Levels) else (a.shape[1], b.shape[1]))
            for (i, a), (j, b) in pairs
            if left is not right or i <= j
        }

    def add(self, weights: Array, rows: slice, using: Any, unweighted: bool = False) -> None:
        """`unweighted` promises that the weights are all 1."""
        for (i, j), out in self.sums.items():
            a, b = self.left.blocks[i], self.right.blocks[j]
            if isinstance(a, Ones) or isinstance(b, Ones) or out.ndim == 1:
                add_transposed_block(b if isinstance(a, Ones) else a, rows, weights, out.reshape(-1), using)
            elif unweighted and using is products and isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
                out += a[rows].T.astype(float, copy=False) @ b[rows]
            else:
                using.add_cross(a, b, rows, weights, out)

    def matrix(self, sparse: bool = False) -> Any:
        """The sum so far, in the model's columns."""
        left, right = self.left, self.right
        parts = self.sums | ({(j, i): part.T for (i, j), part in self.sums.items() if i != j} if left is right else {})
        if sparse and parts:
            grid: list[list[Any]] = [[None] * len(right.blocks) for _ in left.blocks]
            for (i, j), part in parts.items():
                grid[i][j] = scipy.sparse.diags_array(part) if part.ndim == 1 else scipy.sparse.coo_array(part)
            return scipy.sparse.block_array(grid, format="csr")[left.columns][:, right.columns]
        stored = np.empty((left.width, right.width))
        for (i, j), part in parts.items():
            stored[left.spans[i], right.spans[j]] = np.diag(part) if part.ndim == 1 else part
        return stored.take(left.columns, axis=0).take(right.columns, axis=1)


def normal_equations(
    design: Design,
    weights: Array | None,
    target: Array | None,
    coefficients: Array | None,
    *,
    gram: bool,
    compiled: bool,
    sparse: bool = False,
) -> tuple[float, Array, Array | None]:
    """r' W r, X' W r and, if asked, X' W X, in one pass, for the residuals r = target - X coefficients."""
    if design.rows * design.width <= (_FEW_CELLS if design.is_dense else COMPACT_CELLS) and not sparse:
        lines = design.lines
        weighted = lines if weights is None else weights * lines
        cross = weighted.dot(lines.T) if gram else None
        if target is None:
            return 0.0, np.zeros(design.size), cross
        left = target if coefficients is None else target - coefficients.dot(lines)
        return float(left.dot(left if weights is None else weights * left)), weighted.dot(left), cross
    if compiled and are_fusable([design]) and not sparse:
        start = design.stored(np.zeros(design.size) if coefficients is None else coefficients)
        work = functools.partial(fused_passes().least_squares, design.blocks, start, target, weights, gram)
        squares, moments, cross = functools.reduce(
            add, over_spans(work, design.rows, least=fused_rows_per_thread([design]))
        )
        return squares, moments[design.columns], cross[design.columns][:, design.columns] if gram else None
    using = backend(compiled)
    size = max(CHUNK_CELLS // (design.cells_per_row + 4), 256)
    stored = None if coefficients is None else design.stored(-coefficients)

    def sweep(span: slice) -> tuple[float, Array, Array | None]:
        squares, moments, cross = 0.0, np.zeros(design.width), CrossProduct(design, design) if gram else None
        ones, residuals = np.ones(min(size, design.rows)), np.zeros(min(size, design.rows))
        for rows in chunks(span, size):
            count = rows.stop - rows.start
            w = ones[:count] if weights is None else np.array(weights[rows])
            if target is not None:
                r = residuals[:count]
                if stored is None:
                    r[:] = target[rows]
                else:
                    design.product(stored, rows, r, using)
                    r += target[rows]
                weighted = r if weights is None else w * r
                squares += float(weighted @ r)
                design.add_transposed(weighted, rows, moments, using)
            if cross is not None:
                cross.add(w, rows, using, unweighted=weights is None)
        return squares, moments[design.columns], None if cross is None else cross.matrix(sparse)

    return functools.reduce(add, over_spans(sweep, design.rows, worth_threads(design.rows, design.cells_per_row)))
