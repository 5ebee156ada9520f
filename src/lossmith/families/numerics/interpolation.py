"""A costly smooth function of one or two numbers, at many rows, from its values at a few."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from lossmith.arrays import Array
from lossmith.threads import chunks

_NODES = chebyshev.chebpts2(20)
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
_TOLERANCE = 3e-10


def interpolated(function: Callable[..., Array], points: Array, signed: bool, by_lines: bool = False) -> Array:
    """`function` at `points`, which has a line per argument and a column per row.

    Boxes of rows are halved until a Chebyshev series fits each; where none does, as at a kink or an infinite
    value, the function itself is called. Values keep their relative accuracy unless they are `signed`.
    A function that works `by_lines` takes, for each first argument, a line of second ones at little more cost.
    """
    dimensions = len(points)
    grid = np.reshape(np.meshgrid(*[_NODES] * dimensions, indexing="ij"), (dimensions, -1))
    worthwhile = 8 * len(_NODES) if by_lines else 3 * grid.shape[1]
    result, finite = np.empty(points.shape[1]), np.isfinite(points).all(axis=0)
    boxes, direct = [np.flatnonzero(finite)], [np.flatnonzero(~finite)]
    while boxes:
        direct += [rows for rows in boxes if len(rows) < worthwhile]
        boxes = [rows for rows in boxes if len(rows) >= worthwhile]
        if not boxes:
            break
        inside = [points[:, rows] for rows in boxes]
        ends = [(part.min(axis=1, keepdims=True), part.max(axis=1, keepdims=True)) for part in inside]
        nodes = np.hstack([low + (high - low) * (grid + 1) / 2 for low, high in ends])
        values = function(
            *((nodes[0, :: len(_NODES)], nodes[1].reshape(-1, len(_NODES))) if by_lines else nodes)
        ).ravel()
        halves = []
        for rows, part, (low, high), found in zip(boxes, inside, ends, np.split(values, len(boxes)), strict=True):
            x = np.nan_to_num(2 * (part - low) / (high - low) - 1)
            series, errors = _fitted(found.reshape((len(_NODES),) * dimensions))
            size = np.abs(found).max() if signed and found.min() < 0 < found.max() else np.abs(found).min()
            if errors.max() <= _TOLERANCE * size:
                result[rows] = _evaluated(series, x)
                continue
            if np.array_equal(low, high):
                result[rows] = found[0]
                continue
            along = x[np.argmax(np.where(high > low, 1 + np.nan_to_num(errors / size)[:, None], 0))]
            upper = along > np.clip(along[:: len(along) // 32].mean(), -0.9, 0.9)
            halves += [rows[upper], rows[~upper]]
        boxes = halves
    if len(rows := np.concatenate(direct)):
        result[rows] = function(*points[:, rows])
    return result


def _fitted(values: Array) -> tuple[Array, Array]:
    """The series through a grid of values, and the size of its last terms along each axis."""
    series = _TO_SERIES @ values
    if values.ndim == 1:
        return series, np.abs(series[-3:]).sum(keepdims=True)
    series = series @ _TO_SERIES.T
    return series, np.array([np.abs(series[-2:]).sum(), np.abs(series[:, -2:]).sum()])


def _evaluated(series: Array, x: Array) -> Array:
    basis = functools.partial(chebyshev.chebvander, deg=len(_NODES) - 1)
    result = np.empty(x.shape[1])
    for rows in chunks(slice(0, len(result)), 4_096):
        along_first = basis(x[0, rows]) @ series
        result[rows] = along_first if series.ndim == 1 else np.einsum("ij,ij->i", along_first, basis(x[1, rows]))
    return result
