"""Cross-validating a path of penalties."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from lossmith.arrays import Array
from lossmith.model.objective import LikelihoodObjective, RowLoss
from lossmith.model.penalties.path import Walker
from lossmith.model.penalties.setup import PenaltySetup
from lossmith.model.problem import Batch, Problem
from lossmith.model.squares import by_squares
from lossmith.solvers.objective import Evaluation
from lossmith.solvers.proximal import along_quadratic
from lossmith.tables.batches import Batches, add
from lossmith.tables.folds import folds
from lossmith.tables.large.partitions import PartitionedBatches


def cross_validate(problem: Problem, walker: Walker, rungs: Array, strengths: Array) -> tuple[Array, Array]:
    """The held-out loss by fold and strength, NaN where a fold's path has ended, and the weight of each fold."""
    setup, count = walker.setup, walker.setup.penalty.folds
    # A Hessian is kept for each fold, so together they must be no larger than the rows.
    if walker.is_quadratic and count * walker.exact.size <= walker.whole.rows:
        return _by_quadratics(walker, [test for _, test in _folds(problem, setup, may_copy=False)], strengths)
    losses, weights = np.full((count, len(strengths)), np.nan), np.empty(count)
    for fold, (train, test) in enumerate(_folds(problem, setup, may_copy=not setup.loss.compiled)):
        stops = list(Walker(setup, train, is_rough=True).walk([*rungs, *strengths]))[len(rungs) :]
        points = [stop.point for stop in stops]
        losses[fold, : len(stops)], weights[fold] = test.total(functools.partial(_losses, setup.loss, points))
    return losses, weights


def _by_quadratics(walker: Walker, tests: list[Batches[Batch]], strengths: Array) -> tuple[Array, Array]:
    """A fold trains on the sum of the others' quadratics, so each row enters one cross product."""
    folded = [walker.setup.objective(test, walker.working) for test in tests]
    origin, weights = walker.setup.null[walker.working], np.array([each.weight for each in folded])
    parts, losses = [each.evaluate(origin, 2) for each in folded], []
    for fold, (test, own) in enumerate(zip(folded, parts, strict=True)):
        others = [(part.value, part.gradient, part.hessian) for part in parts if part is not own]
        train, share = Evaluation(*functools.reduce(add, others)), np.delete(weights, fold).sum() / weights.sum()
        path = along_quadratic(train, origin, lambda at: walker.weights(at)[walker.working], share * strengths)
        points = np.array(list(path))
        # From the closest fit, no small loss is the difference of large ones.
        last, steps = test.evaluate(points[-1], 1), points - points[-1]
        losses.append(last.value + (steps * (last.gradient + steps @ own.hessian / 2)).sum(axis=1))
    return np.array(losses), weights


def _losses(loss: RowLoss, points: list[Array], batch: Batch) -> tuple[Array, float]:
    objective = LikelihoodObjective(loss, Batches([batch]))
    if objective.size < len(points):
        objective = by_squares(objective) or objective
    return np.array([objective.evaluate(point, 0).value for point in points]), batch.weight


def _folds(problem: Problem, setup: PenaltySetup, may_copy: bool) -> Iterator[tuple[Batches[Batch], Batches[Batch]]]:
    count, seed, batches = setup.penalty.folds, problem.recipe.methods.get("seed", 0), setup.batches
    if isinstance(batches, PartitionedBatches):
        for fold in range(count):
            side = functools.partial(_side, seed, count, fold)
            yield batches.map(functools.partial(side, False)), batches.map(functools.partial(side, True))
        return
    table, label = problem.table, problem.inputs.labels[0]
    places = folds(table, count, seed=seed, strata=label if problem.family.domain.discrete and label in table else None)
    tests = [batches.first.take(test) for _, test in places]
    for (train, _), test in zip(places, tests, strict=True):
        # Many rows are not worth copying again, and few are quicker in one batch.
        others = [other for other in tests if other is not test]
        yield Batches([batches.first.take(train)] if may_copy else others), Batches([test])


def _side(seed: int, count: int, fold: int, is_test: bool, batch: Batch) -> Any:
    """The rows of a part are dealt out by their places in it, and so in the same way on every pass."""
    is_in_fold = np.random.default_rng([seed, batch.rows]).permutation(batch.rows) % count == fold
    rows = np.flatnonzero(is_in_fold == is_test)
    return batch.take(rows) if len(rows) else None
