"""A whole pass over dense designs in compiled code, so that each row is read from memory once.

A few hundred rows at a time are copied into lines, one per column. There, whatever the order and precision that they
came in, every step is a plain loop along lines that stay in cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lossmith.arrays import Array
from lossmith.hypotheses.designs.compiled_products import jit
from lossmith.threads import chunks

ROWS = 512
# Rows are asked for this many numbers before they are needed, which halves the wait for memory.
_AHEAD = 1024
# The padding keeps lines out of each other's cache sets.
_STRIDE = ROWS + 8
# Lines are taken up to four at a time, and what comes of those beyond the last is thrown away.
_OVERHANG = 3
# Between calls Python can notice an interrupt.
_ROWS_PER_CALL = 2**20
_unsigned = np.uint64


class Predictor(NamedTuple):
    """A design as its `blocks`, with a coefficient for each stored column. What is not an array is the intercept.

    Its values go to `line` of the kernel's cells, clipped to `limit` either way. If it is `constant`, one value does.
    """

    blocks: tuple[Any, ...]
    coefficients: Array
    line: int
    constant: bool = False
    limit: float = math.inf


def sweep(
    kernel: Any,
    cells: Array,
    vectors: dict[int, Array],
    predictors: Sequence[Predictor],
    order: int,
    pairs: Sequence[tuple[int, int]],
    rows: slice,
) -> tuple[float, list[Array], list[Array]]:
    """The sums over rows of the loss, of X' g for each predictor, and of X' diag(h) Z for each pair of predictors.

    The compiled `kernel` reads the first lines of `cells`, and writes the loss, every g and every h to the last.
    `vectors` are copied to their lines; one on a predictor's line is added to the predictor.
    """
    vectors = {line: _readable(values) for line, values in vectors.items()}
    starts, matrices, size = dict[int, int](), dict[int, Array](), 0
    for blocks in {id(each.blocks): each.blocks for each in predictors}.values():
        starts[id(blocks)] = size
        for block in blocks:
            matrices |= {size: _readable(block)} if isinstance(block, np.ndarray) else {}
            size += block.shape[1]
    widths = [len(each.coefficients) for each in predictors]
    coefficients, room = np.zeros((len(predictors), max(widths, default=0))), max(widths, default=0) + _OVERHANG
    for each, line in zip(predictors, coefficients, strict=True):
        line[: len(each.coefficients)] = each.coefficients
        cells[each.line, 0] = each.coefficients.sum()
    plan = [(starts[id(p.blocks)], len(p.coefficients), p.line, p.constant, p.line in vectors) for p in predictors]
    # A constant predictor goes first in its pair, where it is cheapest.
    turned = [(b, a) if predictors[b].constant else (a, b) for a, b in pairs]
    gradients, crosses = np.zeros((len(predictors) * (order > 0), room)), np.zeros((len(pairs), room, room))
    arguments = (
        *(_by_address(kernel), cells, _sources(vectors), _new_lines(size), _sources(matrices), _new_lines(4)),
        *(_table(plan, 5), coefficients, np.array([each.limit for each in predictors]), _table(turned, 2)),
        *(gradients, crosses),
    )
    loss = sum(_sweep(*arguments, piece.start, piece.stop) for piece in chunks(rows, _ROWS_PER_CALL))
    blocks = []
    for pair, (a, b), cross in zip(pairs, turned, crosses, strict=True):
        block = cross[: widths[a], : widths[b]]
        block = np.triu(block) + np.triu(block, 1).T if plan[a][0] == plan[b][0] else block
        blocks.append(block if (a, b) == pair else block.T)
    return loss, [line[:width] for line, width in zip(gradients, widths, strict=False)], blocks


@functools.lru_cache(maxsize=512)
def _by_address(kernel: Any) -> Any:
    """Numba would look for the address again at every call."""
    return types.CompileResultWAP(kernel.overloads[kernel.signatures[0]])


def _readable(array: Array) -> Array:
    return array if array.dtype in (np.float64, np.float32) and array.flags.aligned else array.astype(float)


def _table(lines: Sequence[tuple[int, ...]], width: int) -> Array:
    return np.array(lines, dtype=np.int64).reshape(-1, width)


def _sources(arrays: dict[int, Array]) -> Array:
    """Where each vector or matrix lies, and the line that it is copied to. Addresses need only one compilation."""
    table = []
    for line, array in arrays.items():
        matrix = array[:, None] if array.ndim == 1 else array
        steps = (stride // matrix.itemsize for stride in matrix.strides)
        table.append((matrix.ctypes.data, matrix.itemsize, *steps, matrix.shape[1], line))
    return _table(table, 6)


def _new_lines(count: int) -> Array:
    """Lines of ones. A vector that straddles two cache lines would cost two loads."""
    size = (count + _OVERHANG) * _STRIDE
    cells = np.ones(size + 8)
    start = -cells.ctypes.data % 64 // 8
    return cells[start : start + size].reshape(-1, _STRIDE)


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
def _load(table: Array, first: int, count: int, lines: Array) -> None:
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
def _predict(
    lines: Array, start: int, width: int, coefficients: Array, adding: int, limit: float, count: int, out: Array
) -> None:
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
def _add_transposed(lines: Array, start: int, width: int, vector: Array, count: int, out: Array) -> None:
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
def _add_cross(
    lines: Array, left: int, height: int, right: int, width: int, weights: Array, count: int, scaled: Array, out: Array
) -> None:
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


_KERNEL = "void(float64[::1], int64)"


@functools.partial(jit, signature=_KERNEL)
def squares_kernel(cells: Array, rows: int) -> None:
    """From lines of y, w and a predictor, with r the residual: w r^2, w r and w."""
    for i in range(rows):
        weight, residual = cells[_STRIDE + i], cells[i] - cells[2 * _STRIDE + i]
        cells[3 * _STRIDE + i] = weight * residual * residual
        cells[4 * _STRIDE + i], cells[5 * _STRIDE + i] = weight * residual, weight


def least_squares(
    blocks: tuple[Any, ...], coefficients: Array, target: Array | None, weights: Array | None, gram: bool, rows: slice
) -> tuple[float, Array, Array | None]:
    """r' W r, X' W r and, if asked, X' W X, for the residuals r = target - X coefficients."""
    vectors = {line: each for line, each in enumerate((target, weights)) if each is not None}
    cells, predictor = _new_lines(6)[: 5 + gram], Predictor(blocks, coefficients, 2)
    cells[0] = 0
    squares, moments, crosses = sweep(squares_kernel, cells, vectors, [predictor], 1, [(0, 0)] * gram, rows)
    return squares, moments[0], crosses[0] if gram else None


_LINES, _TABLE = types.float64[:, ::1], types.int64[:, ::1]
_ARGUMENTS = (types.FunctionType(types.void(types.float64[::1], types.int64)), _LINES, _TABLE, _LINES, _TABLE, _LINES)
_ARGUMENTS += (_TABLE, _LINES, types.float64[::1], _TABLE, _LINES, types.float64[:, :, ::1], types.int64, types.int64)


@functools.partial(jit, signature=types.float64(*_ARGUMENTS))
def _sweep(
    kernel: Any,
    cells: Array,
    vectors: Array,
    lines: Array,
    matrices: Array,
    scaled: Array,
    plan: Array,
    coefficients: Array,
    limits: Array,
    pairs: Array,
    gradients: Array,
    crosses: Array,
    first: int,
    stop: int,
) -> float:
    total, loss = 0.0, len(cells) - len(pairs) - len(gradients) - 1
    for row in range(first, stop, ROWS):
        count = min(ROWS, stop - row)
        _load(matrices, row, count, lines)
        _load(vectors, row, count, cells)
        for k in range(len(plan)):
            if not plan[k, 3]:
                _predict(
                    lines, plan[k, 0], plan[k, 1], coefficients[k], plan[k, 4], limits[k], count, cells[plan[k, 2]]
                )
        kernel(cells.ravel(), count)
        part = 0.0
        for i in range(count):
            part += cells[loss, i]
        total += part
        for k in range(len(gradients)):
            _add_transposed(lines, plan[k, 0], plan[k, 1], cells[loss + 1 + k], count, gradients[k])
        for k in range(len(pairs)):
            a, b, weights = pairs[k, 0], pairs[k, 1], cells[len(cells) - len(pairs) + k]
            if plan[a, 3]:
                _add_transposed(lines, plan[b, 0], plan[b, 1], weights, count, crosses[k, 0])
            else:
                _add_cross(lines, plan[a, 0], plan[a, 1], plan[b, 0], plan[b, 1], weights, count, scaled, crosses[k])
    return total
