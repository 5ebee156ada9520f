"""Products of a dense or CSR block over some of its rows, in NumPy. Each adds its result to `out`."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array

# From this many columns, the halved work of a symmetric product repays the square roots.
SYMMETRIC_FROM_COLUMNS = 80


class Fours(scipy.sparse.csr_array):
    """A CSR block whose every row has four entries in consecutive columns, as cubic splines give."""


class Levels(scipy.sparse.csr_array):
    """A CSR block whose every row has one entry, of 1. Its cross product with itself is diagonal."""


def _part(block: Any, rows: slice) -> Any:
    return block if rows.stop - rows.start == block.shape[0] else block[rows]


def add_product(block: Any, rows: slice, coefficients: Array, out: Array) -> None:
    out += _part(block, rows) @ coefficients


def add_transposed(block: Any, rows: slice, vector: Array, out: Array) -> None:
    out += vector @ _part(block, rows)


def add_cross(left: Any, right: Any, rows: slice, weights: Array, out: Array) -> None:
    if left is right and isinstance(left, np.ndarray) and len(out) >= SYMMETRIC_FROM_COLUMNS and weights.min() >= 0:
        scaled = _part(left, rows) * np.sqrt(weights)[:, None]
        out += scaled.T @ scaled
        return
    cross = (_part(left, rows).T * weights) @ _part(right, rows)
    out += cross if isinstance(cross, np.ndarray) else cross.toarray()
