"""Keeping the scale honest when the mean has used many degrees of freedom, as n - p does for least squares."""

from __future__ import annotations

import functools

import numpy as np

from lossmith.arrays import Array
from lossmith.model.objective import RowLoss
from lossmith.model.problem import Batch
from lossmith.tables.batches import Batches

_SHIFT = 0.01
# Less than this many degrees of freedom's worth means a scale on its way to a boundary, which should be reached.
_NEGLIGIBLE = 0.01


def has_scale(loss: RowLoss) -> bool:
    """Whether the second parameter is positive, and fitted on the log scale with an intercept."""
    likelihood, hypothesis = loss.likelihood, loss.hypothesis
    if not {0, 1} <= hypothesis.used.keys() or likelihood.link_names[1] != "log":
        return False
    first, second = likelihood.family.parameters[:2]
    gram, is_level = hypothesis.grams[hypothesis.used[1]], hypothesis.is_level[hypothesis.used[1]]
    return first.option != second.option and bool(len(gram) and is_level[0] and abs(gram[0, 0] - 1) < 1e-9)


def scale_tilt(loss: RowLoss, sample: Batches[Batch], point: Array, degrees: float) -> Array:
    """The gradient, in the coefficients of the scale, of what integrating over the mean's adds to the loss.

    That is half the log determinant of their Hessian, in which `degrees` directions follow the rows' curvature.
    For a Gaussian with constant sigma it makes the estimate exactly REML's.
    """
    tilt = np.zeros(len(point))
    if not has_scale(loss):
        return tilt
    span, shifted = loss.hypothesis.spans[1], point.copy()
    shifted[span.start] += _SHIFT
    here, there = (sample.total(functools.partial(_curvature, loss, at)) for at in (point, shifted))
    if here > 0 and there > 0:
        slope = degrees / 2 * np.clip(np.log(there / here) / _SHIFT, -2, 2)
        tilt[span] = slope * (abs(slope) > _NEGLIGIBLE) * loss.hypothesis.grams[loss.hypothesis.used[1]][0]
    return tilt


def _curvature(loss: RowLoss, point: Array, batch: Batch) -> float:
    return float(np.sum(loss.by_row(point, 2, batch)[2].get((0, 0), 0)))
