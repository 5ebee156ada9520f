"""A whole pass over dense designs in compiled code, so that each row is read from memory once."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from lossmith.arrays import Array
from lossmith.hypotheses.designs.compiled_products import jit
from lossmith.hypotheses.designs.lines import (
    OVERHANG,
    ROWS,
    STRIDE,
    add_cross,
    add_transposed,
    integers,
    load,
    new_lines,
    predict,
    readable,
    sources,
)
from lossmith.threads import chunks

# Between calls Python can notice an interrupt.
_ROWS_PER_CALL = 2**20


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
    vectors = {line: readable(values) for line, values in vectors.items()}
    starts, matrices, size = dict[int, int](), dict[int, Array](), 0
    for blocks in {id(each.blocks): each.blocks for each in predictors}.values():
        starts[id(blocks)] = size
        for block in blocks:
            matrices |= {size: readable(block)} if isinstance(block, np.ndarray) else {}
            size += block.shape[1]
    widths = [len(each.coefficients) for each in predictors]
    coefficients, room = np.zeros((len(predictors), max(widths, default=0))), max(widths, default=0) + OVERHANG
    for each, line in zip(predictors, coefficients, strict=True):
        line[: len(each.coefficients)] = each.coefficients
        cells[each.line, 0] = each.coefficients.sum()
    plan = [(starts[id(p.blocks)], len(p.coefficients), p.line, p.constant, p.line in vectors) for p in predictors]
    # A constant predictor goes first in its pair, where it is cheapest.
    turned = [(b, a) if predictors[b].constant else (a, b) for a, b in pairs]
    gradients, crosses = np.zeros((len(predictors) * (order > 0), room)), np.zeros((len(pairs), room, room))
    arguments = (
        *(_by_address(kernel), cells, sources(vectors), new_lines(size), sources(matrices), new_lines(4)),
        *(integers(plan, 5), coefficients, np.array([each.limit for each in predictors]), integers(turned, 2)),
        *(gradients, crosses),
    )
    loss = sum(_sweep(*arguments, piece.start, piece.stop) for piece in chunks(rows, _ROWS_PER_CALL))
    sums = []
    for pair, (a, b), cross in zip(pairs, turned, crosses, strict=True):
        block = cross[: widths[a], : widths[b]]
        block = np.triu(block) + np.triu(block, 1).T if plan[a][0] == plan[b][0] else block
        sums.append(block if (a, b) == pair else block.T)
    return loss, [line[:width] for line, width in zip(gradients, widths, strict=False)], sums


@functools.lru_cache(maxsize=512)
def _by_address(kernel: Any) -> Any:
    """Numba would look for the address again at every call."""
    return types.CompileResultWAP(kernel.overloads[kernel.signatures[0]])


_KERNEL = "void(float64[::1], int64)"


@functools.partial(jit, signature=_KERNEL)
def squares_kernel(cells: Array, rows: int) -> None:
    """From lines of y, w and a predictor, with r the residual: w r^2, w r and w."""
    for i in range(rows):
        weight, residual = cells[STRIDE + i], cells[i] - cells[2 * STRIDE + i]
        cells[3 * STRIDE + i] = weight * residual * residual
        cells[4 * STRIDE + i], cells[5 * STRIDE + i] = weight * residual, weight


def least_squares(
    blocks: tuple[Any, ...], coefficients: Array, target: Array | None, weights: Array | None, gram: bool, rows: slice
) -> tuple[float, Array, Array | None]:
    """r' W r, X' W r and, if asked, X' W X, for the residuals r = target - X coefficients."""
    vectors = {line: each for line, each in enumerate((target, weights)) if each is not None}
    cells, predictor = new_lines(6)[: 5 + gram], Predictor(blocks, coefficients, 2)
    cells[0] = 0
    squares, moments, crosses = sweep(squares_kernel, cells, vectors, [predictor], 1, [(0, 0)] * gram, rows)
    return squares, moments[0], crosses[0] if gram else None


# Spelled out, since Numba cannot cache a function that is specialised to one kernel.
_VECTOR, _LINES, _TABLE = types.float64[::1], types.float64[:, ::1], types.int64[:, ::1]
_ARGUMENTS = (
    *(types.FunctionType(types.void(_VECTOR, types.int64)), _LINES, _TABLE, _LINES, _TABLE, _LINES),
    *(_TABLE, _LINES, _VECTOR, _TABLE, _LINES, types.float64[:, :, ::1], types.int64, types.int64),
)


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
    """`plan` has for each predictor: its first line, its width, its line of `cells`, is constant, has an offset."""
    total, loss = 0.0, len(cells) - len(pairs) - len(gradients) - 1
    for row in range(first, stop, ROWS):
        count = min(ROWS, stop - row)
        load(matrices, row, count, lines)
        load(vectors, row, count, cells)
        for k in range(len(plan)):
            if not plan[k, 3]:
                predict(lines, plan[k, 0], plan[k, 1], coefficients[k], plan[k, 4], limits[k], count, cells[plan[k, 2]])
        kernel(cells.ravel(), count)
        part = 0.0
        for i in range(count):
            part += cells[loss, i]
        total += part
        for k in range(len(gradients)):
            add_transposed(lines, plan[k, 0], plan[k, 1], cells[loss + 1 + k], count, gradients[k])
        for k in range(len(pairs)):
            a, b, weights = pairs[k, 0], pairs[k, 1], cells[len(cells) - len(pairs) + k]
            if plan[a, 3]:
                add_transposed(lines, plan[b, 0], plan[b, 1], weights, count, crosses[k, 0])
            else:
                add_cross(lines, plan[a, 0], plan[a, 1], plan[b, 0], plan[b, 1], weights, count, scaled, crosses[k])
    return total
