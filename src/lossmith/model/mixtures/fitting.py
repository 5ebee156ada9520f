"""Fitting a mixture: the best sound maximum on a sample, carried to all rows."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from lossmith.arrays import Array
from lossmith.errors import ConvergenceError, InputError
from lossmith.model.assembly import model_at
from lossmith.model.diagnosis import last_iterate
from lossmith.model.fitted import Model
from lossmith.model.mixtures.loss import MixtureLoss
from lossmith.model.mixtures.search import CLOSE, Anchored, Health, Search
from lossmith.model.objective import LikelihoodObjective
from lossmith.model.optimise import optimise
from lossmith.model.problem import Batch
from lossmith.model.setup import PILOT_ROWS_PER_COEFFICIENT, Setup
from lossmith.solvers import newton

# Restarts on this many rows find what they would on all.
_SEARCH_ROWS = 4_000
_MOST_CARRIED = 4

_SPURIOUS = "One component is a tight clump of very few rows, which chance alone can make. Consider fewer components."
_ANCHORED = (
    "Left free, a component collapses onto one point or onto tied rows, where the likelihood is unbounded. So every "
    "component was also fitted to all rows at a tiny weight, and the estimates maximise that penalised likelihood. "
    "Consider fewer components, or student_t if the point is an outlier."
)


def fit_mixture(setup: Setup) -> Model:
    whole, seed = setup.objective, setup.problem.recipe.methods.get("seed", 0)
    if whole.rows * len(setup.problem.family.responses) <= whole.size and whole.weight <= whole.size:
        raise InputError(f"The mixture has {whole.size} coefficients and {whole.rows} rows. Use fewer components.")
    sample = whole.sample(max(_SEARCH_ROWS, PILOT_ROWS_PER_COEFFICIENT * whole.size, setup.pilot.rows // 2))
    search = Search(sample if setup.pilot is not whole else whole.sample(100 * _SEARCH_ROWS), seed)
    structured = LikelihoodObjective(search.loss, whole.batches)
    if search.is_exact:
        pilot = structured if setup.pilot is whole else LikelihoodObjective(search.loss, setup.pilot.batches)
        setup = dataclasses.replace(setup, objective=structured, pilot=pilot)
    for found in _rivals(search, structured):
        start = _ordered(search, found)
        solution = optimise(setup.objective, start, setup.pilot)
        health = search.health(solution.point, search.objective) if solution.succeeded else Health.COLLAPSED
        if health is not Health.COLLAPSED:
            return _with_note(model_at(setup, start, solution), _SPURIOUS if health is Health.SPURIOUS else None)
    return _anchored_fit(setup, search, structured)


def _rivals(search: Search, structured: LikelihoodObjective) -> list[Array]:
    """The best maxima on the sample. Those that it cannot tell apart are put in order by all rows."""
    maxima = search.maxima()[:_MOST_CARRIED]
    if search.whole.rows < structured.rows and maxima:
        unit = search.whole.weight / search.whole.rows
        healths = [search.health(each.point, search.objective) for each in maxima]
        close = [
            m
            for m, h in zip(maxima, healths, strict=True)
            if h == healths[0] and m.value < maxima[0].value + CLOSE * unit
        ]
        if len(close) > 1:
            larger = structured.sample(25 * search.whole.rows)
            refined = (newton.minimise(larger, each.point, tolerance=0.01, steps=60, rough=True) for each in close)
            maxima[: len(close)] = sorted(refined, key=lambda each: (not each.succeeded, each.value))
    return [each.point for each in maxima]


def _ordered(search: Search, point: Array) -> Array:
    """The same mixture, with its components in rising order of their first predictor."""
    own, odds = search.loss.split(point)
    if search.loss.hypothesis.slots[-1] is None or not own.size:
        return point
    order = np.argsort(
        search.whole.batches.total(functools.partial(_first_predictors, search.loss, own)), kind="stable"
    )
    odds = np.vstack([np.zeros(odds.shape[1]), odds])[order]
    return np.concatenate([own[order].ravel(), (odds[1:] - odds[0]).ravel()])


def _first_predictors(loss: MixtureLoss, own: Array, batch: Batch) -> Array:
    hypothesis = loss.component.hypothesis
    k, slot = next(iter(hypothesis.used.items()))
    return (batch.designs[slot] @ own[:, hypothesis.spans[k]].T).sum(axis=0)


def _anchored_fit(setup: Setup, search: Search, structured: LikelihoodObjective) -> Model:
    rough = (
        newton.minimise(Anchored(search.objective), s, tolerance=1e-3, steps=100, rough=True) for s in search.starts()
    )
    start = _ordered(search, min(rough, key=lambda each: (not each.succeeded, each.value)).point)
    solution = newton.minimise(Anchored(structured), start)
    if not solution.succeeded:
        raise ConvergenceError(
            f"No start led to a maximum with {search.family.components} components. {solution.stop.value} "
            "Use fewer components or terms, or more restarts.",
            last_iterate(setup, solution.point),
        )
    value = setup.objective.evaluate(solution.point, 0).value
    solution = dataclasses.replace(solution, value=value, history=(value,), method="penalised observed information")
    return _with_note(model_at(setup, start, solution), _ANCHORED)


def _with_note(model: Model, note: str | None) -> Model:
    return dataclasses.replace(model, notes=(*model.notes, note)) if note else model
