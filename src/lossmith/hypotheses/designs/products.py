"""Products of a dense or CSR block over some of its rows, in NumPy. Each adds its result to `out`."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array

# From this many columns, the halved work of a symmetric product repays the square roots.
SYMMETRIC_FROM_COLUMNS = 80
_FEW_ENTRIES = 8


class Fours(scipy.sparse.csr_array):
    """A CSR block whose every row has four entries in consecutive columns, as cubic splines give."""


class Levels(scipy.sparse.csr_array):
    """A CSR block whose every row has one entry, of 1. Its cross product with itself is diagonal."""


def _part(block: Any, rows: slice) -> Any:
    return block if rows.stop - rows.start == block.shape[0] else block[rows]


def _entries(block: Any, rows: slice) -> tuple[Array, Array] | None:
    """The columns and values of a CSR block with the same few entries in each row, as lines of one from each row.

    Factors and splines give such blocks, and SciPy takes longer to slice and turn them than to multiply them.
    """
    if isinstance(block, np.ndarray) or rows.start == rows.stop:
        return None
    starts = block.indptr[rows.start : rows.stop + 1]
    count, used = starts[1] - starts[0], slice(starts[0], starts[-1])
    if not 0 < count <= _FEW_ENTRIES or (starts[1:] - starts[:-1] != count).any():
        return None
    return block.indices[used].reshape(-1, count).T.astype(np.intp, order="C"), block.data[used].reshape(-1, count).T


def add_product(block: Any, rows: slice, coefficients: Array, out: Array) -> None:
    if (entries := _entries(block, rows)) is None:
        out += _part(block, rows) @ coefficients
        return
    for codes, values in zip(*entries, strict=True):
        out += coefficients.take(codes) * values


def add_transposed(block: Any, rows: slice, vector: Array, out: Array) -> None:
    if (entries := _entries(block, rows)) is None:
        out += vector @ _part(block, rows)
        return
    for codes, values in zip(*entries, strict=True):
        out += np.bincount(codes, values * vector, len(out))


def add_cross(left: Any, right: Any, rows: slice, weights: Array, out: Array) -> None:
    ours, theirs = _entries(left, rows), _entries(right, rows)
    if ours is not None and theirs is not None:
        cells = (ours[0] * out.shape[1])[:, None] + theirs[0]
        out += np.bincount(cells.ravel(), ((ours[1] * weights)[:, None] * theirs[1]).ravel(), out.size).reshape(
            out.shape
        )
    elif ours is not None and isinstance(right, np.ndarray):
        out += _turned(*ours, weights, len(out)) @ right[rows]
    elif theirs is not None and isinstance(left, np.ndarray):
        out += (_turned(*theirs, weights, out.shape[1]) @ left[rows]).T
    elif left is right and isinstance(left, np.ndarray) and len(out) >= SYMMETRIC_FROM_COLUMNS and weights.min() >= 0:
        scaled = _part(left, rows) * np.sqrt(weights)[:, None]
        out += scaled.T @ scaled
    else:
        cross = (_part(left, rows).T * weights) @ _part(right, rows)
        out += cross if isinstance(cross, np.ndarray) else cross.toarray()


def _turned(codes: Array, values: Array, weights: Array, width: int) -> Any:
    """The transpose of these entries, times their rows' weights."""
    parts = (values * weights).T.ravel(), codes.T.ravel(), np.arange(0, codes.size + 1, len(codes))
    return scipy.sparse.csc_array(parts, shape=(width, len(weights)))
