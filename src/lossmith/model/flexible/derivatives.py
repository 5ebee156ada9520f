"""The loss and its derivatives by row, at predictors that a learner gives as numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lossmith.arrays import Array
from lossmith.families.likelihood import Likelihood
from lossmith.kernels.kernel import COMPILED_FROM_ROWS, MAX_CHUNK_ROWS, kernel_for
from lossmith.threads import chunks


@dataclass(frozen=True)
class RowDerivatives:
    """A line per predictor in `slopes` and `bends` (its own second derivative), all weighted. A held one's are 0."""

    losses: Array
    slopes: Array
    bends: Array


def row_derivatives(
    likelihood: Likelihood, data: Sequence[Array], weights: Array | None, predictors: Array, order: int = 2
) -> RowDerivatives:
    """`predictors` has a line for each."""
    rows = predictors.shape[1]
    kernel = kernel_for(likelihood, likelihood.fixed, order, rows >= COMPILED_FROM_ROWS)
    sheet, found = (
        kernel.sheet(min(rows, MAX_CHUNK_ROWS)),
        RowDerivatives(np.empty(rows), *np.zeros((2, *predictors.shape))),
    )
    for part in chunks(slice(0, rows), MAX_CHUNK_ROWS):
        count = part.stop - part.start
        sheet.data[:, :count], sheet.predictors[:, :count] = [values[part] for values in data], predictors[:, part]
        sheet.weights[:count] = 1 if weights is None else weights[part]
        kernel.run(sheet, count)
        found.losses[part] = sheet.loss[:count]
        for k, line in zip(likelihood.free, sheet.gradient, strict=False):
            found.slopes[k, part] = line[:count]
        for (a, b), line in zip(kernel.pairs, sheet.hessian, strict=True):
            if a == b:
                found.bends[a, part] = line[:count]
    return found


def newton_terms(found: RowDerivatives, k: int, weights: Array, unit: float) -> tuple[Array, Array]:
    """Predictor k's gradient and Hessian as a booster needs them: in its `unit`, the Hessian positive and about 1.

    A booster never splits where the Hessian is tiny, as it is for a response in large units.
    """
    slopes, bends = (np.where(np.isfinite(line), line, 0) for line in (found.slopes[k], found.bends[k]))
    typical = np.abs(bends).sum() / weights.sum()
    if typical > 0:
        bends = np.maximum(bends, 0) + 0.1 * typical * weights
    else:  # a kinked loss has no curvature by row
        bends = weights * (
            float(slopes**2 @ np.divide(1, weights, where=weights > 0, out=0 * weights)) / weights.sum() or 1
        )
    mean = bends.sum() / np.count_nonzero(weights)
    return slopes / (mean * unit), bends / mean
