"""The sums of a small batch, for which setting up each pass would cost more than its arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.families.likelihood import LARGEST_LOG
from lossmith.hypotheses.linear import Linear
from lossmith.kernels.kernel import Kernel
from lossmith.model.problem import Batch
from lossmith.tables.batches import add
from lossmith.threads import chunks

# NumPy's temporaries should stay in cache: those of a kernel, and the scaled copy of a design for a cross product.
_KERNEL_ROWS, _CROSS_CELLS = 16_384, 65_536
_NOTHING = np.zeros(0)


class CompactPass:
    """A NumPy kernel tied to the dense designs of a batch. Work that no coefficient enters is done once.

    `predictors` has the value of each that is held, and `capped` names those to clip.
    """

    def __init__(
        self,
        kernel: Kernel,
        hypothesis: Linear,
        predictors: tuple[float | None, ...],
        capped: tuple[int, ...],
        batch: Batch,
    ) -> None:
        self.kernel, self.hypothesis = kernel, hypothesis
        self.predictors = [np.float64(value or 0) for value in predictors]
        self.capped = [k for k in capped if not kernel.constant[k]]
        self.pieces = []
        for rows in _even_chunks(batch.rows, _KERNEL_ROWS):
            lines = {k: batch.designs[slot].lines[:, rows] for k, slot in hypothesis.used.items()}
            weights = None if batch.weights is None else batch.weights[rows]
            weighted = lines if weights is None else {k: weights * each for k, each in lines.items()}
            offset = None if batch.offset is None else batch.offset[rows]
            with np.errstate(all="ignore"):
                function = kernel.bind(*[values[rows] for values in batch.data])
            self.pieces.append((function, lines, weighted, weights, offset))

    @np.errstate(all="ignore")
    def __call__(self, point: Array) -> tuple[float, Array, Array]:
        total = self._sums(point, *self.pieces[0])
        for piece in self.pieces[1:]:
            total = add(total, self._sums(point, *piece))
        return total

    def _sums(
        self,
        point: Array,
        function: Callable[..., tuple[Array, ...]],
        lines: dict[int, Array],
        weighted: dict[int, Array],
        weights: Array | None,
        offset: Array | None,
    ) -> tuple[float, Array, Array]:
        kernel, spans = self.kernel, self.hypothesis.spans
        predictors: list[Any] = self.predictors.copy()
        for k, span in spans.items():
            predictors[k] = np.add.reduce(point[span]) if kernel.constant[k] else point[span] @ lines[k]
        if offset is not None:
            predictors[0] = predictors[0] + offset
        for k in self.capped:
            predictors[k].clip(-LARGEST_LOG, LARGEST_LOG, out=predictors[k])
        loss, *derivatives = function(*predictors)
        slopes = [weighted[k] @ each for k, each in zip(spans, derivatives, strict=False)]
        bends = zip(kernel.pairs, derivatives[len(slopes) :], strict=True)
        blocks = {(a, b): _cross(weighted[a], each, lines[b]) for (a, b), each in bends}
        gradient = slopes[0] if len(slopes) == 1 else np.concatenate([_NOTHING, *slopes])
        hessian = self.hypothesis.joined(blocks) if kernel.order == 2 else _NOTHING
        return float(np.add.reduce(loss) if weights is None else weights.dot(loss)), gradient, hessian


def _cross(left: Array, weights: Array, right: Array) -> Array:
    if right.size <= _CROSS_CELLS:
        return left @ (right * weights).T
    parts = _even_chunks(len(weights), max(_CROSS_CELLS // len(right), 1_000))
    return sum(left[:, rows] @ (right[:, rows] * weights[rows]).T for rows in parts)  # type: ignore[return-value]


def _even_chunks(rows: int, most: int) -> Iterator[slice]:
    return chunks(slice(0, rows), math.ceil(rows / math.ceil(rows / most)))
