"""The rows that may cross a kink, as absolute values for the solver. The others are summed as usual."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from lossmith.arrays import Array
from lossmith.hypotheses.designs.design import Design, Ones
from lossmith.model.kinks.corners import ASIDE, probes_of
from lossmith.model.kinks.information import spread_directions
from lossmith.model.kinks.probe import Pair, Probe, Switch, over_pieces
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.problem import Batch
from lossmith.solvers.absolute import Minimum, Pieces
from lossmith.tables.batches import Batches, add
from lossmith.tables.large.partitions import PartitionedBatches, needs_memory

# Rows whose fitted value is within this many standard errors of a kink are near it.
_RADIUS = 0.7
_SPARSE_FROM_COEFFICIENTS = 60
# The most that is brought into memory from rows that are streamed or on a cluster.
_MOST_GATHERED_CELLS = 30_000_000


@dataclass(frozen=True, eq=False)
class RowKinks:
    """With a `metric` and the `covariance` of the coefficients, only rows near a kink are taken; else all are."""

    objective: LikelihoodObjective
    kinks: tuple[Switch, ...]
    metric: Array | None = None
    covariance: Array | None = None

    def __call__(self, point: Array, widening: float) -> NearRows:
        objective = self.objective
        if not self.kinks:
            return NearRows(objective, [], {}, objective)
        with np.errstate(all="ignore"):
            probes = probes_of(objective, point)
            pivots = {kink: kink.moving[0] for kink in self.kinks}
            typical = {
                kink: float(np.median([p.typical(p.distance([kink], k), k) for p in probes]))
                for kink, k in pivots.items()
            }
        if self.covariance is None or widening > 2**12:
            return NearRows(objective, _gathered(objective.batches, lambda batch: batch), typical)
        spans = objective.loss.hypothesis.spans
        moving = {k: spans[k] for kink in self.kinks for k in kink.moving}
        directions = {k: _RADIUS * widening * spread_directions(self.covariance[s, s], 8) for k, s in moving.items()}
        split = objective.batches.map(functools.partial(_split, objective.loss, self.kinks, point, directions))
        near = _gathered(split, lambda batch: batch.near)
        return NearRows(objective, near, typical, LikelihoodObjective(objective.loss, split), self.metric)


def _split(loss: RowLoss, kinks: tuple[Switch, ...], point: Array, directions: dict[int, Array], batch: Batch) -> Batch:
    def near(probe: Probe) -> list[Array]:
        variances = {k: probe.squared_moves(k, steps).sum(axis=0) for k, steps in directions.items()}
        found = np.zeros(probe.batch.rows, dtype=bool)
        for value, slopes in map(probe.switch, kinks):
            found |= value**2 <= sum(slope**2 * variances[k] for k, slope in slopes.items())
        return [found]

    rows = np.flatnonzero(np.concatenate(over_pieces(loss, point, near, batch)))
    weights = np.ones(batch.rows) if batch.weights is None else batch.weights.copy()
    weights[rows] = 0
    return _FarRows(batch.data, weights, batch.offset, batch.designs, batch.take(rows))


def _gathered(batches: Batches[Batch], pick: Callable[[Any], Batch]) -> list[Batch]:
    """What `pick` takes from each batch, in memory."""
    if not isinstance(batches, PartitionedBatches):
        return batches.total(lambda batch: [pick(batch)])
    picked, cells = [], 0
    for batch in batches.parts.each(pick):
        picked.append(batch)
        cells += batch.rows * sum(design.cells_per_row + 10 for design in batch.designs)
        if cells > _MOST_GATHERED_CELLS:
            raise needs_memory("So many rows lie on or near the kink, as with a tied response, that an exact fit")
    return picked


@dataclass(frozen=True, eq=False)
class _FarRows(Batch):
    """A batch in which the rows `near` have no weight."""

    near: Batch


@dataclass(frozen=True, eq=False)
class NearRows:
    """`typical` has each kink, with the usual distance of its first predictor from it."""

    objective: LikelihoodObjective
    batches: Sequence[Batch]
    typical: dict[Switch, float]
    far: LikelihoodObjective | None = None
    metric: Array | None = None

    def pieces(self, point: Array, last: Minimum | None) -> Pieces:
        size = self.objective.size
        sums = np.zeros(size), np.zeros((size, size))
        if self.far is not None:
            found = self.far.evaluate(point, 2)
            sums = found.gradient, found.hessian
        offsets, slopes, sizes, done = [np.zeros(0)], [], 0.0, 0
        with np.errstate(all="ignore"):
            for batch in (batch for batch in self.batches if batch.rows):
                terms = slice(done, done := done + batch.rows * len(self.typical))
                signs = None if last is None else np.where(last.at_zero[terms], last.signs[terms], np.nan)
                rows = _Sided(Probe.at(self.objective.loss, point, batch), self.typical)
                sums = add(sums, rows.smooth_part(signs))
                offsets += [rows.steepness[kink] * rows.values[kink] for kink in self.typical]
                slopes += [rows.term_slopes(kink) for kink in self.typical]
                sizes += rows.typical_terms()
        matrix = _stacked(slopes, scipy.sparse.vstack, np.vstack) if slopes else np.zeros((0, size))
        values = np.concatenate(offsets)
        typical = max(float(np.abs(values).sum()), 1e-3 * sizes) / max(len(values), 1)
        return Pieces(*sums, values, matrix, typical or 1.0)


class _Sided:
    """Rows that are each on a definite side of every kink, even those that sit on one.

    Near a kink at s = 0 the loss is something smooth plus c |s|. `steepness` is c, times the row's weight.
    """

    def __init__(self, probe: Probe, typical: dict[Switch, float]) -> None:
        self.probe = self.sided = probe
        self.typical = typical
        self.values: dict[Switch, Array] = {}
        self.slopes: dict[Switch, dict[int, Array]] = {}
        self.steepness: dict[Switch, Array] = {}
        for kink in typical:
            self.steepness[kink] = probe.weights * self._half_jump(kink)
            value, self.slopes[kink] = probe.switch(kink)
            k, slope = kink.moving[0], self.slopes[kink][kink.moving[0]]
            distance = np.abs(value / slope)
            # Tied rows that differ by rounding alone are on the kink together.
            self.values[kink] = np.where((distance > 4 * probe.blur(k)) & (self.steepness[kink] > 0), value, 0)
            aside = self._aside(probe, kink)
            if (close := distance < aside).any():
                self.sided = self.sided.moved(k, np.where(close, np.copysign(aside, value * slope), 0))
        self.sides = {kink: np.where(self.sided.switch(kink)[0] < 0, -1.0, 1.0) for kink in typical}

    def _aside(self, probe: Probe, kink: Switch) -> Array:
        return ASIDE * self.typical[kink] + 64 * probe.blur(kink.moving[0])

    def _half_jump(self, kink: Switch) -> Array:
        k = kink.moving[0]
        on, counts = self.probe.onto(kink, ASIDE * self.typical[kink] / 100)
        aside = self._aside(on, kink)
        for earlier in self.steepness:  # where two switches coincide, the first has had the whole jump
            if k in earlier.moving:
                counts = counts & ~(on.distance([earlier], k) < aside / 2)
        jump = on.moved(k, aside).derivatives(1).gradient[k] - on.moved(k, -aside).derivatives(1).gradient[k]
        half = jump / (2 * np.abs(on.switch(kink)[1][k]))
        # A kink that bends the loss downwards holds no minimum, and the model may ignore it.
        return np.where(counts & np.isfinite(half) & (half > 0), half, 0)

    def smooth_part(self, signs: Array | None) -> tuple[Array, Array]:
        """The gradient and Hessian without the absolute values. `signs` is NaN but for terms that are at zero."""
        found = self.sided.derivatives(2)
        smooth, whole, hessian = dict(found.gradient), dict(found.gradient), dict(found.hessian)
        for number, kink in enumerate(self.typical):
            steep, sides = self.steepness[kink] / self.probe.weights, self.sides[kink]
            held = np.full(len(sides), np.nan) if signs is None else signs.reshape(len(self.typical), -1)[number]
            for k, slope in self.slopes[kink].items():
                pull = np.where(steep > 0, steep * slope, 0)
                smooth[k], whole[k] = smooth[k] - pull * sides, whole[k] + pull * np.nan_to_num(held - sides)
            self._mix_sides(kink, held, hessian)
        # A curve's own second derivatives count in proportion to the whole gradient, kinks and all.
        return self.probe.pulled_back(smooth, {})[0], self.probe.pulled_back(whole, hessian)[1]

    def _mix_sides(self, kink: Switch, signs: Array, hessian: dict[Pair, Array]) -> None:
        """A row that is held at a kink curves like a mixture of the two sides, in the shares of its sign."""
        rows, k = np.flatnonzero(np.isfinite(signs) & (self.steepness[kink] > 0)), kink.moving[0]
        if not len(rows) or not hessian:
            return
        on = self.probe.take(rows).onto(kink, ASIDE * self.typical[kink] / 100)[0]
        aside = np.copysign(self._aside(on, kink), on.switch(kink)[1][k])
        above, below = on.moved(k, aside).derivatives(2).hessian, on.moved(k, -aside).derivatives(2).hessian
        for pair, line in hessian.items():
            line[rows] = (above[pair] + below[pair] + signs[rows] * (above[pair] - below[pair])) / 2

    def term_slopes(self, kink: Switch) -> Any:
        hypothesis, rows, steep = self.probe.loss.hypothesis, self.probe.batch.rows, self.steepness[kink]
        designs = {k: self.probe.design(k) for k in kink.moving}
        sparse = hypothesis.size >= _SPARSE_FROM_COEFFICIENTS and all(
            3 * design.cells_per_row < hypothesis.size for design in designs.values()
        )
        blocks = []
        for k, span in hypothesis.spans.items():
            if k in designs:
                factors = np.where(steep > 0, steep * self.slopes[kink][k], 0)[:, None]
                blocks.append(factors * (_as_sparse(designs[k]) if sparse else designs[k].dense()))
            else:
                blocks.append((scipy.sparse.csr_array if sparse else np.zeros)((rows, span.stop - span.start)))
        return _stacked(blocks, scipy.sparse.hstack, np.hstack)

    def typical_terms(self) -> float:
        """What the terms would add up to if every row were at the usual distance."""
        sizes = (
            self.steepness[kink] * np.abs(self.slopes[kink][kink.moving[0]]) * d for kink, d in self.typical.items()
        )
        return float(sum(np.nansum(size) for size in sizes))


def _as_sparse(design: Design) -> Any:
    blocks = [scipy.sparse.csr_array(np.ones(b.shape) if isinstance(b, Ones) else b) for b in design.blocks]
    return scipy.sparse.hstack(blocks, format="csr")[:, design.columns]


def _stacked(blocks: list[Any], sparse: Any, dense: Any) -> Any:
    if any(map(scipy.sparse.issparse, blocks)):
        return sparse(list(map(scipy.sparse.csr_array, blocks)), format="csr")
    return blocks[0] if len(blocks) == 1 else dense(blocks)
