"""What a penalty needs of a design: the spread of each column, and copies with fewer or recentred columns."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.hypotheses.designs.design import CHUNK_CELLS, Design, Ones
from lossmith.threads import chunks


def first_row(design: Design) -> Array:
    """The first row's values in the dense blocks, and zero for the other columns."""
    parts = (block[0] if isinstance(block, np.ndarray) else np.zeros(block.shape[1]) for block in design.blocks)
    return np.concatenate([np.zeros(0), *parts])[design.columns]


def power_sums(design: Design, weights: Array | None, origin: Array) -> Array:
    """Each column's weighted sum and sum of squares, from an `origin` that is zero outside dense blocks."""
    weights = np.ones(design.rows) if weights is None else weights
    sums, origin = np.zeros((2, design.width)), design.stored(origin)
    for block, span in zip(design.blocks, design.spans, strict=True):
        if isinstance(block, Ones):
            sums[:, span] = weights.sum()
        elif scipy.sparse.issparse(block):
            sums[:, span] = weights @ block, weights @ block.astype(float).power(2)
        else:
            for rows in chunks(slice(0, design.rows), max(CHUNK_CELLS // (8 * block.shape[1]), 16)):
                part = block[rows] - origin[span]
                sums[0, span] += weights[rows] @ part
                sums[1, span] += weights[rows] @ np.square(part, out=part)
    return sums[:, design.columns]


def shifted(design: Design, origin: Array) -> Design:
    """The design less an `origin` that is zero outside dense blocks."""
    if not origin.any():
        return design
    stored = design.stored(origin)
    parts = zip(design.blocks, design.spans, strict=True)
    return Design(tuple(b - stored[s] if stored[s].any() else b for b, s in parts), design.columns, design.rows)


def narrowed(design: Design, places: Array) -> Design:
    """Some columns, at rising `places`, copied out of the blocks that have others too."""
    if len(places) == design.width:
        return design
    design = design.select(places)
    used = np.unique(design.columns)
    blocks: list[Any] = []
    for block, span in zip(design.blocks, design.spans, strict=True):
        own = used[(span.start <= used) & (used < span.stop)] - span.start
        if len(own) < block.shape[1]:
            block = np.ascontiguousarray(block[:, own]) if isinstance(block, np.ndarray) else block[:, own]
        blocks.append(block)
    return Design(tuple(blocks), np.searchsorted(used, design.columns), design.rows)
