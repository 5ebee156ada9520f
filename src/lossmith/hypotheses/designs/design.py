"""A design matrix as blocks side by side, and its products with vectors, a chunk of rows at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.hypotheses.designs import products
from lossmith.loading import collector_paused
from lossmith.tables.batches import add
from lossmith.threads import chunks, over_spans

# A chunk of about this many cells is still in cache when it is read a second time.
CHUNK_CELLS = 400_000
# Up to this many cells, one dense block costs NumPy less than several blocks do; more where none is
# sparse, or all are narrow.
_COMPACT_CELLS, _COMPACT_DENSE_CELLS = 250_000, 800_000
# So few that a copy of them costs less than setting up a sweep.
_FEW_CELLS = 50_000
_FEW_ROWS = 20
_NARROW = 24
# Beyond this the copied rows of a fused pass no longer stay in cache.
_FUSED_COLUMNS = 160


class Ones:
    """The intercept's column, which is never stored."""

    def __init__(self, rows: int) -> None:
        self.shape = (rows, 1)

    def __getitem__(self, rows: Array) -> Ones:
        return Ones(len(rows))


@functools.cache
def backend(compiled: bool) -> Any:
    """The module that multiplies blocks."""
    if not compiled:
        return products
    with collector_paused():
        from lossmith.hypotheses.designs import compiled_products

        # Numba imports most of itself at its first call.
        compiled_products.add_product(np.ones((2, 2)), slice(0, 2), np.ones(2), np.zeros(2))

    return compiled_products


@functools.cache
def fused_passes() -> Any:
    """The module that makes a whole pass over dense designs in compiled code."""
    with collector_paused():
        from lossmith.hypotheses.designs import fused

    return fused


def are_fusable(designs: Sequence[Design]) -> bool:
    return all(d.is_dense and d.width for d in designs) and sum(d.width for d in designs) <= _FUSED_COLUMNS


@dataclass(frozen=True, eq=False)
class Design:
    """Each block is `Ones`, a dense matrix of either order, or a CSR matrix, whose indices are factor codes.

    Blocks may store more columns than the model uses, such as reference levels. `columns` picks the model's
    from the stored ones, in the order of its coefficients. Methods that take `rows` work in stored columns.
    """

    blocks: tuple[Any, ...]
    columns: Array
    rows: int
    spans: list[slice] = field(init=False)
    width: int = field(init=False)

    def __post_init__(self) -> None:
        spans, width = [], 0
        for block in self.blocks:
            spans.append(slice(width, width := width + block.shape[1]))
        vars(self).update(spans=spans, width=width)

    @staticmethod
    def intercept(rows: int) -> Design:
        """The design of a predictor that is the same in every row."""
        return Design((Ones(rows),), np.arange(1), rows)

    @property
    def size(self) -> int:
        return len(self.columns)

    @cached_property
    def cells_per_row(self) -> int:
        return sum(b.nnz // max(self.rows, 1) + 1 if scipy.sparse.issparse(b) else b.shape[1] for b in self.blocks)

    @property
    def is_constant(self) -> bool:
        return {Ones}.issuperset(map(type, self.blocks))

    @property
    def is_dense(self) -> bool:
        return {Ones, np.ndarray}.issuperset(map(type, self.blocks))

    @property
    def is_small(self) -> bool:
        return self.rows * self.width <= (
            _COMPACT_DENSE_CELLS if self.is_dense or self.width <= _NARROW else _COMPACT_CELLS
        )

    @property
    def has_levels(self) -> bool:
        """Whether a factor of many levels makes the cross product sparse."""
        return products.Levels in map(type, self.blocks) and not self.is_small

    def rests_on_few_rows(self) -> bool:
        """Whether some numeric column has most of its size from a few rows."""
        for block in self.blocks:
            if isinstance(block, np.ndarray) and self.rows:
                squares = np.square(block, dtype=float)
                if (np.einsum("ij->j", squares) ** 2 < _FEW_ROWS * np.einsum("ij,ij->j", squares, squares)).any():
                    return True
        return False

    def in_levels(self) -> Array:
        """Which of the model's columns belong to such factors."""
        marks = [isinstance(block, products.Levels) for block in self.blocks]
        return np.repeat(marks, [block.shape[1] for block in self.blocks])[self.columns]

    def take(self, rows: Array) -> Design:
        return Design(tuple(_take(block, rows) for block in self.blocks), self.columns, len(rows))

    def select(self, places: Array | slice) -> Design:
        """Some of the model's columns, without the blocks that none of them is in."""
        columns = self.columns[places].copy()
        owners = np.searchsorted([span.stop for span in self.spans], columns, side="right")
        blocks, width = [], 0
        for index in np.unique(owners):
            columns[owners == index] += width - self.spans[index].start
            blocks.append(self.blocks[index])
            width += blocks[-1].shape[1]
        return Design(tuple(blocks), columns, self.rows)

    def dense(self) -> Array:
        """The whole matrix in Fortran order, for small designs."""
        stored = np.empty((self.width, self.rows))
        for block, span in zip(self.blocks, self.spans, strict=True):
            stored[span] = (
                1 if isinstance(block, Ones) else (block if isinstance(block, np.ndarray) else block.toarray()).T
            )
        return (stored if self.columns.tolist() == list(range(len(stored))) else stored[self.columns]).T

    @cached_property
    def lines(self) -> Array:
        """The transpose of `dense`, kept, and not to be written to."""
        return self.dense().T

    def compacted(self) -> Design:
        if self.is_constant or self.rows * self.width > _COMPACT_CELLS:
            return self
        compact = Design((self.lines.T,), np.arange(self.size), self.rows)
        vars(compact)["lines"] = self.lines
        return compact

    def stored(self, coefficients: Array) -> Array:
        """Coefficients in the places of the stored columns."""
        spread = np.zeros((self.width, *coefficients.shape[1:]))
        spread[self.columns] = coefficients
        return spread

    def __matmul__(self, coefficients: Array) -> Array:
        """The product with a vector of coefficients, or with a matrix that has a row per coefficient."""
        stored = self.stored(coefficients)
        result = np.zeros((self.rows, *coefficients.shape[1:]))
        for block, span in zip(self.blocks, self.spans, strict=True):
            result += stored[span][0] if isinstance(block, Ones) else block @ stored[span]
        return result

    def product(self, stored: Array, rows: slice, out: Array, using: Any) -> None:
        """Set `out` to these rows of X b."""
        out[:] = sum(stored[s.start] for b, s in zip(self.blocks, self.spans, strict=True) if isinstance(b, Ones))
        for block, span in zip(self.blocks, self.spans, strict=True):
            if not isinstance(block, Ones):
                using.add_product(block, rows, stored[span], out)

    def add_transposed(self, vector: Array, rows: slice, out: Array, using: Any) -> None:
        """Add X' v over these rows to `out`."""
        for block, span in zip(self.blocks, self.spans, strict=True):
            _add_transposed(block, rows, vector, out[span], using)


def _take(block: Any, rows: Array) -> Any:
    if not isinstance(block, np.ndarray):
        return block[rows]
    return block.take(rows, axis=0) if block.flags.c_contiguous else block.T.take(rows, axis=1).T


def _add_transposed(block: Any, rows: slice, vector: Array, out: Array, using: Any) -> None:
    if isinstance(block, Ones):
        out += vector.sum()
    else:
        using.add_transposed(block, rows, vector, out)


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
                _add_transposed(b if isinstance(a, Ones) else a, rows, weights, out.reshape(-1), using)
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
    if design.rows * design.width <= (_FEW_CELLS if design.is_dense else _COMPACT_CELLS) and not sparse:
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
        squares, moments, cross = functools.reduce(add, over_spans(work, design.rows))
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


def worth_threads(rows: int, cells_per_row: int) -> bool:
    return rows * cells_per_row > 2 * CHUNK_CELLS
