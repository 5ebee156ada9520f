"""Quantile regression with a constant scale, which is one linear programme and needs no model of its loss.

Newton steps with a smoothed Hessian get within a standard error. The programme is then solved on the rows nearest the
fit, with the others held on their sides, and is done once none of those has crossed (Portnoy and Koenker, 1997).
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lossmith.arrays import Array
from lossmith.families.likelihood import Likelihood
from lossmith.hypotheses.designs.design import Design, backend
from lossmith.hypotheses.linear import Linear
from lossmith.kernels.kernel import kernel_for
from lossmith.model.least_squares import response
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.solvers import absolute
from lossmith.solvers.curvature import Curvature
from lossmith.solvers.objective import Solution, Stop
from lossmith.tables.large.partitions import PartitionedBatches

# Up to this many rows, it costs little if all must be taken in the end.
_FEW_ROWS = 8_000
# So slight a pull towards the start leaves the programme's solution as it is, and keeps it finite.
_DAMPING = 1e-10


class Pinball(NamedTuple):
    """The loss is level + log(scale) + slope (|r| + tilt r) / scale, for a residual r."""

    level: float
    slope: float
    tilt: float


@functools.lru_cache(maxsize=256)
def _pinball_of(likelihood: Likelihood, held: tuple[float | None, ...]) -> Pinball | None:
    """Found by trial over many orders of magnitude, which sees through any spelling of the density."""
    family = likelihood.family
    if likelihood.free != (0, 1) or likelihood.link_names[0] != "identity" or family.known or not family.is_location:
        return None
    sizes = 10 ** np.linspace(-12, 12, 25)
    residuals, logs = np.concatenate([[0, 1, -1], sizes, -sizes]), np.append(np.zeros(3), np.linspace(-3, 3, 50))
    with np.errstate(all="ignore"):
        kernel = kernel_for(likelihood, (False, False, *[True] * len(held[2:])), 0, False)
        (losses,) = kernel.bind(residuals)(0 * residuals, logs, *map(np.float64, held[2:]))
        level, above, below = losses[0], losses[1] - losses[0], losses[2] - losses[0]
        expected = level + logs + np.where(residuals > 0, above, -below) * residuals / np.exp(logs)
    if not (above > 0 and below > 0 and np.allclose(losses, expected, rtol=1e-9, atol=1e-9)):
        return None
    # Far from the kink the level is lost, and the slopes have all their digits.
    with np.errstate(all="ignore"):
        above, below = kernel.bind(np.array([1e30, -1e30]))(np.zeros(2), np.zeros(2), *map(np.float64, held[2:]))[0]
    return Pinball(level, (above + below) / 2e30, (above - below) / (above + below))


def minimise(objective: LikelihoodObjective, start: Array, pilot: LikelihoodObjective) -> Solution | None:
    """The exact optimum, or None if this is another kind of problem or one for the general solver."""
    loss, batches = objective.loss, objective.batches
    if type(loss) is not RowLoss or type(loss.hypothesis) is not Linear or isinstance(batches, PartitionedBatches):
        return None
    if (pinball := _pinball_of(loss.likelihood, loss.held)) is None or len(batches.batches) > 1:
        return None
    design, spread = (batches.first.designs[slot] for slot in loss.hypothesis.used.values())
    # A rare level may have no row near the fit, and a pilot sample shows that none is rare.
    suits = (design.is_dense or design.is_small) and (pilot is not objective or objective.rows <= _FEW_ROWS)
    if not (suits and design.size and spread.is_constant and spread.size == 1):
        return None
    programme, point = _Programme.of(objective, pinball.tilt), start[:-1]
    if pilot is not objective:
        point = _Programme.of(pilot, pinball.tilt).approach(point).point
    if (found := programme.solve(point)) is None or not 0 < found.value < math.inf:
        return None
    scale = math.log(pinball.slope * found.value / objective.weight)
    value = objective.weight * (pinball.level + scale + 1)
    return Solution(np.append(found.point, scale), value, Stop.CONVERGED, (value,), np.zeros_like(start))


class _Place(NamedTuple):
    """`pulls` are the rows' weighted slopes in their residuals, and `value` is the sum that is minimised."""

    point: Array
    residuals: Array
    pulls: Array
    value: float


@dataclass(frozen=True, eq=False)
class _Programme:
    """The weighted sum of |r| + tilt r. `gram` is the mean of x x'."""

    design: Design
    y: Array
    weights: Array | None
    weight: float
    gram: Array
    tilt: float

    @staticmethod
    def of(objective: LikelihoodObjective, tilt: float) -> _Programme:
        batch, hypothesis = objective.batches.first, objective.loss.hypothesis
        slot = hypothesis.used[0]
        return _Programme(
            batch.designs[slot], response(batch), batch.weights, batch.weight, hypothesis.grams[slot], tilt
        )

    def at(self, point: Array) -> _Place:
        residuals = self.y - self.design @ point
        pulls = np.copysign(1.0, residuals) + self.tilt
        pulls = pulls if self.weights is None else pulls * self.weights
        return _Place(point, residuals, pulls, float(pulls @ residuals))

    def _score(self, pulls: Array) -> Array:
        stored = np.zeros(self.design.width)
        self.design.add_transposed(pulls, slice(0, len(pulls)), stored, backend(False))
        return stored[self.design.columns]

    def _nearest(self, place: _Place, count: float) -> tuple[Array, Array, Array, float]:
        """About that many rows, their columns and weights, and how far from the fit they reach."""
        distances, last = np.abs(place.residuals), min(int(count), len(self.y) - 1)
        reach = float(np.partition(distances, last)[last])
        rows = np.flatnonzero(distances <= reach)
        columns = (self.design if len(rows) == len(self.y) else self.design.take(rows)).dense()
        return rows, columns, np.ones(len(rows)) if self.weights is None else self.weights[rows], reach

    def approach(self, point: Array) -> _Place:
        """Until the score is what chance alone would give one coefficient, or steps stop paying."""
        rows, size, place = len(self.y), len(point), self.at(point)
        spread = Curvature(self.gram * (1 - self.tilt**2) * self.weight**2 / rows)
        for _ in range(8):
            score = self._score(place.pulls)
            if (misfit := float(score @ spread.solve(score))) < max(1, size**2 / math.sqrt(rows)):
                break
            # The window spans the rows that the step will take across the fit.
            count = (1 - self.tilt**2) * max(math.sqrt(misfit * rows), rows ** (2 / 3)) + 20 * size
            _, columns, weights, reach = self._nearest(place, min(count, 5_000 + 20 * size))
            step = reach * Curvature(absolute.gram(columns, weights)).solve(score)
            trials = (self.at(place.point + length * step) for length in (1, 0.3, 0.1))
            if (lower := next((trial for trial in trials if trial.value < place.value), None)) is None:
                break
            place = lower
        return place

    def solve(self, point: Array) -> _Place | None:
        rows, size = len(self.y), len(point)
        place, count = self.approach(point), 3 * math.sqrt(rows) + 30 * size
        while 0 < place.value < math.inf:
            near, columns, weights, _ = self._nearest(place, count)
            pulls = place.pulls.copy()
            pulls[near] = self.tilt * weights
            offsets = weights * place.residuals[near]
            typical = max(float(np.abs(offsets).mean()), 1e-3 * place.value / rows)
            metric = self.gram * (self.weight**2 / place.value)
            pieces = absolute.Pieces(
                -self._score(pulls), _DAMPING * metric, offsets, columns * -weights[:, None], typical
            )
            minimum = absolute.minimise(pieces)
            found = self.at(place.point + minimum.step)
            crossed = found.pulls != place.pulls
            crossed[near] = False
            if not crossed.any():
                return found if minimum.is_exact else None
            place, count = found if found.value < place.value else place, 2 * len(near)
        return None
