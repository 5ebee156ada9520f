"""The functions of `products`, compiled. They release the GIL and never copy more than a tile of a block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses.designs import products
from lossmith.hypotheses.designs.register_tiles import HEIGHT, LANES, middle_tile, narrow_tile, wide_tile

# This many weighted rows stay in the first-level cache while every tile reads them.
_TILE_ROWS = 48
_BLAS_FROM_COLUMNS = 400
_unsigned = np.uint64  # spares Numba's test for a negative index, which would stop vectorisation


def jit(function: Callable[..., Any], signature: Any = None) -> Any:
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}
    try:
        return numba.njit(signature, cache=True, **options)(function)
    except RuntimeError:  # nowhere to write: compile for this process alone
        return numba.njit(signature, **options)(function)


def add_product(block: Any, rows: slice, coefficients: Array, out: Array) -> None:
    if isinstance(block, products.Fours):
        _fours_product(*_fours(block, rows), coefficients, out)
    elif not isinstance(block, np.ndarray):
        _sparse_product(*_csr(block), rows.start, coefficients, out)
    elif block.flags.c_contiguous:
        _dot_each_line(block, rows.start, 0, coefficients, out)
    else:
        _sum_of_lines(block.T, 0, rows.start, coefficients, out)


def add_transposed(block: Any, rows: slice, vector: Array, out: Array) -> None:
    if isinstance(block, products.Fours):
        _fours_transposed(*_fours(block, rows), vector, out)
    elif not isinstance(block, np.ndarray):
        _sparse_transposed(*_csr(block), rows.start, vector, out)
    elif block.flags.c_contiguous:
        _sum_of_lines(block, rows.start, 0, vector, out)
    else:
        _dot_each_line(block.T, 0, rows.start, vector, out)


def add_cross(left: Any, right: Any, rows: slice, weights: Array, out: Array) -> None:
    match isinstance(left, np.ndarray), isinstance(right, np.ndarray):
        case False, False if isinstance(left, products.Fours) and isinstance(right, products.Fours):
            _fours_cross(*_fours(left, rows), *_fours(right, rows), weights, out.reshape(-1), out.shape[1])
        case False, False:
            _sparse_cross(*_csr(left), *_csr(right), rows.start, weights, out)
        case False, True:
            _mixed_cross(*_csr(left), right, rows.start, weights, out)
        case True, False:
            transposed = np.zeros(out.shape[::-1])
            _mixed_cross(*_csr(right), left, rows.start, weights, transposed)
            out += transposed.T
        case _ if max(out.shape) > _BLAS_FROM_COLUMNS:
            products.add_cross(left, right, rows, weights, out)
        case _:
            height, width = (-(-size // LANES) * LANES for size in out.shape)
            weighted, sums = aligned_zeros(_TILE_ROWS, width), aligned_zeros(height, width)
            _dense_cross(left, right, rows.start, weights, left is right, weighted, sums, out)


def aligned_zeros(height: int, width: int) -> Array:
    """A vector that straddles two cache lines costs two loads."""
    cells = np.zeros(height * width + 8)
    start = -cells.ctypes.data % 64 // 8
    return cells[start : start + height * width].reshape(height, width)


def _fours(block: Any, rows: slice) -> tuple[Array, Array]:
    entries = slice(4 * rows.start, 4 * rows.stop)
    return block.indices[entries], block.data[entries]


def _csr(block: Any) -> tuple[Array, Array, Array]:
    return block.indptr, block.indices, block.data


@jit
def _dot_each_line(matrix: Array, first_line: int, first_cell: int, vector: Array, out: Array) -> None:
    for i in range(len(out)):
        line, total = matrix[first_line + i], 0.0
        for j in range(len(vector)):
            total += line[_unsigned(first_cell + j)] * vector[j]
        out[i] += total


@jit
def _sum_of_lines(matrix: Array, first_line: int, first_cell: int, vector: Array, out: Array) -> None:
    whole = len(vector) - len(vector) % 4
    for i in range(0, whole, 4):
        k = first_line + i
        a, b, c, d = matrix[k], matrix[k + 1], matrix[k + 2], matrix[k + 3]
        va, vb, vc, vd = vector[i], vector[i + 1], vector[i + 2], vector[i + 3]
        for j in range(len(out)):
            cell = _unsigned(first_cell + j)
            out[j] += va * a[cell] + vb * b[cell] + vc * c[cell] + vd * d[cell]
    for i in range(whole, len(vector)):
        line, factor = matrix[first_line + i], vector[i]
        for j in range(len(out)):
            out[j] += factor * line[_unsigned(first_cell + j)]


@jit
def _dense_cross(
    left: Array, right: Array, first: int, weights: Array, symmetric: bool, weighted: Array, sums: Array, out: Array
) -> None:
    for start in range(0, len(weights), _TILE_ROWS):
        count, row = min(_TILE_ROWS, len(weights) - start), first + start
        for i in range(count):
            weight = weights[start + i]
            for j in range(right.shape[1]):
                weighted[i, j] = weight * right[_unsigned(row + i), j]
        for line in range(0, sums.shape[0], HEIGHT):
            for cell in range(line if symmetric else 0, sums.shape[1], 3 * LANES):
                if sums.shape[1] - cell >= 3 * LANES:
                    wide_tile(left, weighted, sums, row, count, line, cell)
                elif sums.shape[1] - cell == 2 * LANES:
                    middle_tile(left, weighted, sums, row, count, line, cell)
                else:
                    narrow_tile(left, weighted, sums, row, count, line, cell)
    for a in range(out.shape[0]):
        for b in range(out.shape[1]):
            out[a, b] += sums[b, a] if symmetric and b < a else sums[a, b]


@jit
def _sparse_product(starts: Array, codes: Array, values: Array, first: int, vector: Array, out: Array) -> None:
    for i in range(len(out)):
        for k in range(_unsigned(starts[first + i]), _unsigned(starts[first + i + 1])):
            out[i] += values[k] * vector[_unsigned(codes[k])]


@jit
def _sparse_transposed(starts: Array, codes: Array, values: Array, first: int, vector: Array, out: Array) -> None:
    for i in range(len(vector)):
        for k in range(_unsigned(starts[first + i]), _unsigned(starts[first + i + 1])):
            out[_unsigned(codes[k])] += values[k] * vector[i]


@jit
def _sparse_cross(
    starts: Array,
    codes: Array,
    values: Array,
    other_starts: Array,
    other_codes: Array,
    other_values: Array,
    first: int,
    weights: Array,
    out: Array,
) -> None:
    for i in range(len(weights)):
        low, high = _unsigned(other_starts[first + i]), _unsigned(other_starts[first + i + 1])
        for k in range(_unsigned(starts[first + i]), _unsigned(starts[first + i + 1])):
            code, weight = _unsigned(codes[k]), weights[i] * values[k]
            for m in range(low, high):
                out[code, _unsigned(other_codes[m])] += weight * other_values[m]


@jit
def _mixed_cross(
    starts: Array, codes: Array, values: Array, dense: Array, first: int, weights: Array, out: Array
) -> None:
    # Eight columns at a time, the last repeated as need be, so that each entry adds one vector to its line.
    sums, last = np.empty(8 * len(out)), dense.shape[1] - 1
    for j in range(0, dense.shape[1], 8):
        sums[:] = 0
        c = np.minimum(np.arange(j, j + 8), last).astype(np.uint64)
        c0, c1, c2, c3, c4, c5, c6, c7 = c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]
        for i in range(len(weights)):
            r = _unsigned(first + i)
            low = dense[r, c0], dense[r, c1], dense[r, c2], dense[r, c3]
            line = low + (dense[r, c4], dense[r, c5], dense[r, c6], dense[r, c7])  # noqa: RUF005  (Numba cannot unpack)
            for k in range(_unsigned(starts[first + i]), _unsigned(starts[first + i + 1])):
                place, weight = 8 * codes[k], weights[i] * values[k]
                for m in range(8):
                    sums[_unsigned(np.int64(place) + m)] += weight * line[m]
        for code in range(len(out)):
            for m in range(min(8, last + 1 - j)):
                out[code, j + m] += sums[8 * code + m]


@jit
def _fours_product(codes: Array, values: Array, vector: Array, out: Array) -> None:
    for i in range(len(out)):
        code, total = codes[_unsigned(4 * i)], 0.0
        for k in range(4):
            total += values[_unsigned(4 * i + k)] * vector[_unsigned(code + k)]
        out[i] += total


@jit
def _fours_transposed(codes: Array, values: Array, vector: Array, out: Array) -> None:
    for i in range(len(vector)):
        code, factor = codes[_unsigned(4 * i)], vector[i]
        for k in range(4):
            out[_unsigned(code + k)] += values[_unsigned(4 * i + k)] * factor


@jit
def _fours_cross(
    codes: Array, values: Array, other_codes: Array, others: Array, weights: Array, out: Array, width: int
) -> None:
    for i in range(len(weights)):
        at, weight = 4 * i, weights[i]
        corner = codes[_unsigned(at)] * width + other_codes[_unsigned(at)]
        a, b = weight * others[_unsigned(at)], weight * others[_unsigned(at + 1)]
        c, d = weight * others[_unsigned(at + 2)], weight * others[_unsigned(at + 3)]
        for k in range(4):
            cell, value = corner + k * width, values[_unsigned(at + k)]
            out[_unsigned(cell)] += value * a
            out[_unsigned(cell + 1)] += value * b
            out[_unsigned(cell + 2)] += value * c
            out[_unsigned(cell + 3)] += value * d
