"""The functions of `products`, compiled. They release the GIL and never copy more than a tile of a block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lossmith.arrays import Array
from lossmith.hypotheses import products

# Tiles this small stay in the first-level cache, and OpenBLAS multiplies them without packing.
_TILE_CELLS = 8_192
_unsigned = np.uint64  # spares Numba's test for a negative index, which would stop vectorisation


def _compiled(function: Callable[..., None]) -> Any:
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # nowhere to write: compile for this process alone
        return numba.njit(**options)(function)


def add_product(block: Any, rows: slice, coefficients: Array, out: Array) -> None:
    if not isinstance(block, np.ndarray):
        _sparse_product(*_csr(block), rows.start, coefficients, out)
    elif block.flags.c_contiguous:
        _dot_each_line(block, rows.start, 0, coefficients, out)
    else:
        _sum_of_lines(block.T, 0, rows.start, coefficients, out)


def add_transposed(block: Any, rows: slice, vector: Array, out: Array) -> None:
    if not isinstance(block, np.ndarray):
        _sparse_transposed(*_csr(block), rows.start, vector, out)
    elif block.flags.c_contiguous:
        _sum_of_lines(block, rows.start, 0, vector, out)
    else:
        _dot_each_line(block.T, 0, rows.start, vector, out)


def add_cross(left: Any, right: Any, rows: slice, weights: Array, out: Array) -> None:
    match isinstance(left, np.ndarray), isinstance(right, np.ndarray):
        case False, False:
            _sparse_cross(*_csr(left), *_csr(right), rows.start, weights, out)
        case False, True:
            _mixed_cross(*_csr(left), right, rows.start, weights, out)
        case True, False:
            transposed = np.zeros(out.shape[::-1])
            _mixed_cross(*_csr(right), left, rows.start, weights, transposed)
            out += transposed.T
        case _ if max(out.shape) >= products.SYMMETRIC_FROM_COLUMNS or not _same_layout(left, right):
            products.add_cross(left, right, rows, weights, out)
        case _ if left.flags.c_contiguous:
            _cross_by_rows(left, right, rows.start, weights, out)
        case _:
            _cross_by_columns(left.T, right.T, rows.start, weights, out)


def _same_layout(left: Array, right: Array) -> bool:
    return left.flags.c_contiguous == right.flags.c_contiguous


def _csr(block: Any) -> tuple[Array, Array, Array]:
    return block.indptr, block.indices, block.data


@_compiled
def _dot_each_line(matrix: Array, first_line: int, first_cell: int, vector: Array, out: Array) -> None:
    for i in range(len(out)):
        line, total = matrix[first_line + i], 0.0
        for j in range(len(vector)):
            total += line[_unsigned(first_cell + j)] * vector[j]
        out[i] += total


@_compiled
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


@_compiled
def _cross_by_rows(left: Array, right: Array, first: int, weights: Array, out: Array) -> None:
    tile = _TILE_CELLS // max(out.shape)
    weighted, part = np.empty((tile, left.shape[1])), np.empty(out.shape)
    for start in range(0, len(weights), tile):
        count = min(tile, len(weights) - start)
        for i in range(count):
            line, weight = left[first + start + i], weights[start + i]
            for j in range(len(line)):
                weighted[i, j] = weight * line[j]
        np.dot(weighted[:count].T, np.asarray(right[first + start : first + start + count], np.float64), part)
        out += part


@_compiled
def _cross_by_columns(left: Array, right: Array, first: int, weights: Array, out: Array) -> None:
    tile = 4 * _TILE_CELLS // max(out.shape) // 8 * 8
    weighted, plain, part = np.empty((len(left), tile)), np.empty((len(right), tile)), np.empty(out.shape)
    for start in range(0, len(weights), tile):
        count = min(tile, len(weights) - start)
        if count < tile:
            weighted, plain = np.empty((len(left), count)), np.empty((len(right), count))
        for j in range(len(left)):
            for i in range(count):
                weighted[j, i] = weights[_unsigned(start + i)] * left[j, _unsigned(first + start + i)]
        for j in range(len(right)):
            for i in range(count):
                plain[j, i] = right[j, _unsigned(first + start + i)]
        np.dot(weighted, plain.T, part)
        out += part


@_compiled
def _sparse_product(starts: Array, codes: Array, values: Array, first: int, vector: Array, out: Array) -> None:
    for i in range(len(out)):
        for k in range(_unsigned(starts[first + i]), _unsigned(starts[first + i + 1])):
            out[i] += values[k] * vector[_unsigned(codes[k])]


@_compiled
def _sparse_transposed(starts: Array, codes: Array, values: Array, first: int, vector: Array, out: Array) -> None:
    for i in range(len(vector)):
        for k in range(_unsigned(starts[first + i]), _unsigned(starts[first + i + 1])):
            out[_unsigned(codes[k])] += values[k] * vector[i]


@_compiled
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


@_compiled
def _mixed_cross(
    starts: Array, codes: Array, values: Array, dense: Array, first: int, weights: Array, out: Array
) -> None:
    for i in range(len(weights)):
        row = _unsigned(first + i)
        for k in range(_unsigned(starts[first + i]), _unsigned(starts[first + i + 1])):
            code, weight = _unsigned(codes[k]), weights[i] * values[k]
            for j in range(dense.shape[1]):
                out[code, j] += weight * dense[row, j]
