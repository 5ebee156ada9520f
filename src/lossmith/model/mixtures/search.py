"""The search for a mixture's best maximum: seeded splits of the rows, a few EM steps from each, then Newton."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.random import Generator

from lossmith.arrays import Array
from lossmith.families.catalogue.multivariate import Multivariate
from lossmith.families.modifiers.mixture import Mixture, component_likelihood, mixture_in
from lossmith.model.kinks.corners import rounded
from lossmith.model.least_squares import regress
from lossmith.model.mixtures.loss import MixtureLoss, component_loss
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.problem import Batch
from lossmith.model.starts.constants import stand_in
from lossmith.model.starts.joint import joint_start
from lossmith.model.starts.single import single_start
from lossmith.solvers import newton
from lossmith.solvers.objective import Evaluation, Solution, Stop
from lossmith.tables.batches import Batches

_EM_STEPS, _STAGES, _STAGE_STEPS, _ROUGH_TOLERANCE = 3, 25, 4, 1e-3
# A run is kept while it could catch up with the best within this many stages.
_PATIENCE = 10
# Maxima within this of each other are rivals, and the restarts are then made up to this many times over.
CLOSE, _ROUNDS = 8, 3
# While searching, kinks are rounded over this share of the rows' typical distance from them.
_ROUNDING = 0.1
# By how much a component's log-density at its own rows may exceed that of a single fit: at all, since narrower
# is rounding error; and if it has fewer than `_FEW_ROWS` per coefficient, since chance makes such clumps.
_COLLAPSED, _SHARP, _FEW_ROWS = math.log(1e11), math.log(20), 5


class Health(IntEnum):
    SOUND = 0
    SPURIOUS = 1
    COLLAPSED = 2


@dataclass(frozen=True, eq=False)
class Search:
    """`whole` is a mixture's objective on rows that are in memory."""

    whole: LikelihoodObjective
    seed: int | None = 0

    @property
    def family(self) -> Mixture:
        return mixture_in(self.whole.loss.likelihood.family)

    @cached_property
    def _pooled(self) -> tuple[LikelihoodObjective, Array]:
        """One component for all rows, and its optimum."""
        single = LikelihoodObjective(component_loss(self.whole.loss), self.whole.batches)
        start = single_start(single)
        smooth = rounded(single, start, _ROUNDING)
        found = newton.minimise(smooth, start, tolerance=0.01 * single.rows, steps=20, rough=True)
        return smooth, found.point

    @property
    def is_exact(self) -> bool:
        """Whether `loss` is the mixture's own, as it is unless kinks were rounded or components truncated."""
        return self.loss.component.likelihood == component_likelihood(self.whole.loss.likelihood, truncated=False)

    @cached_property
    def loss(self) -> MixtureLoss:
        return MixtureLoss.like(self.whole.loss, self._pooled[0].loss)

    @cached_property
    def objective(self) -> LikelihoodObjective:
        return LikelihoodObjective(self.loss, self.whole.batches)

    @cached_property
    def _weights(self) -> Array:
        batches = self.whole.batches.batches
        return np.concatenate([np.ones(b.rows) if b.weights is None else b.weights for b in batches])

    def starts(self, round_: int = 0) -> Iterator[Array]:
        """One point for each restart that splits the rows in a new way."""
        seen, restarts = set(), self.family.restarts
        random = np.random.default_rng([self.seed or 0, round_] if round_ else self.seed)
        for restart in range(round_ * restarts, (round_ + 1) * restarts):
            labels = self._split(restart, random)
            if (key := _renumbered(labels).tobytes()) not in seen:
                seen.add(key)
                yield self._by_em(labels == np.arange(self.family.components)[:, None])

    def maxima(self) -> list[Solution]:
        """The distinct maxima that were reached, the soundest and then the highest first."""
        found: list[tuple[Health, Solution]] = []
        for round_ in range(_ROUNDS):
            ends = []
            for start in sorted(
                self.starts(round_), key=lambda s: np.fmin(self.objective.evaluate(s, 0).value, np.inf)
            ):
                best = min((each.value for health, each in found if health is Health.SOUND), default=np.inf)
                ends.append(reached := self._climbed(start, best))
                if reached.succeeded and all(abs(reached.value - each.value) > 0.01 for _, each in found):
                    found.append((self.health(reached.point, self.objective), reached))
            found.sort(key=lambda pair: (pair[0], pair[1].value))
            # Where runs end at different heights that are nearly as good, a higher one may have been missed.
            gaps = np.array([each.value - found[0][1].value for each in ends] if found else [])
            if not ((gaps > 0.01) & (gaps < CLOSE * self.whole.weight / self.whole.rows)).any():
                break
        return [each for _, each in found]

    def _climbed(self, point: Array, best: float) -> Solution:
        """Newton's method in stages, given up if it collapses or, at its pace, is far from catching up with `best`."""
        unit = self.whole.weight / self.whole.rows
        for _ in range(_STAGES):
            reached = newton.minimise(self.objective, point, tolerance=_ROUGH_TOLERANCE, steps=_STAGE_STEPS, rough=True)
            point, pace = reached.point, reached.history[0] - reached.value
            if reached.stop is not Stop.STEP_LIMIT or reached.value - best > _PATIENCE * (pace + unit):
                break
            if self.health(point, self.objective) is Health.COLLAPSED:
                break
        return reached

    def health(self, point: Array, objective: LikelihoodObjective) -> Health:
        """Whether a component has closed in on a few rows, where a density can be as high as it likes."""
        if self.family.domain.discrete:
            return Health.SOUND
        count, gain = objective.batches.total(functools.partial(_count_and_gain, self.loss, point, self._pooled[1]))
        responses, coefficients = len(self.family.responses), self.loss.component.hypothesis.size
        rows = count / min(objective.weight / objective.rows, 1)
        with np.errstate(all="ignore"):
            sharpness = np.where(count > 0, gain / count, 0)
        if not (sharpness < _COLLAPSED).all():
            return Health.COLLAPSED
        is_clump = (sharpness > _SHARP) & (rows * responses < _FEW_ROWS * coefficients)
        return Health.SPURIOUS if is_clump.any() else Health.SOUND

    def _split(self, restart: int, random: Generator) -> Array:
        """A component for each row; -1 leaves the row out of the first step."""
        count, rows = self.family.components, self.whole.rows
        responses, residuals = self._features
        if restart >= self.family.restarts and restart % 3:  # a narrow component, which may lie inside a broad one
            labels = _clusters(residuals, self._weights, count - 1, random)
            distances = ((residuals - residuals[random.integers(rows)]) ** 2).sum(axis=1)
            return np.where(distances <= np.quantile(distances, random.uniform(0.05, 0.2)), count - 1, labels)
        if restart < 2:  # into equal groups: by residual, and by its size
            along = residuals @ np.linalg.svd(residuals, full_matrices=False)[2][0]
            ranks = np.argsort(np.argsort(np.abs(along - np.median(along)) if restart else along, kind="stable"))
            return ranks * count // rows
        if restart % 3 == 0:  # a handful of rows each, which finds regressions that cross
            labels, size = np.full(rows, -1), min((self.loss.component.hypothesis.size + 1) * count, rows)
            labels[random.choice(rows, size, replace=False)] = np.arange(size) % count
            return labels
        return _clusters(responses if restart % 3 == 1 else residuals, self._weights, count, random)

    @cached_property
    def _features(self) -> tuple[Array, Array]:
        """The responses on a scale where clusters are round, and what the main formula leaves of them."""
        (single, _), domain, batches = self._pooled, self.family.domain, self.whole.batches.batches
        slot = single.loss.hypothesis.slots[0]

        def response(j: int, batch: Batch) -> Array:
            y = batch.data[j] if j else stand_in(single.loss.likelihood.family, batch.data)
            return y if domain.lower < 0 else np.sqrt(y) if domain.closed else np.log(y)

        def residual(j: int) -> Array:
            if slot is None:
                return np.concatenate([response(j, batch) for batch in batches])
            coefficients = regress(single, slot, functools.partial(response, j)).point
            return np.concatenate([response(j, batch) - batch.designs[slot] @ coefficients for batch in batches])

        columns = range(len(self.family.responses))
        responses = [np.concatenate([response(j, batch) for batch in batches]) for j in columns]
        return _standardised(np.column_stack(responses)), _standardised(np.column_stack([*map(residual, columns)]))

    def _by_em(self, membership: Array) -> Array:
        own = np.tile(self._pooled[1], (self.family.components, 1))
        for step in range(_EM_STEPS):
            # Every component also sees a little of every row, so none can collapse on the way.
            weights = membership * self._weights + anchor_share(self.whole) * self._weights
            own = np.array(
                [self._refitted(start, each, first=not step) for start, each in zip(own, weights, strict=True)]
            )
            point = np.concatenate([own.ravel(), self._log_odds(weights.sum(axis=1))])
            if step < _EM_STEPS - 1:
                parts = [self.loss.posterior(point, batch)[0] for batch in self.whole.batches.batches]
                membership = np.nan_to_num(np.hstack(parts), nan=1 / len(own))
        return point

    def _refitted(self, start: Array, weights: Array, first: bool) -> Array:
        batches = self.whole.batches.batches
        parts = np.split(weights, np.cumsum([batch.rows for batch in batches])[:-1])
        weighted = [dataclasses.replace(batch, weights=part) for batch, part in zip(batches, parts, strict=True)]
        objective = LikelihoodObjective(self.loss.component, Batches(weighted))
        if isinstance(self.family.component, Multivariate) and (first or self.family.support == "real"):
            return joint_start(objective)
        tolerance = 0.02 * objective.rows
        return newton.minimise(objective, start, tolerance=tolerance, steps=10 if first else 2, rough=True).point

    def _log_odds(self, counts: Array) -> Array:
        return np.outer(np.log(counts[1:] / counts[0]), self._constant_odds).ravel()

    @cached_property
    def _constant_odds(self) -> Array:
        """The coefficients of the odds' design that come nearest to 1 in every row."""
        slot = self.whole.loss.hypothesis.slots[-1]
        return np.zeros(0) if slot is None else regress(self.whole, slot, lambda batch: np.ones(batch.rows)).point


def anchor_share(objective: LikelihoodObjective) -> float:
    """The share of each row's weight that anchors a component: 1 / sqrt(n) rows in all, so it soon fades."""
    return objective.rows**-1.5


def _count_and_gain(loss: MixtureLoss, point: Array, pooled: Array, batch: Batch) -> tuple[Array, Array]:
    membership, losses = loss.posterior(point, batch)
    unweighted = dataclasses.replace(batch, weights=None)
    counted = membership if batch.weights is None else membership * batch.weights
    with np.errstate(all="ignore"):
        single = loss.component.by_row(pooled, 0, unweighted)[0]
        # An outlier's loss under a single fit says nothing of how narrow its component is.
        gains = np.where(counted > 0, counted * (np.fmin(single, np.median(single) + 2) - losses), 0)
    return counted.sum(axis=1), gains.sum(axis=1)


def _standardised(points: Array) -> Array:
    centred = points - points.mean(axis=0)
    spread = centred.std(axis=0)
    return centred / np.where(spread > 0, spread, 1)


def _clusters(points: Array, weights: Array, count: int, random: Generator) -> Array:
    """A few rounds of k-means, from centres that are drawn far from one another."""
    centres, nearest = np.empty((count, points.shape[1])), np.ones(len(points))
    for k in range(count):
        chances = weights * nearest if nearest.any() else weights
        centres[k] = points[random.choice(len(points), p=chances / chances.sum())]
        distance = ((points - centres[k]) ** 2).sum(axis=1)
        nearest = np.minimum(nearest, distance) if k else distance
    for _ in range(8):
        labels = ((centres**2).sum(axis=1) - 2 * points @ centres.T).argmin(axis=1)
        members = (labels == np.arange(count)[:, None]) * weights
        sizes = members.sum(axis=1, keepdims=True)
        np.divide(members @ points, sizes, out=centres, where=sizes > 0)
    return labels


def _renumbered(labels: Array) -> Array:
    """The same groups, numbered by their first rows."""
    _, first, places = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[places]


class Anchored:
    """A mixture's objective in which every component also fits a small share of all rows. It is bounded."""

    def __init__(self, objective: LikelihoodObjective) -> None:
        assert isinstance(objective.loss, MixtureLoss)
        self.objective, self.loss, self.share = objective, objective.loss, anchor_share(objective)
        self.single = LikelihoodObjective(objective.loss.component, objective.batches)
        self.rows, self.weight, self.reach, self.drift = (
            objective.rows,
            objective.weight,
            objective.reach,
            objective.drift,
        )

    def evaluate(self, point: Array, order: int) -> Evaluation:
        found = self.objective.evaluate(point, order)
        value, gradient, hessian = found.value, found.gradient.copy(), found.hessian.copy()
        for k, own in enumerate(self.loss.split(point)[0]):
            anchor, span = self.single.evaluate(own, order), slice(k * len(own), (k + 1) * len(own))
            value += self.share * anchor.value
            if order >= 1:
                gradient[span] += self.share * anchor.gradient
            if order == 2:
                hessian[span, span] += self.share * anchor.hessian
        return Evaluation(value, gradient, hessian)


def mixture_start(objective: LikelihoodObjective) -> Array:
    """A point near the best maximum, for any solver to go on from."""
    search = Search(objective.sample(20_000))
    sound = (each.point for each in search.maxima() if search.health(each.point, search.objective) < Health.COLLAPSED)
    return next(sound, next(search.starts()))
