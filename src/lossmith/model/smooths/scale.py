"""What integrating over the mean's coefficients does to the estimate of the scale.

It adds half the log determinant of their Hessian to the loss. Each row's part in that is its leverage times the power
of the scale in its curvature. Without it, a flexible mean would shrink the scale; with it, a Gaussian's is REML's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import cast

import numpy as np

from lossmith.arrays import Array
from lossmith.families.catalogue.real import gaussian
from lossmith.hypotheses.designs.design import CHUNK_CELLS
from lossmith.hypotheses.grouped import Grouped
from lossmith.model.objective import RowLoss
from lossmith.model.problem import Batch
from lossmith.model.scale import curvature_power, has_scale
from lossmith.model.smooths.setup import SmoothSetup
from lossmith.solvers.arrow import Arrow
from lossmith.tables.batches import Batches
from lossmith.threads import chunks

# Less than this many degrees of freedom's worth means a scale on its way to a boundary, which should be reached.
_NEGLIGIBLE = 0.01
# Below this mean leverage, it does not matter which rows have it.
_EVEN = 0.002


def scale_tilt(
    setup: SmoothSetup, sample: Callable[[], Batches[Batch]], point: Array, degrees: Array, arrow: Arrow
) -> Array:
    """The gradient of that term in the solver's coefficients."""
    objective, hypothesis, raw = setup.objective, setup.hypothesis, setup.objective.to_raw(point)
    used = float(degrees[setup.owners == 0].sum())
    loss = objective.raw.loss
    is_gaussian = loss.likelihood.family.log_density == gaussian.log_density
    slope = used / 2 * (-2 if is_gaussian else curvature_power(loss, sample(), raw)) if has_scale(loss) else 0
    if abs(slope) < _NEGLIGIBLE:
        return np.zeros(len(point))
    if used < _EVEN * objective.rows or np.count_nonzero(setup.owners == 1) == 1:
        shares = np.zeros(len(raw))
        shares[hypothesis.spans[1]] = hypothesis.grams[hypothesis.used[1]][0]
    else:
        mixing = objective.mixing[hypothesis.spans[0]] @ np.eye(len(arrow.covariance))
        shares = objective.raw.batches.total(functools.partial(_by_leverage, objective.raw.loss, raw, mixing, arrow))
    return objective.pulled_back(slope * shares / shares[hypothesis.spans[1].start])


def _by_leverage(loss: RowLoss, raw: Array, mixing: Array, arrow: Arrow, batch: Batch) -> Array:
    """The scale's columns, summed over rows in proportion to their leverage on the mean."""
    hypothesis = cast(Grouped, loss.hypothesis)
    curvatures, design = np.abs(loss.by_row(raw, 2, batch)[2][0, 0]), batch.designs[hypothesis.used[0]]
    runs = [(run, batch.designs[index].blocks[0]) for run, (k, index) in enumerate(hypothesis.runs) if k == 0]
    sweep = hypothesis.sweep(raw, batch.designs, (), loss.compiled)
    for rows in chunks(slice(0, batch.rows), max(CHUNK_CELLS // len(arrow.covariance), 256)):
        slopes, variances = design.take(np.arange(rows.start, rows.stop)) @ mixing, 0.0
        for run, groups in runs:
            codes, values = groups.indices[rows], groups.data[rows]
            slopes -= values[:, None] * arrow.regressions[run, codes]
            variances += values * sum(others.data[rows] * arrow.own_inverse[codes, run, j] for j, others in runs)
        lines = np.zeros((len(hypothesis.used), rows.stop - rows.start))
        lines[1] = curvatures[rows] * (variances + np.einsum("ij,ij->i", slopes @ arrow.covariance, slopes))
        sweep.backward(rows, lines, lines[:0])
    return sweep.gradient()
