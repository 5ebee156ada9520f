"""Noise so faint beside the fitted values that their rounding would blur the loss from one step to the next."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field

import numpy as np

from lossmith.arrays import Array
from lossmith.model import least_squares
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.problem import Batch
from lossmith.solvers.objective import Evaluation

# Fitted values this many times the size of the noise.
_FAINT = 1e4


@dataclass(frozen=True, eq=False)
class Recentred(LikelihoodObjective):
    """A location family's loss. Once the noise proves faint, it is taken on the residuals from a point close by."""

    _centre: list[tuple[Array, LikelihoodObjective]] = field(default_factory=list, init=False, repr=False)

    def evaluate(self, point: Array, order: int) -> Evaluation:
        if not self._centre:
            self._centre.append((np.zeros(len(point)), LikelihoodObjective(self.loss, self.batches)))
        (origin, inner), own = self._centre[0], self.loss.hypothesis.spans[0]
        found = inner.evaluate(point - origin, order)
        if order < 2 or not found.is_finite:
            return found
        with np.errstate(over="ignore"):
            if np.abs(found.hessian.diagonal()[own]) @ (point - origin)[own] ** 2 < _FAINT**2 * self.weight:
                return found
        origin = np.zeros(len(point))
        origin[own] = point[own]
        inner = LikelihoodObjective(self.loss, self.batches.map(functools.partial(_residuals, self.loss, origin[own])))
        self._centre[:] = [(origin, inner)]
        return inner.evaluate(point - origin, order)


def _residuals(loss: RowLoss, coefficients: Array, batch: Batch) -> Batch:
    residuals = least_squares.response(batch) - batch.designs[loss.hypothesis.used[0]] @ coefficients
    return dataclasses.replace(batch, data=(residuals, *batch.data[1:]), offset=None)


def unblurred(objective: LikelihoodObjective) -> LikelihoodObjective:
    likelihood = objective.loss.likelihood
    is_location = likelihood.family.is_location and likelihood.link_names[0] == "identity" and 0 in likelihood.free
    return Recentred(objective.loss, objective.batches) if is_location else objective
