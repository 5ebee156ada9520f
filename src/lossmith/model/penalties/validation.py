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
from lossmith.tables.batches import Batches
from lossmith.tables.folds import folds
from lossmith.tables.large.partitions import PartitionedBatches


def cross_validate(problem: Problem, setup: PenaltySetup, rungs: Array, strengths: Array) -> tuple[Array, Array]:
    """The held-out loss by fold and strength, NaN where a fold's path has ended, and the weight of each fold."""
    count = setup.penalty.folds
    losses, weights = np.full((count, len(strengths)), np.nan), np.empty(count)
    for fold, (train, test) in enumerate(_folds(problem, setup)):
        stops = list(Walker(setup, train, is_rough=True).walk([*rungs, *strengths]))[len(rungs) :]
        points = [stop.point for stop in stops]
        losses[fold, : len(stops)], weights[fold] = test.total(functools.partial(_losses, setup.loss, points))
    return losses, weights


def _losses(loss: RowLoss, points: list[Array], batch: Batch) -> tuple[Array, float]:
    objective = LikelihoodObjective(loss, Batches([batch]))
    if objective.size < len(points):
        objective = by_squares(objective) or objective
    return np.array([objective.evaluate(point, 0).value for point in points]), batch.weight


def _folds(problem: Problem, setup: PenaltySetup) -> Iterator[tuple[Batches[Batch], Batches[Batch]]]:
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
        yield Batches(others if setup.loss.compiled else [batches.first.take(train)]), Batches([test])


def _side(seed: int, count: int, fold: int, is_test: bool, batch: Batch) -> Any:
    """The rows of a part are dealt out by their places in it, and so in the same way on every pass."""
    is_in_fold = np.random.default_rng([seed, batch.rows]).permutation(batch.rows) % count == fold
    rows = np.flatnonzero(is_in_fold == is_test)
    return batch.take(rows) if len(rows) else None
