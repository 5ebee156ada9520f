"""A design matrix as blocks side by side, and its products with vectors, a chunk of rows at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.hypotheses.designs import products
from lossmith.loading import collector_paused
from lossmith.threads import over_spans

# A chunk of about this many cells is still in cache when it is read a second time.
CHUNK_CELLS = 400_000
# Up to this many cells, one dense block costs NumPy less than several blocks do.
COMPACT_CELLS = 250_000
# So it does up to this many, where no block is sparse or all are narrow.
_COMPACT_DENSE_CELLS, _NARROW_COLUMNS = 800_000, 24
_FEW_ROWS = 20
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
        is_cheap = self.is_dense or self.width <= _NARROW_COLUMNS
        return self.rows * self.width <= (_COMPACT_DENSE_CELLS if is_cheap else COMPACT_CELLS)

    @property
    def has_levels(self) -> bool:
        """Whether a factor of many levels makes the cross product sparse."""
        return products.Levels in map(type, self.blocks) and not self.is_small

    def in_levels(self) -> Array:
        """Which of the model's columns belong to such factors."""
        marks = [isinstance(block, products.Levels) for block in self.blocks]
        return np.repeat(marks, [block.shape[1] for block in self.blocks])[self.columns]

    def rests_on_few_rows(self) -> bool:
        """Whether some numeric column has much of its size from one row."""
        for block in self.blocks:
            if isinstance(block, np.ndarray) and self.rows:
                largest = np.maximum(block.max(axis=0), -block.min(axis=0)).astype(float)
                if (_FEW_ROWS * largest**2 > np.einsum("ij,ij->j", block, block, dtype=float)).any():
                    return True
        return False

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
            if isinstance(block, Ones):
                stored[span] = 1
            else:
                stored[span] = block.T if isinstance(block, np.ndarray) else block.toarray().T
        return (stored if self.columns.tolist() == list(range(len(stored))) else stored[self.columns]).T

    @cached_property
    def lines(self) -> Array:
        """The transpose of `dense`, kept, and not to be written to."""
        return self.dense().T

    def compacted(self) -> Design:
        if self.is_constant or self.rows * self.width > COMPACT_CELLS:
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
            add_transposed_block(block, rows, vector, out[span], using)


def _take(block: Any, rows: Array) -> Any:
    if not isinstance(block, np.ndarray):
        return block[rows]
    if not block.flags.c_contiguous:
        return block.T.take(rows, axis=1).T
    if len(rows) * block.shape[1] < CHUNK_CELLS:
        return block.take(rows, axis=0)
    taken = np.empty((len(rows), block.shape[1]), block.dtype)
    # In its default mode NumPy would fill a buffer first.
    over_spans(lambda span: block.take(rows[span], axis=0, out=taken[span], mode="wrap"), len(rows))
    return taken


def add_transposed_block(block: Any, rows: slice, vector: Array, out: Array, using: Any) -> None:
    if isinstance(block, Ones):
        out += vector.sum()
    else:
        using.add_transposed(block, rows, vector, out)


def fused_rows_per_thread(designs: Sequence[Design]) -> int:
    return max(100_000 // sum(design.width + 8 for design in designs), 1)


def worth_threads(rows: int, cells_per_row: int) -> bool:
    return rows * cells_per_row > 2 * CHUNK_CELLS
