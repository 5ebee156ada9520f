"""A costly smooth function of one or two numbers, at many rows, from its values at a few.

Pieces are cut smaller until a Chebyshev series fits each. Rows for which none does, as at a kink or an infinite value,
or with too few neighbours to repay one, are left NaN. Values keep their relative accuracy unless they are `signed`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import chebyshev

from lossmith.arrays import Array
from lossmith.threads import chunks, over_spans

_LINE_NODES, _PLANE_NODES = chebyshev.chebpts2(14), chebyshev.chebpts2(20)
_TO_LINE_SERIES, _TO_PLANE_SERIES = (
    np.linalg.inv(chebyshev.chebvander(nodes, len(nodes) - 1)) for nodes in (_LINE_NODES, _PLANE_NODES)
)
_TO_POWERS = np.linalg.solve(np.vander(_LINE_NODES), np.linalg.inv(_TO_LINE_SERIES)).round()
# A line is cut in four until its pieces are this share of the whole.
_CELLS = 4**6
_CHUNK_ROWS = 16_384


def along_line(function: Callable[[Array], Array], x: Array, tolerance: float, signed: bool) -> Array:
    """`function` at each of the finite numbers `x`."""
    few = np.sort(x[:: len(x) // 64 + 1])
    centre, unit = few[len(few) // 2], few[-len(few) // 8] - few[len(few) // 8]
    if not unit > 0:
        return np.full(len(x), np.nan)
    # On this scale a few wild rows do not crowd the others into one cell.
    low, high = np.arcsinh((np.array([x.min(), x.max()]) - centre) / unit)

    def places(x: Array) -> Array:
        return (np.arcsinh((x - centre) / unit) - low) * (_CELLS / (high - low))

    stride = len(x) // 4_096 + 1
    before = stride * np.cumsum(np.bincount(places(x[::stride]).astype(np.intp) + 1, minlength=_CELLS + 2))
    pieces, owners = [np.full((1, len(_LINE_NODES) + 2), np.nan)], np.zeros(_CELLS + 1, dtype=np.intp)
    starts, width = np.arange(0, _CELLS, _CELLS // 4), _CELLS // 4
    while width and len(starts := starts[before[starts + width] - before[starts] >= 2 * len(_LINE_NODES)]):
        nodes = starts[:, None] + width * (_LINE_NODES + 1) / 2
        values = function(centre + unit * np.sinh(low + (high - low) / _CELLS * nodes.ravel())).reshape(nodes.shape)
        series = values @ _TO_LINE_SERIES.T
        fits = np.abs(series[:, -2:]).sum(axis=1) <= tolerance * _size(values, signed)
        owners[starts[fits, None] + np.arange(width)] = sum(map(len, pieces)) + np.arange(fits.sum())[:, None]
        pieces.append(
            np.column_stack([starts + width / 2, np.full(len(starts), 2 / width), series @ _TO_POWERS.T])[fits]
        )
        starts, width = (starts[~fits, None] + width // 4 * np.arange(4)).ravel(), width // 4
    owners[-1] = owners[-2]
    (middles, scales, *powers), result = np.vstack(pieces).T.copy(), np.empty(len(x))

    def fill(span: slice) -> None:
        for rows in chunks(span, _CHUNK_ROWS):
            place = places(x[rows])
            owner = owners.take(place.astype(np.intp), mode="clip")
            within, value = (place - middles.take(owner)) * scales.take(owner), powers[0].take(owner)
            for power in powers[1:]:
                value *= within
                value += power.take(owner, mode="clip")
            result[rows] = value

    over_spans(fill, len(x), threaded=len(x) > 4 * _CHUNK_ROWS)
    return result


def _size(values: Array, signed: bool) -> Array:
    """What the error of each line of values is judged against."""
    sizes = np.abs(values)
    crosses = signed & (values.min(axis=-1) < 0) & (values.max(axis=-1) > 0)
    return np.where(crosses, sizes.max(axis=-1), sizes.min(axis=-1))


def over_plane(function: Callable[..., Array], points: Array, tolerance: float, signed: bool, by_lines: bool) -> Array:
    """`function` at finite `points`, which have a line for each of its two arguments and a column per row.

    A function that works `by_lines` takes, for each first argument, a line of second ones at little more cost.
    """
    count = len(_PLANE_NODES)
    grid = np.reshape(np.meshgrid(_PLANE_NODES, _PLANE_NODES, indexing="ij"), (2, -1))
    result, boxes = np.full(points.shape[1], np.nan), [np.arange(points.shape[1])]
    while boxes := [rows for rows in boxes if len(rows) >= (8 if by_lines else 3 * count) * count]:
        inside = [points[:, rows] for rows in boxes]
        ends = [(part.min(axis=1, keepdims=True), part.max(axis=1, keepdims=True)) for part in inside]
        nodes = np.hstack([low + (high - low) * (grid + 1) / 2 for low, high in ends])
        values = function(*((nodes[0, ::count], nodes[1].reshape(-1, count)) if by_lines else nodes))
        halves = []
        for rows, part, (low, high), found in zip(boxes, inside, ends, values.reshape(len(boxes), -1), strict=True):
            x, size = np.nan_to_num(2 * (part - low) / (high - low) - 1), _size(found, signed)
            series = _TO_PLANE_SERIES @ found.reshape(count, count) @ _TO_PLANE_SERIES.T
            errors = np.array([np.abs(series[-2:]).sum(), np.abs(series[:, -2:]).sum()])
            if errors.max() <= tolerance * size:
                result[rows] = _on_plane(series, x)
            elif not np.array_equal(low, high):
                along = x[np.argmax(np.where(high > low, 1 + np.nan_to_num(errors / size)[:, None], 0))]
                upper = along > np.clip(along[:: len(along) // 32].mean(), -0.9, 0.9)
                halves += [rows[upper], rows[~upper]]
        boxes = halves
    return result


def _on_plane(series: Array, x: Array) -> Array:
    basis = functools.partial(chebyshev.chebvander, deg=len(series) - 1)
    result = np.empty(x.shape[1])
    for rows in chunks(slice(0, len(result)), 4_096):
        result[rows] = np.einsum("ij,ij->j", series.T @ basis(x[0, rows]).T, basis(x[1, rows]).T)
    return result
