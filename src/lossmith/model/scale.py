"""Keeping the scale honest when the mean has used many degrees of freedom, as n - p does for least squares."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lossmith.arrays import Array
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.problem import Batch
from lossmith.tables.batches import Batches

_SHIFT, _STEPS = 0.01, 100
# The log of the largest ratio between two losses whose difference rounding leaves readable.
_RESOLVED = 30


def has_scale(loss: RowLoss) -> bool:
    """Whether the second parameter is positive, and fitted on the log scale with an intercept."""
    likelihood, hypothesis = loss.likelihood, loss.hypothesis
    if not {0, 1} <= hypothesis.used.keys() or likelihood.link_names[1] != "log":
        return False
    first, second = likelihood.family.parameters[:2]
    gram, is_level = hypothesis.grams[hypothesis.used[1]], hypothesis.is_level[hypothesis.used[1]]
    return first.option != second.option and bool(len(gram) and is_level[0] and abs(gram[0, 0] - 1) < 1e-9)


def curvature_power(loss: RowLoss, sample: Batches[Batch], point: Array) -> float:
    """The power of the scale with which the rows' curvature in the mean grows: -2 for a Gaussian; 0 without one."""
    if not has_scale(loss):
        return 0.0
    shifted = point.copy()
    shifted[loss.hypothesis.spans[1].start] += _SHIFT
    here, there = (sample.total(functools.partial(_curvature, loss, at)) for at in (point, shifted))
    return float(np.clip(np.log(there / here) / _SHIFT, -2, 2)) if here > 0 and there > 0 else 0.0


def _curvature(loss: RowLoss, point: Array, batch: Batch) -> float:
    return float(np.sum(loss.by_row(point, 2, batch)[2].get((0, 0), 0)))


@dataclass(frozen=True, eq=False)
class Dispersion:
    """A constant sigma that only scales the loss in the mean, as sigma ** `power`, and so does not move its optimum.

    The mean can then be fitted with sigma held where `null`, the optimum of the intercepts' `objective`, has it.
    """

    objective: LikelihoodObjective
    null: Array
    power: float

    @cached_property
    def _null_loss(self) -> float:
        return self.objective.evaluate(self.null, 0).value

    def released(self, loss: float, degrees: float = 0, shift: float = 0) -> tuple[float, float]:
        """How far log sigma moves once let go, from a mean with this held `loss`, and the loss that results.

        `degrees` are those of the mean to allow for, and `shift` is a first guess.
        """
        tilt = self.power * min(degrees, self.objective.weight - 1) / 2
        for _ in range(_STEPS):
            # Any two means differ in loss by a multiple of sigma ** power, so the rows need not be predicted again.
            gain = (loss - self._null_loss) * math.exp(self.power * shift)
            found = self.objective.evaluate(np.append(self.null[:-1], self.null[-1] + shift), 2)
            slope = found.gradient[-1] + self.power * gain
            step = float(np.clip(-(slope + tilt) / abs(found.hessian[-1, -1] + self.power**2 * gain or 1), -1, 1))
            if abs(step) < 1e-5 or abs(self.power * shift) > _RESOLVED:
                break
            shift += step
        return shift + step, found.value + gain + slope * step


def scaling_power(objective: LikelihoodObjective, null: Array, unit: float) -> float | None:
    """In a model of intercepts, the power of sigma that multiplies the loss in the mean, if that is all it does."""
    if not has_scale(objective.loss):
        return None
    batch, scale = (
        objective.batches.sample(200).first,
        np.arange(len(null)) == objective.loss.hypothesis.spans[1].start,
    )
    jitter = 0.01 * unit * np.cos(np.arange(batch.rows))
    batch = dataclasses.replace(batch, offset=jitter if batch.offset is None else jitter + batch.offset)
    loss = dataclasses.replace(objective.loss, compiled=False)
    here, there = (loss.by_row(null + shift * scale, 1, batch)[1][0] for shift in (0, 1))
    with np.errstate(all="ignore"):
        powers = np.log(there / here)
    powers = powers[np.isfinite(powers)]
    return round(float(powers[0]), 8) if len(powers) and np.ptp(powers) < 1e-9 and powers[0] < -0.5 else None
