"""A few hundred rows of any dense blocks, copied into one line per column, and products along those lines.

Whatever the order and precision that the rows came in, each product is then a plain loop over numbers in cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lossmith.arrays import Array
from lossmith.hypotheses.designs.compiled_products import aligned_zeros, jit

ROWS = 512
# Rows are asked for this many numbers before they are needed, which halves the wait for memory.
_AHEAD = 1024
# The padding keeps lines out of each other's cache sets.
STRIDE = ROWS + 8
# Lines are taken up to four at a time, and what comes of those beyond the last is thrown away.
OVERHANG = 3
_unsigned = np.uint64


def readable(array: Array) -> Array:
    return array if array.dtype in (np.float64, np.float32) and array.flags.aligned else array.astype(float)


def integers(lines: Sequence[tuple[int, ...]], width: int) -> Array:
    return np.array(lines, dtype=np.int64).reshape(-1, width)


def sources(arrays: dict[int, Array]) -> Array:
    """Where each vector or matrix lies, and the line that it is copied to. Addresses need only one compilation."""
    table = []
    for line, array in arrays.items():
        matrix = array[:, None] if array.ndim == 1 else array
        steps = (stride // matrix.itemsize for stride in matrix.strides)
        table.append((matrix.ctypes.data, matrix.itemsize, *steps, matrix.shape[1], line))
    return integers(table, 6)


def new_lines(count: int) -> Array:
    """Lines of ones."""
    lines = aligned_zeros(count + OVERHANG, STRIDE)
    lines[:] = 1
    return lines


@intrinsic
def _pointer(context: Any, address: Any, kind: Any) -> Any:
    pointer = types.CPointer(kind.dtype)
    return pointer(address, kind), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(pointer)
    )


@intrinsic
def _transpose_square(context: Any, values: Any, start: Any, down: Any, lines: Any, line: Any, cell: Any) -> Any:
    """lines[line + j, cell + i] = values[start + i * down + j] for i, j below 8. LLVM would move them one by one."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source, start, down, _, line, cell = args
        index, lanes = start.type, ir.VectorType(ir.IntType(32), 8)
        read, written = ir.VectorType(context.get_value_type(values.dtype), 8), ir.VectorType(ir.DoubleType(), 8)
        vectors = []
        for i in range(8):
            pointer = builder.gep(source, [builder.add(start, builder.mul(down, index(i)))])
            _prefetch(builder, builder.gep(pointer, [index(_AHEAD)]))
            vectors.append(builder.fpext(builder.load(builder.bitcast(pointer, read.as_pointer()), align=4), written))
        for bit in (1, 2, 4):  # exchange this bit of the row's number with that of the column's
            picks = [[(j & ~bit | i & bit) + 8 * bool(j & bit) for j in range(8)] for i in range(8)]
            vectors = [builder.shuffle_vector(vectors[i & ~bit], vectors[i | bit], lanes(picks[i])) for i in range(8)]
        target = context.make_array(lines)(context, builder, args[3])
        for j, vector in enumerate(vectors):
            place = cgutils.get_item_pointer(context, builder, lines, target, [builder.add(line, index(j)), cell])
            builder.store(vector, builder.bitcast(place, written.as_pointer()), align=8)

    return types.void(values, types.intp, types.intp, lines, types.intp, types.intp), generate


def _prefetch(builder: Any, pointer: Any) -> None:
    int32 = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), int32(0), int32(3), int32(1)])


@jit
def _copy(values: Any, down: int, across: int, columns: int, first: int, count: int, lines: Array, line: int) -> None:
    whole = count - count % 8 if across == 1 and columns >= 8 else 0
    for i in range(0, whole, 8):
        for step in range(0, columns, 8):
            j = min(step, columns - 8)
            _transpose_square(values, (first + i) * down + j, down, lines, line + j, i)
    for j in range(columns):
        for i in range(count - whole):
            lines[_unsigned(line + j), _unsigned(whole + i)] = values[(first + whole + i) * down + j * across]


@jit
def load(table: Array, first: int, count: int, lines: Array) -> None:
    """Copy these rows of all the `sources` in the table."""
    for k in range(len(table)):
        address, size, down, across, columns, line = (
            table[k, 0],
            table[k, 1],
            table[k, 2],
            table[k, 3],
            table[k, 4],
            table[k, 5],
        )
        if size == 8:
            _copy(_pointer(address, np.float64), down, across, columns, first, count, lines, line)
        else:
            _copy(_pointer(address, np.float32), down, across, columns, first, count, lines, line)


@jit
def predict(
    lines: Array, start: int, width: int, coefficients: Array, adding: int, limit: float, count: int, out: Array
) -> None:
    """Set `out` to X b, or add that to it, and clip it. X is the `width` lines from `start`."""
    for i in range(0 if adding else count):
        out[i] = 0
    for j in range(0, width - width % 4, 4):
        a, b, c, d = coefficients[j], coefficients[j + 1], coefficients[j + 2], coefficients[j + 3]
        for i in range(count):
            out[i] += (
                a * lines[start + j, i]
                + b * lines[start + j + 1, i]
                + c * lines[start + j + 2, i]
                + d * lines[start + j + 3, i]
            )
    for j in range(width - width % 4, width):
        a = coefficients[j]
        for i in range(count):
            out[i] += a * lines[start + j, i]
    for i in range(count if limit < math.inf else 0):
        out[i] = limit if out[i] > limit else -limit if out[i] < -limit else out[i]


@jit
def add_transposed(lines: Array, start: int, width: int, vector: Array, count: int, out: Array) -> None:
    for j in range(0, width, 4):
        a = b = c = d = 0.0
        for i in range(count):
            a += vector[i] * lines[start + j, i]
            b += vector[i] * lines[start + j + 1, i]
            c += vector[i] * lines[start + j + 2, i]
            d += vector[i] * lines[start + j + 3, i]
        out[j] += a
        out[j + 1] += b
        out[j + 2] += c
        out[j + 3] += d


@jit
def add_cross(
    lines: Array, left: int, height: int, right: int, width: int, weights: Array, count: int, scaled: Array, out: Array
) -> None:
    """Add X' diag(w) Z to `out`, in tiles whose sums stay in registers. Where Z is X, the upper half alone."""
    for a in range(0, height, 4):
        for k in range(4):
            for i in range(count):
                scaled[k, i] = weights[i] * lines[left + a + k, i]
        for b in range(a if left == right else 0, width, 3):
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = s30 = s31 = s32 = 0.0
            for i in range(count):
                x0, x1, x2, x3 = scaled[0, i], scaled[1, i], scaled[2, i], scaled[3, i]
                y0, y1, y2 = lines[right + b, i], lines[right + b + 1, i], lines[right + b + 2, i]
                s00, s01, s02 = s00 + x0 * y0, s01 + x0 * y1, s02 + x0 * y2
                s10, s11, s12 = s10 + x1 * y0, s11 + x1 * y1, s12 + x1 * y2
                s20, s21, s22 = s20 + x2 * y0, s21 + x2 * y1, s22 + x2 * y2
                s30, s31, s32 = s30 + x3 * y0, s31 + x3 * y1, s32 + x3 * y2
            tile = (s00, s01, s02, s10, s11, s12, s20, s21, s22, s30, s31, s32)
            for k in range(12):
                out[a + k // 3, b + k % 3] += tile[k]
